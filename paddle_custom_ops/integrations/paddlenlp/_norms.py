"""Stand-ins for the stock RMS norms."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from ..._paddle import dtypes, tracing
from ...transformer.norm import rms_norm

_MAX_WIDTH = 16384  # That of `rms_norm`.


class RmsNorm(nn.Layer):
    """Llama's norm and its copies, whose result has the dtype of their weight."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        is_traced = tracing.is_active()
        if not (_lacks_kernel(self.config) if is_traced else _serves(hidden_states, weight)):
            return self._stock.forward(self, hidden_states)
        if hidden_states.dtype == weight.dtype:
            return rms_norm(hidden_states, weight, self.variance_epsilon)
        wide = hidden_states.astype("float32")
        return rms_norm(wide, weight, self.variance_epsilon).astype(weight.dtype)


class GemmaNorm(nn.Layer):
    """Gemma 3's norm, which multiplies by one more than its weight."""

    def forward(self, x: Tensor) -> Tensor:
        if tracing.is_active() or not _serves(x, self.weight):
            return self._stock.forward(self, x)
        return rms_norm(x, 1.0 + self.weight.astype("float32"), self.eps)


def _serves(x: Tensor, weight: Tensor) -> bool:
    return (
        dtypes.of(x) in dtypes.UP_TO_FLOAT32
        and dtypes.of(weight) in dtypes.UP_TO_FLOAT32
        and x.shape[-1] <= _MAX_WIDTH
        and not x.is_dist()  # The op would gather its shards.
    )


def _lacks_kernel(config: Any) -> bool:
    """A program keeps the stock norm, and so loads without this package, unless that cannot run."""
    return getattr(config, "fuse_rms_norm", False) and paddle.get_device() == "cpu"

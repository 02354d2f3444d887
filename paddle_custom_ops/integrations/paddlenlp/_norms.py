"""Stand-ins for the stock RMS norms."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from ..._paddle import dtypes, tracing
from ...transformer.norm import rms_norm
from ._fingerprints import design_of

_MAX_WIDTH = 16384  # That of `rms_norm`.


class RmsNorm(nn.Layer):
    """Llama's norm and its copies, whose result has the dtype of their weight."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        is_traced = tracing.is_active()
        if not (_lacks_kernel(self.config) if is_traced else _serves(self, hidden_states)):
            return self._stock.forward(self, hidden_states)
        if hidden_states.dtype == weight.dtype:
            return rms_norm(hidden_states, weight, self.variance_epsilon)
        wide = hidden_states.astype("float32")
        return rms_norm(wide, weight, self.variance_epsilon).astype(weight.dtype)


class GemmaNorm(nn.Layer):
    """Gemma 3's norm, which multiplies by one more than its weight."""

    def forward(self, x: Tensor) -> Tensor:
        if tracing.is_active() or not _serves(self, x):
            return self._stock.forward(self, x)
        return rms_norm(x, 1.0 + self.weight.astype("float32"), self.eps)


def _serves(norm: nn.Layer, x: Tensor) -> bool:
    return (
        design_of(norm._stock.forward) is not None  # It may have been patched since the switch.
        and dtypes.of(x) in dtypes.UP_TO_FLOAT32
        and dtypes.of(norm.weight) in dtypes.UP_TO_FLOAT32
        and x.shape[-1] <= _MAX_WIDTH
        and not x.is_dist()  # The op would gather its shards.
    )


def _lacks_kernel(config: Any) -> bool:
    """A program keeps the stock norm, and so loads without this package, unless that cannot run."""
    return getattr(config, "fuse_rms_norm", False) and paddle.get_device() == "cpu"

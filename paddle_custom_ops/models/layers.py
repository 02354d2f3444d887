"""The decoder's layers that hold weights. They are made without values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase

from .._paddle import dtypes
from ..formats.functions import selective_dequantize
from ..formats.layers import QuantizedEmbedding, QuantizedLinear
from ..quantization import rules
from ..transformer.norm import rms_norm
from . import ops


class Precision(NamedTuple):
    """The dtype of the float matrices and the cache, and that of the activations and biases."""

    weights: str
    activations: str

    @classmethod
    def of(cls, dtype: str, is_on_cpu: bool) -> Precision:
        return cls(dtype, "float32" if is_on_cpu else dtype)


def blank(shape: Sequence[int], dtype: str) -> Tensor:
    """A parameter that takes no memory yet."""
    return EagerParamBase(list(shape), getattr(paddle, dtype))


class Linear(nn.Layer):
    """Its weight is `[out, in]`, as in checkpoints. A product for one token reads it row by row."""

    def __init__(self, n_in: int, n_out: int, has_bias: bool, precision: Precision) -> None:
        super().__init__()
        self.weight = blank([n_out, n_in], precision.weights)
        self.bias = blank([n_out], precision.activations) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class RMSNorm(nn.Layer):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = blank([width], "float32"), epsilon

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        result = rms_norm(x, self.weight, self.epsilon, residual=residual)
        return result if isinstance(result, tuple) else (result, x)


class Embedding(nn.Layer):
    _padding_idx = None

    def __init__(self, n_word: int, hidden: int, precision: Precision) -> None:
        super().__init__()
        self.weight = blank([n_word, hidden], precision.weights)

    def precision(self) -> Precision:
        return Precision.of(dtypes.of(self.weight), dtypes.is_on_cpu(self.weight))

    def forward(self, ids: Tensor, dtype: Any = None, validate: bool = True) -> Tensor:
        return ops.embed(self.weight, ids, dtype or self.precision().activations, validate)


class QuantizedTable(QuantizedEmbedding):
    """What an `Embedding` becomes."""

    def precision(self) -> Precision:
        dtype = self._dtype if isinstance(self._dtype, str) else dtypes.name_of(self._dtype)
        return Precision.of(dtype, dtypes.is_on_cpu(self.quantized_weight().codes))

    def forward(self, ids: Tensor, dtype: Any = None, validate: bool = True) -> Tensor:
        dtype = dtype or self.precision().activations
        return selective_dequantize(self.quantized_weight(), ids, dtype, validate=validate)


_RULES = {
    Linear: rules.Rule(Linear, QuantizedLinear, {"weight": "weight"}, False, ("bias",)),
    Embedding: rules.Rule(Embedding, QuantizedTable, {"weight": "weight"}, False),
}
rules.register(lambda layer: _RULES.get(type(layer)), lambda model: None)

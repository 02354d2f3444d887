"""The decoder's layers that hold weights. They are made without values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import paddle
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase

from .._paddle import dtypes, modes, tracing
from ..formats.arguments import Weight, as_weight
from ..formats.functions import selective_dequantize
from ..formats.layers import QuantizedEmbedding, QuantizedLinear
from ..moe.gated import GatedExperts, InterleavedExperts, QuantizedExperts
from ..quantization import rules
from ..quantization.adapters import ExpertsAdapter, LoRALinear
from ..transformer.norm import rms_norm
from . import ops

_Class = TypeVar("_Class", bound=type[nn.Layer])
_FORWARDS = {
    cls: cls.forward
    for cls in (
        nn.LayerList,
        QuantizedLinear,
        GatedExperts,
        QuantizedExperts,
        InterleavedExperts,
        ExpertsAdapter,
    )
}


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


def widen_matrices(model: nn.Layer, stored: Callable[[str, Tensor], set[str]]) -> None:
    """Before a model has values: make each matrix float32 that is stored in another dtype than it
    has, so that none is rounded. `stored` gives those dtypes from a matrix's name and itself."""
    widened: dict[int, Tensor] = {}
    for name, layer in model.named_sublayers():
        for key, matrix in layer.named_parameters(include_sublayers=False):
            is_matrix = len(matrix.shape) > 1 and not key.endswith("bias")
            if is_matrix and stored(f"{name}.{key}", matrix) - {dtypes.of(matrix)}:
                setattr(layer, key, widened.setdefault(id(matrix), blank(matrix.shape, "float32")))


def replayable(cls: _Class) -> _Class:
    """Marks a class of layer whose `forward` launches only this package's ops."""
    _FORWARDS[cls] = cls.forward
    return cls


def is_replayable(layer: nn.Layer) -> bool:
    """A replay runs no Python, so it would leave out hooks and the user's own code."""
    return (
        _FORWARDS.get(type(layer)) is type(layer).forward
        and not (layer._forward_pre_hooks or layer._forward_post_hooks)
        and not tracing.has_another_forward(layer)
    )


@replayable
class Linear(nn.Layer):
    """Its weight is `[out, in]`, as in checkpoints. A product for one token reads it row by row."""

    def __init__(self, n_in: int, n_out: int, has_bias: bool, precision: Precision) -> None:
        super().__init__()
        self.weight = blank([n_out, n_in], precision.weights)
        self.bias = blank([n_out], precision.activations) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


@replayable
class AdaptedLinear(LoRALinear):
    """What a `LoRALinear` becomes in the decoder, so that a step can be replayed from a graph."""

    def forward(self, x: Tensor) -> Tensor:
        is_dropping = self.training and self._dropout
        if is_dropping or not ops.infers(x, self.lora_A, self.lora_B):
            return LoRALinear.forward(self, x)
        y, update = self.base(x), ops.cast(x, "float32")
        for matrix in self.lora_A, self.lora_B:
            update = ops.linear(update, ops.convert(matrix, "float32", transposes=True), None)
        return ops.add(ops.cast(ops.scale(update, self._scale), dtypes.of(y)), y)


def _adapt(model: nn.Layer) -> None:
    for layer in model.sublayers(include_self=True):
        is_of_decoder = type(layer).__module__.startswith(f"{__package__}.")
        for child in layer.children() if is_of_decoder else ():
            if type(child) is LoRALinear:
                child.__class__ = AdaptedLinear


def together(x: Tensor, *layers: nn.Layer) -> Tensor:
    """One linear layer, the SwiGLU of two, or three side by side: in one op if they allow it."""
    y = _in_one_op(x, layers)
    if y is None:
        y, *rest = [layer(x) for layer in layers]
        if rest:
            y = ops.swiglu(y, *rest) if len(rest) == 1 else ops.join([y, *rest])
    return y


@tracing.traced_whole
def _in_one_op(x: Tensor, layers: Sequence[nn.Layer]) -> Tensor | None:
    if not (modes.in_dynamic_mode() and all(map(is_plain_linear, layers))):
        return None
    weights = list(map(_weight_of, layers))
    biases = [layer.bias for layer in layers if layer.bias is not None]
    floats = [tensor for weight in weights for tensor in weight.floats]
    fits = len(biases) in (0, len(layers)) and ops.infers(x, *floats, *biases)
    return ops.linears(x, weights, biases) if fits else None


def is_plain_linear(layer: nn.Layer) -> bool:
    return type(layer) in (Linear, QuantizedLinear) and is_replayable(layer)


def _weight_of(layer: Linear | QuantizedLinear) -> Weight:
    if isinstance(layer, Linear):
        return Weight([layer.weight])
    op = "QuantizedLinear"
    return as_weight(op, "weight", layer._flat("weight")).taking(op, "weight", layer.activations)


@replayable
class RMSNorm(nn.Layer):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = blank([width], "float32"), epsilon

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        result = rms_norm(x, self.weight, self.epsilon, residual=residual)
        return result if isinstance(result, tuple) else (result, x)


@replayable
class Embedding(nn.Layer):
    _padding_idx = None

    def __init__(self, n_word: int, hidden: int, precision: Precision) -> None:
        super().__init__()
        self.weight = blank([n_word, hidden], precision.weights)

    def precision(self) -> Precision:
        return Precision.of(dtypes.of(self.weight), dtypes.is_on_cpu(self.weight))

    def forward(self, ids: Tensor, dtype: Any = None, validate: bool = True) -> Tensor:
        return ops.embed(self.weight, ids, dtype or self.precision().activations, validate)


@replayable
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
rules.register(lambda layer: _RULES.get(type(layer)), _adapt)

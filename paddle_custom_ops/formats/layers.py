"""A linear layer and an embedding that store their weights quantized."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from .. import _checks
from .._paddle import dtypes, tracing
from .functions import selective_dequantize
from .products import multiply
from .quantized_layer import ByRole, QuantizedLayer, as_bias, quantize_weight
from .schemes import DEFAULT_GROUP, GroupSize, resolve_group_size
from .stacking import as_planar
from .tensor import Flat, QuantizedTensor, unflatten


class QuantizedLinear(QuantizedLayer):
    """`linear`, with its weight frozen and stored only as codes and scales.

    It computes `quantized_matmul(x, layer.quantized_weight(), layer.bias)`.

    Args:
        linear: Its weight is quantized and its bias is shared. It is not changed.
        format: As in `quantize`.
        group_size: The input features that share a scale, None for all, or a block of
            (output, input) features.
        activations: As in `quantized_matmul`. The attribute of this name may be set later.

    Example:
        >>> linear = paddle.nn.Linear(2, 1)
        >>> linear.weight.set_value(paddle.to_tensor([[0.7], [6.0]]))
        >>> QuantizedLinear(linear, "fp4_e2m1")(paddle.ones([1, 2])).tolist()
        [[6.5]]
    """

    _transposed = True  # Whether the float layer's weight was `[in_features, out_features]`.

    def __init__(
        self,
        linear: nn.Linear,
        format: str = "fp8_e4m3",
        group_size: GroupSize | None = DEFAULT_GROUP,
        *,
        activations: str | None = None,
    ) -> None:
        super().__init__()
        op = "QuantizedLinear"
        group_size = resolve_group_size(op, format, group_size)
        if not isinstance(linear, nn.Linear):
            raise _checks.wrong_type(op, "linear", "an nn.Linear", linear)
        q = quantize_weight(op, "linear.weight", linear.weight, True, format, group_size)
        self._fill(op, q, linear.bias, activations)
        self.training = linear.training

    @classmethod
    def from_quantized(
        cls, q: QuantizedTensor, bias: Tensor | None = None, *, activations: str | None = None
    ) -> QuantizedLinear:
        """A layer with a weight that is quantized already.

        Args:
            q: `[out_features, in_features]`. The layer shares its tensors, if it is planar.
            bias: `[out_features]`. A parameter is shared, and any other tensor is copied into one.
            activations: As in `quantized_matmul`.

        Example:
            >>> q = pco.quantize(paddle.to_tensor([[0.7, 6.0]]), "fp4_e2m1")
            >>> QuantizedLinear.from_quantized(q)(paddle.ones([1, 2])).tolist()
            [[6.5]]
        """
        op = "from_quantized"
        q = as_planar(op, "q", q, 2)
        layer = cls._empty()
        layer._fill(op, q, as_bias(op, "bias", bias, q.shape[:1]), activations)
        return layer

    @classmethod
    def _replacing(cls, layer: nn.Layer, weights: ByRole) -> QuantizedLinear:
        return cls.from_quantized(weights["weight"], getattr(layer, "bias", None))

    def _fill(
        self, op: str, q: QuantizedTensor, bias: Tensor | None, activations: str | None
    ) -> None:
        self._hold({"weight": q})
        self._set_activations(op, activations)
        (self.out_features, self.in_features), self.format, self.group_size = self._descriptions[
            "weight"
        ]
        self.bias = bias

    def quantized_weight(self) -> QuantizedTensor:
        """The weight, not copied. Its shape is `[out_features, in_features]`, unlike Linear's."""
        return self._weights()["weight"]

    @property
    def weight(self) -> Tensor:
        """A dequantized copy, in layers that `load` or `layers="auto"` put into a model."""
        return self._float_weight("weight", self._transposed)

    @tracing.traced_forward
    def forward(self, x: Tensor) -> Tensor:
        """From `[..., in_features]` to `[..., out_features]`."""
        return multiply("QuantizedLinear", x, self.bias, self._flat("weight"), self.activations)

    def extra_repr(self) -> str:
        weight = _described(self, "in_features", "out_features", "format", "group_size")
        return weight + self._activations_repr()


class QuantizedEmbedding(QuantizedLayer):
    """`embedding`, with its table frozen and stored only as codes and scales.

    Args:
        embedding: Its weight is quantized and its `padding_idx` is kept. It is not changed.
        format: As in `quantize`.
        group_size: As in `quantize`.

    Attributes:
        validate: Whether an id outside the table raises `ValueError`, which waits for the device.
            If it is set to False, such an id gives zeros.

    Example:
        >>> embedding = paddle.nn.Embedding(2, 2)
        >>> embedding.weight.set_value(paddle.to_tensor([[0.7, 6.0], [3.0, 12.0]]))
        >>> QuantizedEmbedding(embedding, "fp4_e2m1")(paddle.to_tensor([1, 0])).tolist()
        [[3.0, 12.0], [0.5, 6.0]]
    """

    def __init__(
        self,
        embedding: nn.Embedding,
        format: str = "fp8_e4m3",
        group_size: GroupSize | None = DEFAULT_GROUP,
    ) -> None:
        super().__init__()
        op = "QuantizedEmbedding"
        group_size = resolve_group_size(op, format, group_size)
        if not isinstance(embedding, nn.Embedding):
            raise _checks.wrong_type(op, "embedding", "an nn.Embedding", embedding)
        if getattr(embedding, "_max_norm", None) is not None:
            raise ValueError(f"{op}: embedding must have no max_norm, which rewrites its weight")
        q = quantize_weight(op, "embedding.weight", embedding.weight, False, format, group_size)
        self._fill(op, q, embedding._padding_idx)
        self.training = embedding.training

    @classmethod
    def from_quantized(
        cls, q: QuantizedTensor, padding_idx: int | None = None
    ) -> QuantizedEmbedding:
        """A layer with a table that is quantized already.

        Args:
            q: `[num_embeddings, embedding_dim]`. The layer shares its tensors, if it is planar.
            padding_idx: The id that gives zeros. A negative one counts from the end.
        """
        op = "from_quantized"
        layer = cls._empty()
        layer._fill(op, as_planar(op, "q", q, 2), padding_idx)
        return layer

    @classmethod
    def _replacing(cls, layer: nn.Layer, weights: ByRole) -> QuantizedEmbedding:
        return cls.from_quantized(weights["weight"], layer._padding_idx)

    def _fill(self, op: str, q: QuantizedTensor, padding_idx: int | None) -> None:
        self._hold({"weight": q})
        shape, self.format, self.group_size = self._descriptions["weight"]
        self.num_embeddings, self.embedding_dim = shape
        if padding_idx is not None:
            count = self.num_embeddings
            padding_idx = _checks.integer(op, "padding_idx", padding_idx, -count, count - 1) % count
        self._padding_idx = padding_idx
        self.validate = True

    def _check_activations(self, op: str, activations: str | None) -> None:
        if activations is not None:
            raise ValueError(f"{op}: an embedding has no activations to round")

    def quantized_weight(self) -> QuantizedTensor:
        """The table, not copied. `QuantizedLinear.from_quantized` makes a tied layer of it."""
        return self._weights()["weight"]

    @property
    def weight(self) -> Tensor:
        """A dequantized copy, in layers that `load` or `layers="auto"` put into a model."""
        return self._float_weight("weight", False)

    @tracing.traced_forward
    def forward(self, x: Tensor) -> Tensor:
        """From ids `[...]`, int64 or int32, to `[..., embedding_dim]`."""
        return _look_up(x, self._padding_idx, self.validate, self._dtype, self._flat("weight"))

    def extra_repr(self) -> str:
        return _described(self, "num_embeddings", "embedding_dim", "format", "group_size")


def _described(layer: nn.Layer, *names: str) -> str:
    return ", ".join(f"{name}={getattr(layer, name)}" for name in names)


@tracing.traced_whole
def _look_up(x: Tensor, padding_idx: int | None, validate: bool, dtype: Any, flat: Flat) -> Tensor:
    _checks.tensor("QuantizedEmbedding", "x", x, dtypes.INDEX)
    table = unflatten(flat, dtype)
    if padding_idx is None:
        return selective_dequantize(table, x, validate=validate)
    if validate:
        selective_dequantize(table, x)
    # An id outside the table gives zeros. Paddle's CPU could not mask rows of 16-bit floats.
    ids = paddle.where(x == padding_idx, paddle.full_like(x, -1), x)
    return selective_dequantize(table, ids, validate=False)

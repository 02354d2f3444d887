"""A linear layer that stores its weight quantized."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

from .. import _checks
from .._paddle import autograd, dtypes, modes, ops, tracing
from .functions import dequantize, quantize
from .schemes import FORMATS
from .tensor import QuantizedTensor

# Saved states hold these names. Paddle loads a state by name and shape, and asks no sublayer, so
# only the name can keep out codes that have the same shape and another meaning.
_BUFFER_NAME = "weight_v1_{format}_g{group_size}_{part}"


class QuantizedLinear(nn.Layer):
    """`linear`, with its weight frozen and stored only as codes and scales.

    It dequantizes the weight to the input's dtype for each pass. In dygraph it does so again for
    the input's gradient, and keeps nothing in between.

    Args:
        linear: Its weight is quantized and its bias is shared. It is not changed.
        format: As in `quantize`.
        group_size: The input features that share a scale, or None for all.

    Example:
        >>> linear = paddle.nn.Linear(2, 1)
        >>> linear.weight.set_value(paddle.to_tensor([[0.7], [6.0]]))
        >>> QuantizedLinear(linear, "fp4_e2m1")(paddle.ones([1, 2])).tolist()
        [[6.5]]
    """

    def __init__(
        self, linear: nn.Linear, format: str = "fp8_e4m3", group_size: int | None = 128
    ) -> None:
        super().__init__()
        op = "QuantizedLinear"
        check_options(op, format, group_size)
        if not isinstance(linear, nn.Linear):
            raise _checks.wrong_type(op, "linear", "an nn.Linear", linear)
        if not modes.in_dynamic_mode():
            raise ValueError(f"{op}: linear has values only in dygraph, so make the layer there")
        _checks.tensor(op, "linear.weight", linear.weight, dtypes.UP_TO_FLOAT32)
        self.in_features, self.out_features = linear.weight.shape
        self.format = format
        self.group_size = max(int(min(group_size or self.in_features, self.in_features)), 1)
        try:
            q = quantize(linear.weight.detach().t(), format, self.group_size)
        except ValueError as error:
            raise ValueError(f"{op}: linear.weight cannot be quantized ({error})") from None
        self._weight_dtype = q.dtype
        self._codes_name, self._scales_name = (
            _BUFFER_NAME.format(format=format, group_size=self.group_size, part=part)
            for part in ("codes", "scales")
        )
        self.register_buffer(self._codes_name, q.codes)
        self.register_buffer(self._scales_name, q.scales)
        self.bias = linear.bias
        self.training = linear.training

    def quantized_weight(self) -> QuantizedTensor:
        """The weight, not copied. Its shape is `[out_features, in_features]`, unlike Linear's."""
        codes, scales = getattr(self, self._codes_name), getattr(self, self._scales_name)
        shape = [self.out_features, self.in_features]
        return QuantizedTensor(
            codes, scales, shape, self._weight_dtype, self.format, self.group_size, "planar"
        )

    @tracing.traced_forward
    def forward(self, x: Tensor) -> Tensor:
        """From `[..., in_features]` to `[..., out_features]`."""
        codes, scales = getattr(self, self._codes_name), getattr(self, self._scales_name)
        shape = [self.out_features, self.in_features]
        return _linear(x, codes, scales, self.bias, shape, self.format, self.group_size)

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "format", "group_size")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _apply(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        """`Layer.to` and `amp.decorate` come through here: move the buffers, but cast neither."""

        def keep_buffer_dtypes(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            return func(tensor, device, None if is_buffer else dtype, blocking)

        super()._apply(keep_buffer_dtypes, *args, **kwargs)


def check_options(op: str, format: str, group_size: int | None) -> None:
    _checks.one_of(op, "format", format, FORMATS)
    if group_size is not None:
        _checks.integer(op, "group_size", group_size, 1)


@tracing.traced_whole
def _linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    shape: list[int],
    format: str,
    group_size: int,
) -> Tensor:
    op = "QuantizedLinear"
    _checks.tensor(op, "x", x, dtypes.UP_TO_FLOAT32)
    if not x.shape or x.shape[-1] not in (shape[1], -1):
        raise ValueError(f"{op}: x must have shape [..., {shape[1]}], but has {list(x.shape)}")
    weight = QuantizedTensor(codes, scales, shape, x.dtype, format, group_size, "planar")
    if not modes.in_dynamic_mode():
        # The CPU predictor gets a transposed product wrong if x is in one of oneDNN's layouts, or
        # if it fuses the product with the bias. The copies prevent both.
        y = _product(ops.call("pco_copy", x)[0], weight, transpose=True)
        y = y if bias is None else ops.call("pco_copy", y)[0]
    elif modes.is_grad_enabled() and not x.stop_gradient:
        # This keeps the codes for backward, where `matmul` would keep the dequantized weight.
        y = autograd.with_gradient(
            x, lambda rows: _product(rows, weight, True), lambda grad: _input_gradient(grad, weight)
        )
    else:
        y = _product(x, weight, transpose=True)
    if bias is None:
        return y
    return y + (bias if bias.dtype == y.dtype else bias.astype(y.dtype))


def _product(x: Tensor, weight: QuantizedTensor, transpose: bool) -> Tensor:
    return paddle.matmul(x, dequantize(weight, x.dtype), transpose_y=transpose)


def _input_gradient(y_grad: Tensor, weight: QuantizedTensor) -> Tensor:
    x_grad = _product(y_grad, weight, transpose=False)
    # AMP may be on in the backward pass alone.
    return x_grad if x_grad.dtype == y_grad.dtype else x_grad.astype(y_grad.dtype)

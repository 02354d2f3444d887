"""Products with a quantized weight."""

from __future__ import annotations

from paddle import Tensor

from .. import _checks
from .._paddle import amp, autograd, dtypes, modes, ops, tracing
from .arguments import as_weight
from .tensor import Flat, QuantizedTensor, flatten


@tracing.traced_inside
def quantized_matmul(
    x: Tensor, q: QuantizedTensor, bias: Tensor | None = None, *, activations: str | None = None
) -> Tensor:
    """`x @ dequantize(q).T + bias`, straight from the codes. Differentiable in `x` and `bias`.

    Args:
        x: `[..., K]`, in float32, float16 or bfloat16.
        q: `[N, K]`, in any format.
        bias: `[N]`. It is cast to the dtype of `x`.
        activations: "fp8" rounds `x` as `quantize(x, "fp8_e4m3", 128)` does, for Hopper's FP8
            tensor cores. `q` must be in that format too. Gradients pass straight through that.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Example:
        >>> q = pco.quantize(paddle.to_tensor([[0.5, 6.0], [3.0, -12.0]]), "fp4_e2m1")
        >>> quantized_matmul(paddle.to_tensor([[2.0, 1.0]]), q).tolist()
        [[7.0, -6.0]]
    """
    op = "quantized_matmul"
    if not isinstance(q, QuantizedTensor):
        raise _checks.wrong_type(op, "q", "a QuantizedTensor", q)
    return multiply(op, x, bias, flatten(q), activations)


@tracing.traced_whole
def multiply(
    op: str, x: Tensor, bias: Tensor | None, flat: Flat, activations: str | None
) -> Tensor:
    """The same for a flattened `q`."""
    _checks.tensor(op, "x", x, dtypes.UP_TO_FLOAT32)
    fields, description = as_weight(op, "q", flat).taking(op, "q", activations)
    x_shape, shape = x.shape, flat[1]
    if len(shape) == 2 and (not x_shape or x_shape[-1] not in (shape[1], -1)):
        raise ValueError(f"{op}: x must have shape [..., {shape[1]}], but has {list(x_shape)}")
    (x,) = amp.cast_as_for_matmul([x])
    if bias is None:
        (y,) = ops.call("pco_quantized_matmul", x, fields, description)
    else:
        if _checks.tensor(op, "bias", bias, dtypes.FLOAT) != dtypes.of(x):
            bias = bias.astype(x.dtype)
        (y,) = ops.call("pco_quantized_linear", x, bias, fields, description)
    # The op keeps no shape for its backward pass. This node turns a missing gradient into zeros.
    return y if y.stop_gradient or not modes.in_dynamic_mode() else autograd.add_node(y)

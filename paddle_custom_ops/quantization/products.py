"""Products with a quantized weight."""

from __future__ import annotations

from paddle import Tensor

from .. import _checks
from .._paddle import amp, autograd, dtypes, modes, ops, tracing
from . import stored
from .tensor import QuantizedTensor


@tracing.traced_inside
def quantized_matmul(x: Tensor, q: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """`x @ dequantize(q).T + bias`, straight from the codes. Differentiable in `x` and `bias`.

    Args:
        x: `[..., K]`, in float32, float16 or bfloat16.
        q: `[N, K]`, in any format.
        bias: `[N]`. It is cast to the dtype of `x`.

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
    return multiply(op, x, bias, stored.fields_of(q))


@tracing.traced_whole
def multiply(op: str, x: Tensor, bias: Tensor | None, fields: stored.Fields) -> Tensor:
    """The same from `stored.fields_of(q)`."""
    _checks.tensor(op, "x", x, dtypes.UP_TO_FLOAT32)
    description, tensors = stored.as_operand(op, "q", *fields)
    x_shape, shape = x.shape, fields[3]
    if len(shape) == 2 and (not x_shape or x_shape[-1] not in (shape[1], -1)):
        raise ValueError(f"{op}: x must have shape [..., {shape[1]}], but has {list(x_shape)}")
    (x,) = amp.cast_as_for_matmul([x])
    if bias is None:
        (y,) = ops.call("pco_quantized_matmul", x, tensors, description)
    else:
        if _checks.tensor(op, "bias", bias, dtypes.FLOAT) != dtypes.name_of(x.dtype):
            bias = bias.astype(x.dtype)
        (y,) = ops.call("pco_quantized_linear", x, bias, tensors, description)
    # The op keeps no shape for its backward pass. This node turns a missing gradient into zeros.
    return y if y.stop_gradient or not modes.in_dynamic_mode() else autograd.add_node(y)

"""A language model's head and its loss, in one op."""

from __future__ import annotations

from paddle import Tensor

from .. import _checks
from .._paddle import amp, dtypes, ops, tracing
from ..formats.arguments import as_weight
from ..formats.tensor import Flat, QuantizedTensor, flatten

_OP = "linear_cross_entropy"


@tracing.traced_inside
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor | QuantizedTensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    transposed: bool = False,
    validate: bool = True,
) -> Tensor:
    """The cross entropy of `x @ weight.T`, without ever holding more than a chunk of those logits.

    It is differentiable in `x` and in a float `weight`, and follows `auto_cast` as `matmul` does.

    Args:
        x: `[..., hidden]`, in float32, float16 or bfloat16.
        weight: `[vocabulary, hidden]`, quantized or in the dtype of `x`. On a CPU it may have 16
            bits beside float32.
        labels: `[...]`, int64 or int32.
        ignore_index: A token with this label has a loss of 0, and takes no time.
        reduction: "mean" over the tokens that are not ignored, which is 0 if there are none. Or
            "sum", or "none" for each token's loss.
        transposed: Whether a float weight is `[hidden, vocabulary]`, as that of an `nn.Linear`.
        validate: Whether any other label outside the vocabulary raises `ValueError`, which waits
            for the device. If not, it is ignored.

    Returns:
        The loss, in float32.

    Example:
        >>> x, weight = paddle.zeros([2, 8]), paddle.ones([4, 8])
        >>> losses = linear_cross_entropy(x, weight, paddle.to_tensor([2, -100]), reduction="none")
        >>> losses.exp().round().tolist()
        [4.0, 1.0]
    """
    options = ignore_index, reduction, transposed, validate
    if isinstance(weight, QuantizedTensor):
        return _loss(x, None, flatten(weight), labels, *options)
    return _loss(x, weight, None, labels, *options)


@tracing.traced_whole
def _loss(
    x: Tensor,
    weight: Tensor | None,
    flat: Flat | None,
    labels: Tensor,
    ignore_index: int,
    reduction: str,
    transposed: bool,
    validate: bool,
) -> Tensor:
    _checks.tensor(_OP, "x", x, dtypes.UP_TO_FLOAT32)
    _checks.tensor(_OP, "labels", labels, dtypes.INDEX)
    ignore_index = _checks.integer(_OP, "ignore_index", ignore_index, -_checks.INT64_MAX)
    _checks.one_of(_OP, "reduction", reduction, ("mean", "sum", "none"))
    transposed = _checks.flag(_OP, "transposed", transposed)
    validate = _checks.flag(_OP, "validate", validate)
    if flat is None:
        _checks.tensor(_OP, "weight", weight, dtypes.UP_TO_FLOAT32)
        operands, fixed, description = _in_one_dtype(x, weight), [labels], ""
    else:
        fields, description = as_weight(_OP, "weight", flat)
        operands, fixed = amp.cast_as_for_matmul([x]), [labels, *fields]
    wanted = ops.may_need_gradients([[operand] for operand in operands])
    keeps = dtypes.of(operands[0]) != "float16"  # See csrc/transformer/loss_op.cc.
    kept = [int(keeps and ops.needs_gradient([operand])) for operand in operands]
    options = description, transposed, ignore_index, reduction, validate, wanted, kept
    loss, *gradients = ops.call("pco_linear_cross_entropy", operands, fixed, *options)
    for gradient in gradients:
        gradient.stop_gradient = True
    return loss


def _in_one_dtype(x: Tensor, weight: Tensor) -> list[Tensor]:
    x, weight = amp.cast_as_for_matmul([x, weight])
    dtype, other = dtypes.of(x), dtypes.of(weight)
    if other == dtype:
        return [x, weight]
    if dtype != "float32" or not dtypes.lacks_arithmetic(weight):
        raise TypeError(f"{_OP}: weight must be {dtype} like x, but is {other}")
    # The CPU's kernels read 16-bit matrices, but write no such gradients.
    return [x, weight.astype(dtype) if any(ops.may_need_gradients([[weight]])) else weight]

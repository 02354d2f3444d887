"""`masked_scatter` and its in-place form."""

from __future__ import annotations

from paddle import Tensor

from . import _checks
from ._paddle import dtypes, inplace, ops, tracing


def _arguments(
    op: str, x: Tensor, mask: Tensor, value: Tensor, validate: bool
) -> tuple[Tensor, Tensor, bool]:
    """All but x, as the op takes them."""
    dtype = _checks.tensor(op, "x", x, dtypes.ANY)
    _checks.tensor(op, "mask", mask, dtypes.BOOL)
    value_dtype = _checks.tensor(op, "value", value, dtypes.ANY)
    validate = _checks.flag(op, "validate", validate)
    if value_dtype != dtype:
        if dtype not in dtypes.FLOAT or value_dtype not in dtypes.FLOAT:
            expected = "a float tensor" if dtype in dtypes.FLOAT else dtype
            raise TypeError(f"{op}: value must be {expected} like x, but is {value_dtype}")
        value = value.astype(dtype)
    return value, mask, validate


@tracing.traced_whole
def masked_scatter(x: Tensor, mask: Tensor, value: Tensor, *, validate: bool = True) -> Tensor:
    """Replace the elements of `x` that `mask` selects with successive elements of `value`.

    Differentiable, twice, in `x` and `value`.

    Args:
        x: A tensor of any real or bool dtype.
        mask: A bool tensor. It and `x` broadcast against each other.
        value: A tensor of any shape. The selected positions take its elements in row-major order,
            and a surplus is ignored. It has x's dtype, or both are floats, and it is cast to x's.
        validate: Whether too short a `value` raises `ValueError`, which may wait for the device.
            If not, the positions that it does not reach keep `x`.

    Returns:
        A new tensor of the broadcast shape.

    Example:
        >>> x = paddle.to_tensor([[0, 0], [0, 0], [0, 0]])
        >>> rows = paddle.to_tensor([[True], [False], [True]])
        >>> masked_scatter(x, rows, paddle.to_tensor([1, 2, 3, 4, 5])).tolist()
        [[1, 2], [0, 0], [3, 4]]
    """
    arguments = _arguments("masked_scatter", x, mask, value, validate)
    return ops.call("pco_masked_scatter", x, *arguments)[0]


@tracing.traced_whole
def masked_scatter_(x: Tensor, mask: Tensor, value: Tensor, *, validate: bool = True) -> Tensor:
    """The in-place form of `masked_scatter`, which returns `x`.

    `mask` must broadcast to the shape of `x`. A mask over whole rows touches only the rows that it
    selects. If the call raises, `x` is as it was.

    Example:
        >>> x = paddle.to_tensor([0, 0, 0])
        >>> _ = masked_scatter_(x, paddle.to_tensor([True, False, True]), paddle.to_tensor([7, 8]))
        >>> x.tolist()
        [7, 0, 8]
    """
    op = "masked_scatter_"
    return inplace.update(op, "pco_masked_scatter", x, _arguments(op, x, mask, value, validate))

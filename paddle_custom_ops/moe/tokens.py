"""Turns a layer's input into a row for each token, and its output back into the input's shape."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from .. import _checks
from .._paddle import autograd, dtypes, modes, tracing

_OP = "MoELayer"


def size_of(x: Tensor, axis: int) -> Any:
    """An int, or a tensor if a static program has left the size open."""
    return paddle.shape(x)[axis] if x.shape[axis] < 0 else x.shape[axis]


def _is_empty(x: Tensor) -> bool:
    """Few of Paddle's kernels take an empty tensor, so one token of padding stands in for it."""
    return modes.in_dynamic_mode() and 0 in x.shape


def mask_or_stand_in(x: Tensor, mask: Tensor | None) -> Tensor | None:
    return paddle.to_tensor([False]) if _is_empty(x) else mask


def _zeros_from(x: Tensor, shape: list[int]) -> Tensor:
    """Zeros of any shape that depend on `x`, so that the backward pass goes on to the exchanges."""
    x_shape, dtype = x.shape, x.dtype
    return autograd.with_gradient(
        x, lambda _: paddle.zeros(shape, dtype), lambda _: paddle.zeros(x_shape, dtype)
    )


def _reshaped(x: Tensor, shape: list[Any], on_ranks: bool) -> Tensor:
    """On ranks, in as many nodes as `_zeros_from` takes, so that all have the same graph."""
    if on_ranks and modes.in_dynamic_mode():
        return autograd.add_node(x.reshape(shape))
    return x if len(x.shape) == len(shape) else x.reshape(shape)


@tracing.traced_whole
def as_rows(x: Tensor, on_ranks: bool) -> Tensor:
    _checks.tensor(_OP, "x", x, dtypes.FLOAT)
    if len(x.shape) == 0 or x.shape[-1] == 0:
        raise ValueError(
            f"{_OP}: x must be [..., hidden] with a positive hidden, but is {list(x.shape)}"
        )
    if _is_empty(x):
        return _zeros_from(x, [1, x.shape[-1]])
    return _reshaped(x, [-1, size_of(x, -1)], on_ranks)


@tracing.traced_whole
def shaped_like(x: Tensor, y: Tensor, on_ranks: bool) -> Tensor:
    if _is_empty(x):
        return _zeros_from(y, [*x.shape[:-1], y.shape[1]])
    leading = (size_of(x, axis) for axis in range(len(x.shape) - 1))
    return _reshaped(y, [*leading, size_of(y, 1)], on_ranks)


@tracing.traced_whole
def flat_mask(x: Tensor, mask: Tensor) -> Tensor:
    _checks.tensor(_OP, "mask", mask, dtypes.BOOL)
    if not modes.may_equal(mask.shape, x.shape[:-1]):
        raise ValueError(
            f"{_OP}: mask must have shape {list(x.shape[:-1])}, that of x without its last axis, "
            f"but has {list(mask.shape)}"
        )
    return _reshaped(mask_or_stand_in(x, mask), [-1], False)


def flat_choices(x: Tensor, experts: Tensor, k: int) -> Tensor | None:
    _checks.tensor(_OP, "experts", experts, dtypes.INDEX)
    if not modes.may_equal(experts.shape, [*x.shape[:-1], k]):
        raise ValueError(
            f"{_OP}: experts must have shape {[*x.shape[:-1], k]}, k for each token of x, "
            f"but has {list(experts.shape)}"
        )
    return None if _is_empty(x) else _reshaped(experts, [-1, k], False)


@tracing.traced_whole
def choices_like(x: Tensor, experts: Tensor) -> Tensor:
    if _is_empty(x):
        return paddle.zeros([*x.shape[:-1], experts.shape[1]], "int64")
    return shaped_like(x, experts, False)

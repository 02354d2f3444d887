"""A tensor's memory, reached without a copy and without any of Paddle's compute kernels."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core, framework


def empty(shape: Sequence[int], dtype: str, place: Any) -> Tensor:
    if core.globals()["FLAGS_check_nan_inf"]:  # It would report whatever the memory held before.
        return paddle._C_ops.full(list(shape), 0.0, getattr(paddle, dtype), place)
    return paddle._C_ops.empty(list(shape), getattr(paddle, dtype), place)


def filled(shape: Sequence[int], dtype: str, place: Any, fill: Callable[[Any], object]) -> Tensor:
    """A new tensor, whose bytes `fill` writes into a buffer on the CPU.

    If `place` is None, it goes to the current device.
    """
    place = framework._current_expected_place() if place is None else place
    if not all(shape):
        return empty(shape, dtype, place)
    tensor = empty(shape, dtype, paddle.CPUPlace())
    nbytes = math.prod(shape) * tensor.element_size()
    fill((ctypes.c_char * nbytes).from_address(tensor.data_ptr()))
    return tensor if tensor.place._equals(place) else tensor._copy_to(place, True)


def from_array(array: Any, place: Any) -> Tensor:
    """`paddle.to_tensor` for a NumPy array, without the 200 bytes that each call of that leaks."""
    data = array.tobytes()
    return filled(
        array.shape, array.dtype.name, place, lambda to: ctypes.memmove(to, data, len(to))
    )


def holds_data(tensor: Tensor) -> bool:
    """A parameter made under `LazyGuard` has a shape and a dtype, but no data."""
    return tensor._is_initialized() or 0 in tensor.shape


def place_of(tensor: Tensor) -> Any:
    """None if it has no memory."""
    return tensor.place if tensor._is_initialized() else None


def assign(tensor: Tensor, source: Tensor) -> None:
    """Into the memory that `tensor` has, which programs and CUDA graphs may hold too. If it has
    none, it takes that of `source`, where `set_value` would make a copy."""
    if not all(source.shape):
        return
    if tensor._is_initialized():
        tensor.copy_(source, True)
    else:
        tensor.get_tensor()._share_data_with(source.get_tensor())


def rows(tensor: Tensor, first: int, end: int) -> Tensor:
    """`tensor[first:end]` in the same memory, whatever Paddle's flags are. Its `_slice` leaks."""
    view = empty([1], "uint8", tensor.place)
    view.get_tensor()._share_data_with(tensor.get_tensor()._slice(first, end))
    return view


def move_row(tensor: Tensor, source: int, target: int) -> Tensor:
    """Copy one index of a CPU tensor's first axis to another, and return the tensor."""
    start, nbytes = tensor.data_ptr(), math.prod(tensor.shape[1:]) * tensor.element_size()
    ctypes.memmove(start + target * nbytes, start + source * nbytes, nbytes)
    return tensor

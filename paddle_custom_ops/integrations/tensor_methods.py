"""Puts `masked_scatter` behind Paddle's functions and tensor methods of that name."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core

from .. import scatter
from .._paddle import dtypes, library, modes, ops, tracing

__all__ = ["patch", "unpatch"]

_MAX_RANK = 8
# The dtypes that both ops take. Paddle's has no 16-bit floats on the CPU.
_CPU_DTYPES = ("float32", "float64", "int64", "int32", "bool")
_GPU_DTYPES = () if library.BUILD["backend"] == "cpu" else (*_CPU_DTYPES, "float16", "bfloat16")

# Paddle 2.6 has neither function, so there every call goes to ours.
_fallback = getattr(paddle, "masked_scatter", None)
_fallback_in_place = getattr(paddle, "masked_scatter_", None)


def _is_plain(tensor: Any) -> bool:
    """Whether it is a tensor, and is neither sparse nor distributed."""
    if isinstance(tensor, paddle.pir.Value):
        return tensor.is_dense_tensor_type() and not tensor.is_dist()
    return isinstance(tensor, modes.TENSOR_TYPES) and (
        type(tensor) in modes.SYMBOL_TYPES or tensor.is_dense()
    )


def _dtypes_for(x: Tensor) -> tuple[str, ...]:
    if modes.in_dynamic_mode():
        device = "cpu" if x.place.is_cpu_place() else "gpu" if x.place.is_gpu_place() else ""
    else:
        device = paddle.device.get_device().partition(":")[0]
    return {"cpu": _CPU_DTYPES, "gpu": _GPU_DTYPES}.get(device, ())


def _amp_may_cast() -> bool:
    """Whether `auto_cast` would change the dtype in the ops that Paddle's function is made of."""
    level = modes.TRACER._amp_level
    return level == core.AmpLevel.OD or (
        level == core.AmpLevel.O2 and not modes.TRACER._use_promote
    )


def _serves(x: Tensor, mask: Tensor, value: Tensor) -> bool:
    """Whether Paddle's function takes these arguments, and our op means the same by them."""
    tensors = (x, mask, value)
    if not all(_is_plain(t) and all(t.shape) and len(t.shape) <= _MAX_RANK for t in tensors):
        return False
    dtype, mask_dtype, value_dtype = (dtypes.name_of(t.dtype) for t in tensors)
    if dtype not in _dtypes_for(x) or (mask_dtype, value_dtype) != ("bool", dtype):
        return False
    if _amp_may_cast() or (dtype not in dtypes.FLOAT and ops.needs_gradient([x, value])):
        return False
    # The mask must not widen x. A size that is left open is -1, and Paddle's takes only one such.
    shape, mask_shape = list(x.shape), list(mask.shape)
    fits = all(m in (1, n) or -1 in (m, n) for m, n in zip(mask_shape[::-1], shape[::-1]))
    return fits and len(mask_shape) <= len(shape) and shape.count(-1) <= 1


def _check_length(x: Tensor, mask: Tensor, value: Tensor) -> None:
    """Paddle's function reads past the end of a `value` that is too short."""
    if not (modes.in_dynamic_mode() and all(map(_is_plain, (x, mask, value)))):
        return
    if all(mask.shape) and all(x.shape) and mask.dtype == paddle.bool:
        repeats = math.prod(paddle.broadcast_shape(x.shape, mask.shape)) // math.prod(mask.shape)
        selected, length = int(mask.sum()) * repeats, math.prod(value.shape)
        if selected > length:
            raise ValueError(
                f"masked_scatter: mask selects {selected} elements, but value has only {length}"
            )


def _run(x: Tensor, mask: Tensor, value: Tensor, in_place: bool) -> Tensor:
    if ops.needs_gradient([x, value]):
        mask = mask.clone()  # With Paddle's, the caller may change it before the backward pass.
    if modes.in_dynamic_mode() and ops.needs_gradient([x]):
        # Paddle's has derivatives of every order in x, and a custom op only the first two.
        placed = scatter.masked_scatter(x.detach(), mask, value)
        where = paddle.where_ if in_place else paddle.where
        return where(paddle.logical_not(mask).expand(x.shape), x, placed)
    return (scatter.masked_scatter_ if in_place else scatter.masked_scatter)(x, mask, value)


@tracing.traced_whole
def _masked_scatter(x: Tensor, mask: Tensor, value: Tensor, name: str | None = None) -> Tensor:
    if _fallback is None:
        return scatter.masked_scatter(x, mask, value)
    if _serves(x, mask, value):
        return _run(x, mask, value, in_place=False)
    _check_length(x, mask, value)
    return _fallback(x, mask, value, name)


@tracing.traced_whole
def _masked_scatter_(x: Tensor, mask: Tensor, value: Tensor, name: str | None = None) -> Tensor:
    if _fallback_in_place is None:
        return scatter.masked_scatter_(x, mask, value)
    # In a static program Paddle's updates nothing. It warns and calls the patched plain form.
    if modes.in_dynamic_mode() and _serves(x, mask, value) and x.is_contiguous():
        return _run(x, mask, value, in_place=True)
    _check_length(x, mask, value)
    return _fallback_in_place(x, mask, value, name)


_OURS = {"masked_scatter": _masked_scatter, "masked_scatter_": _masked_scatter_}
# When Paddle installs its methods again, it keeps those that a class already has.
_OWNERS = (paddle, paddle.tensor, paddle.tensor.manipulation, *modes.TENSOR_TYPES)
_undo = contextlib.ExitStack()


def patch() -> None:
    """Make Paddle's `masked_scatter` and `masked_scatter_` call our op, until `unpatch`.

    It holds for the functions and the tensor methods, in this whole process. A call that our op
    does not serve goes to Paddle's. Paddle 2.6 has none of them, and gains them. A second call
    changes nothing.
    """
    for name, function in _OURS.items():
        for owner in _OWNERS:
            if name not in vars(owner):
                _undo.callback(delattr, owner, name)
            elif vars(owner)[name] is not function:
                _undo.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, function)
        if not modes.PADDLE_3:
            from paddle.jit.sot.utils import paddle_tensor_methods  # SOT lists them only once.

            if name not in paddle_tensor_methods:
                paddle_tensor_methods.append(name)
                _undo.callback(paddle_tensor_methods.remove, name)


def unpatch() -> None:
    """Put back exactly what `patch` found. Without a `patch` before, it does nothing."""
    _undo.close()

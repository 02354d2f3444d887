"""masked_scatter, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle

import paddle_custom_ops as pco
import timer
from harness import (
    HAS_TORCH,
    Array,
    Work,
    backward_of,
    backwards_of,
    check,
    compiled,
    noise,
    to_paddle,
    to_torch,
)
from timer import Call


@functools.lru_cache(maxsize=1)
def _draws(shape: tuple[int, int]) -> Array:
    return np.random.default_rng(0).random(shape, np.float32)


def _torch_scatter(x: Any, mask: Any, value: Any) -> Any:
    return x.masked_scatter(mask, value)


def _case(
    dtype: str,
    shape: tuple[int, int],
    density: float,
    *,
    rows: bool = False,
    headline: bool = False,
    offset: int = 0,
    x_shape: tuple[int, int] | None = None,
) -> Iterator[Work]:
    name = f"{shape[0]}x{shape[1]} {dtype}, {density:.0%} of {'rows' if rows else 'elements'}"
    name += ", misaligned" * bool(offset) + (f", x {x_shape[0]}x{x_shape[1]}" if x_shape else "")
    mask = (_draws(shape)[:, :1] if rows else _draws(shape)) < density
    selected = np.broadcast_to(mask, shape)
    taken = np.flatnonzero(selected)
    grads, x = noise(shape, dtype), noise(x_shape or shape, dtype)
    value = noise(taken.shape, dtype, seed=1)
    differentiable = dtype != "u8"
    arrays = [(x, differentiable), (mask, False), (value, differentiable)]
    inputs = [to_paddle(*array, offset=offset) for array in arrays]
    grad = to_paddle(grads, offset=offset)
    expected = np.broadcast_to(x, shape).copy()
    expected.ravel()[taken] = value
    out = pco.masked_scatter(*inputs)
    check(out, expected)

    forward_peers: dict[str, Call] = {}
    backward_peers: dict[str, Call] = {}
    if HAS_TORCH:
        theirs = [to_torch(*array, offset=offset) for array in arrays]
        forward_peers = compiled(_torch_scatter, *theirs)
        if differentiable:
            backward_peers = backwards_of(forward_peers, theirs[::2], to_torch(grads))
    if headline and hasattr(paddle, "masked_scatter"):
        forward_peers["paddle"] = partial(paddle.masked_scatter, *inputs)
        backward_peers["paddle"] = backward_of(forward_peers["paddle"](), inputs[::2], grad)

    # Memory is read in sectors of 32 bytes, and x is not needed where all of one is selected.
    per_sector = 32 // x.itemsize
    sectors = selected.ravel()[: x.size // per_sector * per_sector].reshape(-1, per_sector)
    unread = 0 if x_shape else 32 * int(sectors.all(axis=1).sum())
    moved = mask.size + value.nbytes + x.nbytes + grads.nbytes
    forward = partial(pco.masked_scatter, *inputs, validate=False)
    yield Work(f"forward {name}", moved - unread, [forward], forward_peers)
    if headline:
        validated = partial(pco.masked_scatter, *inputs)
        yield Work(f"forward {name}, validate", moved - unread, [validated], waits=True)
    if differentiable:
        backward = backward_of(out, inputs[::2], grad)
        x_grad, value_grad = backward()
        check(value_grad, grads.ravel()[taken])
        if not x_shape:  # A sum's last bits depend on its order, so the tests check those.
            kept = grads.copy()
            kept.ravel()[taken] = 0
            check(x_grad, kept)
        yield Work(f"backward {name}", moved, [backward], backward_peers)
    if rows and not x_shape:
        target, given = to_paddle(x, offset=offset), inputs[2].detach()
        in_place = partial(pco.masked_scatter_, target, inputs[1], given, validate=False)
        check(in_place(), expected)
        peers: dict[str, Call] = {}
        if HAS_TORCH:
            peers["torch"] = partial(to_torch(x).masked_scatter_, theirs[1], theirs[2].detach())
        yield Work(f"in place {name}", mask.size + 2 * value.nbytes, [in_place], peers)


def works() -> Iterator[Work]:
    shape = (16384, 4096) if timer.on_gpu() else (2048, 4096)
    for dtype in ("bf16", "f32") if timer.on_gpu() else ("f32",):
        yield from _case(dtype, shape, 0.5, headline=True)
        yield from _case(dtype, shape, 0.25, rows=True, headline=True)
    for density in (0, 0.01, 0.99, 1):
        yield from _case("bf16", shape, density)
    for dtype in ("u8", "f64"):
        yield from _case(dtype, shape, 0.5)
    yield from _case("bf16", shape, 0.5, offset=1)
    yield from _case("bf16", shape, 0.25, rows=True, offset=1)
    for x_shape in ((1, shape[1]), (shape[0], 1)):
        yield from _case("bf16", shape, 0.5, x_shape=x_shape)
    yield from _case("bf16", shape, 0.25, rows=True, x_shape=(1, shape[1]))
    odd = (shape[0] - 1, shape[1] - 1)
    yield from _case("bf16", odd, 0.5)
    yield from _case("bf16", odd, 0.25, rows=True)
    yield from _case("bf16", odd, 0.5, x_shape=(1, odd[1]))

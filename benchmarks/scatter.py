"""masked_scatter, forward and backward."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import paddle

import paddle_custom_ops as pco
from harness import HAS_TORCH, Work, backward_of, check, noise, to_paddle, to_torch
from timer import Call, on_gpu


def _case(
    dtype: str, shape: tuple[int, int], rows: bool, density: float, headline: bool
) -> Iterator[Work]:
    name = f"{shape[0]}x{shape[1]} {dtype}, {density:.0%} of {'rows' if rows else 'elements'}"
    mask = np.random.default_rng(0).random((shape[0], 1) if rows else shape, np.float32) < density
    selected = np.broadcast_to(mask, shape)
    x, value = noise(shape, dtype), noise((int(selected.sum()),), dtype, seed=1)
    differentiable = dtype != "u8"
    inputs = [to_paddle(x, differentiable), to_paddle(mask), to_paddle(value, differentiable)]
    grad = to_paddle(x)
    expected = x.copy()
    expected[selected] = value
    out = pco.masked_scatter(*inputs)
    check(out, expected)

    forward_peers: dict[str, Call] = {}
    backward_peers: dict[str, Call] = {}
    if HAS_TORCH:
        import torch

        theirs = [to_torch(x, differentiable), to_torch(mask), to_torch(value, differentiable)]
        forward_peers["torch"] = partial(torch.masked_scatter, *theirs)
        backward_peers["torch"] = partial(
            torch.autograd.grad, forward_peers["torch"](), theirs[::2], to_torch(x), True
        )
    if headline and hasattr(paddle, "masked_scatter"):
        forward_peers["paddle"] = partial(paddle.masked_scatter, *inputs)
        backward_peers["paddle"] = backward_of(forward_peers["paddle"](), inputs[::2], grad)

    # Memory is read in sectors of 32 bytes, and x is not needed where all of one is selected.
    per_sector = 32 // x.itemsize
    sectors = selected.ravel()[: x.size // per_sector * per_sector].reshape(-1, per_sector)
    moved = mask.size + value.nbytes + 2 * x.nbytes - 32 * int(sectors.all(axis=1).sum())
    forward = partial(pco.masked_scatter, *inputs, validate=False)
    yield Work(f"forward {name}", moved, [forward], forward_peers)
    if headline:
        validated = partial(pco.masked_scatter, *inputs)
        yield Work(f"forward {name}, validate", moved, [validated], waits=True)
    if differentiable:
        backward = backward_of(out, inputs[::2], grad)
        x_grad, value_grad = backward()
        check(x_grad, np.where(selected, np.zeros((), x.dtype), x))
        check(value_grad, x[selected])
        moved = mask.size + 2 * x.nbytes + value.nbytes
        yield Work(f"backward {name}", moved, [backward], backward_peers)
    if rows and headline:
        target = to_paddle(x)
        in_place = partial(
            pco.masked_scatter_, target, inputs[1], inputs[2].detach(), validate=False
        )
        check(in_place(), expected)
        yield Work(f"in place {name}", mask.size + 2 * value.nbytes, [in_place])


def works() -> Iterator[Work]:
    shape = (16384, 4096) if on_gpu() else (2048, 4096)
    for dtype in ("bf16", "f32") if on_gpu() else ("f32",):
        yield from _case(dtype, shape, False, 0.5, True)
        yield from _case(dtype, shape, True, 0.25, True)
    for density in (0.01, 0.99):
        yield from _case("bf16", shape, False, density, False)
    for dtype in ("u8", "f64"):
        yield from _case(dtype, shape, False, 0.5, False)
    odd = (shape[0] - 1, shape[1] - 1)
    yield from _case("bf16", odd, False, 0.5, False)
    yield from _case("bf16", odd, True, 0.25, False)

"""rms_norm and rope."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor

import paddle_custom_ops as pco
from harness import HAS_TORCH, Array, Work, backward_of, compiled, noise, to_paddle, to_torch
from timer import on_gpu

_EPSILON = 1e-6


def _check_close(actual: Tensor, expected: Array, like: Array) -> None:
    found = actual.numpy().view(like.dtype).astype(np.float32)
    if not np.allclose(found, expected, 2**-6, 2**-6):
        raise SystemExit("a result is wrong, so its time would mean nothing")


def _torch_norm(x: Any, residual: Any, weight: Any) -> Any:
    import torch

    total = x + residual
    return torch.nn.functional.rms_norm(total, weight.shape, weight, _EPSILON), total


def _norm(n_row: int, width: int, dtype: str) -> Iterator[Work]:
    arrays = [noise((n_row, width), dtype, 0), noise((n_row, width), dtype, 1)]
    arrays.append(noise((width,), dtype, 2))
    x, residual, weight = map(to_paddle, arrays)
    call = partial(pco.rms_norm, x, weight, _EPSILON, residual=residual)
    total = arrays[0][0].astype(np.float32) + arrays[1][0].astype(np.float32)
    expected = total / np.sqrt((total**2).mean() + _EPSILON) * arrays[2].astype(np.float32)
    _check_close(call()[0][0], expected, arrays[0])
    peers = compiled(_torch_norm, *map(to_torch, arrays)) if HAS_TORCH else {}
    name = f"rms_norm {n_row}x{width} {dtype}, residual"
    yield Work(name, 4 * arrays[0].nbytes, [call], peers)

    # It reads the sum and one gradient, and writes those of x and of the residual.
    inputs = [to_paddle(array, grad=True) for array in arrays]
    out = pco.rms_norm(inputs[0], inputs[2], _EPSILON, residual=inputs[1])[0]
    yield Work(f"{name}, backward", 4 * arrays[0].nbytes, [backward_of(out, inputs, x)])


def _torch_rope(x: Any, positions: Any, frequencies: Any) -> Any:
    import torch

    angles = positions[..., None, None].float() * frequencies
    cos, sin, (a, b) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def _rope(n_token: int, n_head: int, dtype: str, size: int = 128) -> Work:
    frequencies = (1e6 ** -np.linspace(0, 1, size // 2, endpoint=False)).astype(np.float32)
    arrays = [noise((1, n_token, n_head, size), dtype), np.arange(n_token)[None] + 1, frequencies]
    call = partial(pco.rope, *map(to_paddle, arrays))
    a, b = np.split(arrays[0][0, 0].astype(np.float32), 2, -1)
    turned = (a + 1j * b) * np.exp(1j * frequencies)
    _check_close(call()[0, 0], np.concatenate([turned.real, turned.imag], -1), arrays[0])
    peers = compiled(_torch_rope, *map(to_torch, arrays)) if HAS_TORCH else {}
    return Work(f"rope {n_token}x{n_head}x{size} {dtype}", 2 * arrays[0].nbytes, [call], peers)


def works() -> Iterator[Work]:
    n_token = 16384 if on_gpu() else 2048
    for dtype in ["bf16"] if on_gpu() else ["f32", "bf16"]:
        for width in (2048, 7168):
            yield from _norm(n_token, width, dtype)
        yield _rope(n_token, 32, dtype)

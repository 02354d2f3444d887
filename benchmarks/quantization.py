"""quantize, dequantize and selective_dequantize."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from paddle import Tensor

import paddle_custom_ops as pco
from harness import HAS_TORCH, Array, Work, check, compiled, noise, to_paddle, to_torch
from paddle_custom_ops.formats.schemes import SCHEMES, GroupSize
from timer import Call, on_gpu

_ML_DTYPES: dict[str, Any] = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
}


_LARGEST = {ml_dtypes.float8_e4m3fn: 448, ml_dtypes.float4_e2m1fn: 6}


def _numpy_quantize(x: Array, dtype: Any, group_size: int) -> tuple[Array, Array]:
    """It leaves 4-bit codes unpacked."""
    groups = x.reshape(-1, group_size).astype(np.float32, copy=False)
    amax, largest = (
        np.abs(groups).max(axis=1, keepdims=True),
        np.float32(_LARGEST[dtype]),
    )
    return (groups * (largest / amax)).astype(dtype), amax / largest


def _torch_quantize(x: Any, group_size: int) -> Any:
    import torch

    groups = x.view(-1, group_size).float()
    amax = groups.abs().amax(1, keepdim=True)
    return (groups * (448 / amax)).clamp(-448, 448).to(torch.float8_e4m3fn), amax / 448


def _torch_dequantize(codes: Any, scales: Any, dtype: Any) -> Any:
    return (codes.float() * scales).to(dtype)


def _case(
    x: Tensor, array: Array, name: str, format: str, group_size: int, **options: Any
) -> Iterator[Work]:
    divides = array.shape[1] % group_size == 0
    quantize = partial(pco.quantize, x, format, group_size, validate=False, **options)
    q = quantize()
    dequantize = partial(pco.dequantize, q)
    # The first rows, against ml_dtypes where it has the format, and otherwise against the CPU.
    head = array[:16]
    if format in _ML_DTYPES and divides and "seed" not in options:
        codes, scales = _numpy_quantize(head, _ML_DTYPES[format], group_size)
        expected = (codes.astype(np.float32) * scales).astype(array.dtype)
    else:
        expected = pco.dequantize(
            pco.quantize(to_paddle(head).cpu(), format, group_size, **options)
        ).numpy()
    check(dequantize()[:16], expected)

    peers: dict[str, Call] = {}
    reading_peers: dict[str, Call] = {} if on_gpu() else {"clone": x.clone}
    if format == "fp8_e4m3" and divides and not options and HAS_TORCH:
        theirs = to_torch(array, offset=x.data_ptr() % 16 // array.itemsize)
        peers = compiled(_torch_quantize, theirs, group_size)
        reading_peers |= compiled(_torch_dequantize, *peers["torch"](), theirs.dtype)
    if format in _ML_DTYPES and divides and not options and not on_gpu():
        peers["numpy"] = partial(_numpy_quantize, array, _ML_DTYPES[format], group_size)
    variant = ", stochastic" if "seed" in options else ", packed" if options else ""
    name, moved = f"{name} {format}/{group_size}{variant}", array.nbytes + q.nbytes
    yield Work(f"quantize {name}", moved, [quantize], peers)
    if name.endswith("x4096 bf16 fp8_e4m3/128"):
        yield Work(
            f"quantize {name}, validate", moved, [partial(quantize, validate=True)], waits=True
        )
    if "seed" not in options:
        yield Work(f"dequantize {name}", moved, [dequantize], reading_peers)


def _scheme(x: Tensor, array: Array, name: str, format: str, size: GroupSize) -> Iterator[Work]:
    """For scales of one byte and for 2-D blocks. An outer scale takes a second pass over x."""
    quantize = partial(pco.quantize, x, format, size, validate=False)
    q = quantize()
    check(pco.dequantize(q), pco.dequantize(pco.quantize(x.cpu(), format, size)).numpy())
    name = f"{name} {format}/{'x'.join(map(str, np.atleast_1d(size)))}"
    moved = array.nbytes + q.nbytes
    if "outer_scales" in SCHEMES[format].fields:
        yield Work(f"quantize {name}, x read twice", moved + array.nbytes, [quantize])
    else:
        yield Work(f"quantize {name}", moved, [quantize])
    peers: dict[str, Call] = {} if on_gpu() else {"clone": x.clone}
    yield Work(f"dequantize {name}", moved, [partial(pco.dequantize, q)], peers)


def _schemes(n_row: int) -> Iterator[Work]:
    sizes: dict[str, GroupSize] = {f: s.group_size for f, s in SCHEMES.items() if s.group_size}
    sizes["fp8_e4m3"] = (128, 128)
    inputs: list[tuple[tuple[int, ...], str]] = [((n_row, 4096), "f32")]
    if on_gpu():
        inputs += [((n_row, 4096), "bf16"), ((8, 2880, 2880), "bf16")]
    for shape, dtype in inputs:
        array = noise(shape, dtype)
        x, name = to_paddle(array), f"{'x'.join(map(str, shape))} {dtype}"
        for format, size in sizes.items():
            yield from _scheme(x, array, name, format, size)


def _selective(x: Tensor, name: str) -> Iterator[Work]:
    """The rows as 64 experts. Each call takes others, so that none stays in the cache."""
    q = pco.quantize(x.reshape([64, -1, x.shape[1]]))
    whole = pco.dequantize(q).numpy()
    order = np.random.default_rng(0).permutation(64)
    for count in (64, 16, 4):
        picks = order.reshape(-1, count)
        calls = [partial(pco.selective_dequantize, q, to_paddle(p), validate=False) for p in picks]
        check(calls[0](), whole[picks[0]])
        yield Work(
            f"selective {name} fp8_e4m3/128, {count} of 64",
            (whole.nbytes + q.nbytes) * count / 64,
            calls,
        )


def works() -> Iterator[Work]:
    n_row, dtype = (16384, "bf16") if on_gpu() else (2048, "f32")
    array, name = noise((n_row, 4096), dtype), f"{n_row}x4096 {dtype}"
    x = to_paddle(array)
    case = partial(_case, x, array, name)
    for group_size in (128, 512) if on_gpu() else (128,):
        for format, scheme in SCHEMES.items():
            if scheme.group_size is None:
                yield from case(format, group_size)
    yield from _schemes(n_row)
    for format in ("fp8_e4m3", "fp4_e2m1"):
        yield from case(format, 32)
        yield from case(format, 4096)
        yield from case(format, 128, layout="packed")
        yield from case(format, 128, stochastic_rounding=True, seed=0)
    yield from _selective(x, name)
    yield from _case(to_paddle(array, offset=1), array, f"{name}, misaligned,", "fp8_e4m3", 128)
    widths = [(896, 896), (2880, 128), (7168, 7168), (4095, 128), (67, 67)]
    if on_gpu():
        widths += [(5120, 5120), (513, 513), (33, 33)]
    for width, group_size in widths:
        array = noise((n_row * 4096 // width, width), dtype)
        name = f"{len(array)}x{width} {dtype}"
        for format in ("fp8_e4m3", "fp4_e2m1"):
            yield from _case(to_paddle(array), array, name, format, group_size)

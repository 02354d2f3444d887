"""sampling_scaling_penalties and apply_token_penalties."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle

import paddle_custom_ops as pco
from harness import HAS_TORCH, Array, Work, check, compiled, noise, to_paddle, to_torch
from timer import Call, on_gpu

_VOCABULARY = 151_936
_SECTOR_BYTES = 32


def _scaled(logits: Array, penalties: Any) -> Array:
    wide = logits.astype(np.float32)
    return np.where(wide > 0, wide / np.float32(penalties), wide * np.float32(penalties))


def _torch_dense(logits: Any, penalties: Any) -> Any:
    return (logits / penalties).where(logits > 0, logits * penalties)


def _dense(
    n_row: int, dtype: str, vocabulary: int = _VOCABULARY, offset: int = 0
) -> Iterator[Work]:
    array = noise((n_row, vocabulary), dtype)
    every = np.resize(np.linspace(1, 2, 1009).astype(array.dtype), array.shape)
    logits = to_paddle(array, offset=offset)
    for kind, values in [("tensor", every), ("by row", every[:, :1].copy()), ("number", None)]:
        given = 1.5 if values is None else to_paddle(values)
        call = partial(pco.sampling_scaling_penalties, logits, given, validate=False)
        check(
            call()[:2],
            _scaled(array[:2], 1.5 if values is None else values[:2]).astype(array.dtype),
        )
        peers: dict[str, Call] = {}
        if HAS_TORCH:
            theirs = 1.5 if values is None else to_torch(values)
            peers = compiled(_torch_dense, to_torch(array, offset=offset), theirs)
        if values is every and not on_gpu():
            peers["paddle.where"] = partial(
                lambda x, p: paddle.where(x > 0, x / p, x * p), logits, given
            )
        name = f"dense {n_row}x{vocabulary} {dtype}, {kind}" + ", misaligned" * offset
        moved = 2 * array.nbytes + (0 if values is None else values.nbytes)
        yield Work(name, moved, [call], peers)
        if values is every and not offset:
            yield Work(f"{name}, validate", moved, [partial(call, validate=True)], waits=True)


def _sparse(n_row: int, length: int, dtype: str, frequency: float, cached: bool = False) -> Work:
    array = noise((n_row, _VOCABULARY), dtype)
    sets = np.random.default_rng(0).integers(
        0, _VOCABULARY, (8 if length < 2000 and not cached else 1, n_row, length)
    )
    # Each call has its own logits, so that those of one are not still in the cache for the next.
    calls = [
        partial(
            pco.apply_token_penalties_,
            to_paddle(array),
            to_paddle(ids),
            repetition=1.01,
            frequency=frequency,
            validate=False,
        )
        for ids in sets
    ]
    counts = np.bincount(sets[0, 0], minlength=_VOCABULARY).astype(np.float32)
    expected = np.where(
        counts > 0, _scaled(array[0], 1.01) - np.float32(frequency) * counts, array[0]
    )
    check(calls[0]()[0], expected.astype(array.dtype))
    peers: dict[str, Call] = {}
    if not on_gpu() and not frequency and importlib.util.find_spec("paddlenlp"):
        stock = importlib.import_module("paddlenlp.generation").RepetitionPenaltyLogitsProcessor
        peers["paddlenlp"] = partial(stock(1.01), to_paddle(sets[0]), to_paddle(array))
    sectors = n_row * len(np.unique(sets[0, 0] * array.itemsize // _SECTOR_BYTES))
    name = f"sparse {n_row}x{_VOCABULARY} {dtype}, history {length}" + ", frequency" * bool(
        frequency
    )
    name += ", cached" * cached
    return Work(name, sets[0].nbytes + 2 * _SECTOR_BYTES * sectors, calls, peers)


def works() -> Iterator[Work]:
    yield from _dense(*((1024, "bf16") if on_gpu() else (64, "f32")))
    yield from _dense(*((1023, "bf16") if on_gpu() else (63, "f32")), 50_257, offset=1)
    n_row, dtype = (256, "bf16") if on_gpu() else (64, "f32")
    yield _sparse(n_row, 1024, dtype, 0, cached=True)
    for rows, length in [(n_row, 1024), (n_row, 32768), (1, 1024), (1, 32768)]:
        for frequency in (0, 0.01):
            yield _sparse(rows, length, dtype, frequency)

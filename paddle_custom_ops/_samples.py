"""For `python -m paddle_custom_ops`: a call of each op on the current device, and its result."""

from __future__ import annotations

from functools import partial
from typing import Callable

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor, to_tensor

import paddle_custom_ops as pco

Call = tuple[Callable[[], Tensor], ArrayLike]
Sample = Callable[[], Call]


def _scatter(scatter: Callable[..., Tensor]) -> Call:
    random = np.random.default_rng(0)
    x, value = random.standard_normal((2, 256, 1024), np.float32)
    mask = random.random(x.shape) < 0.5
    inputs = [to_tensor(array) for array in (x, mask, value)]
    expected = x.copy()
    expected[mask] = value.ravel()[: mask.sum()]
    return lambda: scatter(*inputs), expected


def _scatter_gradient() -> Call:
    random = np.random.default_rng(0)
    grad = random.standard_normal((256, 1024), np.float32)
    mask = random.random(grad.shape) < 0.5
    value, seed = to_tensor(grad[mask], stop_gradient=False), to_tensor(grad)
    out = pco.masked_scatter(seed, to_tensor(mask), value)
    return lambda: paddle.grad(out, value, seed, retain_graph=True)[0], grad[mask]


def _limit() -> Call:
    asked = np.random.default_rng(0).integers(0, 100, (64, 64))
    inputs = to_tensor(asked), to_tensor(np.full(64, 3000))
    expected = np.diff(np.minimum(asked.cumsum(0), 3000), axis=0, prepend=0)
    return lambda: pco.limit_by_capacity(*inputs, 64), expected


def _prune() -> Call:
    ids = np.random.default_rng(0).integers(0, 16, 65536)
    inputs = to_tensor(ids), to_tensor(np.full(16, 4000))
    arrival = np.cumsum(ids[:, None] == np.arange(16), 0)[np.arange(ids.size), ids]
    return lambda: pco.prune_gate_by_capacity(*inputs, 16, 1), np.where(arrival <= 4000, ids, -1)


def _moe() -> Call:
    """With tied logits every token halves itself between experts 0 and 1, until they are full."""
    x = np.random.default_rng(0).standard_normal((1024, 256), np.float32)
    tokens, logits = to_tensor(x), to_tensor(np.zeros((1024, 16), np.float32))

    def run() -> Tensor:
        routing = pco.moe.route(logits, 2, capacity=100)
        return pco.moe.combine(pco.moe.dispatch(tokens, routing), routing)

    return run, np.where(np.arange(1024)[:, None] < 100, x, 0)


def _indices(op: str) -> Call:
    random = np.random.default_rng(0)
    ids, weights, draws = (
        random.integers(0, 16, (4096, 2)),
        random.random((4096, 2)),
        random.random(4096),
    )
    counts = np.bincount(ids.ravel())
    kept = np.where((2 * weights < draws[:, None]) & [False, True], -1, ids)
    arguments, expected = {
        "number_count": ([16], counts),
        "assign_pos": ([to_tensor(counts.cumsum())], np.argsort(ids, axis=None, kind="stable")),
        "random_routing": ([to_tensor(weights), to_tensor(draws)], kept),
    }[op]
    return partial(getattr(pco, op), to_tensor(ids), *arguments), expected


def _quantization(selective: bool) -> Call:
    """Numbers that fp4 holds exactly, times a power of two for each row."""
    random = np.random.default_rng(0)
    x = random.choice([0, 0.5, -1, 1.5, 2, -3, 4], (256, 1024)).astype(np.float32)
    x[:, ::128] = 6
    x *= 2.0 ** random.integers(-9, 9, (256, 1))
    original, rows = to_tensor(x), random.integers(0, 256, 32)
    if selective:
        q = pco.quantize(original, "fp4_e2m1", layout="packed")
        return partial(pco.selective_dequantize, q, to_tensor(rows)), x[rows]
    return lambda: pco.dequantize(pco.quantize(original, "fp4_e2m1")), x


def _penalties(sparse: bool) -> Call:
    logits = np.random.default_rng(0).standard_normal((8, 32768), np.float32)
    scaled = np.where(logits > 0, logits / 2, logits * 2)
    if not sparse:
        return partial(pco.sampling_scaling_penalties, to_tensor(logits), 2), scaled
    history = to_tensor(np.arange(8 * 500).reshape(8, 500) % 100)
    expected = np.where(np.arange(32768) < 100, scaled - 5, logits)
    return partial(
        pco.apply_token_penalties, to_tensor(logits), history, repetition=2, frequency=1
    ), expected


SAMPLES: dict[str, Sample] = {
    "masked_scatter": lambda: _scatter(pco.masked_scatter),
    "masked_scatter_": lambda: _scatter(pco.masked_scatter_),
    "masked_scatter's gradient": _scatter_gradient,
    "limit_by_capacity": _limit,
    "prune_gate_by_capacity": _prune,
    **{op: partial(_indices, op) for op in ("number_count", "assign_pos", "random_routing")},
    "route, dispatch and combine": _moe,
    "quantize and dequantize": partial(_quantization, False),
    "selective_dequantize": partial(_quantization, True),
    "sampling_scaling_penalties": partial(_penalties, False),
    "apply_token_penalties": partial(_penalties, True),
}

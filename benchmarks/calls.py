"""One call of each op for any number of tokens: for the decode rows, and for scaling.py."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import paddle_custom_ops as pco
from harness import backward_of, noise, to_paddle
from paddle_custom_ops import moe
from timer import Call, on_gpu

HIDDEN, N_EXPERT, K, VOCABULARY, HISTORY = 4096, 64, 2, 151_936, 1024


def _dtype() -> str:
    return "bf16" if on_gpu() else "f32"


def _scatter(n: int) -> Iterator[tuple[str, Call]]:
    x = to_paddle(noise((n, HIDDEN), _dtype()), grad=True)
    mask = to_paddle(np.resize(noise((99_991,), "f32") > 0, (n, HIDDEN)))
    value = to_paddle(noise((n * HIDDEN * 3 // 5,), _dtype()), grad=True)
    forward = partial(pco.masked_scatter, x, mask, value, validate=False)
    yield "masked_scatter", forward
    yield "masked_scatter backward", backward_of(forward(), [x, value], x.detach())


def _routing(n: int) -> Iterator[tuple[str, Call]]:
    logits = to_paddle(noise((n, N_EXPERT), "f32"))
    routing = moe.route(logits, K)
    x = to_paddle(noise((n, HIDDEN), _dtype()))
    ids, counts = routing.experts, routing.counts
    ends, draws = to_paddle(counts.numpy().cumsum()), to_paddle(noise((n,), "f32"))
    asked = to_paddle(np.full((max(n // 32, 1), N_EXPERT), 3))
    yield "route", partial(moe.route, logits, K)
    yield "assign", partial(moe.assign, ids, routing.weights, N_EXPERT, validate=False)
    yield "dispatch", partial(moe.dispatch, x, routing)
    yield "combine", partial(moe.combine, moe.dispatch(x, routing), routing)
    yield "number_count", partial(pco.number_count, ids, N_EXPERT, validate=False)
    yield "assign_pos", partial(pco.assign_pos, ids, ends)
    yield "random_routing", partial(pco.random_routing, ids, routing.weights, draws)
    yield "limit_by_capacity", partial(pco.limit_by_capacity, asked, counts, asked.shape[0])
    prune = partial(pco.prune_gate_by_capacity, ids, counts, N_EXPERT, 1, validate=False)
    yield "prune_gate_by_capacity", prune


def _experts(n: int) -> Iterator[tuple[str, Call]]:
    hidden, width = (2048, 768) if on_gpu() else (256, 128)
    routing = moe.route(to_paddle(noise((n, N_EXPERT), "f32")), K)
    x = to_paddle(noise((n, hidden), _dtype()), grad=True)
    shapes = [(N_EXPERT, hidden, 2 * width), (N_EXPERT, width, hidden)]
    weights = [to_paddle(noise(shape, _dtype(), scale=0.03), grad=True) for shape in shapes]
    forward = partial(moe.fused_experts, x, routing, *weights)
    yield "fused_experts", forward
    yield "fused_experts backward", backward_of(forward(), [x, *weights], x.detach())


def _quantization(n: int) -> Iterator[tuple[str, Call]]:
    quantize = partial(pco.quantize, to_paddle(noise((n, HIDDEN), _dtype())), validate=False)
    q, rows = quantize(), to_paddle(np.arange(0, n, 2))
    yield "quantize", quantize
    yield "dequantize", partial(pco.dequantize, q)
    yield "selective_dequantize", partial(pco.selective_dequantize, q, rows, validate=False)


def _penalties(n: int) -> Iterator[tuple[str, Call]]:
    n_row = max(n // 64, min(n, 32))
    array = noise((n_row, VOCABULARY), _dtype())
    history = to_paddle(np.random.default_rng(0).integers(0, VOCABULARY, (n_row, HISTORY)))
    # In turn, since the few logits that the sparse op touches would stay in the cache.
    logits = itertools.cycle([to_paddle(array) for _ in range(10)])
    yield "sampling_scaling_penalties", partial(pco.sampling_scaling_penalties, next(logits), 1.5)
    sparse = partial(pco.apply_token_penalties_, presence=0.01, validate=False)
    yield "apply_token_penalties_", lambda: sparse(next(logits), history)


FAMILIES: list[Callable[[int], Iterator[tuple[str, Call]]]] = [
    _scatter,
    _routing,
    _quantization,
    _penalties,
]
# Few tokens cost these their weights' read and not their launches, so experts.py has those rows.
SCALING_FAMILIES = [*FAMILIES, _experts]

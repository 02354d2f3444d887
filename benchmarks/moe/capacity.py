"""limit_by_capacity and prune_gate_by_capacity."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import paddle_custom_ops as pco
from harness import HAS_TORCH, Work, check, compiled, to_paddle, to_torch
from timer import on_gpu

# So many int64 ids and their results are more than the caches hold.
_UNCACHED_TOKENS = 2**23


def _torch_prune(ids: Any, budgets: Any, places: Any) -> Any:
    """torch has no such op. This is the usual deterministic form: rank by a stable sort."""
    import torch

    experts, order = ids.sort(stable=True)
    stays = places - torch.searchsorted(experts, experts) < budgets[experts]
    return torch.empty_like(order).scatter_(0, order, torch.where(stays, experts, -1))


def _torch_limit(asked: Any, capacity: Any) -> Any:
    return (capacity - asked.cumsum(0) + asked).clamp(min=0).minimum(asked)


def _prune(n_token: int, n_expert: int, crowded: bool = False) -> Iterator[Work]:
    n_set = np.clip(_UNCACHED_TOKENS // n_token, 1, 8)
    sets = np.random.default_rng(0).integers(0, 1 if crowded else n_expert, (n_set, n_token))
    budgets = np.full(n_expert, max(n_token // n_expert * 3 // 4, 1))
    calls = [
        partial(
            pco.prune_gate_by_capacity,
            to_paddle(ids),
            to_paddle(budgets),
            n_expert,
            1,
            validate=False,
        )
        for ids in sets
    ]
    order = np.argsort(sets[0], kind="stable")
    expected = sets[0].copy()
    ranks = np.arange(n_token) - np.searchsorted(sets[0][order], sets[0][order])
    expected[order[ranks >= budgets[0]]] = -1
    check(calls[0](), expected)
    name, moved = (
        f"prune {n_token} tokens, {n_expert} experts" + ", one expert" * crowded,
        2 * expected.nbytes + budgets.nbytes,
    )
    theirs = (sets[0], budgets, np.arange(n_token))
    yield Work(
        name, moved, calls, compiled(_torch_prune, *map(to_torch, theirs)) if HAS_TORCH else {}
    )
    if (n_token, n_expert, crowded) == (2**20, 64, False):
        yield Work(f"{name}, validate", moved, [partial(calls[0], validate=True)], waits=True)


def _limit(n_worker: int, n_expert: int) -> Work:
    asked = np.random.default_rng(0).integers(0, 100, (n_worker, n_expert))
    capacity = np.full(n_expert, 40 * n_worker)
    call = partial(pco.limit_by_capacity, to_paddle(asked), to_paddle(capacity), n_worker)
    check(call(), np.diff(np.minimum(asked.cumsum(0), capacity), axis=0, prepend=0))
    # torch 2.11 fails to compile a long scan that it has fused with the rest.
    theirs = map(to_torch, (asked, capacity))
    peers = compiled(_torch_limit, *theirs, max_fusion_size=1) if HAS_TORCH else {}
    name = f"limit {n_worker} workers, {n_expert} experts"
    return Work(name, 2 * asked.nbytes + capacity.nbytes, [call], peers)


def works() -> Iterator[Work]:
    for n_token, n_expert in [(2**20, 64), (2**20, 2), (2**20, 1024), (2**20, 65536), (256, 64)]:
        yield from _prune(n_token, n_expert)
    yield from _prune(2**20, 64, crowded=True)
    if on_gpu():
        yield from _prune(2**20, 8192)
        yield from _prune(2**24, 64)
        yield from _prune(2**24, 64, crowded=True)
        yield from _prune(2**24, 256)
        yield from _prune(2**24, 1024)
    for n_worker, n_expert in [(1, 64), (1, 65536), (8192, 64), (8192, 1024)]:
        yield _limit(n_worker, n_expert)

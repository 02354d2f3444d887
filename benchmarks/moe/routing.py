"""route, gate_loss, dispatch and combine, and their gradients."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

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
from paddle_custom_ops import moe
from timer import Call, on_gpu


def _logits(n_token: int, n_expert: int, seed: int = 0, crowded: bool = False) -> Array:
    """If crowded, every token prefers expert 0."""
    logits = np.random.default_rng(seed).standard_normal((n_token, n_expert), np.float32)
    logits[:, 0] += 100 * crowded
    return logits


def _torch_route(logits: Any, k: int, capacity: int) -> Any:
    import torch

    weights, experts = logits.softmax(1).topk(k)
    ordered, order = experts.flatten().sort(stable=True)
    ranks = torch.arange(order.numel(), device=order.device) - torch.searchsorted(ordered, ordered)
    slots = torch.empty_like(order).scatter_(0, order, ranks).view_as(experts)
    return experts, slots, weights / weights.sum(1, keepdim=True) * (slots < capacity)


def _route(
    n_token: int, n_expert: int, k: int, priority: str = "token", crowded: bool = False
) -> Work:
    capacity = moe.expert_capacity(n_token, n_expert, k, 1.25)
    sets = [_logits(n_token, n_expert, seed, crowded) for seed in range(16)]
    calls = [
        partial(moe.route, to_paddle(logits), k, capacity, priority=priority) for logits in sets
    ]
    chosen = np.argsort(-sets[0], axis=1, kind="stable")[:, :k]
    check(calls[0]().requested, np.bincount(chosen.ravel(), minlength=n_expert))
    peers: dict[str, Call] = {}
    if HAS_TORCH and priority == "token":
        peers = compiled(_torch_route, to_torch(sets[0]), k, capacity)
    moved = sets[0].nbytes + chosen.size * (3 * 8 + 4) + n_expert * capacity * 8
    name = f"route {n_token} tokens, {n_expert} experts, k={k}, by {priority}"
    return Work(name + ", one expert" * crowded, moved, calls, peers)


def _gate(n_token: int) -> Iterator[Work]:
    """The gate of DeepSeek-V3, and both of its losses."""
    sets = [to_paddle(_logits(n_token, 256, seed)) for seed in range(16)]
    bias = to_paddle(noise((256,), "f32", scale=0.01))
    route = partial(moe.route, k=8, score="sigmoid", bias=bias, n_group=8, topk_group=4, scale=2.5)
    load = route(sets[0]).requested
    loss = partial(moe.gate_loss, load=load, k=8, score="sigmoid", z_weight=0.001)
    sizes, read = f"{n_token} tokens, 256 experts, k=8", n_token * 256 * 4
    written = n_token * 8 * (4 * 8 + 4)
    yield Work(f"route {sizes}, bias and groups", read + written, [partial(route, s) for s in sets])
    yield Work(f"gate_loss {sizes}", read, [partial(loss, logits) for logits in sets])


def _torch_dispatch(x: Any, tokens: Any) -> Any:
    return x.index_select(0, tokens)


def _torch_combine(y: Any, rows: Any, weights: Any) -> Any:
    return (y[rows].float() * weights[..., None]).sum(1).to(y.dtype)


def _move(
    n_token: int,
    k: int,
    hidden: int,
    factor: float | None = None,
    *,
    offset: int = 0,
    crowded: bool = False,
) -> Iterator[Work]:
    dtype = "bf16" if on_gpu() else "f32"
    capacity = None if factor is None else moe.expert_capacity(n_token, 64, k, factor)
    routing = moe.route(to_paddle(_logits(n_token, 64, crowded=crowded)), k, capacity)
    rows, sources, weights = routing.rows.numpy(), routing.sources.numpy(), routing.weights.numpy()
    routing = routing._replace(weights=to_paddle(weights, grad=True))
    tokens = noise((n_token, hidden), dtype)
    x = to_paddle(tokens, True, offset)
    sent = moe.dispatch(x, routing)
    y = to_paddle(sent.numpy().view(tokens.dtype), True, offset) if offset else sent.detach()
    y.stop_gradient = False
    returned = moe.combine(y, routing)

    # The first rows stand for all: NumPy would take seconds over the whole.
    some = min(n_token, 256)
    first_sources = sources.ravel()[:some, None]
    expected = np.where(
        first_sources >= 0, tokens[first_sources[:, 0] // k], np.zeros((), tokens.dtype)
    )
    check(sent.detach().reshape([-1, hidden])[:some], expected)
    sums = np.zeros((some, hidden), np.float32)
    for j in range(k):
        sums += weights[:some, j, None] * tokens[:some].astype(np.float32)
    check(returned.detach()[:some], sums.astype(tokens.dtype))

    others: list[dict[str, Call]] = [{}, {}, {}, {}]
    if HAS_TORCH and capacity is None:
        their_x, their_rows, their_weights = (
            to_torch(tokens, True, offset),
            to_torch(rows),
            to_torch(weights, True),
        )
        senders = to_torch(sources // k)
        their_y = to_torch(tokens[sources // k], True, offset)
        inputs = (their_y, their_rows, their_weights)
        others = [
            compiled(_torch_dispatch, their_x.detach(), senders),
            backwards_of(compiled(_torch_dispatch, their_x, senders), [their_x], their_y.detach()),
            compiled(_torch_combine, *(t.detach() for t in inputs)),
            backwards_of(compiled(_torch_combine, *inputs), inputs[::2], their_x.detach()),
        ]

    row_bytes = hidden * tokens.itemsize
    buffer, used = sources.size * row_bytes, int((rows >= 0).sum()) * row_bytes
    name = f"{n_token}x{hidden} {dtype}, k={k}"
    name += (
        f", capacity {capacity}" * bool(capacity)
        + ", misaligned" * offset
        + ", one expert" * crowded
    )
    calls: dict[str, tuple[int, Call]] = {
        "dispatch": (buffer, partial(moe.dispatch, x, routing)),
        "dispatch backward": (used, backward_of(sent, [x], y.detach())),
        "combine": (used, partial(moe.combine, y, routing)),
        "combine backward": (
            used + buffer,
            backward_of(returned, [y, routing.weights], x.detach()),
        ),
    }
    for (step, (moved, call)), peer in zip(calls.items(), others):
        yield Work(f"{step} {name}", tokens.nbytes + moved, [call], peer)


def works() -> Iterator[Work]:
    n_token = 16384 if on_gpu() else 2048
    yield from _move(n_token, 2, 4096)
    yield from _move(n_token, 2, 4096, 1.25)
    yield from _move(n_token, 8, 896)
    yield from _move(n_token, 4, 2880)
    yield from _move(n_token // 4, 8, 7168)
    yield from _move(n_token, 2, 4095)
    yield from _move(n_token, 2, 4096, offset=1)
    yield from _move(n_token, 1, 4096, crowded=True)
    yield _route(16384, 64, 2, crowded=True)
    for n_expert, k in [(64, 2), (256, 8)]:
        yield _route(16384, n_expert, k)
        yield _route(16384, n_expert, k, "score")
        yield _route(32, n_expert, k)
    yield from _gate(16384)
    yield from _gate(32)

"""A whole block of experts, from the logits to the output, and the grouped product by itself."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import paddle
from paddle import Tensor

from harness import HAS_TORCH, Array, Work, backward_of, compiled, noise, to_paddle, to_torch
from paddle_custom_ops import moe
from timer import Call, on_gpu


class Model(NamedTuple):
    name: str
    hidden: int
    width: int
    n_expert: int
    k: int


MODELS = [
    Model("Qwen3-30B", 2048, 768, 128, 8),
    Model("DeepSeek-V2-Lite", 2048, 1408, 64, 6),
    Model("Mixtral", 4096, 14336, 8, 2),
]
GRANITE = Model("Granite-1B", 1024, 512, 32, 8)
MAX_TOKENS = 16384
# Below this many tokens the host would be the limit, so both sides replay a CUDA graph. It goes
# through several routings, so that the weights do not stay in the cache.
_MIN_QUEUED, _ROUTINGS = 2048, 8


def _torch_block(x: Any, logits: Any, experts: Any, gate_up: Any, down: Any, k: int) -> Any:
    """For eager torch, with few kernels. `experts` replace the logits' choice."""
    import torch

    weights, chosen = logits.softmax(1).topk(k)
    experts = chosen if experts is None else experts
    ordered, order = experts.flatten().sort(stable=True)
    ids = torch.arange(logits.shape[1], device=x.device)
    ends = torch.searchsorted(ordered, ids, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // k], gate_up, ends).chunk(2, dim=1)
    y = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down, ends)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    weights = weights / weights.sum(1, keepdim=True)
    return (y[rows.view_as(experts)].float() * weights[..., None]).sum(1).to(x.dtype)


def _torch_replay(calls: Sequence[Call]) -> Call:
    """Each call replays the next of these, from a CUDA graph."""
    import torch

    graphs, pool = [torch.cuda.CUDAGraph() for _ in calls], torch.cuda.graph_pool_handle()
    calls[0]()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for graph, call in zip(graphs, calls):
            graph.capture_begin(pool)
            call()
            graph.capture_end()
    turns = itertools.cycle(zip(graphs, calls))  # A graph does not keep its inputs alive.
    return lambda: next(turns)[0].replay()


def on_ampere_kernel(call: Call) -> Any:
    with mock.patch.dict(os.environ, PCO_PRODUCTS="ampere"):
        return call()


class Block:
    """A model's weights, and the rows that are timed with them."""

    def __init__(self, model: Model) -> None:
        self.model, self.dtype = model, "bf16" if on_gpu() else "f32"
        _, hidden, width, n_expert, _ = model
        shapes = [(n_expert, hidden, 2 * width), (n_expert, width, hidden)]
        self.arrays = [noise(shape, self.dtype, scale=shape[1] ** -0.5) for shape in shapes]
        self.weights = [to_paddle(array, grad=True) for array in self.arrays]
        self.their_weights = []
        if HAS_TORCH and on_gpu():
            self.their_weights = [to_torch(array, grad=True) for array in self.arrays]

    def run(self, x: Tensor, logits: Tensor, experts: Tensor | None) -> Tensor:
        routing = moe.route(logits, self.model.k)
        if experts is not None:
            routing = moe.assign(experts, routing.weights, self.model.n_expert, validate=False)
        return moe.fused_experts(x, routing, *self.weights)

    def step(self, trains: bool, experts: Tensor | None, x: Tensor, logits: Tensor) -> Any:
        with paddle.set_grad_enabled(trains):
            out = self.run(x, logits, experts)
        return backward_of(out, [x, logits, *self.weights], x.detach())() if trains else out

    def their_step(self, trains: bool, forward: Call, x: Any, scores: Any) -> Any:
        import torch

        with torch.set_grad_enabled(trains):
            out = forward()
        inputs = [x, scores, *self.their_weights]
        return torch.autograd.grad(out, inputs, x.detach()) if trains else out

    def peers(
        self, trains: bool, ids: Array | None, tokens: Array, sets: list[Array]
    ) -> dict[str, Call]:
        """The compiled one gets its routing beforehand."""
        import torch_experts

        x, experts, steps = to_torch(tokens, trains), None if ids is None else to_torch(ids), []
        gate_up, down = self.their_weights
        for logits in (to_torch(own, trains) for own in sets):
            block = partial(_torch_block, x, logits, experts, gate_up, down, self.model.k)
            steps.append(partial(self.their_step, trains, block, x, logits))
        peers = {"torch": steps[0] if len(steps) == 1 else _torch_replay(steps)}
        if len(tokens) == MAX_TOKENS:
            routing = torch_experts.route(to_torch(sets[0]), experts, self.model.k)
            given = x, routing, [gate_up], [down]
            forward = compiled(torch_experts.run, *given)["torch.compile"]
            weights = routing[0].requires_grad_(trains)
            peers["torch.compile"] = partial(self.their_step, trains, forward, x, weights)
        return peers

    def logits(self, n_token: int, seed: int = 0) -> Array:
        shape = (n_token, self.model.n_expert)
        return np.random.default_rng(seed).standard_normal(shape, np.float32)

    def check(self, out: Tensor, x: Array, logits: Array) -> None:
        """The last token stands for all."""
        chosen, expected = np.argsort(-logits[-1])[: self.model.k], np.zeros(x.shape[1])
        for e, weight in zip(chosen, np.exp(logits[-1, chosen])):
            gate, up = np.split(x[-1].astype(np.float32) @ self.arrays[0][e].astype(np.float32), 2)
            expected += (
                weight * (gate / (1 + np.exp(-gate)) * up) @ self.arrays[1][e].astype(np.float32)
            )
        expected /= np.exp(logits[-1, chosen]).sum()
        actual = out[-1:].numpy().view(x.dtype).astype(np.float32)
        if not np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected):
            raise SystemExit("a result is wrong, so its time would mean nothing")

    def products(self, n_token: int, trains: bool, n_matrix: int = 2, frozen: bool = False) -> Call:
        """The block's products alone, by `bmm` on even batches."""
        n_expert, n_row = self.model.n_expert, n_token * self.model.k // self.model.n_expert
        calls = []
        for weight in (w.detach() for w in self.weights[:n_matrix]):
            x = to_paddle(noise((n_expert, n_row, weight.shape[1]), self.dtype))
            calls.append(partial(paddle.matmul, x, weight))
            if trains:
                y = calls[-1]()
                calls.append(partial(paddle.matmul, y, weight, transpose_y=True))
            if trains and not frozen:
                calls.append(partial(paddle.matmul, x, y, transpose_x=True))
        return lambda: [call() for call in calls]

    def work(self, n_token: int, trains: bool = False, skewed: bool = False) -> Work:
        """If skewed, half of all choices go to expert 0."""
        is_queued = n_token >= _MIN_QUEUED
        tokens = noise((n_token, self.model.hidden), self.dtype)
        sets = [self.logits(n_token, seed) for seed in range(1 if is_queued else _ROUTINGS)]
        ids = np.random.default_rng(0).integers(1, self.model.n_expert, (n_token, self.model.k))
        ids[:, ::2] = 0
        x = to_paddle(tokens, trains)
        step = partial(self.step, trains, to_paddle(ids) if skewed else None, x)
        calls = [partial(step, to_paddle(logits, trains)) for logits in sets]
        if n_token in (1, 32, MAX_TOKENS) and not (trains or skewed):
            self.check(calls[0](), tokens, sets[0])
        given = trains, ids if skewed else None, tokens, sets
        peers = self.peers(*given) if self.their_weights else {}
        n_read = np.mean([len(np.unique(np.argsort(-s)[:, : self.model.k])) for s in sets])
        return Work(
            f"{self.model.name}, {n_token} tokens"
            + ", with backward" * trains
            + ", skewed" * skewed,
            n_read * sum(array[0].nbytes for array in self.arrays),
            calls,
            peers,
            is_queued,
            self.products(n_token, trains) if is_queued else None,
        )

    def grouped_works(self) -> Iterator[Work]:
        """The gate and up product by itself, with the counts of a random routing."""
        counts = moe.route(to_paddle(self.logits(MAX_TOKENS)), self.model.k).counts
        x = to_paddle(noise((MAX_TOKENS * self.model.k, self.model.hidden), self.dtype))
        call = partial(moe.grouped_matmul, x, self.weights[0].detach(), counts, validate=False)
        floor, name = self.products(MAX_TOKENS, False, 1), f"{self.model.name}, grouped_matmul"
        yield Work(name, 0, [call], {}, True, floor)
        yield Work(f"{name}, Ampere kernel", 0, [partial(on_ampere_kernel, call)], {}, True, floor)


def _on_cpu() -> Iterator[Work]:
    block = Block(GRANITE)
    work = block.work(1)
    chosen = np.argsort(-block.logits(1))[0, : GRANITE.k]
    pairs = [(paddle.ones([1, w.shape[1]]), w.detach()[e]) for e in chosen for w in block.weights]
    work.bytes_moved, work.products = 0, lambda: [paddle.matmul(*pair) for pair in pairs]
    yield work
    yield block.work(2048, trains=True)


def works() -> Iterator[Work]:
    if not on_gpu():
        yield from _on_cpu()
        return
    for model in MODELS:
        block = Block(model)
        for skewed in (False, True):
            yield block.work(MAX_TOKENS, False, skewed)
            yield block.work(MAX_TOKENS, True, skewed)
        for power in reversed(range(14)):
            yield block.work(2**power)
        yield from block.grouped_works()

"""The large parts of a tuning step, forward and backward: experts with adapters, and the loss."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

import paddle_custom_ops as pco
from experts import GRANITE, MAX_TOKENS, MODELS, Block
from harness import HAS_TORCH, Array, Work, backward_of, compiled, noise, to_paddle, to_torch
from paddle_custom_ops import moe
from paddle_custom_ops._paddle import memory
from timer import Call, on_gpu

RANK = 16
HIDDEN, N_WORD = 2048, 151936


def _compiled_peer(function: Any, inputs: list[Any], trained: list[Any], grad: Any) -> Call:
    import torch

    forward = compiled(function, *inputs)["torch.compile"]
    return lambda: torch.autograd.grad(forward(), trained, grad)


def _torch_experts(block: Block, tokens: Array, logits: Array) -> Call:
    """Its routing is done beforehand."""
    import torch_experts

    _, hidden, width, n_expert, k = block.model
    shapes = [(hidden, RANK), (RANK, 2 * width), (width, RANK), (RANK, hidden)]
    adapters = [to_torch(noise((n_expert, *s), "bf16", scale=0.02), True) for s in shapes]
    gate_up, down = (weight.detach() for weight in block.their_weights)
    x, routing = to_torch(tokens, True), torch_experts.route(to_torch(logits), None, k)
    inputs = [x, routing, [gate_up, *adapters[:2]], [down, *adapters[2:]], len(tokens) < MAX_TOKENS]
    return _compiled_peer(torch_experts.run, inputs, [x, *adapters], x.detach())


def _adapted(block: Block, format: str | None) -> tuple[nn.Layer, list[Tensor]]:
    _, hidden, width, n_expert, _ = block.model
    weights = [weight.detach() for weight in block.weights]
    if format:  # Their values are random, so they need not be transposed.
        stored = [own.reshape([n_expert, *own.shape[:0:-1]]) for own in weights]
        layer = moe.GatedExperts.from_quantized(*(pco.quantize(own, format) for own in stored))
    else:
        with paddle.LazyGuard():
            layer = moe.GatedExperts(n_expert, hidden, width)
        layer.gate_up_proj, layer.down_proj = map(type(layer.down_proj).from_tensor, weights)
    return layer, list(pco.quantization.add_lora(nn.Sequential(layer), ["0"], RANK, RANK).values())


def _experts(block: Block, counts: list[int]) -> Iterator[Work]:
    forms = {format or block.dtype: _adapted(block, format) for format in (None, "nvfp4")}
    for n_token in counts:
        tokens, logits = noise((n_token, block.model.hidden), block.dtype), block.logits(n_token)
        x, routing = to_paddle(tokens, True), moe.route(to_paddle(logits), block.model.k)
        peers = (
            {"torch.compile": _torch_experts(block, tokens, logits)} if block.their_weights else {}
        )
        for format, (layer, adapters) in forms.items():
            if n_token == counts[0]:
                if format == block.dtype:  # The adapters start at zero.
                    block.check(layer(x, routing).detach(), tokens, logits)
                for own in adapters:
                    memory.assign(own, to_paddle(noise(tuple(own.shape), "f32", scale=0.02)))
            name = f"{block.model.name} {format}, adapters of rank {RANK}, {n_token} tokens"
            step = partial(_experts_step, layer, adapters, x, routing)
            yield Work(name, 0, [step], peers, True, block.products(n_token, True, frozen=True))


def _experts_step(layer: nn.Layer, adapters: list[Tensor], x: Tensor, routing: moe.Routing) -> Any:
    return backward_of(layer(x, routing), [x, *adapters], x.detach())()


def loss_inputs(n_token: int) -> tuple[Array, Array, Array]:
    dtype = "bf16" if on_gpu() else "f32"
    labels = np.random.default_rng(0).integers(N_WORD, size=n_token)
    return noise((n_token, HIDDEN), dtype), noise((N_WORD, HIDDEN), dtype, 1, 0.02), labels


def loss_step(x: Tensor, weight: Any, labels: Tensor) -> Any:
    trained = [x, weight] if isinstance(weight, Tensor) else [x]
    loss = pco.linear_cross_entropy(x, weight, labels)
    return backward_of(loss, trained, loss.detach())()


def torch_loss(*arrays: Array) -> Call:
    import torch

    def loss(x: Any, weight: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy((x @ weight.T).float(), labels)

    inputs = [to_torch(array, array.ndim == 2) for array in arrays]
    return _compiled_peer(loss, inputs, inputs[:2], None)


def _loss(n_token: int) -> Iterator[Work]:
    tokens, head, labels = arrays = loss_inputs(n_token)
    x, weight = to_paddle(tokens, True), to_paddle(head, True)
    logits = head.astype(np.float32) @ tokens[-1].astype(np.float32)
    found = pco.linear_cross_entropy(
        x.detach(), weight.detach(), to_paddle(labels), reduction="none"
    )
    if not abs(found.numpy()[-1] - np.log(np.exp(logits).sum()) + logits[labels[-1]]) < 0.02:
        raise SystemExit("a result is wrong, so its time would mean nothing")

    def products() -> Any:
        rows, matrix = x.detach(), weight.detach()
        y = paddle.matmul(rows, matrix, transpose_y=True)
        return paddle.matmul(y, matrix), paddle.matmul(y, rows, transpose_x=True)

    peers = {"torch.compile": torch_loss(*arrays)} if HAS_TORCH and on_gpu() else {}
    name = f"linear_cross_entropy, {n_token}x{HIDDEN} on {N_WORD}"
    halved = np.where(np.random.default_rng(1).permutation(n_token) % 2, labels, -100)
    for ending, own in {"": labels, ", half ignored": halved}.items():
        step = partial(loss_step, x, weight, to_paddle(own))
        yield Work(name + ending, 0, [step], peers, True, products)


def works() -> Iterator[Work]:
    yield from (
        _experts(Block(MODELS[0]), [2048, 16384]) if on_gpu() else _experts(Block(GRANITE), [512])
    )
    yield from _loss(16384 if on_gpu() else 128)

"""Few rows times quantized weights, beside the float weights that they replace."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import paddle_custom_ops as pco
from experts import MODELS, Model
from harness import DTYPES, HAS_TORCH, Array, Work, backward_of, noise, to_paddle, to_torch
from paddle_custom_ops import moe
from timer import Call, on_gpu

FORMATS = ["fp8_e4m3", "fp4_e2m1", "mxfp4", "nvfp4", "int8", "uint4"]
_ROTATED_BYTES = 200e6  # Four times an H100's L2 cache.


def floats_of(tensor: Tensor) -> Array:
    array = tensor.numpy()
    return (array.view(DTYPES["bf16"]) if array.dtype == np.uint16 else array).astype(np.float32)


def check(actual: Tensor, expected: Array, activations: str | None = None) -> None:
    allowed = 0.07 if activations else 0.02
    if not np.linalg.norm(floats_of(actual) - expected) < allowed * np.linalg.norm(expected):
        raise SystemExit("a result is wrong, so its time would mean nothing")


def _in_turn(calls: Sequence[Call]) -> list[Call]:
    """A graph takes its calls in turn, but on the CPU the timer takes only the first."""
    turns = itertools.cycle(calls)
    return list(calls) if on_gpu() else [lambda: next(turns)()]


def _torch_int4(n_out: int, depth: int, n_row: int, n_copy: int) -> list[Call]:
    """Its kernel for groups of 128 with zero points, on random codes."""
    import torch

    x = to_torch(noise((n_row, depth), "bf16"))
    codes, grids = noise((n_out, depth // 2), "u8"), noise((depth // 128, n_out, 2), "bf16")
    packed = torch._convert_weight_to_int4pack(to_torch(codes), 8)
    multiply = torch._weight_int4pack_mm
    return [partial(multiply, x, packed.clone(), 128, to_torch(grids)) for _ in range(n_copy)]


def _linear(n_out: int, depth: int, dtype: str, rows: Sequence[int]) -> Iterator[Work]:
    array = noise((n_out, depth), dtype, scale=0.02)
    weight, transposed = to_paddle(array), to_paddle(array.T)
    floats = [transposed.clone() for _ in range(int(_ROTATED_BYTES / array.nbytes) + 1)]
    for format in FORMATS:
        first = pco.quantize(weight, format)
        copies = [
            pco.quantize(weight, format) for _ in range(int(_ROTATED_BYTES / first.nbytes) + 1)
        ]
        values = floats_of(pco.dequantize(first, "float32"))
        for n_row in rows:
            x = to_paddle(noise((n_row, depth), dtype))
            calls = [partial(pco.quantized_matmul, x, q) for q in copies]
            check(calls[0]()[-1:], floats_of(x[-1:]) @ values.T)
            blas = [partial(paddle.matmul, x, own) for own in floats]
            name = f"quantized_matmul {n_out}x{depth} {format}, {n_row} rows"
            work = Work(name, first.nbytes, _in_turn(calls), rivals={dtype: _in_turn(blas)})
            if format == "uint4" and on_gpu() and HAS_TORCH:
                work.torch_rivals["torch int4"] = _torch_int4(n_out, depth, n_row, len(calls))
            yield work
            if not on_gpu():
                leaf, grad = (to_paddle(noise((n_row, n), dtype), True) for n in (depth, n_out))
                outputs = [pco.quantized_matmul(leaf, q) for q in copies]
                backward = _in_turn([backward_of(y, [leaf], grad.detach()) for y in outputs])
                check(backward[0]()[0][-1:], floats_of(grad[-1:]) @ values)
                rivals: dict[str, Sequence[Call]] = {"forward": _in_turn(calls)}
                yield Work(f"{name}, gradient of x", first.nbytes, backward, rivals=rivals)


class Experts:
    """A model's float weights, as `quantize` takes them and as `fused_experts` does."""

    def __init__(self, model: Model, dtype: str) -> None:
        self.model, self.dtype = model, dtype
        _, hidden, width, n_expert, _ = model
        shapes = [(n_expert, 2 * width, hidden), (n_expert, hidden, width)]
        self.stored = [to_paddle(noise(shape, dtype, scale=0.03)) for shape in shapes]
        self.floats = [tensor.reshape([n_expert, *tensor.shape[:0:-1]]) for tensor in self.stored]

    def inputs(self, n_token: int, n_routing: int) -> tuple[Tensor, list[Array]]:
        sets = [noise((n_token, self.model.n_expert), "f32", seed) for seed in range(n_routing)]
        return to_paddle(noise((n_token, self.model.hidden), self.dtype)), sets

    def calls(
        self,
        x: Tensor,
        sets: list[Array],
        quantized: list[pco.QuantizedTensor],
        activations: str | None = None,
    ) -> tuple[list[Call], list[Call]]:
        """For each set of logits: the block with these weights, and with the float ones."""

        def block(logits: Tensor, weights: Any, activations: str | None = None) -> Tensor:
            routing = moe.route(logits, self.model.k)
            return moe.fused_experts(x, routing, *weights, activations=activations)

        own: list[Call] = [partial(block, to_paddle(s), quantized, activations) for s in sets]
        expected = _one_token(floats_of(x[-1]), sets[0][-1], self.model.k, quantized)
        check(own[0]()[-1], expected, activations)
        return own, [partial(block, to_paddle(logits), self.floats) for logits in sets]


def _experts(model: Model, dtype: str, tokens: Sequence[int]) -> Iterator[Work]:
    block, n_expert, k = Experts(model, dtype), model.n_expert, model.k
    for format in FORMATS:
        quantized = [pco.quantize(tensor, format) for tensor in block.stored]
        for n_token in tokens:
            x, sets = block.inputs(n_token, 8)
            calls, rivals = block.calls(x, sets, quantized)
            n_read = np.mean([len(np.unique(np.argsort(-logits)[:, :k])) for logits in sets])
            yield Work(
                f"{model.name} {format}, {n_token} tokens",
                n_read / n_expert * sum(q.nbytes for q in quantized),
                _in_turn(calls),
                rivals={dtype: _in_turn(rivals)},
            )


def _one_token(x: Array, logits: Array, k: int, quantized: list[pco.QuantizedTensor]) -> Array:
    chosen, result = np.argsort(-logits)[:k], np.zeros_like(x)
    for expert, weight in zip(chosen, np.exp(logits[chosen]) / np.exp(logits[chosen]).sum()):
        index = to_paddle(expert[None])
        gate_up, down = (
            pco.selective_dequantize(q, index, "float32").numpy()[0] for q in quantized
        )
        gate, up = np.split(gate_up @ x, 2)
        result += weight * (down @ (gate / (1 + np.exp(-gate)) * up))
    return result


def works() -> Iterator[Work]:
    if not on_gpu():
        yield from _linear(4096, 4096, "f32", [1, 16, 256])
        yield from _experts(MODELS[0], "f32", [1, 32])
        return
    for n_out in (14336, 4096):
        yield from _linear(n_out, 4096, "bf16", [1, 16, 64, 256])
    yield from _experts(MODELS[0], "bf16", [1, 32, 512])

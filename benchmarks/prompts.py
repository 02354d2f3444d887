"""Quantized weights with thousands of rows, on a GPU. The floor is the same work in bfloat16."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

import paddle_custom_ops as pco
from experts import MODELS, Model
from harness import HAS_TORCH, Work, backward_of, noise, to_paddle, to_torch
from products import Experts, check, floats_of
from timer import Call, on_gpu

LARGE = Model("32 experts of DeepSeek-V3", 7168, 2048, 32, 8)
BLOCKS = (128, 128)
# The arguments of `quantize`, and `activations`.
KINDS: dict[str, tuple[tuple[Any, ...], str | None]] = {
    "fp8_e4m3": (("fp8_e4m3", BLOCKS), None),
    **{format: ((format,), None) for format in ("int8", "mxfp4", "nvfp4", "uint4")},
    "fp8_e4m3 with FP8 activations": (("fp8_e4m3", BLOCKS), "fp8"),
}


def _torch_fp8(n_row: int, n_expert: int, shapes: Sequence[Sequence[int]]) -> dict[str, Call]:
    """Only the products, on inputs that are quantized and in order already, in even groups.

    Torch has no grouped product with block scales on Hopper, so that one has a single matrix.
    """
    import torch

    grouped, blocks = [], []
    ones, out = partial(torch.ones, device="cuda"), {"out_dtype": torch.bfloat16}
    ends = to_torch(np.arange(1, n_expert + 1, dtype=np.int32) * (n_row // n_expert))
    for n, k in shapes:
        a, b = (
            torch.randn(s, device="cuda", dtype=torch.bfloat16).mul_(64).to(torch.float8_e4m3fn)
            for s in [(n_row, k), (n_expert, n, k)]
        )
        grouped.append(
            partial(torch._scaled_grouped_mm, a, b.mT, ones(n_row), ones(n_expert, n), ends, **out)
        )
        scales = ones(k // 128, n_row).T, ones(n // 128, k // 128).T
        blocks.append(partial(torch._scaled_mm, a, b[0].T, *scales, **out))
    peers = {"torch grouped": grouped} if n_expert > 1 else {}
    if all(k % 512 == 0 for _, k in shapes):  # It refuses any other.
        peers["torch blocks"] = blocks
    return {name: partial(_call_all, calls) for name, calls in peers.items()}


def _call_all(calls: Sequence[Call]) -> list[Any]:
    return [call() for call in calls]


def _linear(n_out: int, depth: int, rows: Sequence[int]) -> Iterator[Work]:
    weight = to_paddle(noise((n_out, depth), "bf16", scale=0.02))
    transposed = weight.reshape([depth, n_out])
    for name, (arguments, activations) in KINDS.items():
        q = pco.quantize(weight, *arguments)
        values = floats_of(pco.dequantize(q, "float32"))
        for n_row in rows:
            x, grad = (to_paddle(noise((n_row, n), "bf16")) for n in (depth, n_out))
            call = partial(pco.quantized_matmul, x, q, activations=activations)
            check(call()[-1:], floats_of(x[-1:]) @ values.T, activations)
            peers = _torch_fp8(n_row, 1, [(n_out, depth)]) if activations and HAS_TORCH else {}
            label = f"quantized_matmul {n_out}x{depth} {name}, {n_row} rows"
            yield Work(label, 0, [call], peers, True, partial(paddle.matmul, x, transposed))
            if name in ("fp8_e4m3", "nvfp4"):
                leaf = to_paddle(noise((n_row, depth), "bf16"), True)
                backward = backward_of(pco.quantized_matmul(leaf, q), [leaf], grad)
                check(backward()[0][-1:], floats_of(grad[-1:]) @ values)
                blas = partial(paddle.matmul, grad, weight)
                yield Work(f"{label}, gradient of x", 0, [backward], {}, True, blas)


def _experts(model: Model, tokens: Sequence[int]) -> Iterator[Work]:
    block = Experts(model, "bf16")
    inputs = {n_token: block.inputs(n_token, 1) for n_token in tokens}
    for name, (arguments, activations) in KINDS.items():
        quantized = [pco.quantize(tensor, *arguments) for tensor in block.stored]
        for n_token, (x, sets) in inputs.items():
            (call,), (floor,) = block.calls(x, sets, quantized, activations)
            shapes = [q.shape[1:] for q in quantized]
            has_peers = activations and HAS_TORCH
            peers = _torch_fp8(n_token * model.k, model.n_expert, shapes) if has_peers else {}
            yield Work(f"{model.name} {name}, {n_token} tokens", 0, [call], peers, True, floor)


def works() -> Iterator[Work]:
    if on_gpu():
        yield from _experts(MODELS[0], [4096, 16384])
        yield from _experts(LARGE, [4096])
        yield from _linear(14336, 4096, [1024, 4096])

"""A Qwen3 decoding step in bfloat16, through torch.compile and replayed from a CUDA graph.

It is as lean as torch allows: joined weights, a full cache without a mask, and greedy decoding.
"""

from __future__ import annotations

import statistics
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _random(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, scale)


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6) * weight


def _swiglu(projections: Tensor) -> Tensor:
    gate, up = projections.chunk(2, -1)
    return functional.silu(gate) * up


def _experts(x: Tensor, w: dict[str, Tensor], k: int) -> Tensor:
    logits, chosen = (x @ w["router"].T).float().topk(k)
    if len(x) == 1:  # The compiler reads the chosen matrices in place.
        inner = _swiglu((w["gate_up"][chosen[0]] * x).sum(-1))
        outputs = (w["down"][chosen[0]] * inner[:, None]).sum(-1)[None]
    else:
        experts, order = chosen.flatten().sort()
        every = torch.arange(len(w["router"]), device="cuda")
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        inner = _swiglu(torch._grouped_mm(x[order // k], w["gate_up"].mT, ends))
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cuda"))
        outputs = torch._grouped_mm(inner, w["down"].mT, ends)[rows.view(-1, k)]
    return (outputs * logits.softmax(-1)[..., None]).sum(1).to(x.dtype)


def _block(x: Tensor, w: dict[str, Tensor], position: Tensor, turns: Tensor, k: int) -> Tensor:
    keys, values = w["keys"], w["values"]
    _, n_kv, _, size = keys.shape
    heads = (_norm(x, w["first_norm"]) @ w["qkv"].T).view(len(x), -1, 1, size)
    turned = _norm(heads[:, :-n_kv], w["head_norms"])
    turned = turned * turns[0] + turned.roll(size // 2, -1) * turns[1]
    keys[:, :, position], values[:, :, position] = turned[:, -n_kv:], heads[:, -n_kv:]
    seen = functional.scaled_dot_product_attention(turned[:, :-n_kv], keys, values, enable_gqa=True)
    x = x + seen.reshape(len(x), -1) @ w["o"].T
    y = _norm(x, w["second_norm"])
    return x + (_experts(y, w, k) if k else _swiglu(y @ w["gate_up"].T) @ w["down"].T)


def _layer(config: dict[str, Any], n_sequence: int, context: int) -> dict[str, Tensor]:
    hidden, size = config["hidden_size"], config["head_dim"]
    n_head, n_kv = config["num_attention_heads"], config["num_key_value_heads"]
    stack = [config["num_experts"]] if "num_experts" in config else []
    width = config["moe_intermediate_size" if stack else "intermediate_size"]
    matrices = {
        "qkv": [(n_head + 2 * n_kv) * size, hidden],
        "o": [hidden, n_head * size],
        "router": [*stack, hidden],
        "gate_up": [*stack, 2 * width, hidden],
        "down": [*stack, hidden, width],
    }
    norms = {
        "first_norm": [hidden],
        "second_norm": [hidden],
        "head_norms": [n_head + n_kv, 1, size],
    }
    return (
        {name: _random(*shape, scale=0.02) for name, shape in matrices.items()}
        | {name: _random(*shape).fill_(1) for name, shape in norms.items()}
        | {name: _random(n_sequence, n_kv, context, size) for name in ("keys", "values")}
    )


def step_seconds(config: dict[str, Any], n_sequence: int, context: int) -> float:
    import torch._inductor.config

    torch._inductor.config.coordinate_descent_tuning = True
    layers = [_layer(config, n_sequence, context) for _ in range(config["num_hidden_layers"])]
    hidden, k = config["hidden_size"], config.get("num_experts_per_tok", 0)
    head, first = _random(config["vocab_size"], hidden, scale=0.02), _random(n_sequence, hidden)
    position, turns = torch.tensor([context - 1], device="cuda"), _random(2, config["head_dim"])
    block = torch.compile(_block, dynamic=False)

    def step() -> Tensor:
        x = first
        for layer in layers:
            x = block(x, layer, position, turns, k)
        return (functional.rms_norm(x, [hidden]) @ head.T).argmax(-1)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(41)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / 1e3

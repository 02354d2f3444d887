"""The fastest form of gated experts that we have found for torch.compile.

The routing weights scale the activation, which is narrower than the output. Both directions between
tokens and rows are gathers, also in the backward pass. Weights stored as `[out, in]` gain nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def _to_rows(tokens: Any, order: Any) -> Any:
    return tokens[order // (len(order) // len(tokens))]


def _to_tokens(by_row: Any, rows: Any) -> Any:
    total: Any = sum(by_row[rows[:, j]].float() for j in range(rows.shape[1]))
    return total.to(by_row.dtype)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, order: Any, rows: Any) -> Any:
        context.save_for_backward(rows)
        return _to_rows(x, order)

    @staticmethod
    def backward(context: Any, grad: Any) -> tuple[Any, ...]:
        return _to_tokens(grad, *context.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, y: Any, order: Any, rows: Any) -> Any:
        context.save_for_backward(order)
        return _to_tokens(y, rows)

    @staticmethod
    def backward(context: Any, grad: Any) -> tuple[Any, ...]:
        return _to_rows(grad, *context.saved_tensors), None, None


def route(logits: Any, experts: Any, k: int) -> tuple[Any, ...]:
    """The weights, each row's choice, each choice's row, and where each expert's rows end.

    If `experts` are given, they replace those that the logits choose.
    """
    scores, chosen = logits.topk(k)
    experts = chosen if experts is None else experts
    ordered, order = experts.flatten().sort(stable=True)
    ids = torch.arange(logits.shape[1], device=logits.device)
    ends = torch.searchsorted(ordered, ids, right=True, out_int32=True)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    return scores.softmax(1), order, rows.view_as(experts), ends


def run(
    x: Any, routing: Sequence[Any], gate_up: Sequence[Any], down: Sequence[Any], plain: bool = False
) -> Any:
    """`gate_up` and `down` are a stack of weights, and perhaps an adapter's A and B.

    With adapters and few tokens, the `plain` form is faster.
    """
    weights, order, rows, ends = routing

    def product(inputs: Any, matrices: Sequence[Any]) -> Any:
        y = torch._grouped_mm(inputs, matrices[0], ends)
        if len(matrices) == 1:
            return y
        return y + torch._grouped_mm(
            torch._grouped_mm(inputs, matrices[1], ends), matrices[2], ends
        )

    if plain:
        gate, up = product(_to_rows(x, order), gate_up).chunk(2, 1)
        y = product(torch.nn.functional.silu(gate) * up, down)
        return (y[rows] * weights[..., None]).sum(1).to(x.dtype)
    gate, up = product(_Dispatch.apply(x, order, rows), gate_up).chunk(2, 1)
    activated = torch.nn.functional.silu(gate) * up * weights.flatten()[order, None]
    return _Combine.apply(product(activated.to(x.dtype), down), order, rows)

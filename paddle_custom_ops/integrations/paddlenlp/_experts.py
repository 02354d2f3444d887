"""Runs a list of experts on the tokens that a routing gives them."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from ... import moe


def run_experts(
    experts: nn.LayerList, tokens: Tensor, routing: moe.Routing, *, run_idle: bool = False
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, in the dtype of those outputs.

    With a capacity every expert runs. Without one the counts are read on the host, and an expert
    with no token is skipped, unless `run_idle`. Its gradients are then zero rather than None, which
    data parallelism and weight decay tell apart.
    """
    inputs = moe.dispatch(tokens, routing)
    if inputs.ndim == 3:
        outputs = [expert(rows) for expert, rows in zip(experts, inputs.unbind())]
        return moe.combine(paddle.stack(outputs), routing)

    counts = routing.counts.tolist()
    busy = [expert for expert, count in zip(experts, counts) if count]
    unused = inputs.shape[0] - sum(counts)
    groups = inputs.split([size for size in (*counts, unused) if size])
    outputs = [expert(rows) for expert, rows in zip(busy, groups)]
    if unused:
        outputs.append(groups[-1].astype(outputs[0].dtype if busy else inputs.dtype))
    result = moe.combine(paddle.concat(outputs), routing)

    if run_idle and len(busy) < len(counts):
        blank = paddle.zeros([1, tokens.shape[1]], tokens.dtype)
        idle = [expert(blank) for expert, count in zip(experts, counts) if not count]
        result = result + 0 * paddle.add_n(idle)
    return result

"""Two ways to balance the experts' load: the gate's losses, and a step of the selection bias."""

from __future__ import annotations

from paddle import Tensor

from .. import _checks
from .._paddle import dtypes, ops, tracing
from .routing import SCORES, check_mask


@tracing.traced_whole
def gate_loss(
    logits: Tensor,
    load: Tensor,
    k: int,
    *,
    score: str = "softmax",
    balance_weight: float = 1.0,
    z_weight: float = 0.0,
    mask: Tensor | None = None,
) -> Tensor:
    """`balance_weight * balance + z_weight * z`, as a 0-D tensor. Differentiable in the logits.

    `balance` is `n_expert * sum(f * p)`, which is 1 for an even load. `f` is each expert's share of
    the load, and `p` is its mean score, with each token's scores scaled to sum to 1. `z` is the
    mean of `logsumexp(logits) ** 2`. Both means divide by `sum(load) / k` tokens.

    Args:
        logits: `[tokens, n_expert]`, as for `route`. They count as within ±10^30, and a NaN makes
            the loss NaN. The result is float32, or float64 for float64 logits.
        load: `[n_expert]`, int64: the routing's `requested`, or the sum of it over several ranks.
        k: As in `route`.
        score: As in `route`.
        balance_weight: Not negative. It is rounded to float32.
        z_weight: Likewise.
        mask: As in `route`. Padding adds nothing, and gets a gradient of 0.

    Example:
        >>> logits = paddle.to_tensor([[9.0, -9.0], [-9.0, 9.0]])
        >>> gate_loss(logits, pco.moe.route(logits, k=1).requested, k=1).item()
        1.0
    """
    op = "gate_loss"
    _checks.tensor(op, "logits", logits, dtypes.FLOAT)
    _checks.tensor(op, "load", load, dtypes.INT64)
    k = _checks.integer(op, "k", k, 1)
    _checks.one_of(op, "score", score, SCORES)
    balance_weight = _checks.float32(op, "balance_weight", balance_weight, 0)
    z_weight = _checks.float32(op, "z_weight", z_weight, 0)
    check_mask(op, mask, logits)
    return ops.call("pco_moe_gate_loss", logits, load, mask, k, score, balance_weight, z_weight)[0]


@tracing.traced_whole
def step_bias(bias: Tensor, load: Tensor, rate: float) -> Tensor:
    """`bias + rate * sign(mean(load) - load)`, from a float32 bias and an int64 load."""
    return ops.call("pco_moe_step_bias", bias, load, rate)[0]

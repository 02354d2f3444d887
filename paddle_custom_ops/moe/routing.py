"""Which experts each token goes to, and in which of their slots."""

from __future__ import annotations

import math
from typing import NamedTuple

from paddle import Tensor

from .. import _checks
from .._paddle import dtypes, ops, tracing

# The ops check these limits too. They are here to be refused sooner, or under the caller's name.
MAX_CHOICES = 32
MAX_GATE_EXPERTS = 2048
_MAX_EXPERTS = 2**24
_MAX_SLOTS = 2**28

SCORES = ("softmax", "sigmoid")
_PRIORITIES = ("token", "choice", "score")
_NO_CAPACITY = -1


class Routing(NamedTuple):
    """What `route` and `assign` decide. All but the weights are int64.

    Attributes:
        experts: `[tokens, k]`. Each choice's expert, or -1 if it was dropped.
        weights: `[tokens, k]`. Each choice's weight, or 0.
        slots: `[tokens, k]`. Each choice's place among those that its expert keeps, or -1.
        counts: `[n_expert]`. The choices that each expert keeps.
        requested: `[n_expert]`. The choices of each expert before any was dropped.
        rows: `[tokens, k]`. Each choice's row in the flattened result of `dispatch`, or -1.
        sources: `[n_expert, capacity]`, or `[tokens * k]` without a capacity. For each such row,
            its choice as `token * k + j`, or -1.
    """

    experts: Tensor
    weights: Tensor
    slots: Tensor
    counts: Tensor
    requested: Tensor
    rows: Tensor
    sources: Tensor


def _as_routing(outputs: list[Tensor]) -> Routing:
    weights, experts, slots, counts, requested, rows, sources = outputs
    return Routing(experts, weights, slots, counts, requested, rows, sources)


def _check_slots(op: str, n_expert: int, capacity: int | None, priority: str) -> int:
    """Return the capacity as the op takes it."""
    _checks.one_of(op, "priority", priority, _PRIORITIES)
    if capacity is None:
        return _NO_CAPACITY
    return _checks.integer(op, "capacity", capacity, 0, _MAX_SLOTS // (n_expert or 1))


@tracing.traced_inside
def route(
    logits: Tensor,
    k: int,
    capacity: int | None = None,
    *,
    score: str = "softmax",
    normalize: bool = True,
    priority: str = "token",
) -> Routing:
    """Send each token to the `k` experts with its highest logits. Ties go to the lower expert.

    The weights are float32, or float64 for float64 logits, and differentiable in the logits. NaN
    counts as `-inf`, and every row gets `k` distinct experts and finite weights.

    Args:
        logits: `[tokens, n_expert]`, of any float dtype, with up to 2048 experts.
        k: The experts for each token, up to 32.
        capacity: The most choices that an expert keeps, up to `2^28 / n_expert`, or None for all.
        score: "softmax" over all experts, or "sigmoid".
        normalize: Whether to divide the `k` scores by their sum. It is done before any is dropped.
        priority: Who gets slots first: "token" by token, "choice" by choice (all first choices,
            then all second ones), or by the highest "score" before normalizing, with ties by index.

    Example:
        >>> logits = paddle.to_tensor([[2.0, 0.0], [1.0, 0.0], [0.0, 3.0]])
        >>> route(logits, k=1, capacity=1).experts.tolist()
        [[0], [-1], [1]]
    """
    row_shape = logits.shape[1:] if isinstance(logits, Tensor) else None
    return _as_routing(_route(logits, row_shape, k, capacity, score, normalize, priority))


# SOT passes only plain containers to and from a function that it takes whole.
@tracing.traced_whole
def _route(
    logits: Tensor,
    row_shape: list[int] | None,
    k: int,
    capacity: int | None,
    score: str,
    normalize: bool,
    priority: str,
) -> list[Tensor]:
    op = "route"
    _checks.tensor(op, "logits", logits, dtypes.FLOAT)
    k = _checks.integer(op, "k", k, 1)
    _checks.one_of(op, "score", score, SCORES)
    normalize = _checks.flag(op, "normalize", normalize)
    # Once a size has changed, SOT leaves it open. The TypeError for such a size makes it fix the
    # size and try again, but only if it is an argument by itself.
    row_shape = logits.shape[1:] if row_shape is None else row_shape
    n_expert = _checks.integer(op, "logits.shape", row_shape[0], -1) if len(row_shape) == 1 else -1
    if not 0 < n_expert <= MAX_GATE_EXPERTS:
        raise ValueError(
            f"{op}: logits must have shape [tokens, experts], with a fixed number of experts from "
            f"1 to {MAX_GATE_EXPERTS}, but has {list(logits.shape)}"
        )
    limit = _check_slots(op, n_expert, capacity, priority)
    weights, experts, scores = ops.call("pco_moe_top_k", logits, k, score, normalize)
    scores.stop_gradient = True
    ranked_by = scores if priority == "score" else None
    return ops.call("pco_moe_assign", experts, weights, ranked_by, n_expert, limit, priority, False)


@tracing.traced_inside
def assign(
    experts: Tensor,
    weights: Tensor,
    n_expert: int,
    capacity: int | None = None,
    *,
    priority: str = "token",
    validate: bool = True,
) -> Routing:
    """The capacity and slot steps of `route`, for a gate that chooses its own experts.

    Args:
        experts: `[tokens, k]`, int64 or int32, with `k` up to 32. An id of -1 is a dropped choice.
        weights: `[tokens, k]`, of any float dtype. The result is differentiable in them.
        n_expert: The number of experts, up to 2^24.
        capacity: The most choices that an expert keeps, up to `2^28 / n_expert`, or None for all.
        priority: As in `route`. For "score" the weights are compared, in float32.
        validate: Whether any other id out of range raises `ValueError`, which waits for the device.
            If not, that choice is dropped.

    Example:
        >>> experts, weights = paddle.to_tensor([[1], [1]]), paddle.to_tensor([[0.25], [0.5]])
        >>> assign(experts, weights, n_expert=2, capacity=1, priority="score").weights.tolist()
        [[0.0], [0.5]]
    """
    return _as_routing(_assign(experts, weights, n_expert, capacity, priority, validate))


@tracing.traced_whole
def _assign(
    experts: Tensor,
    weights: Tensor,
    n_expert: int,
    capacity: int | None,
    priority: str,
    validate: bool,
) -> list[Tensor]:
    op = "assign"
    _checks.tensor(op, "experts", experts, dtypes.INDEX)
    _checks.tensor(op, "weights", weights, dtypes.FLOAT)
    n_expert = _checks.integer(op, "n_expert", n_expert, 0, _MAX_EXPERTS)
    limit = _check_slots(op, n_expert, capacity, priority)
    validate = _checks.flag(op, "validate", validate)
    return ops.call("pco_moe_assign", experts, weights, None, n_expert, limit, priority, validate)


@tracing.traced_inside
def expert_capacity(n_token: int, n_expert: int, k: int, factor: float = 1.0) -> int:
    """`ceil(n_token * k * factor / n_expert)`, with `factor` as the decimal that it prints as.

    Example:
        >>> expert_capacity(10, 4, k=2, factor=1.25)
        7
    """
    op = "expert_capacity"
    n_choice = _checks.integer(op, "n_token", n_token, 0) * _checks.integer(op, "k", k, 1)
    n_expert = _checks.integer(op, "n_expert", n_expert, 1)
    return math.ceil(n_choice * _checks.factor(op, "factor", factor) / n_expert)

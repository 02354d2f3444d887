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
MAX_GROUPS = 32
_MAX_EXPERTS = 2**24
_MAX_SLOTS = 2**28

SCORES = ("softmax", "sigmoid")
GROUP_SCORES = ("top2", "max")
_PRIORITIES = ("token", "choice", "score")
_NO_CAPACITY = -1

# `(a, b, c)` such that the capacity for `n` tokens is `(n * a + b) // c`. With `c` 0 there is none.
Share = tuple[int, int, int]
NO_SHARE = (0, 0, 0)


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


def _in_order(outputs: list[Tensor]) -> list[Tensor]:
    """An op's outputs as the fields of a `Routing`. The op puts the differentiable one first."""
    return [outputs[1], outputs[0], *outputs[2:7]]


def _check_vector(op: str, name: str, value: Tensor, dtype: tuple[str], logits: Tensor) -> None:
    _checks.tensor(op, name, value, dtype)
    _checks.optional_input(op, name, value, logits)
    if not value.shape:  # A static program would take it for none at all.
        raise ValueError(f"{op}: {name} must have one axis, but has none")


def check_mask(op: str, mask: Tensor | None, logits: Tensor) -> None:
    if mask is not None:
        _check_vector(op, "mask", mask, dtypes.BOOL, logits)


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
    bias: Tensor | None = None,
    n_group: int = 1,
    topk_group: int | None = None,
    group_score: str = "top2",
    scale: float = 1.0,
    mask: Tensor | None = None,
    experts: Tensor | None = None,
    validate: bool = True,
) -> Routing:
    """Send each token to the `k` experts with its highest logits. Ties go to the lower expert.

    The weights are float32, or float64 for float64 logits, and differentiable in the logits. NaN
    counts as `-inf`, and every row gets `k` distinct experts and finite weights. With a bias or a
    limit on the groups, the experts are compared by their score plus their bias instead.

    Args:
        logits: `[tokens, n_expert]`, of any float dtype, with up to 2048 experts.
        k: The experts for each token, up to 32.
        capacity: The most choices that an expert keeps, up to `2^28 / n_expert`, or None for all.
        score: "softmax" over all experts, or "sigmoid".
        normalize: Whether to divide the `k` scores by their sum. It is done before any is dropped.
        priority: Who gets slots first: "token" by token, "choice" by choice (all first choices,
            then all second ones), or by the highest "score" before normalizing, with ties by index.
        bias: `[n_expert]`, in float32. It changes only which experts are chosen, not their weights,
            and gets no gradient.
        n_group: The number of equal groups of consecutive experts, up to 32.
        topk_group: A token chooses only within this many of its best groups. None allows all.
        group_score: A group's score: the sum of its "top2" experts' or the "max" of them.
        scale: Multiplies the weights, after normalizing. It is rounded to float32.
        mask: `[tokens]`, bool, and False for padding. Such a token gets no expert, whatever its
            logits are, and is not counted.
        experts: `[tokens, k]`, int64 or int32. Those of an earlier routing without a capacity, to
            be replayed: they are taken as given, and weighed by these logits. -1 is no choice.
        validate: Whether any other id in `experts` that is out of range, or that a token has
            twice, raises `ValueError`, which waits for the device. If not, it counts as -1.

    Example:
        >>> logits = paddle.to_tensor([[2.0, 0.0], [1.0, 0.0], [0.0, 3.0]])
        >>> route(logits, k=1, capacity=1).experts.tolist()
        [[0], [-1], [1]]
    """
    options = (score, normalize, priority, bias, n_group, topk_group, group_score, scale, mask)
    return Routing(*_route(logits, k, capacity, *options, experts, validate))


# SOT passes only plain containers to and from a function that it takes whole.
@tracing.traced_whole
def _route(
    logits: Tensor,
    k: int,
    capacity: int | None,
    score: str,
    normalize: bool,
    priority: str,
    bias: Tensor | None,
    n_group: int,
    topk_group: int | None,
    group_score: str,
    scale: float,
    mask: Tensor | None,
    experts: Tensor | None,
    validate: bool,
) -> list[Tensor]:
    op = "route"
    _checks.tensor(op, "logits", logits, dtypes.FLOAT)
    k = _checks.integer(op, "k", k, 1)
    _checks.one_of(op, "score", score, SCORES)
    normalize = _checks.flag(op, "normalize", normalize)
    limit = _check_slots(op, 1, capacity, priority)
    if bias is not None:
        _check_vector(op, "bias", bias, dtypes.FLOAT32, logits)
        bias = ops.detached(bias)
    n_group = _checks.integer(op, "n_group", n_group, 1)
    n_kept = n_group if topk_group is None else _checks.integer(op, "topk_group", topk_group, 1)
    _checks.one_of(op, "group_score", group_score, GROUP_SCORES)
    scale = _checks.float32(op, "scale", scale, _checks.FLOAT32_TINY)
    check_mask(op, mask, logits)
    validate = _checks.flag(op, "validate", validate)
    options = (k, limit, score, normalize, priority)
    if experts is None:
        selection = n_group, n_kept, group_score
        outputs = ops.call("pco_moe_route", logits, bias, mask, *options, *selection, scale)
    else:
        _checks.tensor(op, "experts", experts, dtypes.INDEX)
        outputs = ops.call("pco_moe_replay", logits, experts, mask, *options, scale, validate)
    outputs[-1].stop_gradient = True  # Only the backward pass reads it.
    return _in_order(outputs)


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
    return Routing(*_assign(experts, weights, n_expert, capacity, priority, validate))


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
    options = (n_expert, limit, priority, validate)
    return _in_order(ops.call("pco_moe_assign", experts, weights, None, *options))


@tracing.traced_inside
def compact(
    routing: Routing,
    share: Share = NO_SHARE,
    limits: Tensor | None = None,
    pad_idle: bool = False,
) -> Routing:
    """Drop each expert's last choices from a routing without a capacity, and close up the rows.

    It ranks nothing again, and does not wait for the device. The layout stays that of a routing
    without a capacity, with the unused rows at the end.

    Args:
        routing: As `route` gave it.
        share: Gives the capacity from the number of tokens that are not padding.
        limits: `[n_expert]`, int64. The most choices that each expert keeps.
        pad_idle: Whether an expert without a choice gets one unused row. There are then `n_expert`
            more rows in all.
    """
    return Routing(*_compact(list(routing), share, limits, pad_idle))


@tracing.traced_whole
def _compact(
    routing: list[Tensor], share: Share, limits: Tensor | None, pad_idle: bool
) -> list[Tensor]:
    experts, weights, slots, counts, requested, _, _ = routing
    # Once an int has changed, SOT leaves it open. The TypeError makes it fix the int and try again.
    terms = [_checks.integer("compact", "share", term, 0) for term in share]
    kept = ops.call("pco_moe_compact", weights, experts, slots, counts, limits, *terms, pad_idle)
    return _in_order([*kept[:4], requested, *kept[4:]])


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

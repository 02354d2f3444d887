"""The single steps on expert ids that FastMoE-style layers, such as Paddle's, are built from."""

from __future__ import annotations

from paddle import Tensor

from .. import _checks
from .._paddle import dtypes, ops, tracing


@tracing.traced_whole
def number_count(gate_idx: Tensor, n_expert: int, *, validate: bool = True) -> Tensor:
    """Count the tokens of each expert, as int64 of shape `[n_expert]`.

    Args:
        gate_idx: Each token's expert, int64 or int32, of any shape. An id of -1 is not counted.
        n_expert: The number of experts, up to 2^24.
        validate: Whether any other id out of range raises `ValueError`, which waits for the device.
            If not, it is not counted.

    Example:
        >>> number_count(paddle.to_tensor([[0, 2], [0, -1]]), 4).tolist()
        [2, 0, 1, 0]
    """
    op = "number_count"
    _checks.tensor(op, "gate_idx", gate_idx, dtypes.INDEX)
    n_expert = _checks.integer(op, "n_expert", n_expert, 0)
    validate = _checks.flag(op, "validate", validate)
    return ops.call("pco_number_count", gate_idx, n_expert, validate)[0]


@tracing.traced_whole
def assign_pos(gate_idx: Tensor, cum_count: Tensor) -> Tensor:
    """List the flat indices of `gate_idx`, grouped by expert and in order within each.

    Args:
        gate_idx: Each token's expert, int64 or int32, of any shape. An id out of range is dropped.
        cum_count: The running sum of `number_count`: expert `e` gets the places from
            `cum_count[e - 1]` to `cum_count[e]`. Tokens that do not fit there are dropped.

    Returns:
        One int64 for each element of `gate_idx`. Places that no token takes hold -1.

    Example:
        >>> assign_pos(paddle.to_tensor([[0, 2], [0, -1]]), paddle.to_tensor([2, 2, 3])).tolist()
        [0, 2, 1, -1]
    """
    _checks.tensor("assign_pos", "gate_idx", gate_idx, dtypes.INDEX)
    _checks.tensor("assign_pos", "cum_count", cum_count, dtypes.INDEX)
    return ops.call("pco_assign_pos", gate_idx, cum_count)[0]


@tracing.traced_whole
def random_routing(topk_idx: Tensor, topk_value: Tensor, prob: Tensor) -> Tensor:
    """GShard's rule: drop a token's second choice if twice its weight is below the token's draw.

    Args:
        topk_idx: `[tokens, 2]`, int64 or int32.
        topk_value: `[tokens, 2]`, the weights, of any float dtype.
        prob: `[tokens]`, uniform draws from 0 to 1, of any float dtype.

    Returns:
        `topk_idx` with -1 for each dropped choice.

    Example:
        >>> weights = paddle.to_tensor([[0.9, 0.1], [0.6, 0.4]])
        >>> ids, draws = paddle.to_tensor([[0, 1], [2, 3]]), paddle.to_tensor([0.5, 0.5])
        >>> random_routing(ids, weights, draws).tolist()
        [[0, -1], [2, 3]]
    """
    op = "random_routing"
    _checks.tensor(op, "topk_idx", topk_idx, dtypes.INDEX)
    _checks.tensor(op, "topk_value", topk_value, dtypes.FLOAT)
    _checks.tensor(op, "prob", prob, dtypes.FLOAT)
    return ops.call("pco_random_routing", topk_idx, topk_value, prob)[0]

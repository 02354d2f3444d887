"""Expert capacity for mixture-of-experts layers. Claimants are always served in index order."""

from __future__ import annotations

from paddle import Tensor

from .. import _checks
from .._paddle import dtypes, ops, tracing


@tracing.traced_whole
def limit_by_capacity(expert_count: Tensor, capacity: Tensor, n_worker: int) -> Tensor:
    """Grant each worker's requests, in worker order, until an expert is full.

    Negative numbers count as 0, and large ones do not overflow. `capacity` is not changed.

    Args:
        expert_count: The tokens that each worker wants to send to each expert, int64 or int32, of
            shape `[n_worker, n_expert]` or that flattened.
        capacity: The tokens that each expert can take, int64 or int32, of shape `[n_expert]`.
        n_worker: The number of workers.

    Returns:
        The tokens granted, with the shape and dtype of `expert_count`.

    Example:
        >>> asked = paddle.to_tensor([[4, 1], [3, 2]])
        >>> limit_by_capacity(asked, paddle.to_tensor([5, 2]), n_worker=2).tolist()
        [[4, 1], [1, 1]]
    """
    op = "limit_by_capacity"
    _checks.tensor(op, "expert_count", expert_count, dtypes.INDEX)
    _checks.tensor(op, "capacity", capacity, dtypes.INDEX)
    n_worker = _checks.integer(op, "n_worker", n_worker, 1)
    return ops.call("pco_limit_by_capacity", expert_count, capacity, n_worker)[0]


@tracing.traced_whole
def prune_gate_by_capacity(
    gate_idx: Tensor, expert_count: Tensor, n_expert: int, n_worker: int, *, validate: bool = True
) -> Tensor:
    """Let each token, in index order, keep its expert while that expert's budget lasts.

    Args:
        gate_idx: Each token's expert, int64 or int32, of any shape. An id of -1 stays -1 and spends
            nothing.
        expert_count: Each expert's budget, int64 or int32, of shape `[n_worker, n_expert]` or that
            flattened. Negative budgets count as 0. It is not changed.
        n_expert: The number of experts on each worker.
        n_worker: The number of workers. Ids run from 0 to `n_worker * n_expert - 1`.
        validate: Whether any other id raises `ValueError`, which waits for the device. If not, it
            becomes -1.

    Returns:
        `gate_idx` with -1 for each token over budget.

    Example:
        >>> gate_idx = paddle.to_tensor([0, -1, 0, 1])
        >>> prune_gate_by_capacity(gate_idx, paddle.to_tensor([1, 1]), 2, 1).tolist()
        [0, -1, -1, 1]
    """
    op = "prune_gate_by_capacity"
    _checks.tensor(op, "gate_idx", gate_idx, dtypes.INDEX)
    _checks.tensor(op, "expert_count", expert_count, dtypes.INDEX)
    n_expert = _checks.integer(op, "n_expert", n_expert, 0)
    n_worker = _checks.integer(op, "n_worker", n_worker, 1)
    validate = _checks.flag(op, "validate", validate)
    return ops.call(
        "pco_prune_gate_by_capacity", gate_idx, expert_count, n_expert, n_worker, validate
    )[0]

"""Moves counts and rows between the ranks that share a layer's experts."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, distributed
from paddle.distributed.communication.group import Group

from .._paddle import modes


def gather(values: Tensor, group: Group) -> Tensor:
    """Every rank's `values`, stacked in the order of the ranks."""
    parts: list[Tensor] = []
    distributed.all_gather(parts, values, group=group)
    return paddle.stack(parts)


def exchange(rows: Tensor, traffic: Any, group: Group, n_row: int) -> Tensor:
    """Send `traffic[a, b]` rows from each rank `a` to each rank `b`. Differentiable.

    Rows leave and arrive in the order of the ranks. Any after the last one sent are ignored, and
    zeros follow the last that arrives, up to `n_row`. So the caller needs no empty tensor.
    """
    if rows.stop_gradient and modes.is_grad_enabled():
        # A peer may need its gradient, and would wait for ever if this rank recorded nothing.
        rows = rows.detach()
        rows.stop_gradient = False
    return _Exchange.apply(rows, traffic, group, n_row)


class _Exchange(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, rows: Tensor, traffic: Any, group: Group, n_row: int) -> Tensor:
        context.way_back = (traffic.T, group, rows.shape[0])
        return _move(rows, traffic, group, n_row)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _move(gradient, *context.way_back)


def _move(rows: Tensor, traffic: Any, group: Group, n_row: int) -> Tensor:
    move = _scatter_in_turn if group.backend == "GLOO" else _all_to_all
    arrived = move(rows, traffic, group) if traffic.any() else rows
    return _padded(arrived, 0, int(traffic[:, group.rank].sum()), n_row)


def _padded(rows: Tensor, start: int, count: int, n_row: int) -> Tensor:
    parts = [rows[start : start + count]] if count else []
    if count < n_row:
        parts.append(paddle.zeros([n_row - count, rows.shape[1]], rows.dtype))
    return paddle.concat(parts) if len(parts) > 1 else parts[0]


def _all_to_all(rows: Tensor, traffic: Any, group: Group) -> Tensor:
    sent, received = traffic[group.rank].tolist(), traffic[:, group.rank].tolist()
    arrived = paddle.empty([sum(received), rows.shape[1]], rows.dtype)
    # By name: Paddle 2.6 and 3 take the two tensors in opposite orders.
    distributed.alltoall_single(
        in_tensor=rows[: sum(sent)],
        out_tensor=arrived,
        in_split_sizes=sent,
        out_split_sizes=received,
        group=group,
    )
    return arrived


def _scatter_in_turn(rows: Tensor, traffic: Any, group: Group) -> Tensor:
    """Gloo has no all-to-all. Its `send` and `recv` pair up by the number of calls that each rank
    has made, so among three ranks they hang. All take part in a `scatter`, of equal pieces."""
    arrived = []
    for source, sizes in enumerate(traffic.tolist()):
        if not any(sizes):
            continue
        pieces = None
        if source == group.rank:
            pieces = [_padded(rows, sum(sizes[:i]), n, max(sizes)) for i, n in enumerate(sizes)]
        piece = paddle.empty([max(sizes), rows.shape[1]], rows.dtype)
        distributed.scatter(piece, pieces, src=group.ranks[source], group=group)
        if sizes[group.rank]:
            arrived.append(piece[: sizes[group.rank]])
    return paddle.concat(arrived) if arrived else rows

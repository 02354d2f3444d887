"""Moves counts and rows between the ranks that share a layer's experts."""

from __future__ import annotations

import pickle
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray
from paddle import Tensor, distributed
from paddle.distributed.communication.group import Group

from .._paddle import autograd, modes
from .permute import combine, dispatch
from .routing import NO_SHARE, Routing, Share, assign, compact

# By group, the number of its last exchange. All its ranks make them in the same order, and count
# from a random number, which tells one run from another.
_exchange_numbers: dict[int, int] = {}


def moment(group: Group) -> str:
    """A label that the ranks agree on at the same point of one run, without a message."""
    return f"{_exchange_numbers.get(group.id, 0):x}"


def _next_exchange(group: Group) -> int:
    if group.id not in _exchange_numbers:
        _exchange_numbers[group.id] = int(gather(secrets.randbits(62), group)[0])
    _exchange_numbers[group.id] += 1
    return _exchange_numbers[group.id]


def run_on_ranks(
    run_experts: Callable[[Tensor, Routing], Tensor],
    tokens: Tensor,
    fields: Sequence[Tensor],
    share: Share,
    group: Group,
    depths_differ: bool,
) -> tuple[Tensor, Tensor]:
    """This rank's output and all ranks' load, from the fields of a routing without a capacity.

    `run_experts` runs this rank's experts. Apart from that, this waits for the device once, for the
    ranks' counts, and once more if the depth of the experts' backward graph may differ by rank.
    """
    routing, n_rank = Routing(*fields), group.nranks
    asked = _gather_tensor(routing.requested, group)
    granted = _grant(asked, routing.experts.shape[1], share)
    counts = granted.reshape(n_rank, n_rank, -1)  # From, to, and the expert there.
    traffic, n_local = counts.sum(2), counts.shape[2]
    ids = np.tile(np.arange(n_local, dtype=np.int32), n_rank).repeat(counts[:, group.rank].ravel())
    # A copy to the device waits for it too, so these come before it has anything more to do.
    ids, load = (
        paddle.to_tensor(ids[:, None] if ids.size else [[-1]]),
        paddle.to_tensor(asked.sum(0)),
    )
    if share != NO_SHARE:
        routing = compact(routing, limits=paddle.to_tensor(granted[group.rank]))

    arrived = exchange(dispatch(tokens, routing), traffic, group, ids.shape[0])
    ones = paddle.ones(ids.shape, routing.weights.dtype)
    outputs = run_experts(arrived, assign(ids, ones, n_local, validate=False))
    if depths_differ:
        outputs = equalize_depth(outputs, arrived, group)
    returned = exchange(outputs, traffic.T, group, routing.sources.shape[0])
    return combine(returned, routing), load


def _grant(asked: NDArray[np.int64], k: int, share: Share) -> NDArray[np.int64]:
    """The choices that each rank may send to each expert. Lower ranks are served first."""
    if share == NO_SHARE:
        return asked
    numerator, offset, denominator = share
    capacity = (int(asked.sum()) // k * numerator + offset) // denominator
    return np.diff(np.minimum(asked.cumsum(0), capacity), axis=0, prepend=0)


def gather(integers: ArrayLike, group: Group) -> NDArray[np.int64]:
    """Every rank's integers, stacked in the order of the ranks."""
    table = np.zeros((group.nranks, *np.shape(integers)), np.int64)
    table[group.rank] = integers
    return _summed(paddle.to_tensor(table), group)


def _gather_tensor(integers: Tensor, group: Group) -> NDArray[np.int64]:
    """The same for integers on the device, which are not read before they have been gathered."""
    rows = [paddle.zeros_like(integers)] * group.nranks
    rows[group.rank] = integers
    return _summed(paddle.stack(rows), group)


def _summed(table: Tensor, group: Group) -> NDArray[np.int64]:
    distributed.all_reduce(table, group=group)
    return table.numpy()


def broadcast(value: Any, source: int, group: Group) -> Any:
    """The Python object that the group's rank `source` passes."""
    data = np.frombuffer(pickle.dumps(value if group.rank == source else None), np.uint8)
    size = int(gather(data.size, group)[source])
    message = paddle.to_tensor(data) if group.rank == source else paddle.empty([size], "uint8")
    distributed.broadcast(message, src=group.ranks[source], group=group)
    return pickle.loads(message.numpy())


def exchange(rows: Tensor, traffic: Any, group: Group, n_row: int) -> Tensor:
    """Send `traffic[a, b]` rows from each rank `a` to each rank `b`. Differentiable.

    Rows leave and arrive in the order of the ranks. Any after the last one sent are ignored, and
    zeros follow the last that arrives, up to `n_row`. So the caller needs no empty tensor.
    """
    if rows.stop_gradient and modes.is_grad_enabled():
        # A peer may need its gradient, and would wait for ever if this rank recorded nothing.
        rows = rows.detach()
        rows.stop_gradient = False
    number, n_sent = _next_exchange(group), rows.shape[0]

    def backward(gradient: Tensor) -> Tensor:
        if (gather(number, group) != number).any():
            raise RuntimeError(
                "MoELayer: the ranks' backward passes reached their layers in different orders. "
                "Outside the experts, every rank must compute the same graph."
            )
        return _move(gradient.detach(), traffic.T, group, n_sent)

    return autograd.with_gradient(rows, lambda sent: _move(sent, traffic, group, n_row), backward)


def equalize_depth(outputs: Tensor, inputs: Tensor, group: Group) -> Tensor:
    """`outputs`, which are as far from `inputs` in the backward graph on every rank.

    Paddle goes through that graph breadth first. If the experts of two layers side by side differed
    in depth between the ranks, each rank would reach the layers' exchanges in its own order.
    """
    if modes.is_grad_enabled():
        depth = autograd.depth(outputs, inputs)
        for _ in range(gather(depth, group).max() - depth):
            outputs = autograd.add_node(outputs)
    return outputs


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
    """Paddle 2.6 refuses a piece of size 0, so such a piece travels as one row of zeros."""
    sent, received = traffic[group.rank], traffic[:, group.rank]
    if sent.all():
        rows = rows[: int(sent.sum())]
    else:
        rows = paddle.concat([_padded(rows, start, n, max(n, 1)) for start, n in _pieces(sent, 0)])
    sent_sizes, received_sizes = (sizes.clip(min=1).tolist() for sizes in (sent, received))
    arrived = paddle.empty([sum(received_sizes), rows.shape[1]], rows.dtype)
    # By name: Paddle 2.6 and 3 take the two tensors in opposite orders.
    distributed.alltoall_single(
        in_tensor=rows,
        out_tensor=arrived,
        in_split_sizes=sent_sizes,
        out_split_sizes=received_sizes,
        group=group,
    )
    if received.all() or not received.any():
        return arrived
    return paddle.concat([arrived[start : start + n] for start, n in _pieces(received, 1) if n])


def _pieces(sizes: Any, min_rows: int) -> list[tuple[int, int]]:
    """Each piece's start and size, in a tensor where every piece takes at least `min_rows`."""
    taken = sizes.clip(min=min_rows)
    return list(zip((taken.cumsum() - taken).tolist(), sizes.tolist()))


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

"""Serves the tensors of `paddle.distributed.shard_tensor` in dygraph.

Paddle's own handling of them in custom ops crashes or loses results. Here each is made replicated,
every rank runs the op on its own copy, and the results are replicated too.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from paddle import Tensor, distributed
from paddle.distributed.auto_parallel import api

from .dtypes import is_float
from .modes import PADDLE_3, is_grad_enabled


def find(arguments: Iterable[Any]) -> Tensor | None:
    """The first of the arguments that is a distributed tensor."""
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.is_dist():
            return argument
    return None


def _replicated(like: Tensor) -> list[Any]:
    return [distributed.Replicate()] * len(like.placements)


def to_local(value: Any) -> Any:
    """A distributed tensor as an ordinary one with all its elements. Other values are kept."""
    if find([value]) is None:
        return value
    mesh, replicated = value.process_mesh, _replicated(value)
    if not all(placement.is_replicated() for placement in value.placements):
        value = distributed.reshard(value, mesh, replicated)
    if PADDLE_3:
        return api.dtensor_to_local(value, mesh, replicated)
    if is_grad_enabled() and is_float(value) and not value.stop_gradient:
        raise TypeError(
            "paddle_custom_ops: on Paddle 2.6 no gradient can reach a distributed tensor. "
            "Detach it, or use Paddle 3."
        )
    return value._local_value()


def from_local(local: Tensor, like: Tensor) -> Tensor:
    """A result that every rank has, as a replicated tensor on the mesh of `like`."""
    if PADDLE_3:
        result = api.dtensor_from_local(local, like.process_mesh, _replicated(like))
    elif local.stop_gradient:
        result = distributed.shard_tensor(local, like.process_mesh, _replicated(like))
    else:
        return local  # Paddle 2.6 would cut the gradient off. Its ops take an ordinary tensor too.
    result.stop_gradient = local.stop_gradient
    return result


def placed_like(replicated: Tensor, like: Tensor) -> Tensor:
    if all(placement.is_replicated() for placement in like.placements):
        return replicated
    return distributed.reshard(replicated, like.process_mesh, like.placements)

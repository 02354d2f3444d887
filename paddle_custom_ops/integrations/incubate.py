"""Puts these ops behind the MoE layer and gates of `paddle.incubate.distributed.models.moe`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType

import numpy as np
import paddle
from paddle import Tensor

import paddle_custom_ops as pco

__all__ = ["patch", "unpatch"]

# The first defines the five ops. The second holds its own references to four of them.
_MODULES = (
    "paddle.distributed.models.moe.utils",
    "paddle.incubate.distributed.models.moe.utils",
    "paddle.incubate.distributed.models.moe.moe_layer",
)


def _number_count(numbers: Tensor, upper_range: int) -> Tensor:
    return pco.number_count(numbers, upper_range).astype(numbers.dtype)


def _assign_pos(x: Tensor, cum_count: Tensor) -> Tensor:
    """Paddle's version ends at the last token that has an expert."""
    kept = int(cum_count[-1])
    return pco.assign_pos(x, cum_count)[:kept] if kept else paddle.empty([0], "int64")


def _random_routing(topk_idx: Tensor, topk_value: Tensor, prob: Tensor, topk: int = 2) -> Tensor:
    if topk != 2:
        raise ValueError(f"random_routing: topk must be 2, but is {topk}")
    return pco.random_routing(topk_idx, topk_value, prob)


def _local_gather(inp: Tensor, pos: Tensor, n_row: int, maybe_overlap: bool = True) -> Tensor:
    """Row `pos[i]` gets `inp[i]`. Where a token's gradients meet, Paddle's version keeps only one.

    Here they are added in order, one at a time for each token, since atomics would give other bits
    on each run.
    """
    wide = inp if inp.dtype == paddle.float64 else inp.astype("float32")
    result = paddle.zeros([n_row, inp.shape[-1]], wide.dtype)
    if not pos.shape[0]:
        return result.astype(inp.dtype)
    if not maybe_overlap:
        return paddle.scatter(result, pos, wide).astype(inp.dtype)
    targets = pos.numpy()
    rows = np.arange(len(targets))
    while rows.size:
        tokens, firsts = np.unique(targets[rows], return_index=True)
        own = paddle.index_select(wide, paddle.to_tensor(rows[firsts]))
        result = paddle.index_add(result, paddle.to_tensor(tokens), 0, own)
        rows = np.delete(rows, firsts)
    return result.astype(inp.dtype)


_OURS: dict[str, Callable[..., Tensor]] = {
    "_number_count": _number_count,
    "_assign_pos": _assign_pos,
    "_limit_by_capacity": pco.limit_by_capacity,
    "_prune_gate_by_capacity": pco.prune_gate_by_capacity,
    "_random_routing": _random_routing,
    "_local_gather": _local_gather,
}
_replaced: dict[tuple[ModuleType, str], Callable[..., Tensor]] = {}


def patch() -> None:
    """Make Paddle's incubate MoE call these ops, in this whole process, until `unpatch`.

    It holds for layers that exist already. A second call changes nothing.
    """
    # Import them all first, or a later one would take ours for the originals.
    modules = [importlib.import_module(name) for name in _MODULES]
    for module in modules:
        for name in _OURS.keys() & vars(module).keys():
            _replaced.setdefault((module, name), getattr(module, name))
            setattr(module, name, _OURS[name])


def unpatch() -> None:
    """Give Paddle's incubate MoE its own ops back. Without a `patch` before, it does nothing."""
    while _replaced:
        (module, name), original = _replaced.popitem()
        setattr(module, name, original)

"""The state of a model whose experts are spread over ranks, as if one process had them all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.communication.group import Group

from .. import _checks
from .._paddle import marks
from . import parallel
from .gated import GatedExperts
from .layer import MoELayer


def full_state_dict(model: nn.Layer) -> dict[str, Tensor]:
    """`model.state_dict()` of one process that has all the experts. Every rank must call it.

    Every rank gets the whole state. The experts of layers with a group are copies in CPU memory.

    Example:
        >>> layer = pco.moe.MoELayer(paddle.nn.Linear(8, 2), [paddle.nn.Linear(8, 8)] * 2, k=2)
        >>> set_full_state_dict(layer, full_state_dict(layer))
        ([], [])
    """
    model = _unwrapped("full_state_dict", model)
    state = {key: value for key, value in model.state_dict().items() if not _names_rank(key)}
    for prefix, experts, group in spread_experts(model):
        gather = _gather_stacked if isinstance(experts, GatedExperts) else _gather_list
        for name, array in gather(_take(state, prefix), experts, group):
            state[prefix + name] = paddle.to_tensor(array, place=paddle.CPUPlace())
    return state


def _names_rank(key: str) -> bool:
    return (marks.setting_in(key) or "").startswith("rank")


def _gather_stacked(own: dict[str, Tensor], _: nn.Layer, group: Group) -> Iterator[tuple[str, Any]]:
    for name, tensor in own.items():
        array = tensor.numpy()
        if marks.setting_in(name):
            yield name, array
            continue
        parts = [parallel.broadcast(array, rank, group) for rank in range(group.nranks)]
        yield name, np.concatenate(parts)


def _gather_list(
    own: dict[str, Tensor], experts: nn.LayerList, group: Group
) -> Iterator[tuple[str, Any]]:
    states = [_take(own, f"{i}.") for i in range(len(experts))]
    for expert in range(len(experts) * group.nranks):
        rank, local = divmod(expert, len(experts))
        arrays = {name: t.numpy() for name, t in states[local].items() if rank == group.rank}
        for name, array in parallel.broadcast(arrays, rank, group).items():
            yield f"{expert}.{name}", array


def set_full_state_dict(model: nn.Layer, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Load a state that has all the experts. Each rank takes its own, and none waits for another.

    Returns:
        The missing and the unexpected keys, as from `set_state_dict`.

    Raises:
        ValueError: If the state lacks one of this rank's experts, or has only one rank's. The
            model is then unchanged.
    """
    op = "set_full_state_dict"
    model = _unwrapped(op, model)
    if not isinstance(state, Mapping):
        raise _checks.wrong_type(op, "state", "a dict", state)
    rest, own = dict(state), model.state_dict()
    full_names = {}
    for prefix, layer, group in spread_experts(model):
        if isinstance(layer, GatedExperts):
            for key in (n for n in own if n.startswith(prefix) and not marks.setting_in(n)):
                rest[key] = _own_part(rest.get(key), key, own[key].shape[0], group)
            continue
        n_local = len(layer)
        experts = [_take(rest, f"{prefix}{e}.") for e in range(n_local * group.nranks)]
        for local in range(n_local):
            expert = group.rank * n_local + local
            here, there = f"{prefix}{local}.", f"{prefix}{expert}."
            needed = [name.removeprefix(here) for name in own if name.startswith(here)]
            if needed and not (experts[expert] and any(experts[n_local:])):
                lacking = prefix + str(n_local if experts[expert] else expert)
                raise _lacks(f"no {lacking!r}")
            rest.update({here + name: value for name, value in experts[expert].items()})
            full_names.update({here + name: there + name for name in (*needed, *experts[expert])})
    missing, unexpected = (
        [full_names.get(n, n) for n in keys] for keys in model.set_state_dict(rest)
    )
    return missing, unexpected


def _own_part(stacked: Any, key: str, n_local: int, group: Group) -> Any:
    """This rank's `n_local` entries, from a tensor or an array whose first axis has all the ranks'.

    Quantized experts' scales have many entries for each expert, but also in the experts' order.
    """
    if stacked is None:
        raise _lacks(f"no {key!r}")
    if list(stacked.shape[:1]) != [n_local * group.nranks]:
        raise _lacks(f"{key!r} of shape {list(stacked.shape)} for {n_local * group.nranks}")
    array = stacked.numpy() if isinstance(stacked, Tensor) else stacked
    return array[group.rank * n_local :][:n_local]


def _lacks(found: str) -> ValueError:
    return ValueError(
        f"set_full_state_dict: state must have all the experts, but has {found}. "
        "Load a state that one rank saved for itself with set_state_dict, on that rank."
    )


def _unwrapped(op: str, model: nn.Layer) -> nn.Layer:
    """`DataParallel` and fleet's wrappers leave their own name out of the state's keys."""
    if not isinstance(model, nn.Layer):
        raise _checks.wrong_type(op, "model", "a Layer", model)
    while list(model._sub_layers) == ["_layers"] and not any(
        key.startswith("_layers.") for key in model.state_dict()
    ):
        model = model._layers
    return model


def spread_experts(layer: nn.Layer, prefix: str = "") -> Iterator[tuple[str, Any, Group]]:
    """For each layer with a group: its experts' prefix in the state, this rank's experts, and
    the group. A layer that the model holds twice comes twice, as in the state."""
    for key, child in layer._sub_layers.items():
        if key == "experts" and isinstance(layer, MoELayer) and layer._group:
            yield f"{prefix}experts.", child, layer._group
        elif child is not None:
            yield from spread_experts(child, f"{prefix}{key}.")


def _take(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove the entries whose keys start with `prefix`, and return them without it."""
    keys = [key for key in state if key.startswith(prefix)]
    return {key.removeprefix(prefix): state.pop(key) for key in keys}

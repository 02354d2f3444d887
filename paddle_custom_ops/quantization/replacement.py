"""Replaces the layers of a model, and leaves nothing that silently goes on using the old ones."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from paddle import nn

from .._paddle import dtypes, modes, tracing
from ..formats.quantized_layer import ByRole, QuantizedLayer
from ..moe.layer import MoELayer
from . import rules, sublayers

# Roles of one shape. The second has the gate's and up's rows in turn.
_ALIASES = {"gate_up_interleaved": "gate_up_proj"}
_REGISTERED = ("_sub_layers", "_parameters", "_buffers")


def replacements(
    op: str, layers: Mapping[str, nn.Layer], weights: Mapping[str, ByRole]
) -> dict[str, QuantizedLayer]:
    """Quantized layers for `install`, by the full names of the layers that they stand for.

    This changes nothing and reads no values, so the model may have been built under `LazyGuard`.
    Each new layer shares its biases with the old one, and its buffers with the given weights: to
    tie two layers, give both the same `QuantizedTensor`. An old layer may be quantized itself.

    Raises:
        ValueError: If the model has no layer of some name that fits its weights.
    """
    made: dict[int, QuantizedLayer] = {}
    for name, given in weights.items():
        if not name or name not in layers:
            raise ValueError(f"{op}: model must have a sublayer {name!r}, but has none")
        if id(layers[name]) not in made:
            made[id(layers[name])] = _replacement(op, name, layers[name], given)
    return {name: made[id(layer)] for name, layer in layers.items() if id(layer) in made}


def attach(experts: nn.Layer, name: str, adapter: nn.Layer | None) -> None:
    """Give stacked experts an adapter, or with None take it away. Call `install` afterwards."""
    others = tuple(own for own in rules.adapter_names(experts) if own != name)
    experts._adapter_names = others if adapter is None else (*others, name)
    if adapter is None:
        del experts._sub_layers[name]
    else:
        experts.add_sublayer(name, adapter)


def install(
    model: nn.Layer,
    layers: Mapping[str, nn.Layer],
    op: str | None = None,
    changed: Sequence[nn.Layer] = (),
) -> None:
    """Put layers into the model under these full names. This cannot fail.

    With an `op`, the old layers raise from now on. Leave it out if the new ones hold and call them.
    `changed` are other layers that compute something else than they did.
    """
    slots = [slot for slot in sublayers.slots(model) if slot.name in layers]
    successors = {id(slot.layer): layers[slot.name] for slot in slots}
    for layer in sublayers.by_name(model).values():
        for key, value in vars(layer).items():
            if key not in _REGISTERED:
                vars(layer)[key] = _redirected(value, successors)
    for name, parent, key, layer in slots:
        parent.add_sublayer(key, layers[name])
        for adapter in rules.adapter_names(layer):
            attach(layers[name], adapter, layer._sub_layers[adapter])
        if op:
            layer.forward = functools.partial(_refuse_call, op, name)
    stale = [*(slot.layer for slot in slots), *changed]
    tracing.forget_programs([t for own in stale for t in (*own.parameters(), *own.buffers())])
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, MoELayer):
            layer._mark_experts()
    rules.adapt(model)


def _redirected(value: Any, successors: Mapping[int, nn.Layer], depth: int = 3) -> Any:
    """An attribute with the new layers in it. A plain list or dict is changed in place."""
    if depth and type(value) is tuple:
        items = tuple(_redirected(item, successors, depth - 1) for item in value)
        return value if all(a is b for a, b in zip(items, value)) else items
    if depth and isinstance(value, (list, dict)):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := _redirected(item, successors, depth - 1)) is not item:
                value[key] = new
    return successors.get(id(value), value)


def _refuse_call(op: str, name: str, *arguments: Any, **options: Any) -> NoReturn:
    raise ValueError(
        f"{op} has replaced this layer, which was {name!r}. Take the new one from the model."
    )


def _replacement(op: str, name: str, layer: nn.Layer, weights: ByRole) -> QuantizedLayer:
    where = f"{op}: model's layer {name!r}"
    if isinstance(layer, QuantizedLayer):
        cls, dtype = type(layer), layer._dtype
        shapes = {role: q.shape for role, q in layer._weights().items()}
        old = list(layer._buffers.values())
    else:
        rule = rules.rule_for(layer)
        if rule is None or (reason := rules.obstacle(layer, rule)):
            raise ValueError(f"{where} cannot be quantized: {reason if rule else rules.UNKNOWN}")
        old = [getattr(layer, parameter) for parameter in rule.roles]
        cls, dtype, shapes = rule.replacement, dtypes.name_of(old[0].dtype), {}
        for role, weight in zip(rule.roles.values(), old):
            *rest, rows, columns = weight.shape
            shapes[role] = [*rest, columns, rows] if rule.transposed else [*rest, rows, columns]
    expected = {_ALIASES.get(role, role): shape for role, shape in shapes.items()}
    found = {_ALIASES.get(role, role): list(q.shape) for role, q in weights.items()}
    if found != expected or len(found) != len(weights):
        raise ValueError(f"{where} needs weights of the shapes {expected}, but they have {found}")

    new = cls._replacing(layer, weights)
    new.training, new._dtype, new._has_float_weights = layer.training, dtype, True
    for key, value in vars(layer).items():  # Model code may read what it has set on the layer.
        if not (key.startswith("_") or hasattr(cls, key) or hasattr(new, key)):
            setattr(new, key, value)
    # DataParallel leaves a rank's own experts alone by this mark, which 2.6's buffers cannot take.
    if modes.PADDLE_3 and getattr(old[0], "no_sync", False):
        for buffer in new._buffers.values():
            buffer.no_sync = True
    return new

"""Replaces the layers of a model with quantized ones."""

from __future__ import annotations

from collections.abc import Mapping

from paddle import nn

from .._paddle import dtypes, modes
from ..formats.quantized_layer import ByRole, QuantizedLayer
from ..formats.tensor import QuantizedTensor
from . import rules
from .sublayers import slots

# Roles of one shape. The second has the gate's and up's rows in turn.
_ALIASES = {"gate_up_interleaved": "gate_up_proj"}


def quantized_weights(model: nn.Layer) -> dict[str, dict[str, QuantizedTensor]]:
    """Each quantized layer's weights by role, under every full name that the layer has.

    Their tensors are the layers' buffers themselves, so shared and tied weights have one `codes`.
    If `model` is itself a quantized layer, its name is "".
    """
    layers = {"": model, **{slot.name: slot.layer for slot in slots(model)}}
    return {n: layer._weights() for n, layer in layers.items() if isinstance(layer, QuantizedLayer)}


def replacements(
    op: str, model: nn.Layer, weights: Mapping[str, ByRole]
) -> dict[str, QuantizedLayer]:
    """Quantized layers for `install`, by the full names of the layers that they stand for.

    This changes nothing and reads no values, so the model may have been built under `LazyGuard`.
    Each new layer shares its biases with the old one, and its buffers with the given weights: to
    tie two layers, give both the same `QuantizedTensor`. An old layer may be quantized itself.

    Raises:
        ValueError: If the model has no layer of some name that fits its weights.
    """
    layers = {slot.name: slot.layer for slot in slots(model)}
    made: dict[int, QuantizedLayer] = {}
    for name, given in weights.items():
        if name not in layers:
            raise ValueError(f"{op}: model must have a sublayer {name!r}, but has none")
        if id(layers[name]) not in made:
            made[id(layers[name])] = _replacement(op, name, layers[name], given)
    return {name: made[id(layer)] for name, layer in layers.items() if id(layer) in made}


def install(model: nn.Layer, layers: Mapping[str, nn.Layer]) -> None:
    """Put layers into the model under these full names. This cannot fail."""
    for slot in list(slots(model)):
        if slot.name in layers:
            slot.parent.add_sublayer(slot.key, layers[slot.name])
    rules.adapt(model)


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

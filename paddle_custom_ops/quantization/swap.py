"""Finds the layers of a model, and swaps them for quantized ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from paddle import nn

from .. import _checks
from .._paddle import dtypes, modes
from . import kinds
from .base import QuantizedLayer, Weights
from .tensor import QuantizedTensor

# Roles of one shape. The second has the gate's and up's rows in turn.
_ALIASES = {"gate_up_interleaved": "gate_up_proj"}


class Slot(NamedTuple):
    """A place where a model holds a layer. A shared layer has several."""

    name: str
    parent: nn.Layer
    key: str
    layer: nn.Layer


def slots(parent: nn.Layer, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[Slot]:
    """Paddle's `named_sublayers` would give only the first name of a shared layer."""
    above = (*above, id(parent))
    for key, layer in parent._sub_layers.items():
        if layer is not None and id(layer) not in above:
            yield Slot(prefix + key, parent, key, layer)
            yield from slots(layer, f"{prefix}{key}.", above)


def matching(op: str, argument: str, places: list[Slot], patterns: Iterable[str]) -> list[str]:
    """The full names that the patterns match. Each must match some."""
    if isinstance(patterns, (str, nn.Layer)) or not isinstance(patterns, Iterable):
        raise _checks.wrong_type(op, argument, "a list of names", patterns)
    found = []
    for pattern in patterns:
        if not isinstance(pattern, str):
            kind = type(pattern).__name__
            raise TypeError(f"{op}: {argument} must hold only str, but has a {kind}")
        names = [slot.name for slot in places if fnmatchcase(slot.name, pattern)]
        if not names:
            raise ValueError(
                f"{op}: {argument} has {pattern!r}, which matches no sublayer's full name"
            )
        found += names
    return found


def quantized_weights(model: nn.Layer) -> dict[str, dict[str, QuantizedTensor]]:
    """Each quantized layer's weights by role, under every full name that the layer has.

    Their tensors are the layers' buffers themselves, so shared and tied weights have one `codes`.
    If `model` is itself a quantized layer, its name is "".
    """
    layers = {"": model, **{slot.name: slot.layer for slot in slots(model)}}
    return {n: layer._weights() for n, layer in layers.items() if isinstance(layer, QuantizedLayer)}


def replacements(
    op: str, model: nn.Layer, weights: Mapping[str, Weights]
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
    from ..integrations.paddlenlp import _layers  # It imports this package.

    for slot in list(slots(model)):
        if slot.name in layers:
            slot.parent.add_sublayer(slot.key, layers[slot.name])
    _layers.adapt(model)


def _replacement(op: str, name: str, layer: nn.Layer, weights: Weights) -> QuantizedLayer:
    where = f"{op}: model's layer {name!r}"
    if isinstance(layer, QuantizedLayer):
        cls, dtype = type(layer), layer._dtype
        shapes = {role: q.shape for role, q in layer._weights().items()}
        old = list(layer._buffers.values())
    else:
        kind = kinds.kind_of(layer)
        if kind is None or (reason := kinds.obstacle(layer, kind)):
            raise ValueError(f"{where} cannot be quantized: {reason if kind else kinds.UNKNOWN}")
        old = [getattr(layer, parameter) for parameter in kind.roles]
        cls, dtype, shapes = kind.replacement, dtypes.name_of(old[0].dtype), {}
        for role, weight in zip(kind.roles.values(), old):
            *rest, rows, columns = weight.shape
            shapes[role] = [*rest, columns, rows] if kind.transposed else [*rest, rows, columns]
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

"""Finds the layers of a model, by their places and by patterns of names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from paddle import nn

from .. import _checks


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

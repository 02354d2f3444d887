"""Finds the layers of a model, by their places and by patterns of names."""

from __future__ import annotations

import bisect
import fnmatch
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from paddle import nn

from .. import _checks

_WILDCARD = re.compile(r"[*?[\]]")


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


def by_name(model: nn.Layer) -> dict[str, nn.Layer]:
    """Every layer under each of its full names. The model's own is empty."""
    return {"": model, **{slot.name: slot.layer for slot in slots(model)}}


def matching(op: str, argument: str, places: list[Slot], patterns: Iterable[str]) -> list[str]:
    """The full names that the patterns match. Each must match some."""
    if isinstance(patterns, (str, nn.Layer)) or not isinstance(patterns, Iterable):
        raise _checks.wrong_type(op, argument, "a list of names", patterns)
    found, known = [], {slot.name for slot in places}
    # A pattern's fixed start and end narrow it down to a range of one of these.
    forward, backward = sorted(known), sorted(name[::-1] for name in known)
    for pattern in patterns:
        if not isinstance(pattern, str):
            kind = type(pattern).__name__
            raise TypeError(f"{op}: {argument} must hold only str, but has a {kind}")
        if pattern in known and not _WILDCARD.search(pattern):
            found.append(pattern)
            continue
        pieces = _WILDCARD.split(pattern)
        by_start, by_end = _starting(forward, pieces[0]), _starting(backward, pieces[-1][::-1])
        candidates = (
            [forward[i] for i in by_start]
            if len(by_start) <= len(by_end)
            else [backward[i][::-1] for i in by_end]
        )
        names = fnmatch.filter(candidates, pattern)
        if not names:
            hint = f". Try '*.{pattern}'." if fnmatch.filter(known, f"*.{pattern}") else ""
            raise ValueError(
                f"{op}: {argument} has {pattern!r}, which matches no sublayer's full name{hint}"
            )
        found += names
    return found


def _starting(names: list[str], start: str) -> range:
    """The indices of the sorted names that start so."""
    return range(*(bisect.bisect_left(names, start + end) for end in ("", chr(sys.maxunicode))))

"""Notices changes to hundreds of layers, in much less time than it takes to inspect them."""

from __future__ import annotations

from itertools import repeat
from operator import attrgetter, contains, is_
from typing import Any

from paddle import nn

_TABLES = ("_sub_layers", "_parameters", "_buffers", "_forward_pre_hooks", "_forward_post_hooks")


class Snapshot:
    """The classes, `forward`s, hooks, sublayers and tensors of some layers and of their children.

    Tensors count by identity, so new values in one are no change. The loops are left to `map`.
    """

    def __init__(self, layers: list[nn.Layer]) -> None:
        self._top = layers
        children = [child for layer in layers for child in layer.children()]
        self._layers = layers + children
        self._members = list(map(vars, self._layers))
        tables = [members[name] for members in self._members for name in _TABLES]
        self._empty = [table for table in tables if not table]
        self._filled = list(filter(None, tables))
        self._entries = list(zip(*((t, *item) for t in self._filled for item in t.items())))
        self._classes = list(dict.fromkeys(map(type, self._layers)))
        self._code = self._read_code()

    def describes(self, layers: list[nn.Layer]) -> bool:
        """Whether these are the same layers, and nothing in them has changed."""
        tables, keys, values = self._entries
        return (
            layers == self._top
            and not any(self._empty)
            and sum(map(len, self._filled)) == len(keys)
            and all(map(is_, map(dict.get, tables, keys), values))
            and self._read_code() == self._code
        )

    def _read_code(self) -> tuple[list[Any], ...]:
        return (
            list(map(type, self._layers)),
            list(map(attrgetter("forward", "__call__"), self._classes)),
            list(map(contains, self._members, repeat("forward"))),
        )

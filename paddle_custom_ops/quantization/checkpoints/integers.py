"""Makes a `QuantizedTensor` of integers, from the parts that its writer's module read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from ... import _checks
from ...formats.tensor import DTYPES, QuantizedTensor
from .. import _files
from .._files import Entry
from .errors import OP, bad_tensor, wrong_shape
from .layout import Config, check_range, largest_scale

Array = NDArray[Any]
Parts = dict[str, tuple[str, ...]]


class Stored(NamedTuple):
    """A matrix whose rows are its outputs. A value is `scale * (code - zero)`.

    Attributes:
        codes: The bytes of each row, with the first code in the low bits. They may be padded.
        scales: `[rows, groups]`, or `[1, 1]`.
        zeros: Likewise, or None for the middle code.
        order: As in a `QuantizedTensor`. The codes are not yet in it.
    """

    bits: int
    width: int
    group_size: int
    codes: Array
    scales_entry: Entry
    scales: Array
    zeros: Array | None
    order: Array | None


class IntegerLayout(NamedTuple):
    """A `Layout`. Its `reader` gets the tensors by their suffixes, and checks their shapes."""

    name: str
    dtypes: Parts
    reader: Callable[[dict[str, Entry], Config], Stored]

    @classmethod
    def all_of(
        cls, name: str, needed: Parts, optional: Parts, reader: Callable[..., Stored]
    ) -> Iterator[IntegerLayout]:
        """One for each choice of the optional tensors, the fullest first."""
        for count in range(len(optional), -1, -1):
            for chosen in itertools.combinations(optional.items(), count):
                yield cls(name, {**needed, **dict(chosen)}, reader)

    def parts(self) -> Parts:
        return self.dtypes

    def check(self, parts: list[Entry], entries: Mapping[str, Entry], config: Config) -> _Weight:
        return _Weight(self, dict(zip(self.dtypes, parts)), config)


class _Weight(NamedTuple):
    layout: IntegerLayout
    parts: dict[str, Entry]
    config: Config

    def read(self, dtype: str) -> QuantizedTensor:
        _files.check_mode(OP)
        stored = self.layout.reader(self.parts, self.config)
        bits, width, zeros, order = stored.bits, stored.width, stored.zeros, stored.order
        bound = largest_scale(stored.scales_entry, stored.scales) * 255
        codes = stored.codes[:, : -(-width * bits // 8)]
        if order is not None or width * bits % 8:
            columns = np.arange(width) if order is None else order
            codes = pack(unpack(codes, bits).take(columns, axis=1), bits)
        if zeros is not None and self.config.is_symmetric and (zeros == 1 << bits - 1).all():
            zeros = None
        grid = (len(codes), stored.scales.shape[1])

        def column(array: Array) -> Tensor:
            return _files.to_tensor(np.broadcast_to(array, grid).reshape(-1, 1))

        q = QuantizedTensor(
            _files.to_tensor(codes),
            column(stored.scales),
            [len(codes), width],
            DTYPES[dtype],
            f"int{bits}" if zeros is None else f"uint{bits}",
            stored.group_size,
            "planar",
            zeros=None if zeros is None else column(zeros),
            order=None if order is None else _files.to_tensor(order[None]),
        )
        check_range(q, stored.scales_entry, bound, dtype)
        return q


def read(entry: Entry, shape: list[int] | None = None) -> Array:
    """`shape` is the one that it must have."""
    if shape is not None and entry.shape != shape:
        raise wrong_shape(entry, shape)
    return _files.read_array(OP, entry).reshape(entry.shape)


def as_bytes(words: Array) -> Array:
    return np.ascontiguousarray(words).view(np.uint8)


def unpack(rows: Array, bits: int) -> Array:
    """From bytes to codes."""
    return rows if bits == 8 else np.stack([rows & 15, rows >> 4], -1).reshape(len(rows), -1)


def pack(codes: Array, bits: int) -> Array:
    if bits == 8:
        return codes
    rows = codes[:, ::2].copy()
    rows[:, : codes.shape[1] // 2] |= codes[:, 1::2] << 4
    return rows


def add_group_size(path: Path, size: Any, config: Config) -> None:
    if size not in (None, -1):  # -1 stands for a whole row.
        size = _checks.integer(OP, f"group_size in {path}", size, 1)
        config.integers.group_sizes.add(size)


def find_group_size(scales: Entry, width: int, n_group: int, config: Config) -> int:
    """Single layers may differ from the config. Then their groups must fill a row."""
    if n_group == 1:
        return width
    sizes = [g for g in config.integers.group_sizes if -(-width // g) == n_group]
    if not sizes and n_group and width % n_group == 0:
        sizes = [width // n_group]
    if len(sizes) != 1 or sizes[0] % 2:
        fault = f"has shape {scales.shape}, which gives rows of {width} no one even group size"
        raise bad_tensor(scales, fault)
    return int(sizes[0])


def read_order(entry: Entry | None, width: int, group_size: int) -> Array | None:
    """`entry` has the group of each column. None if they are in order as they stand."""
    if entry is None:
        return None
    groups, plain = read(entry, [width]), np.arange(width) // group_size
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if (groups[order] != plain).any():
        raise bad_tensor(entry, f"must give {group_size} columns to each group, but does not")
    return None if (groups == plain).all() else order

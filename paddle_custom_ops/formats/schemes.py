"""The quantization schemes, and the shapes of the tensors that each one stores.

The table itself is in csrc/formats/schemes.h.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Union

from .. import _checks
from .._paddle.dtypes import UP_TO_FLOAT32
from .._paddle.library import NATIVE

# The elements of a row that share a scale, or the (rows, columns) of a block that does.
GroupSize = Union[int, tuple[int, int]]


class Field(NamedTuple):
    """A tensor that a scheme stores.

    Attributes:
        name: Its attribute in a `QuantizedTensor`.
        dtype: Its name, or "float" for any of float32, float16 and bfloat16.
        per: What it has an entry for: each "element", each "group", or each "part" of a matrix.
    """

    name: str
    dtype: str
    per: str

    @property
    def dtypes(self) -> tuple[str, ...]:
        return UP_TO_FLOAT32 if self.dtype == "float" else (self.dtype,)


# Any matrices of integers may have it, after their scheme's own fields.
ORDER = Field("order", "int32", "part")


class Scheme(NamedTuple):
    """What a format's name stands for.

    Attributes:
        bits: The width of a code.
        group_size: The only group size that the scheme has, or None if the caller chooses.
        fields: Its tensors by name, in the order in which ops take them.
        is_integer: Whether the codes are integers, and not small floats.
    """

    bits: int
    group_size: int | None
    fields: dict[str, Field]
    is_integer: bool


SCHEMES = {
    name: Scheme(bits, group_size or None, {f[0]: Field(*f) for f in fields}, is_integer)
    for name, bits, group_size, fields, is_integer in NATIVE.schemes()
}
FORMATS = tuple(SCHEMES)
LAYOUTS = ("planar", "packed")
DTYPE_BYTES = {"uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4}


class _DefaultGroup(int):
    """A group size that the caller did not choose, so that a scheme's own may replace it."""


_DEFAULT_SIZE = 128
DEFAULT_GROUP: int = _DefaultGroup(_DEFAULT_SIZE)


def resolve_group_size(
    op: str, format: str, group_size: GroupSize | None, prefix: str = ""
) -> GroupSize | None:
    """Check both arguments, and return a plain int, a tuple for blocks, or None for whole rows.

    In messages, the arguments' names start with `prefix`.
    """
    _checks.one_of(op, f"{prefix}format", format, FORMATS)
    name, fixed = f"{prefix}group_size", SCHEMES[format].group_size
    if isinstance(group_size, _DefaultGroup):
        return fixed or _DEFAULT_SIZE
    if isinstance(group_size, (tuple, list)) and len(group_size) == 2:
        rows = _checks.integer(op, name, group_size[0], 1)  # SOT in 3.0 fails on a generator here.
        columns = _checks.integer(op, name, group_size[1], 1)
        group_size = columns if rows == 1 else (rows, columns)
    elif isinstance(group_size, (tuple, list)):
        raise TypeError(
            f"{op}: {name} must be an int or (rows, columns), but has length {len(group_size)}"
        )
    elif group_size is not None:
        group_size = _checks.integer(op, name, group_size, 1)
    if fixed and group_size != fixed:
        raise ValueError(f"{op}: {name} must be {fixed} for {format}, but is {group_size}")
    if isinstance(group_size, tuple) and SCHEMES[format].is_integer:
        raise ValueError(f"{op}: {name} must lie within a row for {format}, but is {group_size}")
    return group_size


def block_of(group_size: GroupSize) -> tuple[int, int]:
    """The rows and the columns that share a scale."""
    return group_size if isinstance(group_size, tuple) else (1, group_size)


def fits_version_1(format: str, group_size: GroupSize | None) -> bool:
    """Whether each group lies in one row and has a float32 scale, as in the first stored format."""
    return SCHEMES[format].fields["scales"].dtype == "float32" and not isinstance(group_size, tuple)


def lowest_version(format: str, group_size: GroupSize) -> int:
    """Of the stored formats that can hold such a tensor."""
    if SCHEMES[format].is_integer:
        return 3
    return 1 if fits_version_1(format, group_size) else 2


def check_layout(
    op: str, format: str, group_size: GroupSize | None, layout: str, prefix: str = ""
) -> None:
    """`group_size` is as `resolve_group_size` returns it."""
    _checks.one_of(op, f"{prefix}layout", layout, LAYOUTS)
    if layout == "packed" and not fits_version_1(format, group_size):
        raise ValueError(
            f"{op}: {prefix}layout must be 'planar' for {format} with group_size={group_size}, "
            "but is 'packed'"
        )


def stored_fields(format: str, layout: str) -> list[Field]:
    """In the packed layout, the codes' tensor holds the scales too."""
    fields = list(SCHEMES[format].fields.values())
    return fields[:1] if layout == "packed" else fields


def stored_shapes(
    shape: Sequence[int], format: str, group_size: GroupSize, layout: str
) -> dict[str, list[int]]:
    """The shape of each tensor that `quantize` writes, by its name in a `QuantizedTensor`.

    That is one outer scale for each matrix. A tensor from elsewhere may have several.
    """
    scheme = SCHEMES[format]
    *matrices, height, width = [1, 1, *shape]
    block_rows, columns = block_of(group_size)
    columns = max(min(columns, width), 1)
    n_whole, rest = divmod(width, columns)
    n_matrix = math.prod(matrices)
    n_group = n_matrix * -(-height // block_rows) * (n_whole + (rest > 0))
    group_bytes = (columns * scheme.bits + 7) // 8
    if layout == "packed":
        return {"codes": [n_group, group_bytes + DTYPE_BYTES["float32"]]}
    shapes = {
        "element": [*shape[:-1], n_whole * group_bytes + (rest * scheme.bits + 7) // 8],
        "group": [n_group, 1],
        "part": [n_matrix, 2],
    }
    return {name: shapes[field.per] for name, field in scheme.fields.items()}

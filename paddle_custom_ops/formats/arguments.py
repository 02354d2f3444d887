"""How a quantized tensor is handed to an op. csrc/binding/description.h is the other side."""

from __future__ import annotations

import functools
from typing import NamedTuple

from paddle import Tensor

from .. import _checks
from .._paddle import ops
from .schemes import GroupSize, block_of, stored_fields
from .tensor import FIELDS, Flat, check_scheme


class Weight(NamedTuple):
    """A weight as an op takes it.

    Attributes:
        tensors: The float arrays, or the fields of one quantized tensor after another.
        description: Of each quantized tensor. It is empty for floats.
    """

    tensors: list[Tensor]
    description: str = ""

    @property
    def floats(self) -> list[Tensor]:
        return [] if self.description else self.tensors

    def in_words(self) -> str:
        """For a message."""
        if not self.description:
            return "floats"
        format, layout, rows, columns, *shape = self.description.split()
        return f"{layout} {format} of shape [{', '.join(shape)}] in groups of {rows} x {columns}"


def as_weight(op: str, name: str, flat: Flat) -> Weight:
    """Checks the types in the argument `name`. The op checks the shapes of its tensors."""
    given, shape, format, group_size, layout = flat
    if not isinstance(shape, (list, tuple)):
        raise _checks.wrong_type(op, f"{name}.shape", "a list", shape)
    try:
        description, expected = _remembered(op, name, format, group_size, layout, *shape)
    except TypeError:  # It may come from the cache, whose message does not name the argument.
        description, expected = _describe(op, name, format, group_size, layout, *shape)
    tensors = []
    for tensor, (field, dtype) in zip(given, expected):
        if dtype and tensor is not None:
            _checks.tensor(op, field, tensor, dtype)
            tensors.append(tensor if tensor.stop_gradient else ops.detached(tensor))
        elif dtype or tensor is not None:
            wanted = "given" if dtype else "None"
            raise ValueError(f"{op}: {field} must be {wanted} for {format} in the {layout} layout")
    return Weight(tensors, description)


def _describe(
    op: str, name: str, format: str, group_size: GroupSize, layout: str, *shape: int
) -> tuple[str, list[tuple[str, tuple[str, ...]]]]:
    """The description, and for each of `FIELDS` its name in messages and its dtype, if stored."""
    block = block_of(check_scheme(op, format, group_size, layout, f"{name}."))
    # The TypeError for a size that SOT has left open makes it fix that size and try again.
    sizes = [_checks.integer(op, f"{name}.shape", size, -1) for size in shape]
    dtypes = {field.name: (field.dtype,) for field in stored_fields(format, layout)}
    expected = [(f"{name}.{field}", dtypes.get(field, ())) for field in FIELDS]
    return " ".join(map(str, [format, layout, *block, *sizes])), expected


_remembered = functools.lru_cache(maxsize=1024, typed=True)(_describe)

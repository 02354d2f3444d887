"""How a quantized tensor is handed to an op. csrc/binding/description.h is the other side."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from paddle import Tensor

from .. import _checks
from .._paddle import ops
from .._paddle.dtypes import ANY
from .schemes import ORDER, SCHEMES, GroupSize, block_of, stored_fields
from .tensor import FIELDS, Flat, check_scheme

FP8 = "fp8_e4m3"  # The weights that can meet FP8 activations.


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

    def taking(self, op: str, name: str, activations: str | None) -> Weight:
        """The weight of a product whose other side is rounded to `activations`."""
        if activations is None or not self.tensors:
            return self
        check_activations(op, activations, name, self.description.partition(" ")[0] or "floats")
        return Weight(self.tensors, f"{self.description} activations={activations}")


def check_activations(op: str, activations: str | None, name: str = "", format: str = FP8) -> None:
    """`name` is that of a weight in this format."""
    if activations is None:
        return
    _checks.one_of(op, "activations", activations, ("fp8",))
    if format != FP8:
        raise ValueError(f"{op}: activations='fp8' needs {name} in {FP8}, but it is in {format}")


def as_weight(op: str, name: str, flat: Flat) -> Weight:
    """Checks the types in the argument `name`. The op checks the shapes of its tensors."""
    given, shape, format, group_size, layout = flat
    if not isinstance(shape, (list, tuple)):
        raise _checks.wrong_type(op, f"{name}.shape", "a list", shape)
    form = op, name, format, group_size, layout, given[-1] is not None
    try:
        description, expected = _remembered(*form, *shape)
    except TypeError:  # It may come from the cache, whose message does not name the argument.
        description, expected = _describe(*form, *shape)
    tensors: list[Tensor] = []
    for tensor, (field, dtype, is_stored) in zip(given, expected):
        if tensor is not None or not tensors:  # The codes come first, and are never optional.
            _checks.tensor(op, field, tensor, dtype)
            tensors.append(tensor if tensor.stop_gradient else ops.detached(tensor))
        if (tensor is None) == is_stored:
            wanted = "given" if is_stored else "None"
            raise ValueError(f"{op}: {field} must be {wanted} for {format} in the {layout} layout")
    return Weight(tensors, description)


def description_of(
    op: str, shape: list[int], format: str, group_size: GroupSize, has_order: bool
) -> str:
    """For a planar weight of a layer, which has been checked."""
    return _remembered(op, "weight", format, group_size, "planar", has_order, *shape)[0]


def _describe(
    op: str,
    name: str,
    format: str,
    group_size: GroupSize,
    layout: str,
    has_order: bool,
    *shape: int,
) -> tuple[str, list[Any]]:
    """The description, and the full name, dtype and presence of each of `FIELDS`."""
    block = block_of(check_scheme(op, format, group_size, layout, f"{name}."))
    # The TypeError for a size that SOT has left open makes it fix that size and try again.
    sizes = [_checks.integer(op, f"{name}.shape", size, -1) for size in shape]
    dtypes = {f.name: f.dtypes for f in (*SCHEMES[format].fields.values(), ORDER)}
    stored = [field.name for field in stored_fields(format, layout)]
    if has_order and SCHEMES[format].is_integer:
        stored, layout = [*stored, ORDER.name], "reordered"
    expected = [(f"{name}.{f}", dtypes.get(f, ANY), f in stored) for f in FIELDS]
    return " ".join(map(str, [format, layout, *block, *sizes])), expected


_remembered = functools.lru_cache(maxsize=1024, typed=True)(_describe)

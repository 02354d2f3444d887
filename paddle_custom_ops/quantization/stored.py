"""How a quantized tensor is handed to an op. csrc/quantization/stored.h is the other side."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from .. import _checks
from .._paddle import dtypes, ops
from .schemes import SCHEMES, GroupSize, block_of
from .tensor import QuantizedTensor, check_scheme

# A quantized tensor's codes, scales, outer scales, shape, format, group size and layout, for
# functions that are traced whole. SOT can hand them no object. Nor may they take these as
# `*fields`: there SOT would not fix a size that it has left open.
Fields = tuple[Any, ...]


def describe(
    op: str, name: str, shape: Sequence[int], format: str, group_size: GroupSize, layout: str
) -> str:
    """Check these fields of the argument `name`, and return them as an op's attribute."""
    if not isinstance(shape, (list, tuple)):
        raise _checks.wrong_type(op, f"{name}.shape", "a list", shape)
    try:
        return _remembered(op, name, format, group_size, layout, *shape)
    except TypeError:  # It may come from the cache, whose message does not name the argument.
        return _describe(op, name, format, group_size, layout, *shape)


def _describe(
    op: str, name: str, format: str, group_size: GroupSize, layout: str, *shape: int
) -> str:
    block = block_of(check_scheme(op, format, group_size, layout, f"{name}."))
    # The TypeError for a size that SOT has left open makes it fix that size and try again.
    sizes = [_checks.integer(op, f"{name}.shape", size, -1) for size in shape]
    return " ".join(map(str, [format, layout, *block, *sizes]))


_remembered = functools.lru_cache(maxsize=1024, typed=True)(_describe)


def check_tensors(
    op: str,
    name: str,
    codes: Tensor,
    scales: Tensor | None,
    outer_scales: Tensor | None,
    format: str,
) -> None:
    """Check their types, once `describe` has checked the format. The op checks their shapes."""
    _checks.tensor(op, f"{name}.codes", codes, dtypes.UINT8)
    if scales is not None:
        _checks.tensor(op, f"{name}.scales", scales, (SCHEMES[format].scale_dtype,))
    if outer_scales is not None:
        _checks.tensor(op, f"{name}.outer_scales", outer_scales, dtypes.FLOAT32)


def as_operand(
    op: str,
    name: str,
    codes: Tensor,
    scales: Tensor | None,
    outer_scales: Tensor | None,
    shape: Sequence[int],
    format: str,
    group_size: GroupSize,
    layout: str,
) -> tuple[str, list[Tensor]]:
    """For a product: the description, and a list of the tensors that it calls for."""
    description = describe(op, name, shape, format, group_size, layout)
    check_tensors(op, name, codes, scales, outer_scales, format)
    if (scales is None) != (layout == "packed"):
        raise ValueError(f"{op}: {name}.scales must be given in the planar layout, and only there")
    if (outer_scales is None) == SCHEMES[format].has_outer_scale:
        expected = "given" if outer_scales is None else "None"
        raise ValueError(f"{op}: {name}.outer_scales must be {expected} for {format}")
    tensors = [tensor for tensor in (codes, scales, outer_scales) if tensor is not None]
    return description, list(map(ops.detached, tensors))


def fields_of(q: QuantizedTensor) -> Fields:
    return q.codes, q.scales, q.outer_scales, q.shape, q.format, q.group_size, q.layout


def in_words(description: str) -> str:
    """For a message. Float matrices have an empty description."""
    if not description:
        return "floats"
    format, layout, rows, columns, *shape = description.split()
    return f"{layout} {format} of shape [{', '.join(shape)}] in groups of {rows} x {columns}"

"""How a quantized tensor is handed to an op. csrc/quantization/stored.h is the other side."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from paddle import Tensor

from .. import _checks
from .._paddle import dtypes
from .schemes import SCHEMES, GroupSize, block_of
from .tensor import check_scheme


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

"""Makes an op follow `paddle.amp.auto_cast` as `matmul` does."""

from __future__ import annotations

from paddle import Tensor
from paddle.base import core

from . import dtypes
from .modes import TRACER

_OFF = int(core.AmpLevel.O0)  # Comparing the members themselves takes a microsecond.
_MATMUL = {"matmul", "matmul_v2"}  # Its names in `auto_cast`'s lists.


def is_on() -> bool:
    return int(TRACER._amp_level) != _OFF


def cast_as_for_matmul(tensors: list[Tensor]) -> list[Tensor]:
    """As in `matmul`, float64 is never cast."""
    if not is_on():
        return tensors
    _, blocked = TRACER._get_amp_op_list()
    dtype = "float32" if _MATMUL & blocked else TRACER._amp_dtype
    cast = set(dtypes.UP_TO_FLOAT32) - {dtype}
    return [t.astype(dtype) if dtypes.of(t) in cast else t for t in tensors]

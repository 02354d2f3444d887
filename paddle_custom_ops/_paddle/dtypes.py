"""The names of Paddle's dtypes, and the sets of them that the ops take."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.base import core

from .library import NATIVE

BOOL = ("bool",)
INT64 = ("int64",)
FLOAT32 = ("float32",)
UP_TO_FLOAT32 = ("float32", "float16", "bfloat16")
INDEX = ("int64", "int32")
FLOAT = ("float32", "float64", "float16", "bfloat16")
ANY = (*FLOAT, *INDEX, "int16", "int8", "uint8", "bool")

_LEGACY_NAMES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"}

# Paddle has two enums for dtypes, and which one a tensor reports depends on the mode.
ENUMS = (core.VarDesc.VarType, core.DataType)
_MEMBERS = [
    *((getattr(ENUMS[0], _LEGACY_NAMES.get(name, name.upper())), name) for name in ANY),
    *((getattr(ENUMS[1], name.upper()), name) for name in ANY),
]
# Hashing or comparing a member is slow, so none is a key.
_NAMES = {(type(member), member.value): name for member, name in _MEMBERS}

of_eager = NATIVE.dtype_name  # Faster than `name_of`. None for all but a dygraph tensor.


def name_of(dtype: Any) -> str:
    """For a member of one of `ENUMS`."""
    return _NAMES.get((type(dtype), dtype.value)) or str(dtype).rpartition(".")[2].lower()


def of(tensor: Any) -> str:
    return of_eager(tensor) or name_of(tensor.dtype)


def is_float(tensor: Any) -> bool:
    return of(tensor) in FLOAT


def is_on_cpu(tensor: Any) -> bool:
    return tensor.place.is_cpu_place() if of_eager(tensor) else paddle.get_device() == "cpu"


def lacks_arithmetic(tensor: Any) -> bool:
    """Whether it has 16-bit floats on a CPU, where Paddle can neither add nor multiply them."""
    return of(tensor) in ("float16", "bfloat16") and is_on_cpu(tensor)


def add(x: Any, y: Any) -> Any:
    """`x + y`, in the dtype of `x`, on any device."""
    if lacks_arithmetic(x):
        return (x.astype("float32") + y.astype("float32")).astype(x.dtype)
    return x + (y if y.dtype == x.dtype else y.astype(x.dtype))

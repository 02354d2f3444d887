"""Sets of dtypes, each a map from every spelling of a dtype to its name."""

from __future__ import annotations

from typing import Any

from paddle.base import core

ENUMS = (core.VarDesc.VarType, core.DataType)

_LEGACY_NAMES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"}


def _spellings(name: str) -> list[Any]:
    """Paddle has two enums for dtypes, and which one a tensor reports depends on the mode."""
    legacy = _LEGACY_NAMES.get(name, name.upper())
    found = [getattr(core.VarDesc.VarType, legacy), getattr(core.DataType, name.upper(), None)]
    return [dtype for dtype in found if dtype is not None]


def _set_of(*names: str) -> dict[Any, str]:
    return {dtype: name for name in names for dtype in _spellings(name)}


BOOL = _set_of("bool")
INT64 = _set_of("int64")
UINT8 = _set_of("uint8")
FLOAT32 = _set_of("float32")
UP_TO_FLOAT32 = _set_of("float32", "float16", "bfloat16")
OR_FLOAT32 = {name: _set_of(name, "float32") for name in UP_TO_FLOAT32.values()}
INDEX = _set_of("int64", "int32")
FLOAT = _set_of("float32", "float64", "float16", "bfloat16")
ANY = FLOAT | INDEX | _set_of("int16", "int8", "uint8") | BOOL

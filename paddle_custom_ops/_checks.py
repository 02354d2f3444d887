"""Checks of the arguments' types. Shapes and devices are checked by the ops, as they run."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from paddle import Tensor

from ._dtypes import ANY
from ._modes import SYMBOL_TYPES, TENSOR_TYPES, in_dynamic_mode

INT64_MAX = 2**63 - 1


def tensor(op: str, name: str, value: Tensor, allowed: dict[Any, str]) -> str:
    """Return the name of the dtype, which must be one of `allowed`."""
    if not isinstance(value, TENSOR_TYPES):
        raise TypeError(f"{op}: {name} must be a Tensor, but is {type(value).__name__}")
    if type(value) in SYMBOL_TYPES and in_dynamic_mode():  # Even reading its dtype can crash.
        raise TypeError(f"{op}: {name} must be a Tensor, but is left over from a static program")
    dtype = allowed.get(value.dtype)
    if dtype is None:
        expected = " or ".join(dict.fromkeys(allowed.values()))
        raise TypeError(f"{op}: {name} must be {expected}, but is {_dtype_name(value)}")
    return dtype


def _dtype_name(value: Tensor) -> str:
    return ANY.get(value.dtype) or str(value.dtype).rpartition(".")[2].lower()


def same_dtype(op: str, name: str, value: Tensor, other_name: str, dtype: str) -> None:
    if tensor(op, name, value, ANY) != dtype:
        raise TypeError(
            f"{op}: {name} must be {dtype} like {other_name}, but is {_dtype_name(value)}"
        )


def integer(op: str, name: str, value: int, least: int, most: int = INT64_MAX) -> int:
    """Return the value as a Python int."""
    if type(value) is not int:
        if not isinstance(value, np.integer):
            raise TypeError(f"{op}: {name} must be an int, but is {type(value).__name__}")
        value = operator.index(value)
    if not least <= value <= most:
        bound = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"{op}: {name} must be {bound}, but is {value}")
    return value


def flag(op: str, name: str, value: bool) -> bool:
    """Return the value as a Python bool."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{op}: {name} must be a bool, but is {type(value).__name__}")
    return bool(value)


def one_of(op: str, name: str, value: str, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{op}: {name} must be a str, but is {type(value).__name__}")
    if value not in allowed:
        raise ValueError(f"{op}: {name} must be one of {allowed}, but is {value!r}")

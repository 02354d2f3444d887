"""Checks of the arguments' types. Shapes and devices are checked by the ops, as they run.

Every call pays for these, so each tries the commonest case first and most cheaply.
"""

from __future__ import annotations

import math
import numbers
from fractions import Fraction
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.base import framework
from paddle.base.dygraph.base import in_to_static_mode

from ._paddle.dtypes import FLOAT, name_of, of_eager
from ._paddle.modes import SYMBOL_TYPES, TENSOR_TYPES, in_dynamic_mode, is_grad_enabled
from ._paddle.tracing import is_finding_shapes

INT64_MAX = 2**63 - 1
FLOAT32_MAX = 3.4028234663852886e38
FLOAT32_TINY = 2.0**-149  # The smallest that is positive.


def wrong_type(op: str, name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{op}: {name} must be {expected}, but is {type(value).__name__}")


def wrong_number(op: str, name: str, expected: str, value: Any) -> ValueError:
    # Python refuses to print an integer of thousands of digits.
    if isinstance(value, numbers.Rational) and abs(int(value.numerator)).bit_length() > 128:
        value = "a number of more than 128 bits"
    return ValueError(f"{op}: {name} must be {expected}, but is {value}")


def _check_fits_mode(op: str, name: str, value: Tensor) -> None:
    """Paddle aborts on a tensor from another mode, unless `to_static` is there to convert it."""
    if not isinstance(value, TENSOR_TYPES):
        raise wrong_type(op, name, "a Tensor", value)
    if in_dynamic_mode():
        if type(value) in SYMBOL_TYPES:
            raise TypeError(
                f"{op}: {name} must be a Tensor, but is left over from a static program"
            )
    elif issubclass(type(value), Tensor) and not in_to_static_mode():
        raise TypeError(f"{op}: {name} must belong to the static program, but comes from dygraph")


def tensor(op: str, name: str, value: Tensor, allowed: tuple[str, ...]) -> str:
    """Return the name of the dtype, which must be one of `allowed`."""
    dtype = of_eager(value)
    # The second test is `not in_dynamic_mode()`, without the cost of a call.
    if dtype is None or framework._dygraph_tracer_ is None:
        _check_fits_mode(op, name, value)
        dtype = name_of(value.dtype)
    if dtype not in allowed:
        raise TypeError(f"{op}: {name} must be {' or '.join(allowed)}, but is {dtype}")
    return dtype


def optional_input(op: str, name: str, value: Tensor, main: Tensor) -> None:
    """An op would take an empty tensor, or one whose data was released, for none at all. It may be
    empty only if the op's `main` input is."""
    if not all(value.shape):
        if all(main.shape):
            raise ValueError(f"{op}: {name} must not be empty, but has shape {list(value.shape)}")
    elif issubclass(type(value), Tensor) and not value._is_initialized():
        raise ValueError(f"{op}: {name} holds no data")


def option_tensor(
    op: str, name: str, value: Tensor, main: Tensor, allowed: tuple[str, ...]
) -> Tensor:
    """Return an optional input that has no gradient."""
    dtype = tensor(op, name, value, allowed)
    optional_input(op, name, value, main)
    if not value.stop_gradient and dtype in FLOAT and is_grad_enabled() and not is_finding_shapes():
        raise ValueError(f"{op}: {name} has no gradient, so it must have stop_gradient set")
    return value


def no_gradient(op: str, **tensors: Tensor | None) -> None:
    """For an op that has no gradient at all."""
    if not is_grad_enabled():
        return
    for name, value in tensors.items():
        if value is None or value.stop_gradient or name_of(value.dtype) not in FLOAT:
            continue
        if not is_finding_shapes():
            raise ValueError(
                f"{op}: it has no gradient, but {name} needs one. Run it under paddle.no_grad()."
            )


def integer(op: str, name: str, value: int, minimum: int, maximum: int = INT64_MAX) -> int:
    """Return the value as a Python int."""
    if type(value) is not int:
        if not isinstance(value, (int, np.integer)) or isinstance(value, bool):
            raise wrong_type(op, name, "an int", value)
        value = int(value)
    if not minimum <= value <= maximum:
        bound = f"at least {minimum}" if value < minimum else f"at most {maximum}"
        raise wrong_number(op, name, bound, value)
    return value


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def float32(op: str, name: str, value: float, minimum: float) -> float:
    """Return a number that is finite in float32, and at least `minimum`, as a Python float."""
    if type(value) is not float and type(value) is not int:
        if not is_number(value):
            raise wrong_type(op, name, "a number", value)
        if isinstance(value, np.floating):
            value = float(value)  # NumPy would round the bounds to its dtype.
    if not minimum <= value <= FLOAT32_MAX:
        sign = " and positive" if minimum > 0 else " and not negative" if minimum == 0 else ""
        raise wrong_number(op, name, f"finite{sign} in float32", value)
    return float(value)


def tensor_or_float(
    op: str, name: str, value: Any, main: Tensor, allowed: tuple[str, ...], minimum: float
) -> tuple[Tensor | None, float]:
    """Return an option as an op takes it: a tensor, or None and a number."""
    if type(value) is not float and type(value) is not int:
        if isinstance(value, TENSOR_TYPES):
            return option_tensor(op, name, value, main, allowed), 1.0
        if not is_number(value):
            raise wrong_type(op, name, "a number or a Tensor", value)
    return None, float32(op, name, value, minimum)


def factor(op: str, name: str, value: float) -> Fraction:
    """Return a positive number as the decimal that it prints as: in floats, 100 * 1.1 > 110."""
    if not is_number(value):
        raise wrong_type(op, name, "a number", value)
    try:
        is_good = 0 < float(value) < math.inf
    except OverflowError:
        is_good = False
    if not is_good:
        raise wrong_number(op, name, "positive and finite", value)
    return Fraction(str(value))


def flag(op: str, name: str, value: bool) -> bool:
    """Return the value as a Python bool."""
    if type(value) is bool:
        return value
    if not isinstance(value, np.bool_):
        raise wrong_type(op, name, "a bool", value)
    return bool(value)


def one_of(op: str, name: str, value: str, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str):
        raise wrong_type(op, name, "a str", value)
    if value not in allowed:
        raise ValueError(f"{op}: {name} must be one of {allowed}, but is {value!r}")

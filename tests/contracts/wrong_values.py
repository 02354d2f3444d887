"""The wrong values that any argument of a kind has.

An array stands for a tensor, and a `partial` for what it makes, in the mode of the call.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

NINE_AXES = (1,) * 9
HUGE = 10**5000  # More digits than Python prints.


def ones(shape, dtype=np.float32):
    return np.ones(shape, dtype)


class Argument(NamedTuple):
    good: Any
    type_errors: list
    value_errors: list
    alias: str = ""  # What the messages may call it instead.

    def also(self, *values, types=(), shapes=(), dtypes=()):
        """With more wrong values. `shapes` and `dtypes` are changes to a good tensor."""
        good = np.asarray(self.good, np.float32) if np.isscalar(self.good) and shapes else self.good
        return self._replace(
            type_errors=[*self.type_errors, *types, *(ones(good.shape, d) for d in dtypes)],
            value_errors=[*self.value_errors, *values, *(ones(s, good.dtype) for s in shapes)],
        )

    def allowing(self, number):
        kept = [v for v in self.value_errors if type(v) is not int or v != number]
        return self._replace(value_errors=kept)

    def optional(self):
        return self._replace(type_errors=[v for v in self.type_errors if v is not None])


_WRONG_DTYPES = {
    "f": [np.int64, np.bool_],
    "i": [np.float32, np.int16, np.bool_],
    "u": [np.float32, np.int8],
    "b": [np.uint8],
}


def tensor(good):
    not_tensors = [None, [1], "1", -1, 2**70, partial(ones, good.shape, good.dtype)]
    dtypes = [np.complex64, *_WRONG_DTYPES[good.dtype.kind]]
    return Argument(good, not_tensors, []).also(shapes=[NINE_AXES], dtypes=dtypes)


def stack(good):
    """It holds an array for each expert, in the dtype of another argument."""
    return tensor(good).also(
        [], shapes=[(), good.shape[1:], (3, *good.shape[1:])], dtypes=[np.float64]
    )


def tensor_or_number(good):
    given = tensor(good if isinstance(good, np.ndarray) else ones(1))
    types = [value for value in given.type_errors if type(value) is not int] + [True, 1j]
    return Argument(good, types, given.value_errors).also(np.nan, np.inf, np.float16("inf"), HUGE)


def tensor_or_integer(good):
    given, plain = tensor(good), integer(good)
    types = [value for value in given.type_errors if type(value) is not int] + [1.0, True]
    return Argument(good, types, given.value_errors + plain.value_errors)


def integer(good):
    types = [None, 1.0, "1", True, [1], ones((), np.int64)]
    return Argument(good, types, [-1, np.int64(-7), 2**64, -(2**70), HUGE])


def number(good):
    types = [None, "1", True, 1j, [1.0], ones(())]
    return Argument(good, types, [-1, np.nan, np.inf, np.float16("inf"), 1e39, HUGE])


def choice(good):
    text = good or "text"  # An optional one is left out.
    return Argument(good, [None, 1, [text], text.encode()], ["other", ""])


def flag(good):
    return Argument(good, [None, "no", 0, ones((), np.bool_)], [])


def other(good):
    return Argument(good, [-1, {}], [])


def record(good):
    return Argument(good, [None, -1, (1, 2), {}, ones((7, 2))], [])


_KINDS = {
    "Tensor": tensor,
    "Stack": stack,
    "GatedStack": stack,
    "Matrices": stack,
    "GatedMatrices": stack,
    "Penalty": tensor_or_number,
    "FloatOption": tensor_or_number,
    "IntOption": tensor_or_integer,
    "int": integer,
    "GroupSize": integer,
    "float": number,
    "str": choice,
    "bool": flag,
    "Routing": record,
    "QuantizedTensor": record,
}


def for_annotation(annotation, good):
    kind, _, optional = annotation.partition(" | ")
    is_omitted = kind == "Tensor" and good is None
    argument = other(good) if is_omitted else _KINDS.get(kind, other)(good)
    return argument.optional() if optional else argument

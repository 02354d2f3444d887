"""The forms in which experts' weights may be given, and how each is handed to an op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Union

from paddle import Tensor, nn

from .. import _checks
from .._paddle import dtypes
from ..formats import arguments
from ..formats.arguments import Weight
from ..formats.tensor import Flat, QuantizedTensor, flatten

# An array for each expert: stacked on the first axis, or in a list.
Stack = Union[Tensor, Sequence[Tensor]]
# The same, or a pair of arrays for each expert: the gate's and up's.
GatedStack = Union[Stack, Sequence[Sequence[Tensor]]]
# Matrices may also be quantized.
Matrices = Union[Stack, QuantizedTensor, Sequence[QuantizedTensor]]
GatedMatrices = Union[GatedStack, Matrices, Sequence[Sequence[QuantizedTensor]]]

OMITTED = Weight([])
_FLAT = "a flattened QuantizedTensor"


def quantized(flat: Flat) -> dict[str, Flat]:
    """Marks a flattened `QuantizedTensor`, which would otherwise look like a list of weights."""
    return {_FLAT: flat}


def without_objects(weight: Any) -> Any:
    """Returns `weight` with each `QuantizedTensor` flattened and marked. SOT steps into this."""
    if isinstance(weight, QuantizedTensor):
        return quantized(flatten(weight))
    if isinstance(weight, (list, tuple)) and _starts_quantized(weight):
        return [without_objects(item) for item in weight]
    return weight


def _starts_quantized(weight: Any) -> bool:
    if isinstance(weight, (list, tuple)):
        return len(weight) > 0 and _starts_quantized(weight[0])
    return isinstance(weight, QuantizedTensor)


def _is_quantized(item: object) -> bool:
    return isinstance(item, dict) and _FLAT in item


def read(op: str, name: str, stack: Any) -> Weight:
    """Checks the types in a result of `without_objects`. The op checks the rest of a list."""
    items = list(stack) if isinstance(stack, (list, tuple, nn.ParameterList)) else [stack]
    if not items:
        raise ValueError(f"{op}: {name} must hold an array for each expert, but is empty")
    if not _is_quantized(items[0]):
        for tensor in dict(zip(map(type, items[::-1]), items[::-1])).values():  # Each type's first.
            _checks.tensor(op, name, tensor, dtypes.FLOAT)
        return Weight(items)
    weights = []
    for item in items:
        if not _is_quantized(item):
            raise _checks.wrong_type(op, name, "quantized throughout if it starts so", item)
        weights.append(arguments.as_weight(op, name, item[_FLAT]))
    _check_alike(op, name, weights)
    return Weight([t for weight in weights for t in weight.tensors], weights[0].description)


def read_gate_and_up(op: str, name: str, stack: Any) -> list[Weight]:
    """The second is `OMITTED` unless the stack holds pairs."""
    if not (isinstance(stack, (list, tuple)) and stack and isinstance(stack[0], (list, tuple))):
        return [read(op, name, stack), OMITTED]
    are_lists = all(issubclass(kind, (list, tuple)) for kind in set(map(type, stack)))
    if not are_lists or set(map(len, stack)) != {2}:
        raise ValueError(f"{op}: if {name} holds one (gate, up) pair, it must hold only pairs")
    halves = [read(op, name, half) for half in zip(*stack)]
    _check_alike(op, name, halves)
    return halves


def _check_alike(op: str, name: str, weights: list[Weight]) -> None:
    for other in weights:
        if other.description != weights[0].description:
            raise ValueError(
                f"{op}: {name} must hold matrices of one kind, "
                f"but has {weights[0].in_words()} and {other.in_words()}"
            )

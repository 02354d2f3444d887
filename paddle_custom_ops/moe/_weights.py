"""The forms in which experts' weights may be given, and how each is handed to an op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Union

from paddle import Tensor, nn

from .. import _checks
from .._paddle import dtypes
from ..quantization import stored
from ..quantization.tensor import QuantizedTensor

# An array for each expert: stacked on the first axis, or in a list.
Stack = Union[Tensor, Sequence[Tensor]]
# The same, or a pair of arrays for each expert: the gate's and up's.
GatedStack = Union[Stack, Sequence[Sequence[Tensor]]]
# Matrices may also be quantized.
Matrices = Union[Stack, QuantizedTensor, Sequence[QuantizedTensor]]
GatedMatrices = Union[GatedStack, Matrices, Sequence[Sequence[QuantizedTensor]]]

_FIELDS = "fields of a QuantizedTensor"


class Part(NamedTuple):
    """The tensors of a weight, or of its gate or up half. At most one of the lists has any."""

    floats: list[Tensor]
    stored: list[Tensor]
    description: str = ""


def quantized(fields: stored.Fields) -> dict[str, Any]:
    """What stands for a `QuantizedTensor` in a function that is traced whole."""
    return {_FIELDS: fields}


def without_objects(weight: Any) -> Any:
    """`weight`, with that in place of each `QuantizedTensor`. SOT steps into this."""
    if isinstance(weight, QuantizedTensor):
        return quantized(stored.fields_of(weight))
    if isinstance(weight, (list, tuple)) and _starts_quantized(weight):
        return [without_objects(item) for item in weight]
    return weight


def _starts_quantized(weight: Any) -> bool:
    if isinstance(weight, (list, tuple)):
        return len(weight) > 0 and _starts_quantized(weight[0])
    return isinstance(weight, QuantizedTensor)


def _is_quantized(item: object) -> bool:
    return isinstance(item, dict) and _FIELDS in item


def part_of(op: str, name: str, stack: Any) -> Part:
    items = list(stack) if isinstance(stack, (list, tuple, nn.ParameterList)) else [stack]
    if not items:
        raise ValueError(f"{op}: {name} must hold an array for each expert, but is empty")
    if not _is_quantized(items[0]):
        # A list may hold hundreds. The op checks that all have the dtype of the first.
        for tensor in _first_of_each_type(items):
            _checks.tensor(op, name, tensor, dtypes.FLOAT)
        return Part(items, [])
    tensors, descriptions = [], []
    for item in items:
        if not _is_quantized(item):
            raise _checks.wrong_type(op, name, "quantized throughout if it starts so", item)
        description, own = stored.as_operand(op, name, *item[_FIELDS])
        tensors += own
        descriptions.append(description)
    _check_alike(op, name, descriptions)
    return Part([], tensors, descriptions[0])


def _first_of_each_type(items: list[Any]) -> list[Any]:
    types = list(map(type, items))
    return [items[types.index(kind)] for kind in dict.fromkeys(types)]


def gate_and_up(op: str, name: str, stack: Any) -> list[Part]:
    """The second part is empty unless the stack holds pairs."""
    if not (isinstance(stack, (list, tuple)) and stack and isinstance(stack[0], (list, tuple))):
        return [part_of(op, name, stack), Part([], [])]
    if not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in stack):
        raise ValueError(f"{op}: if {name} holds one (gate, up) pair, it must hold only pairs")
    parts = [part_of(op, name, half) for half in zip(*stack)]
    _check_alike(op, name, [part.description for part in parts])
    return parts


def _check_alike(op: str, name: str, descriptions: list[str]) -> None:
    for other in descriptions:
        if other != descriptions[0]:
            first, other = (stored.in_words(text) for text in (descriptions[0], other))
            raise ValueError(
                f"{op}: {name} must hold matrices of one kind, but has {first} and {other}"
            )

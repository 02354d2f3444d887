"""Swaps the linear layers of a model for quantized ones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

import paddle
from paddle import nn

from .. import _checks
from .layers import QuantizedLinear, check_options

_OP = "quantize_model"


class _Slot(NamedTuple):
    """A place where a model holds a layer. A shared layer has several."""

    name: str
    parent: nn.Layer
    key: str
    layer: nn.Layer


def quantize_model(
    model: nn.Layer,
    format: str = "fp8_e4m3",
    group_size: int | None = 128,
    *,
    skip: Iterable[str] = (),
) -> int:
    """Replace each `nn.Linear` in `model` with a `QuantizedLinear`, and return the bytes saved.

    A layer stays if it is of a subclass, has hooks or a `forward` of its own, or shares its weight
    with a layer that stays. If this raises, the model is unchanged.

    Args:
        model: Changed in place.
        format: As in `quantize`.
        group_size: The input features that share a scale, or None for all.
        skip: Sublayers to leave, with all that they hold: full names, or patterns such as "*.gate".

    Example:
        >>> model = paddle.nn.Sequential(paddle.nn.Linear(128, 8), paddle.nn.Linear(8, 2))
        >>> quantize_model(model, skip=["1"])
        3040
    """
    if not isinstance(model, nn.Layer):
        raise _checks.wrong_type(_OP, "model", "a Layer", model)
    if type(model) is nn.Linear:
        raise ValueError(f"{_OP}: model is itself an nn.Linear: use QuantizedLinear(model)")
    check_options(_OP, format, group_size)
    slots = _swappable(model, skip)

    saved = 0
    by_layer: dict[int, QuantizedLinear] = {}
    by_weight: dict[int, QuantizedLinear] = {}
    for name, _, _, linear in slots:
        if id(linear) in by_layer:
            continue
        try:
            layer = by_layer[id(linear)] = QuantizedLinear(linear, format, group_size)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{_OP}: in model's layer {name!r}: {error}") from None
        first = by_weight.setdefault(id(linear.weight), layer)
        if first is layer:
            saved += _nbytes(linear.weight) - layer.quantized_weight().nbytes
        else:
            for key, buffer in first.named_buffers():
                layer.register_buffer(key, buffer)
    for slot in slots:
        slot.parent.add_sublayer(slot.key, by_layer[id(slot.layer)])
    return saved


def _nbytes(tensor: paddle.Tensor) -> int:
    return math.prod(tensor.shape) * tensor.element_size()


def _slots(parent: nn.Layer, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[_Slot]:
    """Paddle's `named_sublayers` would give only the first name of a shared layer."""
    above = (*above, id(parent))
    for key, layer in parent._sub_layers.items():
        if layer is not None and id(layer) not in above:
            yield _Slot(prefix + key, parent, key, layer)
            yield from _slots(layer, f"{prefix}{key}.", above)


def _skipped(slots: list[_Slot], skip: Iterable[str]) -> set[int]:
    """The ids of the layers that `skip` names, and of those inside them."""
    if isinstance(skip, (str, nn.Layer)) or not isinstance(skip, Iterable):
        raise _checks.wrong_type(_OP, "skip", "a list of names", skip)
    ids: set[int] = set()
    for pattern in skip:
        if not isinstance(pattern, str):
            raise TypeError(f"{_OP}: skip must hold only str, but has a {type(pattern).__name__}")
        names = [slot.name for slot in slots if fnmatchcase(slot.name, pattern)]
        if not names:
            raise ValueError(f"{_OP}: skip has {pattern!r}, which matches no sublayer's full name")
        prefixes = tuple(f"{name}." for name in names)
        ids.update(id(slot.layer) for slot in slots if f"{slot.name}.".startswith(prefixes))
    return ids


def _is_plain_linear(layer: nn.Layer) -> bool:
    """Whether it is known to compute `x @ weight + bias`, and to hold nothing else."""
    return (
        type(layer) is nn.Linear
        and "forward" not in vars(layer)
        and not (layer._forward_pre_hooks or layer._forward_post_hooks)
        and not (layer._sub_layers or layer._buffers)
        and set(layer._parameters) - {"bias"} == {"weight"}
    )


def _swappable(model: nn.Layer, skip: Iterable[str]) -> list[_Slot]:
    slots = list(_slots(model))
    skipped = _skipped(slots, skip)
    chosen = {id(s.layer) for s in slots if _is_plain_linear(s.layer)} - skipped
    # Quantizing a weight that another layer keeps would untie the two, and cost memory.
    kept = {
        id(tensor)
        for layer in [model, *(slot.layer for slot in slots)]
        if id(layer) not in chosen
        for tensor in [*layer._parameters.values(), *layer._buffers.values()]
    }
    return [s for s in slots if id(s.layer) in chosen and id(s.layer.weight) not in kept]

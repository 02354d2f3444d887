"""Chooses the layers of a model to quantize."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

from paddle import Tensor, nn

from .. import _checks
from .._paddle import dtypes
from ..formats.quantized_layer import ByRole, QuantizedLayer, quantize_weight
from ..formats.schemes import DEFAULT_GROUP, GroupSize, resolve_group_size
from ..formats.tensor import QuantizedTensor
from . import replacement, rules, sublayers
from .rules import Rule
from .sublayers import Slot

_OP = "quantize_model"
_ROUTER = "it is a router, or part of one"
_SUBCLASS = "it is of a subclass of nn.Linear"


class BytesSaved(int):
    """What `quantize_model` returns.

    Attributes:
        left: For each layer that still has a float matrix, its full name and the reason.
    """

    left: dict[str, str]


def quantize_model(
    model: nn.Layer,
    format: str = "fp8_e4m3",
    group_size: GroupSize | None = DEFAULT_GROUP,
    *,
    skip: Iterable[str] = (),
    layers: str = "auto",
) -> BytesSaved:
    """Replace layers of `model` with quantized ones. If this raises, the model is unchanged.

    A layer stays if it may compute something else than its replacement would, or if it shares its
    weight with a layer that stays.

    Args:
        model: Changed in place.
        format: As in `quantize`.
        group_size: The input features that share a scale, None for all, or a block of
            (output, input) features.
        skip: Sublayers to leave, with all that they hold: full names, or patterns such as "*.gate".
        layers: "auto" takes linear layers, embeddings, stacked experts and LM heads, and leaves
            routers alone. "linear" takes the layers whose class is exactly `nn.Linear`.

    Returns:
        The bytes saved, as an int. Its attribute `left` says why each other layer stayed.

    Raises:
        ValueError: If every layer that it would take is quantized already.

    Example:
        >>> model = paddle.nn.Sequential(paddle.nn.Linear(128, 8), paddle.nn.Linear(8, 2))
        >>> saved = quantize_model(model, skip=["1"])
        >>> saved, saved.left
        (3040, {'1': 'skip names it'})
    """
    if not isinstance(model, nn.Layer):
        raise _checks.wrong_type(_OP, "model", "a Layer", model)
    _checks.one_of(_OP, "layers", layers, ("linear", "auto"))
    auto = layers == "auto"
    if type(model) is nn.Linear or (auto and rules.rule_for(model)):
        raise ValueError(
            f"{_OP}: model is itself the layer to replace: put it in an nn.Sequential, or use "
            "QuantizedLinear(model)"
        )
    group_size = resolve_group_size(_OP, format, group_size)
    slots = list(sublayers.slots(model))
    routers = _within(slots, [s.name for s in slots if rules.is_router(s.parent, s.key)])
    skipped = _within(slots, sublayers.matching(_OP, "skip", slots, skip))
    chosen, left = _choose(model, slots, skipped, routers, auto)
    if not chosen:
        for name, layer in sublayers.by_name(model).items():
            if isinstance(layer, QuantizedLayer) and id(layer) not in skipped:
                raise ValueError(
                    f"{_OP}: model has no layer left to quantize, and {name or 'it'!r} is "
                    "quantized already. For another format, start from the float weights."
                )
    if not auto:
        _warn([s.name for s, _ in chosen if id(s.layer) in routers], left)

    saved = 0
    done: dict[int, QuantizedTensor] = {}
    weights: dict[str, ByRole] = {}
    for slot, rule in chosen:
        parameters = _parameters(slot.layer, rule)
        for role, weight in parameters.items():
            if id(weight) not in done:
                where = f"{_OP}: in model's layer {slot.name!r}"
                q = quantize_weight(where, role, weight, rule.transposed, format, group_size)
                done[id(weight)] = q
                saved += math.prod(weight.shape) * weight.element_size() - q.nbytes
        weights[slot.name] = {role: done[id(weight)] for role, weight in parameters.items()}
    replacements = replacement.replacements(_OP, sublayers.by_name(model), weights)
    for layer in replacements.values():
        layer._has_float_weights = auto
    replacement.install(model, replacements, _OP)
    result = BytesSaved(saved)
    result.left = left
    return result


def _parameters(layer: nn.Layer, rule: Rule) -> dict[str, Tensor]:
    return {role: getattr(layer, name) for name, role in rule.roles.items()}


def _within(slots: list[Slot], names: list[str]) -> set[int]:
    """The ids of the layers of these names, and of those inside them."""
    named, found = set(names), set()
    for slot in slots:  # A layer comes before those inside it.
        if slot.name in named or slot.name.removesuffix(f".{slot.key}") in named:
            named.add(slot.name)
            found.add(id(slot.layer))
    return found


def _choose(
    model: nn.Layer, slots: list[Slot], skipped: set[int], routers: set[int], auto: bool
) -> tuple[list[tuple[Slot, Rule]], dict[str, str]]:
    """The layers to replace, and the reasons for leaving the others that hold a matrix."""
    chosen, left = [], {}
    for slot in slots:
        rule = rules.rule_for(slot.layer)
        if id(slot.layer) in skipped:
            reason: str | None = "skip names it"
        elif auto and id(slot.layer) in routers:
            reason = _ROUTER
        elif rule is None:
            reason = rules.UNKNOWN
        elif auto:
            reason = rules.obstacle(slot.layer, rule) or _weight_obstacle(slot.layer, rule)
        elif type(slot.layer) is nn.Linear:
            reason = rules.obstacle(slot.layer, rule)
        else:
            reason = _SUBCLASS if rule.original is nn.Linear else 'only layers="auto" takes it'
        if reason is None:
            assert rule is not None
            chosen.append((slot, rule))
        elif _has_matrix(slot.layer):
            left[slot.name] = reason

    # Quantizing a weight that another layer keeps would untie the two, and cost memory.
    while ties := _broken_ties(model, slots, chosen):
        left.update(ties)
        chosen = [(slot, rule) for slot, rule in chosen if slot.name not in ties]
    return chosen, {slot.name: left[slot.name] for slot in slots if slot.name in left}


def _has_matrix(layer: nn.Layer) -> bool:
    parameters = layer.parameters(include_sublayers=False)
    return any(len(parameter.shape) >= 2 for parameter in parameters)


def _weight_obstacle(layer: nn.Layer, rule: Rule) -> str | None:
    for weight in _parameters(layer, rule).values():
        if getattr(weight, "is_distributed", False):
            return "its weight is split over several processes"
        if (dtype := dtypes.name_of(weight.dtype)) not in dtypes.UP_TO_FLOAT32:
            return f"its weight is {dtype}"
    return None


def _broken_ties(
    model: nn.Layer, slots: list[Slot], chosen: list[tuple[Slot, Rule]]
) -> dict[str, str]:
    """The chosen layers whose weight another layer holds too, and cannot take quantized."""
    replaced = {id(slot.layer) for slot, _ in chosen}
    holders = {
        id(tensor): name
        for name, layer in [("model", model), *((slot.name, slot.layer) for slot in slots)]
        if id(layer) not in replaced
        for tensor in [*layer._parameters.values(), *layer._buffers.values()]
    }
    ties, transposed = {}, dict[int, bool]()
    for slot, rule in chosen:
        for weight in _parameters(slot.layer, rule).values():
            if id(weight) in holders:
                ties[slot.name] = f"it shares its weight with {holders[id(weight)]}, which stays"
            elif transposed.setdefault(id(weight), rule.transposed) != rule.transposed:
                ties[slot.name] = "it shares its weight with a layer that reads it transposed"
    return ties


def _warn(routers: list[str], left: dict[str, str]) -> None:
    subclasses = [name for name, reason in left.items() if reason == _SUBCLASS]
    messages = {
        'left {}, of a subclass of nn.Linear. layers="auto" takes the plain ones.': subclasses,
        "quantizes the router {}, which changes the experts that tokens get. "
        'layers="auto" leaves routers alone.': routers,
    }
    for message, names in messages.items():
        if names:
            where = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
            warnings.warn(f"{_OP}: {message.format(where)}", stacklevel=3)

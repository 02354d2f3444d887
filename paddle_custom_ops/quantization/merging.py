"""Folds adapters into the weights that they adapt."""

from __future__ import annotations

import collections

import paddle
from paddle import Tensor, nn

from .. import _checks
from .._paddle import dtypes, memory
from ..formats.quantized_layer import QuantizedLayer
from ..formats.stacking import stack
from ..formats.tensor import QuantizedTensor
from . import _files, _requantize, lora, replacement, rules, sublayers
from .adapters import EXPERT_ADAPTERS, Adapter, LoRALinear

_OP = "merge_lora"
_INTERLEAVED = "gate_up_interleaved"


def merge_lora(model: nn.Layer) -> None:
    """Add each adapter's `alpha / rank * A @ B` to its weight, and remove the adapter.

    The model then runs at its first speed. A weight is rounded again to its dtype, or quantized
    again in its format. That rounding is stochastic, so it keeps the update but adds noise.

    Raises:
        ValueError: If the model has no adapter, or one that is not finite, or one whose layer has
            a hook or a tied weight. The model is then unchanged.

    Example:
        >>> model = paddle.nn.Sequential(paddle.nn.Linear(8, 8))
        >>> _ = pco.quantization.add_lora(model, ["0"])
        >>> merge_lora(model)
        >>> list(model.state_dict())
        ['0.weight', '0.bias']
    """
    if not isinstance(model, nn.Layer):
        raise _checks.wrong_type(_OP, "model", "a Layer", model)
    _files.check_mode(_OP)
    adapted: dict[int, tuple[str, nn.Layer, dict[str, Adapter]]] = {}
    for slot in lora.places(model).values():
        if isinstance(adapter := lora.adapter_at(slot), LoRALinear):
            adapted[id(slot.layer)] = slot.name, adapter.base, {"weight": adapter}
        elif adapter and lora.is_of_experts(slot):
            name = slot.name.rpartition(".")[0]
            adapted.setdefault(id(slot.layer), (name, slot.layer, {}))[2][slot.key] = adapter
    _check(model, list(adapted.values()))
    with paddle.no_grad(), paddle.amp.auto_cast(False):
        # Each layer is complete before the next one starts, and its old codes are then freed.
        while adapted:
            key, (name, layer, adapters) = adapted.popitem()
            merged = _merged(name, layer, adapters)
            for role in adapters.keys() & EXPERT_ADAPTERS.keys():
                replacement.attach(layer, EXPERT_ADAPTERS[role], None)
            names = [n for n, own in sublayers.by_name(model).items() if id(own) == key]
            replaces = id(merged) != key
            replacement.install(
                model, dict.fromkeys(names if replaces else [], merged), _OP, [layer]
            )


def _check(model: nn.Layer, adapted: list[tuple[str, nn.Layer, dict[str, Adapter]]]) -> None:
    if not adapted:
        raise ValueError(f"{_OP}: model must have an adapter, but has none")
    holders = collections.Counter(
        id(tensor)
        for layer in model.sublayers(include_self=True)
        for tensor in (*layer._parameters.values(), *layer._buffers.values())
    )
    for name, layer, adapters in adapted:
        replaced = [layer, *adapters.values()]
        if any(own._forward_pre_hooks or own._forward_post_hooks for own in replaced):
            raise ValueError(f"{_OP}: {name!r} has a hook. Remove it, and add it again afterwards.")
        for role, adapter in adapters.items():
            if not all(paddle.isfinite(own).all() for own in (adapter.lora_A, adapter.lora_B)):
                raise ValueError(f"{_OP}: the adapter of {name!r} must be finite, but is not")
            if isinstance(layer, QuantizedLayer):
                stored = layer._weights()[_stored_role(layer, role)].codes
            elif (stored := layer._parameters.get(role)) is None:
                raise ValueError(f"{_OP}: {name!r} must have a parameter {role!r}, but has none")
            if holders[id(stored)] > 1:
                raise ValueError(
                    f"{_OP}: {name!r} shares its weight with another layer, which its adapter "
                    "does not change. Keep that adapter unmerged, or untie the two first."
                )


def _stored_role(layer: nn.Layer, role: str) -> str:
    if role != "gate_up_proj":
        return role
    rule = rules.rule_for(layer)
    return rule.roles[role] if rule else str(layer._gate_up_role)


def _merged(name: str, layer: nn.Layer, adapters: dict[str, Adapter]) -> nn.Layer:
    """A float layer is changed in place."""
    if isinstance(layer, QuantizedLayer):
        weights = layer._weights()
        for role, adapter in adapters.items():
            stored = _stored_role(layer, role)
            weights[stored] = _requantized(weights[stored], adapter, stored == _INTERLEAVED)
        merged = replacement.replacements(_OP, {name: layer}, {name: weights})[name]
        merged._has_float_weights = layer._has_float_weights
        merged._set_activations(_OP, layer.activations)
        return merged
    rule = rules.rule_for(layer)
    for role, adapter in adapters.items():
        weight, interleaves = layer._parameters[role], _stored_role(layer, role) == _INTERLEAVED
        if len(weight.shape) == 2:
            update = _update(adapter, None, False)
            memory.assign(
                weight, dtypes.add(weight, update.T if rule and not rule.transposed else update)
            )
            continue
        for expert in range(len(weight)):
            own = memory.rows(weight, expert, expert + 1)
            memory.assign(own, dtypes.add(own, _update(adapter, expert, interleaves)[None]))
    return layer


def _update(adapter: Adapter, expert: int | None, interleaves: bool) -> Tensor:
    """`[in, out]`, in float32."""
    a, b = (own if expert is None else own[expert] for own in (adapter.lora_A, adapter.lora_B))
    if interleaves:
        b = paddle.stack(b.chunk(2, -1), -1).flatten(1)
    return a @ (b * adapter.scale)


def _requantized(q: QuantizedTensor, adapter: Adapter, interleaves: bool) -> QuantizedTensor:
    if len(q.shape) == 2:
        return _requantize.add(q, _update(adapter, None, interleaves).T)
    matrices = [
        [_requantize.add(_requantize.matrix_of(q, i), _update(adapter, i, interleaves).T)]
        for i in range(q.shape[0])
    ]
    return stack(_OP, "the experts", matrices)

"""Gives a model low-rank adapters, which train beside frozen weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from paddle import Tensor, nn

from .. import _checks
from ..formats.layers import QuantizedLinear
from ..moe.gated import QuantizedExperts
from . import replacement, rules, sublayers
from .adapters import EXPERT_ADAPTERS, Adapter, ExpertsAdapter, LoRALinear, Options
from .sublayers import Slot


def linear_features(layer: nn.Layer) -> tuple[int, int] | None:
    """The inputs and outputs of a linear layer, or None for any other."""
    if isinstance(layer, QuantizedLinear):
        return layer.in_features, layer.out_features
    rule = rules.rule_for(layer)
    if not (isinstance(layer, nn.Linear) or (rule and rule.replacement is QuantizedLinear)):
        return None
    rows, columns = layer.weight.shape
    return (columns, rows) if rule and not rule.transposed else (rows, columns)


def expert_shapes(layer: nn.Layer) -> dict[str, list[int]]:
    """`[n_expert, in, out]` for each weight of stacked experts. Empty for any other layer."""
    if isinstance(layer, QuantizedExperts):
        n_expert, hidden, width = layer._descriptions["down_proj"][0]
    elif (rule := rules.rule_for(layer)) and issubclass(rule.replacement, QuantizedExperts):
        n_expert, width, hidden = layer.down_proj.shape
    else:
        return {}
    return {"gate_up_proj": [n_expert, hidden, 2 * width], "down_proj": [n_expert, width, hidden]}


def places(model: nn.Layer) -> dict[str, Slot]:
    """The sublayers by their full names, and each weight of stacked experts as a slot of theirs."""
    found = {}
    for slot in sublayers.slots(model):
        found[slot.name] = slot
        for role in expert_shapes(slot.layer):
            found[f"{slot.name}.{role}"] = Slot(f"{slot.name}.{role}", slot.layer, role, slot.layer)
    return found


def is_of_experts(slot: Slot) -> bool:
    return slot.parent is slot.layer


def adapter_at(slot: Slot) -> Adapter | None:
    layer = (
        slot.layer._sub_layers.get(EXPERT_ADAPTERS[slot.key]) if is_of_experts(slot) else slot.layer
    )
    return layer if isinstance(layer, Adapter) else None


def new_adapter(op: str, argument: str, slot: Slot, options: Options) -> Adapter:
    name, parent, key, layer = slot
    found = f"a {type(layer).__name__} in a {type(parent).__name__}"
    if is_of_experts(slot):
        rule = rules.rule_for(layer)  # The adapter runs within this package's `forward`.
        if reason := "it has one" if adapter_at(slot) else rule and rules.obstacle(layer, rule):
            raise ValueError(f"{op}: {name!r} cannot get an adapter: {reason}")
        return ExpertsAdapter(key, expert_shapes(layer)[key], options, layer.training)
    if (features := linear_features(layer)) and not isinstance(parent, LoRALinear):
        return LoRALinear(layer, *features, options)
    raise ValueError(
        f"{op}: {argument} must name linear layers or stacked experts that have no adapter, "
        f"but {name!r} is {found}"
    )


def add_lora(
    model: nn.Layer,
    targets: Iterable[str],
    rank: int = 8,
    alpha: float = 8.0,
    *,
    dropout: float = 0.0,
) -> dict[str, Tensor]:
    """Give linear layers and experts LoRA adapters, and freeze every other parameter of `model`.

    The adapters start at zero, so the model computes what it did. If this raises, it is unchanged.

    Args:
        model: Changed in place.
        targets: Linear layers or stacked experts, quantized or not: full names, or patterns such
            as "*.q_proj" and "*.experts". "*.experts.down_proj" adapts only that weight.
        rank: The inner size of each adapter's two matrices.
        alpha: An adapter's output is scaled by `alpha / rank`.
        dropout: The share of an adapter's inputs that is dropped in training mode.

    Returns:
        The parameters of all the model's adapters, by their names in its state.

    Example:
        >>> model = paddle.nn.Sequential(pco.quantization.QuantizedLinear(paddle.nn.Linear(8, 8)))
        >>> list(add_lora(model, ["0"], rank=2))
        ['0.lora_A', '0.lora_B']
    """
    op = "add_lora"
    if not isinstance(model, nn.Layer):
        raise _checks.wrong_type(op, "model", "a Layer", model)
    options = Options.checked(op, rank, alpha, dropout)
    slots = places(model)
    chosen: dict[str, Options] = {}
    for name in _matching(op, slots, targets):
        roles = [] if is_of_experts(slots[name]) else expert_shapes(slots[name].layer)
        chosen |= dict.fromkeys([f"{name}.{role}" for role in roles] or [name], options)
    if not chosen:
        raise ValueError(f"{op}: targets must name at least one layer, but is empty")
    return install(model, new_adapters(op, "targets", slots, chosen))


def _matching(op: str, slots: Mapping[str, Slot], targets: Iterable[str]) -> list[str]:
    """A weight of experts must be named as theirs. "*.down_proj" is for linear layers."""
    if isinstance(targets, (str, nn.Layer)) or not isinstance(targets, Iterable):
        raise _checks.wrong_type(op, "targets", "a list of names", targets)
    of_layers: list[str] = []
    of_weights: list[str] = []
    holders = {slot.name.split(".")[-2] for slot in slots.values() if is_of_experts(slot)}
    endings = tuple(f".{holder}.{role}" for holder in holders for role in EXPERT_ADAPTERS)
    for target in targets:
        (of_weights if f".{target}".endswith(endings) else of_layers).append(target)
    layers = [slot for slot in slots.values() if not is_of_experts(slot)]
    found = sublayers.matching(op, "targets", layers, of_layers)
    return found + sublayers.matching(op, "targets", list(slots.values()), of_weights)


def new_adapters(
    op: str, argument: str, slots: Mapping[str, Slot], chosen: Mapping[str, Options]
) -> dict[str, Adapter]:
    """For `install`. A shared layer gets one, under each of its names."""

    def identity(slot: Slot) -> tuple[int, str]:
        return id(slot.layer), slot.key if is_of_experts(slot) else ""

    made = {
        identity(slot): new_adapter(op, argument, slot, chosen[name])
        for name, slot in slots.items()
        if name in chosen
    }
    return {adapter_name(s): made[identity(s)] for s in slots.values() if identity(s) in made}


def adapter_name(slot: Slot) -> str:
    if not is_of_experts(slot):
        return slot.name
    return slot.name.removesuffix(slot.key) + EXPERT_ADAPTERS[slot.key]


def install(
    model: nn.Layer, adapters: Mapping[str, Adapter], op: str | None = None
) -> dict[str, Tensor]:
    """As `replacement.install`, and freezes the rest. Returns what `add_lora` does."""
    layers, wrappers, changed = sublayers.by_name(model), {}, []
    for name, adapter in adapters.items():
        if isinstance(adapter, LoRALinear):
            wrappers[name] = adapter
        else:
            holder, _, key = name.rpartition(".")
            replacement.attach(layers[holder], key, adapter)
            changed.append(layers[holder])
    replacement.install(model, wrappers, op, changed)
    trained = {
        f"{name}.{key}": parameter
        for name, layer in model.named_sublayers()
        if isinstance(layer, Adapter)
        for key, parameter in layer.named_parameters(include_sublayers=False)
    }
    ids = set(map(id, trained.values()))
    for parameter in model.parameters():
        if id(parameter) not in ids:
            parameter.stop_gradient = True
    return trained

"""Which layers have a quantized replacement, and why the others have none."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Optional

from paddle import nn

from .._paddle import tracing
from ..formats.layers import QuantizedEmbedding, QuantizedLinear
from ..formats.quantized_layer import QuantizedLayer
from ..moe.gated import GatedExperts, QuantizedExperts

UNKNOWN = "it is not a linear layer, an embedding or stacked experts"

_ROUTER_NAMES = {"router", "moe_router", "moe_gate", "expert_gate", "gate_network", "gating"}
_HARMLESS_METHODS = {"extra_repr", "reset_parameters"}


class Rule(NamedTuple):
    """How to replace a class of layer.

    Attributes:
        original: The class whose computation is known.
        replacement: The class that computes the same from quantized weights.
        roles: For each parameter to quantize, the role that the replacement gives it.
        transposed: Whether those parameters are `[..., in, out]`. Codes are `[..., out, in]`.
        kept: The other parameters that the replacement takes over.
        obstacle: Why this layer's settings rule it out, if they do.
        sublayers: Those whose work the replacement does too.
    """

    original: type
    replacement: type[QuantizedLayer]
    roles: dict[str, str]
    transposed: bool
    kept: tuple[str, ...] = ()
    obstacle: str | None = None
    sublayers: tuple[str, ...] = ()


RuleFor = Callable[[nn.Layer], Optional[Rule]]
_integrations: list[tuple[RuleFor, Callable[[nn.Layer], None]]] = []


def register(rule_for: RuleFor, adapt: Callable[[nn.Layer], None]) -> None:
    """For an integration, to add another package's layers.

    Args:
        rule_for: Gives the rule for a layer, or None if it does not know the layer.
        adapt: Called with a model whenever layers of it have been replaced.
    """
    _integrations.append((rule_for, adapt))


def adapt(model: nn.Layer) -> None:
    for _, own_adapt in _integrations:
        own_adapt(model)


def rule_for(layer: nn.Layer) -> Rule | None:
    if isinstance(layer, QuantizedLayer):
        return None
    if isinstance(layer, nn.Linear):
        return Rule(nn.Linear, QuantizedLinear, {"weight": "weight"}, True, ("bias",))
    if isinstance(layer, nn.Embedding):
        limited = getattr(layer, "_max_norm", None) is not None
        reason = "its max_norm rewrites its weight" if limited else None
        return Rule(nn.Embedding, QuantizedEmbedding, {"weight": "weight"}, False, (), reason)
    if isinstance(layer, GatedExperts):
        roles = {"gate_up_proj": "gate_up_proj", "down_proj": "down_proj"}
        return Rule(GatedExperts, QuantizedExperts, roles, True, ("gate_up_bias", "down_bias"))
    return next(filter(None, (own_rule_for(layer) for own_rule_for, _ in _integrations)), None)


def adapter_names(layer: nn.Layer) -> tuple[str, ...]:
    """The sublayers that `add_lora` has given stacked experts."""
    return tuple(vars(layer).get("_adapter_names", ()))


def obstacle(layer: nn.Layer, rule: Rule) -> str | None:
    """Why the replacement might compute something else than `layer` does, or None."""
    added = [cls for cls in type(layer).__mro__ if cls not in rule.original.__mro__]
    for cls in added:
        for name, member in vars(cls).items():
            is_method = hasattr(member, "__get__")
            is_public = not name.startswith("_") or name in ("__call__", "__getattr__")
            if is_method and is_public and name not in _HARMLESS_METHODS:
                return f"its class {cls.__name__} has its own {name}"
    if tracing.has_another_forward(layer):
        return "its forward was replaced"
    if layer._forward_pre_hooks or layer._forward_post_hooks:
        return "it has forward hooks"
    parameters = set(layer._parameters) - set(rule.kept)
    sublayers = set(layer._sub_layers) - {*rule.sublayers, *adapter_names(layer)}
    if parameters != set(rule.roles) or sublayers or layer._buffers:
        return "it has other parameters, buffers or sublayers than usual"
    return rule.obstacle


def is_router(parent: nn.Layer, key: str) -> bool:
    """Whether the sublayer `key` chooses experts. Without experts beside it, "gate" is a GLU's."""
    if key != "gate":
        return key in _ROUTER_NAMES
    names = [*parent._sub_layers, *parent._parameters]
    return (
        any("expert" in name for name in names)
        or any(isinstance(child, nn.LayerList) for child in parent._sub_layers.values())
        or any(len(weight.shape) == 3 for weight in parent.parameters(include_sublayers=False))
    )

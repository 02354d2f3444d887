"""Runs a stock block's list of experts: by `fused_experts` if they are plain gated MLPs.

The experts are inspected in each call, because users add LoRA, hooks or quantization at any time.
That must be quick for hundreds of experts, so the loops over them are native.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from paddle import Tensor, nn

from ..._paddle import amp, modes, ops, tracing
from ..._paddle.library import NATIVE
from ...formats.arguments import Weight, description_of
from ...formats.layers import QuantizedLinear
from ...moe._weights import OMITTED
from ...moe.experts import DOWN, GATE_UP, UP, Adapter, call_experts
from ...moe.runner import run_experts
from ...quantization.adapters import LoRALinear
from ._fingerprints import design_of

# By the name of the class, which is Paddle's or one of the two packages'.
_ACTIVATIONS = {
    "Silu": "swiglu",
    "SiLUActivation": "swiglu",
    "GELU": "geglu",
    "GELUActivation": "geglu",
    "NewGELUActivation": "geglu_tanh",
}
_SETTINGS = {"moe_dropout_prob", "fuse_swiglu", "_approximate"}  # They change what an MLP computes.


@tracing.traced_inside
@tracing.untraced  # For SOT that starts in a block's `forward`, and so skips its `__call__`.
def run(experts: nn.LayerList, tokens: Tensor, routing: Sequence[Tensor], run_idle: bool) -> Tensor:
    """Each token's weighted sum of its experts' outputs. `run_idle` is as in `run_experts`."""
    layers = list(experts._sub_layers.values())
    _, weights, _, counts, _, rows, sources = routing
    # Leaving out the idle experts waits for the device. On a GPU, only gradients are worth that.
    may_skip = not run_idle and len(sources.shape) == 1 and modes.in_dynamic_mode()
    if may_skip and (tokens.place.is_cpu_place() or modes.is_grad_enabled()):
        sizes = counts.numpy()
        (busy,) = sizes.nonzero()
        if 0 < len(busy) < len(layers):
            layers, counts = [layers[i] for i in busy], Tensor(sizes[busy], counts.place)
    if found := _weights_of(layers):
        try:
            return call_experts(tokens, (weights, counts, rows, sources), *found, False)
        except (TypeError, ValueError):
            # The op compares the experts faster than Python can, so they are looked at only now.
            if _are_alike(tokens, len(layers), *found[:2], found[3]):
                raise
    return run_experts("accelerate", experts, tokens, routing, run_idle)


def _are_alike(
    x: Tensor,
    n_expert: int,
    matrices: list[Weight],
    biases: list[list[Tensor]],
    adapters: list[Adapter],
) -> bool:
    """Whether all experts have the first one's shapes and dtypes, and their floats that of `x`."""
    for tensors in [
        *(weight.tensors for weight in matrices),
        *biases,
        *(own[1] for own in adapters),
    ]:
        forms = [(tensor.shape, tensor.dtype) for tensor in tensors]
        if forms != forms[: len(forms) // n_expert] * n_expert:
            return False
    floats = [*(weight.floats for weight in matrices), *biases]
    return amp.is_on() or all(tensors[0].dtype == x.dtype for tensors in floats if tensors)


def activation_of(layer: nn.Layer) -> str | None:
    """The name that `fused_experts` has for the activation of a stock MLP, or None."""
    function, is_fused = layer.act_fn, getattr(layer, "fuse_swiglu", False)
    if not isinstance(function, nn.Layer):
        return "swiglu" if is_fused else None
    kind = type(function)
    name = _ACTIVATIONS.get(kind.__name__) if kind.__module__.startswith("paddle") else None
    if name == "geglu" and getattr(function, "_approximate", False) not in (False, "none"):
        name = "geglu_tanh"
    return None if is_fused and name != "swiglu" else name


def _projections(expert: nn.Layer) -> tuple[str, ...] | None:
    """The names of its gate, up and down layers. The first two may be one."""
    fused = vars(expert).get("gate_up_proj_name", "up_gate_proj")
    choices = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]
    for names in [*choices, (fused, "down_proj"), ("gate_up_fused_proj", "down_proj")]:
        if all(name in expert._sub_layers for name in names):
            return names
    return None


def _weights_of(
    experts: list[nn.Layer],
) -> tuple[list[Weight], list[list[Tensor]], str, list[Adapter]] | None:
    """The matrices, biases, activation and adapters for `call_experts`, if that serves."""
    first = experts[0]
    if design_of(type(first).forward) != "gated mlp" or vars(first).get("moe_dropout_prob"):
        return None
    names, activation, children = _projections(first), activation_of(first), _columns(experts)
    if not (names and activation and children):
        return None
    members: dict[str, Any] = {
        name: _columns(children.get(name, [None])) for name in first._sub_layers
    }
    if None in members.values() or _settings_differ(experts, children.get("act_fn", [first])):
        return None
    adapters: list[Adapter] = []
    for name, product in zip(names, (GATE_UP, UP, DOWN) if len(names) == 3 else (GATE_UP, DOWN)):
        if type(children[name][0]) is LoRALinear:
            kinds = {(own._scale, own._dropout * own.training) for own in children[name]}
            adapters.append(
                (product, members[name]["lora_A"], members[name]["lora_B"], *min(kinds))
            )
            children[name] = members[name]["base"]
            members[name] = _columns(children[name])
            if len(kinds) > 1 or members[name] is None:
                return None
    if len({dropout for product, *_, dropout in adapters if product != DOWN}) > 1:
        return None
    matrices = [_matrices(children[name], members[name]) for name in names]
    biases = [members[name].get("bias", []) for name in names]
    if not all(weight.tensors for weight in matrices):
        return None
    if len(names) == 2:
        return [matrices[0], OMITTED, matrices[1]], [biases[0], [], biases[1]], activation, adapters
    are_paired = (
        len(biases[0]) == len(biases[1]) and matrices[0].description == matrices[1].description
    )
    return (matrices, biases, activation, adapters) if are_paired else None


def _settings_differ(*columns: list[Any]) -> bool:
    """Whether some layer of a list has another value than the first for one of `_SETTINGS`."""
    return any(
        len({vars(layer).get(key) for layer in layers}) > 1
        for layers in columns
        for key in _SETTINGS & vars(layers[0]).keys()
    )


def _columns(layers: list[Any]) -> dict[str, list[Any]] | None:
    """For the name of each sublayer, parameter and buffer, that member of each of the layers.

    None unless they have one class and the same names, and a call runs just that class's `forward`.
    """
    return NATIVE.columns(layers) if type(layers[0]).__call__ is nn.Layer.__call__ else None


def _matrices(layers: list[Any], columns: dict[str, list[Tensor]]) -> Weight:
    """`OMITTED` unless the layers compute a plain product."""
    first = layers[0]
    if type(first).forward is QuantizedLinear.forward:
        if len(set(map(operator.attrgetter("activations"), layers))) > 1:
            return OMITTED
        # The buffers' names hold their format and group size, and the op compares their shapes.
        names = list(filter(None, first._buffer_names["weight"]))
        fields = columns[names[0]] * len(names)
        for i, name in enumerate(names):
            fields[i :: len(names)] = columns[name]
        fields = list(map(ops.detached, fields)) if ops.needs_gradient(fields) else fields
        has_order = bool(first._buffer_names["weight"][-1])
        shape, format, group_size = first._descriptions["weight"]
        weight = Weight(fields, description_of("accelerate", shape, format, group_size, has_order))
        return weight.taking("QuantizedLinear", "the weight", first.activations)
    weights = columns.get("weight") if type(first).forward is nn.Linear.forward else None
    # The op would gather the shards of a distributed weight.
    if not weights or (modes.in_dynamic_mode() and weights[0].is_dist()):
        return OMITTED
    return Weight(weights)

"""Runs a stock block's list of experts: by `fused_experts` if they are plain gated MLPs.

The experts are inspected in each call, because users add LoRA, hooks or quantization at any time.
That must be quick for hundreds of experts, so the loops over them are left to `map`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, contains, itemgetter
from typing import Any

from paddle import Tensor, nn

from ..._paddle import modes, tracing
from ...moe._weights import quantized
from ...moe.experts import _fused_experts
from ...moe.runner import run_experts
from ...quantization.layers import QuantizedLinear
from ._fingerprints import design_of

# By the name of the class, which is Paddle's or one of the two packages'.
_ACTIVATIONS = {
    "Silu": "swiglu",
    "SiLUActivation": "swiglu",
    "GELU": "geglu",
    "GELUActivation": "geglu",
    "NewGELUActivation": "geglu_tanh",
}
_HOOKS = itemgetter("_forward_pre_hooks"), itemgetter("_forward_post_hooks")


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
    if operands := _operands(layers):
        try:
            return _fused_experts(tokens, weights, counts, rows, sources, *operands, False)
        except (TypeError, ValueError):
            pass  # The experts differ in their shapes, dtypes or formats.
    return run_experts("accelerate", experts, tokens, routing, run_idle)


def activation_of(layer: nn.Layer) -> str | None:
    """The name that `fused_experts` has for the activation of a stock MLP, or None."""
    function = layer.act_fn
    if not isinstance(function, nn.Layer):
        return "swiglu" if getattr(layer, "fuse_swiglu", False) else None
    kind = type(function)
    name = _ACTIVATIONS.get(kind.__name__) if kind.__module__.startswith("paddle") else None
    if name == "geglu" and getattr(function, "_approximate", False) not in (False, "none"):
        name = "geglu_tanh"
    return None if getattr(layer, "fuse_swiglu", False) and name != "swiglu" else name


def _projections(expert: nn.Layer) -> tuple[str, ...] | None:
    """The names of its gate, up and down layers. The first two may be one."""
    fused = vars(expert).get("gate_up_proj_name", "up_gate_proj")
    choices = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]
    for names in [*choices, (fused, "down_proj"), ("gate_up_fused_proj", "down_proj")]:
        if all(name in expert._sub_layers for name in names):
            return names
    return None


def _operands(experts: list[nn.Layer]) -> tuple[Any, Any, Any, Any, str] | None:
    """The matrices, biases and activation for `_fused_experts`, or None if it does not serve."""
    first = experts[0]
    if design_of(type(first).forward) != "gated mlp" or vars(first).get("moe_dropout_prob"):
        return None
    names, activation = _projections(first), activation_of(first)
    children = list(map(attrgetter("_sub_layers"), experts))
    if not (names and activation and _are_alike(experts)) or len(set(map(tuple, children))) > 1:
        return None
    columns = {name: list(map(itemgetter(name), children)) for name in children[0]}
    if not all(map(_are_alike, columns.values())):
        return None
    matrices = [_matrices(columns[name]) for name in names]
    biases = [_biases(columns[name]) for name in names]
    if not all(matrices) or any(0 < len(column) < len(experts) for column in biases):
        return None
    if len(names) == 3:
        if len(biases[0]) != len(biases[1]):
            return None
        matrices[:2], biases[:2] = [list(zip(*matrices[:2]))], [list(zip(*biases[:2]))]
    return matrices[0], matrices[1], biases[0] or None, biases[1] or None, activation


def _are_alike(layers: list[nn.Layer]) -> bool:
    """Whether they have one class, and calling each runs just that class's `forward`."""
    members = list(map(vars, layers))
    return (
        len(set(map(type, layers))) == 1
        and type(layers[0]).__call__ is nn.Layer.__call__
        and not any(any(map(hooks, members)) for hooks in _HOOKS)
        and not any(map(contains, members, repeat("forward")))
    )


def _matrices(layers: list[Any]) -> list[Any]:
    """Empty unless the layers compute a plain product."""
    forward = type(layers[0]).forward
    if forward is QuantizedLinear.forward:
        return [quantized(layer._stored("weight")) for layer in layers]
    if forward is not nn.Linear.forward:
        return []
    weights = [layer._parameters.get("weight") for layer in layers]
    # The op would gather the shards of a distributed weight.
    is_plain = isinstance(weights[0], Tensor) and not weights[0].is_dist()
    return weights if is_plain or not modes.in_dynamic_mode() else []


def _biases(layers: list[nn.Layer]) -> list[Tensor]:
    biases = [layer._parameters.get("bias") for layer in layers]
    return [bias for bias in biases if bias is not None]

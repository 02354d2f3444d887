"""Runs a stock block's list of experts: by `fused_experts` if they are plain gated MLPs.

The experts are inspected in each call, because users add LoRA, hooks or quantization at any time.
That must be quick for hundreds of experts, so the loops over them are left to `map`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import chain, compress, repeat
from operator import contains, is_not, itemgetter
from typing import Any

from paddle import Tensor, nn

from ..._paddle import modes, ops, tracing
from ...formats.arguments import Weight, as_weight
from ...formats.layers import QuantizedLinear
from ...moe._weights import OMITTED, read
from ...moe.experts import call_experts
from ...moe.runner import run_experts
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

Members = dict[str, Any]  # What `vars` gives for a layer.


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
    # It raises if the experts differ in their shapes or dtypes.
    with contextlib.suppress(TypeError, ValueError):
        if found := _weights_of(layers):
            return call_experts(tokens, (weights, counts, rows, sources), *found, False)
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


def _weights_of(experts: list[nn.Layer]) -> tuple[list[Weight], list[list[Tensor]], str] | None:
    """The matrices, biases and activation for `call_experts`, or None if it does not serve."""
    first = experts[0]
    if design_of(type(first).forward) != "gated mlp" or vars(first).get("moe_dropout_prob"):
        return None
    names, activation, members = _projections(first), activation_of(first), _members(experts)
    if not (names and activation and members):
        return None
    children = _column(members, "_sub_layers")
    if not _all_equal(list(map(len, children))):
        return None
    # For each sublayer of an expert, that sublayer's members in all the experts.
    columns = {name: _members(list(map(dict.get, children, repeat(name)))) for name in children[0]}
    if not all(columns.values()):
        return None
    matrices = [_matrices(type(children[0][name]), columns[name]) for name in names]
    biases = [_parameters(columns[name], "bias") for name in names]
    if not all(weight.tensors for weight in matrices):
        return None
    if any(0 < len(column) < len(experts) for column in biases):
        return None
    if len(names) == 2:
        return [matrices[0], OMITTED, matrices[1]], [biases[0], [], biases[1]], activation
    are_paired = (
        len(biases[0]) == len(biases[1]) and matrices[0].description == matrices[1].description
    )
    return (matrices, biases, activation) if are_paired else None


def _column(members: list[Members], key: str) -> list[Any]:
    return list(map(itemgetter(key), members))


def _all_equal(values: list[Any]) -> bool:
    return values.count(values[0]) == len(values)


def _members(layers: list[Any]) -> list[Members]:
    """Each layer's `vars`. Empty unless they have one class, and run only its `forward`."""
    if not _all_equal(list(map(type, layers))) or type(layers[0]).__call__ is not nn.Layer.__call__:
        return []
    members: list[Any] = list(map(vars, layers))
    has_hooks = any(any(map(hooks, members)) for hooks in _HOOKS)
    return [] if has_hooks or any(map(contains, members, repeat("forward"))) else members


def _matrices(cls: Any, members: list[Members]) -> Weight:
    """`OMITTED` unless the layers compute a plain product."""
    if cls.forward is QuantizedLinear.forward:
        return _quantized_matrices(members)
    weights = _parameters(members, "weight") if cls.forward is nn.Linear.forward else []
    # The op would gather the shards of a distributed weight.
    if len(weights) < len(members) or (modes.in_dynamic_mode() and weights[0].is_dist()):
        return OMITTED
    return read("accelerate", "weight", weights)


def _quantized_matrices(members: list[Members]) -> Weight:
    names, buffers = members[0]["_buffer_names"]["weight"], _column(members, "_buffers")
    descriptions = _column(members, "_descriptions")
    if not _all_equal(descriptions):
        return OMITTED
    first = list(map(buffers[0].get, names)), *descriptions[0]["weight"], "planar"
    fields = list(chain.from_iterable(map(itemgetter(*filter(None, names)), buffers)))
    if ops.needs_gradient(fields):
        fields = list(map(ops.detached, fields))
    return Weight(fields, as_weight("accelerate", "weight", first).description)


def _parameters(members: list[Members], name: str) -> list[Tensor]:
    """Of those layers that have it."""
    found = list(map(dict.get, _column(members, "_parameters"), repeat(name)))
    return list(compress(found, map(is_not, found, repeat(None))))

"""Runs a stock block's list of experts: by `fused_experts` if they are plain gated MLPs.

Users add LoRA, hooks or quantization at any time, so each call looks at the experts. A few are
inspected anew. For a whole list, that would take longer than the GPU's work, so the result is kept
for as long as a `Snapshot` shows no change.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import chain, repeat
from operator import attrgetter, contains, itemgetter
from typing import Any

from paddle import Tensor, nn

from ..._paddle import modes, tracing
from ...moe._weights import ExpertOperands, expert_operands, quantized
from ...moe.experts import _on_operands
from ...moe.runner import run_experts
from ...quantization.layers import QuantizedLinear
from ._fingerprints import design_of
from ._snapshot import Snapshot

# By the name of the class, which is Paddle's or one of the two packages'.
_ACTIVATIONS = {
    "Silu": "swiglu",
    "SiLUActivation": "swiglu",
    "GELU": "geglu",
    "GELUActivation": "geglu",
    "NewGELUActivation": "geglu_tanh",
}
_HOOKS = itemgetter("_forward_pre_hooks"), itemgetter("_forward_post_hooks")


class _Inspected:
    """A list's operands, which are None if `fused_experts` does not serve."""

    def __init__(self, layers: list[nn.Layer]) -> None:
        self.snapshot, self._operands = Snapshot(layers), _operands(layers)
        self._detached: ExpertOperands | None = None

    def operands(self) -> ExpertOperands | None:
        given = self._operands
        if given is None or modes.is_grad_enabled():
            return given
        # Under `no_grad` an op must get detached tensors. Checking those is quicker than new ones.
        if self._detached is None or not _share_values(given.floats, self._detached.floats):
            floats = [list(map(Tensor.detach, role)) for role in given.floats]
            self._detached = given._replace(floats=floats)
        return self._detached


def _share_values(first: list[list[Tensor]], second: list[list[Tensor]]) -> bool:
    return all(map(Tensor._is_shared_underline_tensor_with, chain(*first), chain(*second)))


# It is not kept on the layers, where `deepcopy` and pickle would find it.
_INSPECTED: weakref.WeakKeyDictionary[nn.LayerList, _Inspected] = weakref.WeakKeyDictionary()


def forget() -> None:
    """Let go of experts that have been replaced, which their block's next call would also do."""
    _INSPECTED.clear()


@tracing.traced_inside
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
    if activation := _activation_if_gated(layers[0]):
        try:
            is_kept = len(layers) == len(experts) and modes.in_dynamic_mode()
            if operands := _kept_operands(experts, layers) if is_kept else _operands(layers):
                return _on_operands(tokens, weights, counts, rows, sources, operands, activation)
        except (TypeError, ValueError):
            pass  # The experts differ in their shapes, dtypes or formats.
    return run_experts("accelerate", experts, tokens, routing, run_idle)


def _kept_operands(experts: nn.LayerList, layers: list[nn.Layer]) -> ExpertOperands | None:
    inspected = _INSPECTED.pop(experts, None)
    if inspected is None or not inspected.snapshot.describes(layers):
        inspected = _Inspected(layers)
    _INSPECTED[experts] = inspected
    return inspected.operands()


def _activation_if_gated(expert: nn.Layer) -> str | None:
    is_gated = design_of(type(expert).forward) == "gated mlp"
    return activation_of(expert) if is_gated and not vars(expert).get("moe_dropout_prob") else None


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


def _operands(experts: list[nn.Layer]) -> ExpertOperands | None:
    """None if `fused_experts` does not serve. The first expert must be a gated MLP."""
    names = _projections(experts[0])
    children = list(map(attrgetter("_sub_layers"), experts))
    if not (names and _are_alike(experts)) or len(set(map(tuple, children))) > 1:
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
    return expert_operands(matrices[0], matrices[1], biases[0] or None, biases[1] or None, False)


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

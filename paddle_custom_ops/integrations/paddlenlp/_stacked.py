"""Stand-ins for the stock layers that hold all experts' weights in two stacks."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from ... import moe
from ...moe.experts import _fused_experts
from ...moe.gated import StackedLayer
from ...moe.tokens import as_rows, shaped_like
from ._experts import activation_of

_CLAMPED_SWIGLU = {"alpha": 1.702, "limit": 7.0}  # As `fused_experts` computes it.


def obstacle(experts: nn.Layer) -> str | None:
    if "alpha" not in vars(experts):
        return None if activation_of(experts) else "fused_experts does not have its activation"
    if any(getattr(experts, name) != value for name, value in _CLAMPED_SWIGLU.items()):
        return f"its activation does not have the constants {_CLAMPED_SWIGLU}"
    return None


def gpt_oss_routing(chosen: Tensor, scores: Tensor) -> moe.Routing:
    """Its router gives a score for every expert, which is 0 unless the expert was chosen."""
    weights = scores.take_along_axis(chosen, axis=1, broadcast=False)
    return moe.assign(chosen, weights, scores.shape[1], validate=False)


class StackedExperts(StackedLayer):
    """`MoeExperts` of paddleformers 1."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = moe.assign(top_k_index, top_k_weights, self.num_experts, validate=False)
        result = _run(self, hidden_states, routing, None, None, activation_of(self), False)
        return result.astype(hidden_states.dtype)


class GptOssExperts(StackedLayer):
    """The class of this name in paddleformers, as it computes in training mode."""

    def forward(
        self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor
    ) -> Tensor:
        routing = gpt_oss_routing(router_indices, routing_weights)
        biases = self.gate_up_proj_bias, self.down_proj_bias
        result = _run(self, as_rows(hidden_states, False), routing, *biases, "clamped_swiglu", True)
        return shaped_like(hidden_states, result, False).astype(hidden_states.dtype)


def _run(layer: StackedLayer, x: Tensor, routing: moe.Routing, *rest: Any) -> Tensor:
    _, weights, _, counts, _, rows, sources = routing
    operands: Any = (layer.gate_up_proj, layer.down_proj, *rest, layer._adapters())
    return _fused_experts(x, weights, counts, rows, sources, *operands)

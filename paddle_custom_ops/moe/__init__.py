"""Mixture-of-experts routing, experts and layers."""

from .balance import gate_loss
from .experts import fused_experts, grouped_matmul
from .gated import GatedExperts
from .layer import MoELayer
from .permute import combine, dispatch
from .routing import Routing, assign, expert_capacity, route
from .state import full_state_dict, set_full_state_dict

__all__ = [
    "GatedExperts",
    "MoELayer",
    "Routing",
    "assign",
    "combine",
    "dispatch",
    "expert_capacity",
    "full_state_dict",
    "fused_experts",
    "gate_loss",
    "grouped_matmul",
    "route",
    "set_full_state_dict",
]

"""Mixture-of-experts routing, dispatch and combine."""

from .layer import MoELayer
from .permute import combine, dispatch
from .routing import Routing, assign, expert_capacity, route
from .state import full_state_dict, set_full_state_dict

__all__ = [
    "MoELayer",
    "Routing",
    "assign",
    "combine",
    "dispatch",
    "expert_capacity",
    "full_state_dict",
    "route",
    "set_full_state_dict",
]

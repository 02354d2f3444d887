"""Mixture-of-experts routing, dispatch and combine."""

from .layer import MoELayer
from .permute import combine, dispatch
from .routing import Routing, assign, expert_capacity, route

__all__ = ["MoELayer", "Routing", "assign", "combine", "dispatch", "expert_capacity", "route"]

"""Fast, deterministic custom operators for LLM and MoE models in PaddlePaddle."""

# Before Paddle: 2.6 exports a zlib of its own, and Python's crashes if it is loaded after that one.
import zlib  # noqa: F401

from .capacity import limit_by_capacity, prune_gate_by_capacity
from .scatter import masked_scatter, masked_scatter_

__version__ = "0.1.0"

__all__ = [
    "limit_by_capacity",
    "masked_scatter",
    "masked_scatter_",
    "prune_gate_by_capacity",
]

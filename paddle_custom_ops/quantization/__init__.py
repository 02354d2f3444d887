"""Quantizes, adapts, saves and loads whole models."""

from ..formats.layers import QuantizedEmbedding, QuantizedLinear
from . import _states, rules  # noqa: F401
from .checkpoints import read_checkpoint
from .lora import add_lora
from .merging import merge_lora
from .models import quantize_model
from .peft import load_adapter, save_adapter
from .saving import load, save

_states.install()

__all__ = [
    "QuantizedEmbedding",
    "QuantizedLinear",
    "add_lora",
    "load",
    "load_adapter",
    "merge_lora",
    "quantize_model",
    "read_checkpoint",
    "save",
    "save_adapter",
]

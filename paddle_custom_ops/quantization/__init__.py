"""Group-wise quantization to 4-, 6-, 8- and 12-bit floats."""

from .checkpoints import read_checkpoint
from .layers import QuantizedEmbedding, QuantizedLinear
from .lora import add_lora
from .models import quantize_model
from .saving import load, save

__all__ = [
    "QuantizedEmbedding",
    "QuantizedLinear",
    "add_lora",
    "load",
    "quantize_model",
    "read_checkpoint",
    "save",
]

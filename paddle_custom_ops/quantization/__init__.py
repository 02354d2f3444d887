"""Group-wise quantization to 4-, 6-, 8- and 12-bit floats."""

from .layers import QuantizedEmbedding, QuantizedLinear
from .models import quantize_model

__all__ = ["QuantizedEmbedding", "QuantizedLinear", "quantize_model"]

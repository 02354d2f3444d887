"""Group-wise quantization to 4-, 6-, 8- and 12-bit floats."""

from .layers import QuantizedLinear
from .swap import quantize_model

__all__ = ["QuantizedLinear", "quantize_model"]

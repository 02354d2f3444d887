"""Where 0.1.0 and 0.2.0 defined `QuantizedTensor`. One that they pickled names this module."""

from ..formats.tensor import QuantizedTensor

__all__ = ["QuantizedTensor"]

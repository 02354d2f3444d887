"""Fast, deterministic custom operators for LLM and MoE models in PaddlePaddle.

The public names are those in an `__all__`. The modules that define them may move.
"""

# Before Paddle: 2.6 exports a zlib of its own, and Python's crashes if it is loaded after that one.
import zlib  # noqa: F401

from . import models, moe, quantization
from .formats.functions import dequantize, get_scales, quantize, selective_dequantize
from .formats.products import quantized_matmul
from .formats.tensor import QuantizedTensor
from .integrations.paddlenlp import _quantized_layers
from .moe.capacity import limit_by_capacity, prune_gate_by_capacity
from .moe.indices import assign_pos, number_count, random_routing
from .penalties import (
    apply_token_penalties,
    apply_token_penalties_,
    sampling_scaling_penalties,
    sampling_scaling_penalties_,
)
from .sampling import sample
from .scatter import masked_scatter, masked_scatter_
from .transformer.attention import append_kv_, attention
from .transformer.loss import linear_cross_entropy
from .transformer.norm import rms_norm
from .transformer.rope import rope

# So that `quantize_model` and `load` know these layers, whatever else a program imports.
quantization.rules.register(_quantized_layers.rule_for, _quantized_layers.adapt)

__version__ = "0.3.0"

__all__ = [
    "QuantizedTensor",
    "append_kv_",
    "apply_token_penalties",
    "apply_token_penalties_",
    "assign_pos",
    "attention",
    "dequantize",
    "get_scales",
    "limit_by_capacity",
    "linear_cross_entropy",
    "masked_scatter",
    "masked_scatter_",
    "models",
    "moe",
    "number_count",
    "prune_gate_by_capacity",
    "quantization",
    "quantize",
    "quantized_matmul",
    "random_routing",
    "rms_norm",
    "rope",
    "sample",
    "sampling_scaling_penalties",
    "sampling_scaling_penalties_",
    "selective_dequantize",
]

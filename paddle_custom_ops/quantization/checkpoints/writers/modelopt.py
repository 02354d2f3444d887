"""NVIDIA's Model Optimizer. Its FP8 layers have the names of compressed-tensors."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..errors import check_setting
from ..floats import E4M3, EXPONENTS, FloatLayout
from ..layout import Config
from . import compressed_tensors

METHODS = ("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")
LAYOUTS = (
    FloatLayout("", "uint8", "_scale", EXPONENTS),
    FloatLayout("", "uint8", "_scale", (E4M3,), "_scale_2"),
    # The stacked experts of Llama 4 and gpt-oss
    FloatLayout("", E4M3, "_weight_scale", is_inputs_first=True),
    FloatLayout("", "uint8", "_weight_scale", (E4M3,), "_weight_scale_2", is_inputs_first=True),
)

_ALGORITHMS = (
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB",
    "FP8_PB_WO",
    "FP8_PB_REAL",
    "FP8_BLOCK_SCALES",
    "MXFP8",
    "MXFP4",
    "W4A8_MXFP4_FP8",
    "NVFP4",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "MIXED_PRECISION",
)


def read_scheme(path: Path, scheme: dict[str, Any], config: Config) -> None:
    for layer in (scheme, *(scheme.get("quantized_layers") or {}).values()):
        if layer.get("quant_algo"):
            check_setting(path, "quant_algo", layer["quant_algo"], _ALGORITHMS)
    compressed_tensors.read_scheme(path, scheme, config)  # Newer releases add its groups.

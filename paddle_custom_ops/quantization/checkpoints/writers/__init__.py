"""One module for each library or lab that writes checkpoints.

A module has `LAYOUTS`, the names and dtypes of a weight's tensors, and `read_scheme`, which adds
its settings to a `Config` or refuses them. A layout of floats is read under any writer's config,
because tools copy each other's names. `read_scheme` adds those of integers.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..layout import Config, Layout
from . import awq, compressed_tensors, deepseek, gpt_oss, gptq, mistral, modelopt, quark

LAYOUTS: tuple[Layout, ...] = (
    *compressed_tensors.LAYOUTS,
    *deepseek.LAYOUTS,
    *gpt_oss.LAYOUTS,
    *mistral.LAYOUTS,
    *modelopt.LAYOUTS,
)

BY_METHOD: dict[str, Callable[[Path, dict[str, Any], Config], None]] = {
    **dict.fromkeys(("fp8", "mxfp8", "mxfp4", "fbgemm_fp8"), deepseek.read_scheme),
    **dict.fromkeys(compressed_tensors.METHODS, compressed_tensors.read_scheme),
    **dict.fromkeys(modelopt.METHODS, modelopt.read_scheme),
    "awq": awq.read_scheme,
    "gptq": gptq.read_scheme,
    "mistral": mistral.read_scheme,
    "quark": quark.read_scheme,
}

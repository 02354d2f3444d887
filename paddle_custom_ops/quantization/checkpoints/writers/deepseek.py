"""DeepSeek's layouts, which Qwen and transformers write too."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..floats import E4M3, FloatLayout
from ..layout import Config

# In spite of its name, _scale_inv multiplies. int8 holds two FP4 values.
LAYOUTS = (
    FloatLayout("", E4M3, "_scale_inv"),
    FloatLayout("", "int8", "_scale_inv"),
    FloatLayout(".weight", E4M3, ".scale", name=".weight"),
    FloatLayout(".weight", "int8", ".scale", name=".weight"),
)


def read_scheme(path: Path, scheme: dict[str, Any], config: Config) -> None:
    config.add_block(path, scheme.get("weight_block_size"))

"""Mistral's own FP8, whose settings stand in params.json."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..errors import check_setting
from ..floats import E4M3, FloatLayout
from ..layout import Config

LAYOUTS = (FloatLayout(".weight", E4M3, ".qscale_weight", name=".weight"),)


def read_scheme(path: Path, scheme: dict[str, Any], config: Config) -> None:
    check_setting(path, "qformat_weight", scheme.get("qformat_weight", "fp8_e4m3"), ["fp8_e4m3"])
    if scheme.get("block_size_out"):
        config.add_block(path, [scheme["block_size_out"], scheme["block_size_in"]])

"""AMD's Quark. Its FP8 has the names of compressed-tensors, and its MXFP4 those of ModelOpt."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..errors import check_setting, unsupported
from ..layout import Config


def read_scheme(path: Path, scheme: dict[str, Any], config: Config) -> None:
    stored_as = (scheme.get("export") or {}).get("weight_format", "real_quantized")
    check_setting(path, "weight_format", stored_as, ["real_quantized"])
    for algorithm in scheme.get("algo_config") or []:
        is_online = (
            algorithm.get("online_r1_rotation") or algorithm.get("r3") or algorithm.get("r4")
        )
        if is_online or algorithm.get("name") == "quarot":
            raise unsupported(path, "a rotation at run time", "rotations of the weights")
    layers = [scheme.get("global_quant_config") or {}]
    for key in ("layer_type_quant_config", "layer_quant_config"):
        layers += (scheme.get(key) or {}).values()
    for weight in filter(None, (layer.get("weight") for layer in layers)):
        _read_weight(path, weight, config)


def _read_weight(path: Path, weight: Any, config: Config) -> None:
    if isinstance(weight, list):
        raise unsupported(path, "weights that are quantized in stages", "those of one stage")
    check_setting(path, "weight dtype", weight["dtype"], ["fp8_e4m3", "fp4"])
    # Along the other axis, a square weight's scales would have the same shape.
    axes = {"per_channel": [0, -2], "per_group": [-1, 1]}.get(weight.get("qscheme"))
    if axes:
        check_setting(path, "ch_axis", weight.get("ch_axis", axes[0]), axes)
    if weight["dtype"] == "fp8_e4m3":
        group_size = weight.get("group_size") if weight.get("qscheme") == "per_group" else None
        config.add_block(path, [1, group_size] if group_size else weight.get("block_size"))

"""compressed-tensors, which llm-compressor writes. Most other tools name FP8 as it does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .... import _checks
from ..errors import OP, unsupported
from ..floats import E4M3, EXPONENTS, FloatLayout
from ..layout import Config

METHODS = ("compressed-tensors", "compressed_tensors", "sparseml")
LAYOUTS = (
    FloatLayout("", E4M3, "_scale"),
    FloatLayout("_packed", "uint8", "_scale", EXPONENTS),
    FloatLayout("_packed", "uint8", "_scale", (E4M3,), "_global_scale", outer_divides=True),
)

_FUSED_TRANSFORMS = ("weight_input", "weight_output")  # The others must run with the model.


def read_scheme(path: Path, scheme: dict[str, Any], config: Config) -> None:
    scheme = {**scheme, **(scheme.get("quantization_config") or {})}  # Early releases nest it.
    for group in (scheme.get("config_groups") or {}).values():
        # A list holds the targets of a preset, whose tensors tell all.
        if not isinstance(group, list) and group.get("weights"):
            _read_group(path, group["weights"], config)
    sparsity = (scheme.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise unsupported(path, f"the sparse format {sparsity!r}", "dense weights")
    for transform in (scheme.get("transform_config") or {}).get("config_groups", {}).values():
        for step in transform["apply"]:
            if step["location"] not in _FUSED_TRANSFORMS:
                found = f"a transform of {step['location']!r}"
                raise unsupported(path, found, "transforms of the weights")


def _read_group(path: Path, weights: dict[str, Any], config: Config) -> None:
    bits = _checks.integer(OP, f"num_bits in {path}", weights.get("num_bits", 8), 1)
    kind = f"{weights.get('type', 'int').lower()}{bits}"
    if kind not in ("float8", "float4"):
        raise unsupported(path, f"{kind} weights", "float8 and float4 ones")
    if not weights.get("symmetric", True):
        raise unsupported(path, "asymmetric weights", "symmetric ones")
    config.is_symmetric = True
    block, group_size = weights.get("block_structure"), weights.get("group_size")
    if isinstance(block, str):  # Older releases write "128x128".
        block = [int(size) if size.isdecimal() else size for size in block.split("x")]
    if bits == 8:
        is_grouped = group_size not in (None, -1)  # -1 stands for a whole row.
        config.add_block(path, block or ([1, group_size] if is_grouped else None))

"""What a published checkpoint's JSON files say of its quantization, and whether we can read that.

Each weight's layout shows in its own tensors, so the lists of targets and of ignored layers are not
needed. Only the config can tell a block's size, and that codes mean more than `code * scale`.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from .. import _checks
from . import _files

_OP = "read_checkpoint"
_METHODS = ("fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt")
_MODELOPT_ALGORITHMS = (
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "MXFP4",
    "W4A8_MXFP4_FP8",
    "NVFP4",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "MIXED_PRECISION",
)
_FUSED_TRANSFORMS = ("weight_input", "weight_output")  # The others must run with the model.
_DEFAULT_BLOCK = (128, 128)
# What a weight is dequantized to, by the names that configs have for the model's dtype.
_DTYPES = {
    **dict.fromkeys(("float16", "half", "fp16"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float32", "float", "fp32", "float64", "auto", "float8_e4m3fn"), "float32"),
}


class Config(NamedTuple):
    """What the tensors cannot tell.

    Attributes:
        dtype: The model's.
        blocks: The (rows, columns) that may share a float scale of FP8 codes.
        is_symmetric: Whether the config says that no weight has a zero point.
    """

    dtype: str
    blocks: list[tuple[int, int]]
    is_symmetric: bool


def read_config(folder: Path) -> Config:
    """Raises ValueError for a scheme that cannot be read."""
    dtype, blocks, is_symmetric = "float32", [], False
    for path in (folder / "config.json", folder / "hf_quant_config.json"):
        if not (path.exists() or path.is_symlink()):
            continue
        content = _files.read_json(_OP, path)
        try:
            # A model for images and text may keep these in the config of its text model.
            content = {**(content.get("text_config") or {}), **_without_nulls(content)}
            named = content.get("dtype") or content.get("torch_dtype")
            dtype = _dtype(path, named) if named else dtype
            scheme = _scheme_in(path, content)
            if scheme:
                _check_scheme(path, scheme)
                blocks += _blocks(path, scheme)
                is_symmetric |= bool(_weight_groups(scheme))  # Or the check would have raised.
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{_OP}: {path} is malformed ({error!r})") from None
    return Config(dtype, blocks or [_DEFAULT_BLOCK], is_symmetric)


def _dtype(path: Path, named: str) -> str:
    name = named.rpartition(".")[2].lower()  # Some writers put "torch." first.
    if name not in _DTYPES:
        raise ValueError(f"{_OP}: {path} has the unknown dtype {named!r}")
    return _DTYPES[name]


def _without_nulls(content: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if value is not None}


def _scheme_in(path: Path, content: dict[str, Any]) -> dict[str, Any] | None:
    if path.name == "hf_quant_config.json":
        return {"quant_method": "modelopt", **content.get("quantization", content)}
    scheme = content.get("quantization_config") or content.get("compression_config")
    # Older releases of ModelOpt name only their algorithm.
    return {"quant_method": "modelopt", **scheme} if scheme and "quant_algo" in scheme else scheme


def _weight_groups(scheme: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (scheme.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def _check_scheme(path: Path, scheme: dict[str, Any]) -> None:
    def refuse(found: str, expected: str) -> ValueError:
        return ValueError(f"{_OP}: {path} has {found}, but only {expected} can be read")

    if scheme.get("quant_method") not in _METHODS:
        raise refuse(f"the quant_method {scheme.get('quant_method')!r}", ", ".join(_METHODS))
    for layer in (scheme, *(scheme.get("quantized_layers") or {}).values()):
        algorithm = layer.get("quant_algo")
        if algorithm and algorithm.upper() not in _MODELOPT_ALGORITHMS:
            raise refuse(f"the quant_algo {algorithm!r}", ", ".join(_MODELOPT_ALGORITHMS))
    for weights in _weight_groups(scheme):
        bits = _checks.integer(_OP, f"num_bits in {path}", weights.get("num_bits", 8), 1)
        kind = f"{weights.get('type', 'int')}{bits}"
        if kind not in ("float8", "float4"):
            raise refuse(f"{kind} weights", "float8 and float4 ones")
        if not weights.get("symmetric", True):
            raise refuse("asymmetric weights", "symmetric ones")
    sparsity = (scheme.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise refuse(f"the sparse format {sparsity!r}", "dense weights")
    for transform in (scheme.get("transform_config") or {}).get("config_groups", {}).values():
        for step in transform["apply"]:
            if step["location"] not in _FUSED_TRANSFORMS:
                raise refuse(f"a transform of {step['location']!r}", "transforms of the weights")


def _blocks(path: Path, scheme: dict[str, Any]) -> list[tuple[int, int]]:
    sizes = [scheme.get("weight_block_size")]
    for weights in _weight_groups(scheme):
        if weights.get("num_bits", 8) == 8:
            group_size = weights.get("group_size")
            is_grouped = group_size not in (None, -1)  # -1 stands for a whole row.
            sizes.append(
                weights.get("block_structure") or ([1, group_size] if is_grouped else None)
            )
    blocks = []
    for size in filter(None, sizes):
        if len(size) != 2:
            raise ValueError(f"{_OP}: a block in {path} must be [rows, columns], but is {size!r}")
        rows, columns = (_checks.integer(_OP, f"a block's size in {path}", n, 1) for n in size)
        blocks.append((rows, columns))
    return blocks

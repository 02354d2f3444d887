"""compressed-tensors, which llm-compressor writes. Most other tools name FP8 as it does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from .... import _checks
from ..._files import Entry
from .. import integers
from ..errors import OP, bad_tensor, unsupported, wrong_shape
from ..floats import E4M3, EXPONENTS, FLOATS, FloatLayout
from ..integers import IntegerLayout, Stored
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
    # A list holds the targets of a preset, whose tensors tell all.
    groups = [g for g in (scheme.get("config_groups") or {}).values() if not isinstance(g, list)]
    weights = [group["weights"] for group in groups if group.get("weights")]
    for each in weights:
        _read_group(path, each, config)
    if weights:
        config.is_symmetric = all(each.get("symmetric", True) for each in weights)
    if scheme.get("quant_method") in METHODS:
        config.layouts = _INTEGER_LAYOUTS
    if str(scheme.get("format")).startswith("marlin"):
        raise unsupported(path, f"the format {scheme['format']!r}", "weights that are not Marlin's")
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
    if kind not in ("float8", "float4", "int8", "int4"):
        raise unsupported(path, f"{kind} weights", "those of 4 or 8 bits")
    if kind.startswith("int"):
        if weights.get("block_structure"):
            raise unsupported(path, "blocks of integers", "groups within rows")
        config.integers.bit_widths.add(bits)
        config.integers.symmetries.add(bool(weights.get("symmetric", True)))
        reorders = str(weights.get("actorder")).lower() in ("group", "dynamic", "true")
        config.integers.reorderings.add(reorders)
        integers.add_group_size(path, weights.get("group_size"), config)
        return
    if not weights.get("symmetric", True):
        raise unsupported(path, "asymmetric floats", "symmetric ones")
    block, group_size = weights.get("block_structure"), weights.get("group_size")
    if isinstance(block, str):  # Older releases write "128x128".
        block = [int(size) if size.isdecimal() else size for size in block.split("x")]
    if bits == 8:
        is_grouped = group_size not in (None, -1)  # -1 stands for a whole row.
        config.add_block(path, block or ([1, group_size] if is_grouped else None))


def _read_integers(parts: dict[str, Entry], config: Config) -> Stored:
    """Its codes and zero points are signed. Packed into words, they are offset to start at 0."""
    scales, zeros = parts["_scale"], parts.get("_zero_point")
    codes = parts.get("_packed") or parts[""]
    if len(codes.shape) != 2 or 0 in codes.shape:
        raise wrong_shape(codes, "[rows, columns], with no size of 0")
    height, width = codes.shape
    bits = 8
    if "_packed" in parts:
        width, bits = _packing(codes, parts["_shape"], config)
    is_shared = scales.shape in ([], [1], [1, 1])
    grid = [1, 1] if is_shared else [height, (scales.shape[1:] or [1])[0]]
    if not is_shared and scales.shape not in (grid, [height]):
        raise wrong_shape(scales, f"[{height}, groups]")
    group_size = integers.find_group_size(scales, width, grid[1], config)
    points = None
    if zeros and zeros.dtype == "int32":
        words = integers.read(zeros, [-(-grid[0] * bits // 32), grid[1]])
        points = integers.unpack(integers.as_bytes(words.T), bits).T[: grid[0]]
    elif zeros:
        points = integers.read(zeros, scales.shape).reshape(grid).view(np.uint8) + (1 << bits - 1)
        if points.max() >= 1 << bits:
            raise bad_tensor(zeros, f"must fit into {bits} bits")
    elif config.integers.symmetries == {False}:
        raise bad_tensor(scales, "has no zero points beside it, but the scheme is asymmetric")
    groups = parts.get("_g_idx")
    if groups and (integers.read(groups, [width]) == -1).all():
        groups = None  # It was never set.
    if not groups and grid[1] > 1 and config.integers.reorderings == {True}:
        raise bad_tensor(codes, "has no g_idx beside it, but the scheme reorders its groups")
    order = integers.read_order(groups, width, group_size)
    rows = integers.as_bytes(integers.read(codes))
    rows = rows if "_packed" in parts else rows ^ 0x80
    values = integers.read(scales).reshape(grid)
    return Stored(bits, width, group_size, rows, scales, values, points, order)


def _packing(codes: Entry, shape: Entry, config: Config) -> tuple[int, int]:
    """The number of columns, and the bits of each. A row's last word may not be full."""
    height, width = map(int, integers.read(shape, [2]))
    known = config.integers.bit_widths or (4, 8)
    fitting = [bits for bits in known if codes.shape == [height, -(-width * bits // 32)]]
    if len(fitting) != 1:
        fault = f"is {[height, width]}, which does not fit the words of shape {codes.shape}"
        raise bad_tensor(shape, fault)
    return width, fitting[0]


_SCALES = {"_scale": FLOATS}
_OPTIONAL: integers.Parts = {"_zero_point": ("int32", "int8"), "_g_idx": ("int32", "int64")}
_PACKED = {"_packed": ("int32",), "_shape": ("int64", "int32")}
_INTEGER_LAYOUTS = [
    *IntegerLayout.all_of("", {**_PACKED, **_SCALES}, _OPTIONAL, _read_integers),
    *IntegerLayout.all_of("", {"": ("int8",), **_SCALES}, _OPTIONAL, _read_integers),
]

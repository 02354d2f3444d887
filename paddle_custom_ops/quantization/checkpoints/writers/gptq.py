"""GPTQ, as AutoGPTQ, Optimum and GPTQModel write it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ..._files import Entry
from .. import integers
from ..errors import bad_tensor, check_setting, unsupported, wrong_shape
from ..floats import FLOATS
from ..integers import IntegerLayout, Stored
from ..layout import Config

PARTS = {".qweight": ("int32",), ".qzeros": ("int32",), ".scales": FLOATS}


def read_scheme(path: Path, scheme: dict[str, Any], config: Config) -> None:
    check_setting(path, "bits", scheme.get("bits"), [4, 8])
    check_setting(path, "pack_dtype", scheme.get("pack_dtype", "int32"), ["int32"])
    if scheme.get("is_marlin_format"):
        raise unsupported(path, "Marlin's packing", "GPTQ's own")
    if scheme.get("rotation"):
        raise unsupported(path, "a rotation at run time", "plain weights")
    own = config.integers
    if named := scheme.get("checkpoint_format") or scheme.get("format"):
        check_setting(path, "checkpoint_format", named, ["gptq", "gptq_v2"])
        own.stores_zeros_less_one = named.lower() == "gptq"
    if "gptqmodel" in str((scheme.get("meta") or {}).get("quantizer")).lower():
        own.borrows = True
    own.bit_widths = {int(scheme["bits"])}
    if scheme.get("dynamic") or scheme.get("extra_config"):  # Settings for single layers.
        own.varies = True
    own.reorderings = {bool(scheme.get("desc_act") and not scheme.get("static_groups"))}
    integers.add_group_size(path, scheme.get("group_size"), config)
    config.is_symmetric = bool(scheme.get("sym", True))
    config.layouts = [
        *IntegerLayout.all_of(".weight", PARTS, {".g_idx": ("int32", "int64")}, _read)
    ]


def _read(parts: dict[str, Entry], config: Config) -> Stored:
    """Its words hold consecutive inputs, and those of the zero points consecutive outputs."""
    codes, zeros, scales = (parts[suffix] for suffix in PARTS)
    for entry in (codes, zeros, scales):
        if len(entry.shape) != 2 or 0 in entry.shape:
            raise wrong_shape(entry, "[rows, columns], with no size of 0")
    n_group, height = scales.shape[0], codes.shape[1]
    values = integers.read(scales, [n_group, height]).T
    own = config.integers
    bits = zeros.shape[1] * 32 // height if own.varies else min(own.bit_widths)
    if bits not in (4, 8):
        raise bad_tensor(zeros, f"has the shape of {bits}-bit codes, but only 4 and 8 can be read")
    width = codes.shape[0] * 32 // bits
    group_size = integers.find_group_size(scales, width, n_group, config)
    if True in own.reorderings and not own.varies and n_group > 1 and ".g_idx" not in parts:
        raise bad_tensor(codes, "has no g_idx beside it, but the scheme reorders its groups")
    order = integers.read_order(parts.get(".g_idx"), width, group_size)
    words = integers.read(zeros, [n_group, -(-height * bits // 32)]).view(np.uint32)
    offset = own.stores_zeros_less_one
    if offset and own.borrows:
        words, offset = words + np.uint32(0x11111111 if bits == 4 else 0x01010101), False
    points = (integers.unpack(integers.as_bytes(words), bits) + np.uint8(offset)) & (1 << bits) - 1
    rows = integers.as_bytes(integers.read(codes).T)
    return Stored(bits, width, group_size, rows, scales, values, points.T[:height], order)

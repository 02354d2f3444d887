"""AWQ's GEMM layout, as AutoAWQ writes it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..._files import Entry
from .. import integers
from ..errors import check_setting, wrong_shape
from ..integers import Array, IntegerLayout, Stored
from ..layout import Config
from .gptq import PARTS

_FIELD_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


def read_scheme(path: Path, scheme: dict[str, Any], config: Config) -> None:
    """Older releases have other keys."""
    check_setting(path, "bits", scheme.get("bits", scheme.get("w_bit")), [4])
    check_setting(path, "version", scheme.get("version") or scheme.get("format", "gemm"), ["gemm"])
    check_setting(path, "zero_point", scheme.get("zero_point", True), [True])
    if str(scheme.get("backend")).lower() == "llm-awq":
        check_setting(path, "backend", scheme["backend"], ["autoawq"])
    integers.add_group_size(path, scheme.get("group_size", scheme.get("q_group_size")), config)
    config.layouts = [IntegerLayout(".weight", PARTS, _read)]


def _read(parts: dict[str, Entry], config: Config) -> Stored:
    codes, zeros, scales = (parts[suffix] for suffix in PARTS)
    if len(codes.shape) != 2 or 0 in codes.shape:
        raise wrong_shape(codes, "[inputs, outputs / 8], with no size of 0")
    (width, n_word), n_group = codes.shape, [*scales.shape, 1][0]
    values = integers.read(scales, [n_group, 8 * n_word]).T
    group_size = integers.find_group_size(scales, width, n_group, config)
    points = _by_output(integers.read(zeros, [n_group, n_word]))
    rows = integers.pack(_by_output(integers.read(codes)), 4)
    return Stored(4, width, group_size, rows, scales, values, points, None)


def _by_output(words: Array) -> Array:
    """A word holds eight outputs. The result has a row for each."""
    columns = integers.as_bytes(words.T)
    fields = integers.unpack(columns, 4).reshape(len(columns), -1, 8)
    return fields.swapaxes(1, 2)[:, _FIELD_OF_OUTPUT].reshape(-1, len(words))

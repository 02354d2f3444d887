"""Reads the quantized checkpoints that others publish."""

from __future__ import annotations

import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .. import _checks
from .._paddle import dtypes
from ..formats import schemes
from ..formats.functions import dequantize
from ..formats.tensor import DTYPES, QuantizedTensor
from . import _files
from ._checkpoint_config import Config, read_config
from ._files import Entry

_OP = "read_checkpoint"
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD_NUMBER = re.compile(r"\d+(?=-of-\d+)")

_E4M3, _E8M0 = "float8_e4m3fn", "float8_e8m0fnu"
_FLOATS = dtypes.UP_TO_FLOAT32
# From these on, a number rounds to infinity.
_OVERFLOWS = {"float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119, "float32": _checks.FLOAT32_MAX}
_EXPONENTS = ("uint8", _E8M0)


class _Layout(NamedTuple):
    """How a writer stores a weight. Its tensors are named by adding suffixes to the weight's name.

    Attributes:
        outer: The suffix of the outer scale, if there is one,
        outer_divides: and whether values are divided by it.
        splits_rows: Whether the codes have one more axis, for the bytes of a group.
    """

    format: str
    codes: str
    codes_dtype: str
    scales: str
    scales_dtypes: tuple[str, ...]
    outer: str | None = None
    outer_divides: bool = False
    splits_rows: bool = False


_LAYOUTS = (
    # DeepSeek, Qwen and transformers. In spite of its name, the scale multiplies.
    _Layout("fp8_e4m3", "", _E4M3, "_scale_inv", (*_FLOATS, _E8M0)),
    _Layout("mxfp8", "", _E4M3, "_scale_inv", ("uint8",)),
    # compressed-tensors and ModelOpt
    _Layout("fp8_e4m3", "", _E4M3, "_scale", _FLOATS),
    _Layout("mxfp8", "", _E4M3, "_scale", _EXPONENTS),
    # compressed-tensors
    _Layout("mxfp4", "_packed", "uint8", "_scale", _EXPONENTS),
    _Layout("nvfp4", "_packed", "uint8", "_scale", (_E4M3,), "_global_scale", outer_divides=True),
    # ModelOpt
    _Layout("mxfp4", "", "uint8", "_scale", _EXPONENTS),
    _Layout("nvfp4", "", "uint8", "_scale", (_E4M3,), "_scale_2"),
    # gpt-oss, as published for transformers and in its original form
    _Layout("mxfp4", "_blocks", "uint8", "_scales", _EXPONENTS, splits_rows=True),
    _Layout("mxfp4", ".blocks", "uint8", ".scales", _EXPONENTS, splits_rows=True),
)
# A tensor with such a name belongs to a quantized weight, so it must be part of a layout.
_PARTS_OF_WEIGHTS = (
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_zero_point",
    "weight_g_idx",
    "pre_quant_scale",
    "qweight",
    "_proj_blocks",
    "_proj_scales",
)


class _Weight(NamedTuple):
    """A quantized weight whose tensors have been checked against each other, but not read."""

    layout: _Layout
    shape: list[int]
    group_size: schemes.GroupSize
    codes: Entry
    scales: Entry
    outer: Entry | None


def read_checkpoint(folder: str | os.PathLike[str]) -> Mapping[str, Tensor | QuantizedTensor]:
    """Open a folder of safetensors files, as on the Hugging Face Hub, without reading a tensor yet.

    The result maps names to tensors, and reads one onto the current device at each look-up. The
    codes and scales of an FP8, MXFP8, MXFP4 or NVFP4 weight come as one `QuantizedTensor` of shape
    `[..., out_features, in_features]`. docs/quantization.md lists the layouts.

    Raises:
        ValueError: If a file is missing or damaged, or if the scheme is one that cannot be read.
            A look-up raises it for a quantized weight that has NaN or an infinity.
    """
    return open_checkpoint(_files.as_folder(_OP, folder))


def open_checkpoint(path: Path) -> _Checkpoint:
    config = read_config(path)
    entries = _read_headers(path)
    weights = {}
    for layout in _LAYOUTS:
        weights.update(_take_weights(layout, entries, config))
    plain = {
        name: entry
        for name, entry in entries.items()
        # Older releases of compressed-tensors write zero points even for symmetric schemes.
        if not (config.is_symmetric and name.endswith("_zero_point"))
    }
    for entry in plain.values():
        _check_is_plain(entry, weights)
    return _Checkpoint(path, {**plain, **weights}, config.dtype)


class _Checkpoint(Mapping[str, "Tensor | QuantizedTensor"]):
    def __init__(self, folder: Path, items: dict[str, Entry | _Weight], dtype: str) -> None:
        self._folder, self._items, self._dtype = folder, items, dtype

    def __getitem__(self, name: str) -> Tensor | QuantizedTensor:
        item = self._items[name]
        if isinstance(item, _Weight):
            return _read_weight(item, self._dtype)
        return _files.read_tensor(_OP, item)

    def is_quantized(self, name: str) -> bool:
        return isinstance(self._items[name], _Weight)

    def dtype_of(self, name: str) -> str:
        item = self._items[name]
        return self._dtype if isinstance(item, _Weight) else item.dtype

    def are_copies(self, name: str, other: str) -> bool:
        """Whether both are plain tensors of one dtype, shape and checksum."""
        a, b = self._items[name], self._items[other]
        if not (isinstance(a, Entry) and isinstance(b, Entry)):
            return False
        sums = {zlib.crc32(_files.read_array(_OP, entry).view(np.uint8).data) for entry in (a, b)}
        return (a.dtype, a.shape) == (b.dtype, b.shape) and len(sums) == 1

    def __contains__(self, name: object) -> bool:
        return name in self._items  # Mapping's own would read the tensor.

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._items))

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<checkpoint of {len(self)} tensors in {self._folder}>"


def is_published(folder: Path) -> bool:
    return (folder / _SINGLE_FILE).exists() or (folder / _INDEX).exists()


def _read_headers(folder: Path) -> dict[str, Entry]:
    """As in transformers, a single file beats an index, unless that lists it among its shards."""
    index, is_single = folder / _INDEX, (folder / _SINGLE_FILE).exists()
    if not is_published(folder):
        raise ValueError(
            f"{_OP}: folder must hold {_SINGLE_FILE} or {_INDEX}, but {folder} has neither"
        )
    shard_of = _files.read_json(_OP, index).get("weight_map") if index.exists() else {}
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise ValueError(f"{_OP}: {index} must have a weight_map from names to files")
    if is_single and _SINGLE_FILE not in shard_of.values():
        return _files.read_header(_OP, folder, _SINGLE_FILE)
    shards = set(shard_of.values())
    # A shard that the index has forgotten shows by its name, such as model-00002-of-00003.
    series = {_SHARD_NUMBER.sub("", shard) for shard in shards}
    shards |= {p.name for p in folder.iterdir() if _SHARD_NUMBER.sub("", p.name) in series}
    headers = {shard: _files.read_header(_OP, folder, shard) for shard in sorted(shards)}
    for name, shard in shard_of.items():
        if name not in headers[shard]:
            raise ValueError(f"{_OP}: {folder / shard} lacks {name!r}, which the index puts there")
    for shard, entries in headers.items():
        for name in entries:
            if shard_of.get(name) != shard:
                found = f"puts into {shard_of[name]}" if name in shard_of else "lacks"
                raise ValueError(f"{_OP}: {folder / shard} has {name!r}, which the index {found}")
    return {name: headers[shard][name] for name, shard in shard_of.items()}


def _take_weights(layout: _Layout, entries: dict[str, Entry], config: Config) -> dict[str, _Weight]:
    """Remove the tensors that are in this layout from `entries`, and return their weights."""
    parts = {layout.codes: (layout.codes_dtype,), layout.scales: layout.scales_dtypes}
    if layout.outer:
        parts[layout.outer] = _FLOATS
    weights = {}
    for name in [key.removesuffix(layout.scales) for key in entries if key.endswith(layout.scales)]:
        if all(name + s in entries and entries[name + s].dtype in parts[s] for s in parts):
            found = [entries.pop(name + suffix) for suffix in parts]
            weights[name] = _check_weight(layout, config, *found)
    return weights


def _check_weight(
    layout: _Layout, config: Config, codes: Entry, scales: Entry, outer: Entry | None = None
) -> _Weight:
    scheme = schemes.SCHEMES[layout.format]
    stored = codes.shape
    if layout.splits_rows:
        if stored[-1:] != [16]:
            raise _wrong_shape(codes, "[..., rows, groups, 16]")
        stored = [*stored[:-2], math.prod(stored[-2:])]
    if len(stored) < 2 or 0 in stored:
        raise _wrong_shape(codes, "[..., rows, columns], with no size of 0")
    shape = [*stored[:-1], stored[-1] * 8 // scheme.bits]
    if scheme.group_size and scales.shape != _grid(shape, (1, scheme.group_size)):
        raise _wrong_shape(scales, _grid(shape, (1, scheme.group_size)))
    if outer and not _is_per_matrix(outer, shape):
        raise _wrong_shape(outer, shape[:-2] or [1])
    group_size = scheme.group_size or _find_group_size(scales, shape, config.blocks)
    return _Weight(layout, shape, group_size, codes, scales, outer)


def _grid(shape: list[int], block: tuple[int, int]) -> list[int]:
    """The shape of the scales, with one for each block."""
    return [*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block))]


def _is_per_matrix(scales: Entry, shape: list[int]) -> bool:
    return math.prod(scales.shape) == 1 or scales.shape in (shape[:-2], [*shape[:-2], 1, 1])


def _find_group_size(
    scales: Entry, shape: list[int], blocks: list[tuple[int, int]]
) -> schemes.GroupSize:
    """For float scales. One that serves a whole matrix will be repeated for each of its rows."""
    height, width = shape[-2:]
    if _is_per_matrix(scales, shape) or scales.shape in (shape[:-1], [*shape[:-1], 1]):
        return width
    grid = scales.shape
    if len(shape) == 2 and grid[1::2] == [1, 1]:  # ModelOpt's [rows, 1, columns, 1]
        grid = grid[::2]
    fitting = {(min(r, height), min(c, width)) for r, c in blocks if _grid(shape, (r, c)) == grid}
    if len(fitting) != 1:
        raise ValueError(
            f"{_OP}: {scales.name!r} in {scales.path} must have a scale for the whole weight of "
            f"shape {shape}, for each row, or for each block of just one of the sizes {blocks}, "
            f"but has shape {scales.shape}"
        )
    rows, columns = fitting.pop()
    return columns if rows == 1 else (rows, columns)


def _wrong_shape(entry: Entry, expected: object) -> ValueError:
    return ValueError(
        f"{_OP}: {entry.name!r} in {entry.path} must have shape {expected}, but has {entry.shape}"
    )


def _check_is_plain(entry: Entry, weights: dict[str, _Weight]) -> None:
    """Codes that are handed out as if they were values would silently ruin a model."""
    is_weight = entry.name.rpartition(".")[2] == "weight"
    if (
        entry.dtype not in (dtypes.FLOAT if is_weight else dtypes.ANY)
        or entry.name.endswith(_PARTS_OF_WEIGHTS)
        or entry.name in weights
    ):
        raise ValueError(
            f"{_OP}: the {entry.dtype} tensor {entry.name!r} in {entry.path} is part of a weight "
            "in an unknown scheme, or of one that lacks its other tensors"
        )


def _read_weight(weight: _Weight, dtype: str) -> QuantizedTensor:
    layout, shape, group_size = weight.layout, weight.shape, weight.group_size
    shapes = schemes.stored_shapes(shape, layout.format, group_size, "planar")
    codes = _files.read_bytes(_OP, weight.codes, shapes["codes"])
    if schemes.SCHEMES[layout.format].fields["scales"].dtype == "uint8":
        scales = _files.read_bytes(_OP, weight.scales, shapes["scales"])
    else:
        scales = paddle.to_tensor(_read_column(weight.scales, shapes["scales"][0]))
    outer_scales = None
    if weight.outer:
        pairs = np.ones(shapes["outer_scales"], np.float32)  # A multiplier and a divisor.
        pairs[:, [int(layout.outer_divides)]] = _read_column(weight.outer, len(pairs))
        outer_scales = paddle.to_tensor(pairs)
    q = QuantizedTensor(
        codes, scales, list(shape), DTYPES[dtype], layout.format, group_size, "planar", outer_scales
    )
    _check_is_finite(weight, q, dtype)
    return q


def _check_is_finite(weight: _Weight, q: QuantizedTensor, dtype: str) -> None:
    """Only a weight whose largest code times its largest scale would overflow is dequantized."""

    def refuse(entry: Entry, fault: str) -> ValueError:
        return ValueError(f"{_OP}: {entry.name!r} in {entry.path} {fault}")

    assert q.scales is not None
    is_fp8 = weight.layout.codes_dtype == _E4M3
    scales = q.scales.numpy()
    if scales.dtype == np.uint8:
        is_signed = weight.scales.dtype == _E4M3
        largest = (scales & 0x7F if is_signed else scales).max(keepdims=True)
        scales = largest.view(_files.numpy_dtype(_E4M3 if is_signed else _E8M0))
    bound = float(np.abs(scales.astype(np.float64)).max())
    if not math.isfinite(bound):
        raise refuse(weight.scales, "holds a scale that is NaN or infinite")
    if weight.outer and q.outer_scales is not None:
        multipliers, divisors = q.outer_scales.numpy().astype(np.float64).T
        if not (np.isfinite([multipliers, divisors]).all() and divisors.all()):
            raise refuse(weight.outer, "makes its weight NaN or infinite")
        bound *= np.abs(multipliers / divisors).max()
    if is_fp8:
        codes = q.codes.numpy()
        if codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F:
            raise refuse(weight.codes, "holds NaN")
    may_overflow = bound * (448 if is_fp8 else 6) >= _OVERFLOWS[dtype]
    # `dequantize` gives the largest float32 for what is larger.
    if may_overflow and np.abs(dequantize(q, "float32").numpy()).max() >= _OVERFLOWS[dtype]:
        raise refuse(weight.scales, f"makes its weight infinite in {dtype}")


def _read_column(entry: Entry, length: int) -> NDArray[np.float32]:
    """As `[length, 1]` float32, with each value repeated as often as that takes."""
    values = _files.read_array(_OP, entry).astype(np.float32)
    return np.repeat(values, length // values.size)[:, None]

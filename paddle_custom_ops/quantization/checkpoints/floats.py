"""Reads a weight in FP8 or FP4, whatever its writer calls the tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ..._paddle import dtypes
from ...formats import schemes
from ...formats.tensor import DTYPES, QuantizedTensor
from .. import _files
from .._files import Entry
from .errors import OP, bad_tensor, wrong_shape
from .layout import Config, check_range, largest_scale

E4M3, E8M0 = "float8_e4m3fn", "float8_e8m0fnu"
FLOATS = dtypes.UP_TO_FLOAT32
EXPONENTS = ("uint8", E8M0)

_MX_BLOCK, _NVFP4_BLOCK, _DEFAULT_BLOCK = (1, 32), (1, 16), (128, 128)
# Their stacked experts are published as [experts, inputs, outputs].
_INPUTS_FIRST_MODELS = ("qwen3_vl_moe", "llama4", "gpt_oss")


class FloatLayout(NamedTuple):
    """A `Layout` whose dtypes tell the format: codes that are not e4m3 hold two FP4 values a byte.

    Attributes:
        outer: The suffix of NVFP4's outer scale,
        outer_divides: and whether values are divided by it.
        splits_rows: Whether the codes have one more axis, for the bytes of a group.
        is_inputs_first: Whether this writer's stacks are [experts, inputs, outputs].
    """

    codes: str
    codes_dtype: str
    scales: str
    scales_dtypes: tuple[str, ...] = (*FLOATS, *EXPONENTS)
    outer: str | None = None
    outer_divides: bool = False
    splits_rows: bool = False
    is_inputs_first: bool = False
    name: str = ""

    def parts(self) -> dict[str, tuple[str, ...]]:
        outer = {self.outer: FLOATS} if self.outer else {}
        return {self.codes: (self.codes_dtype,), self.scales: self.scales_dtypes, **outer}

    def check(self, parts: list[Entry], entries: Mapping[str, Entry], config: Config) -> _Weight:
        codes, scales = parts[:2]
        outer = parts[2] if self.outer else None
        if scales.dtype == "uint8":
            scales = scales._replace(dtype=E8M0)
        stored = codes.shape
        if self.splits_rows:
            if stored[-1:] != [16]:
                raise wrong_shape(codes, "[..., rows, groups, 16]")
            stored = [*stored[:-2], math.prod(stored[-2:])]
        if len(stored) < 2 or 0 in stored:
            raise wrong_shape(codes, "[..., rows, columns], with no size of 0")
        swapped = []
        if len(codes.shape) == 3 and not self.codes and self._swaps(codes, entries, config):
            stored = _swap(stored)
            # Both fbgemm and ModelOpt may leave the scales of outputs in a column.
            is_column = codes.dtype == E4M3 and scales.shape == [*stored[:-1], 1]
            swapped = [codes] if is_column or len(scales.shape) != 3 else [codes, scales]
        shape = [*stored[:-1], stored[-1] * _values_per_element(codes)]
        if outer and not _is_per_matrix(outer.shape, shape):
            raise wrong_shape(outer, shape[:-2] or [1])
        grid = _swap(scales.shape) if scales in swapped else scales.shape
        if codes.dtype == E4M3:
            format, group_size = _fp8_format(scales, grid, shape, config)
        else:
            format = {E4M3: "nvfp4", E8M0: "mxfp4"}.get(scales.dtype, "fp4_e2m1")
            block = _NVFP4_BLOCK if outer else _MX_BLOCK
            expected, group_size = _grid(shape, block), block[1]
            if grid != expected:
                raise wrong_shape(scales, _swap(expected) if swapped else expected)
        return _Weight(format, shape, group_size, codes, scales, outer, self.outer_divides, swapped)

    def _swaps(self, codes: Entry, entries: Mapping[str, Entry], config: Config) -> bool:
        """Whether a stack is [experts, inputs, outputs].

        One matrix may be square, and transformers saves Qwen3-VL in the order that it was not
        published in. But gate_up_proj and down_proj fit each other in one order only.
        """
        experts = codes.name.removesuffix("gate_up_proj").removesuffix("down_proj")
        pair = [entries.get(experts + role) for role in ("gate_up_proj", "down_proj")]
        stacks = [entry for entry in pair if entry and len(entry.shape) == 3]
        sizes = [(e.shape[1] * _values_per_element(e), e.shape[2]) for e in stacks]
        if len(sizes) < 2:
            return self.is_inputs_first or config.model_type.startswith(_INPUTS_FIRST_MODELS)
        width, hidden = sizes[1]
        return sizes[0] == (hidden, 2 * width)


def _values_per_element(codes: Entry) -> int:
    return 2 if codes.dtype in ("uint8", "int8") else 1


def _swap(shape: list[int]) -> list[int]:
    return [*shape[:-2], shape[-1], shape[-2]]


def _grid(shape: list[int], block: tuple[int, int]) -> list[int]:
    """The shape of the scales, with one for each block."""
    return [*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block))]


def _is_per_matrix(grid: list[int], shape: list[int]) -> bool:
    return math.prod(grid) == 1 or grid in (shape[:-2], [*shape[:-2], 1, 1])


def _fp8_format(
    scales: Entry, grid: list[int], shape: list[int], config: Config
) -> tuple[str, schemes.GroupSize]:
    """A scale that serves a whole matrix will be repeated for each of its rows."""
    height, width = shape[-2:]
    is_mx = scales.dtype == E8M0 and grid == _grid(shape, _MX_BLOCK)
    if not is_mx and (_is_per_matrix(grid, shape) or grid in (shape[:-1], [*shape[:-1], 1])):
        return "fp8_e4m3", width
    if len(shape) == 2 and grid[1::2] == [1, 1]:  # ModelOpt's [rows, 1, columns, 1]
        grid = grid[::2]
    blocks = (config.blocks or [_DEFAULT_BLOCK]) + [_MX_BLOCK] * is_mx
    fitting = {(min(r, height), min(c, width)) for r, c in blocks if _grid(shape, (r, c)) == grid}
    if len(fitting) != 1:
        raise bad_tensor(
            scales,
            f"must have a scale for the whole weight of shape {shape}, for each row, or for each "
            f"block of just one of the sizes {blocks}, but has shape {scales.shape}",
        )
    rows, columns = _MX_BLOCK if is_mx else fitting.pop()
    return "mxfp8" if is_mx else "fp8_e4m3", columns if rows == 1 else (rows, columns)


class _Weight(NamedTuple):
    """`swapped` lists the tensors whose last two axes are stored the other way round."""

    format: str
    shape: list[int]
    group_size: schemes.GroupSize
    codes: Entry
    scales: Entry
    outer: Entry | None
    outer_divides: bool
    swapped: list[Entry]

    def read(self, dtype: str) -> QuantizedTensor:
        _files.check_mode(OP)
        format, shape, group_size = self.format, list(self.shape), self.group_size
        shapes = schemes.stored_shapes(shape, format, group_size, "planar")
        codes = self._read_bytes(self.codes, shapes["codes"])
        if schemes.SCHEMES[format].fields["scales"].dtype == "uint8":
            scales = self._read_bytes(self.scales, shapes["scales"])
        else:
            scales = paddle.to_tensor(self._read_column(self.scales, shapes["scales"][0]))
        outer = None
        if self.outer:
            pairs = np.ones(shapes["outer_scales"], np.float32)  # A multiplier and a divisor.
            pairs[:, [int(self.outer_divides)]] = self._read_column(self.outer, len(pairs))
            outer = paddle.to_tensor(pairs)
        q = QuantizedTensor(
            codes, scales, shape, DTYPES[dtype], format, group_size, "planar", outer
        )
        self._check_is_finite(q, dtype)
        return q

    def _read_array(self, entry: Entry) -> NDArray[Any]:
        array = _files.read_array(OP, entry).reshape(entry.shape)
        return array.swapaxes(-1, -2) if entry in self.swapped else array

    def _read_bytes(self, entry: Entry, shape: list[int]) -> Tensor:
        if entry in self.swapped:
            return _files.to_tensor(self._read_array(entry).view(np.uint8).reshape(shape))
        return _files.read_bytes(OP, entry, shape)

    def _read_column(self, entry: Entry, length: int) -> NDArray[np.float32]:
        """As `[length, 1]` float32, with each value repeated as often as that takes."""
        values = self._read_array(entry).astype(np.float32)
        return np.repeat(values, length // values.size)[:, None]

    def _check_is_finite(self, q: QuantizedTensor, dtype: str) -> None:
        assert q.scales is not None
        is_fp8 = self.codes.dtype == E4M3
        scales = q.scales.numpy()
        if scales.dtype == np.uint8:
            largest = (scales & 0x7F if self.scales.dtype == E4M3 else scales).max(keepdims=True)
            scales = largest.view(_files.numpy_dtype(self.scales.dtype))
        bound = largest_scale(self.scales, scales)
        if self.outer and q.outer_scales is not None:
            multipliers, divisors = q.outer_scales.numpy().astype(np.float64).T
            if not (np.isfinite([multipliers, divisors]).all() and divisors.all()):
                raise bad_tensor(self.outer, "makes its weight NaN or infinite")
            bound *= np.abs(multipliers / divisors).max()
        if is_fp8:
            codes = q.codes.numpy()
            if codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F:
                raise bad_tensor(self.codes, "holds NaN")
        check_range(q, self.scales, bound * (448 if is_fp8 else 6), dtype)

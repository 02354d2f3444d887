"""The NumPy definition of the MX formats, of nvfp4 and of 2-D blocks."""

import math
from typing import NamedTuple, Optional

import ml_dtypes
import numpy as np

from . import reference

# The codes' format and the group size.
FIXED = {"mxfp8": ("fp8_e4m3", 32), "mxfp4": ("fp4_e2m1", 32), "nvfp4": ("fp4_e2m1", 16)}
MIN_OUTER_SCALE = np.float32(2.0**-120)


class Quantized(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray
    outer_scales: Optional[np.ndarray]
    factors: np.ndarray  # What get_scales gives.
    values: np.ndarray  # In float32.


def _as_matrices(x):
    *leading, height, width = (1, 1, *x.shape)
    return x.astype(np.float32).reshape(math.prod(leading), height, width)


def _block_amax(matrices, rows, columns):
    count, height, width = matrices.shape
    padded = np.pad(np.abs(matrices), [(0, 0), (0, -height % rows), (0, -width % columns)])
    blocks = (count, padded.shape[1] // rows, rows, padded.shape[2] // columns, columns)
    return padded.reshape(blocks).max(axis=(2, 4))


def _packed(codes, bits, columns):
    """Each group starts on a byte."""
    each = (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8)
    groups = [each[:, :, i : i + columns] for i in range(0, max(codes.shape[2], 1), columns)]
    flat = [group.reshape(*group.shape[:2], group.shape[2] * bits) for group in groups]
    return np.concatenate([np.packbits(group, axis=2, bitorder="little") for group in flat], axis=2)


def quantize(x, format, group_size=None):
    """For a finite `x`. A format with float32 scales takes a block's (rows, columns)."""
    element, fixed = FIXED.get(format, (format, None))
    e, m, largest = reference.FORMATS[element]
    largest, matrices, outer_scales = np.float32(largest), _as_matrices(x), None
    _, height, width = matrices.shape
    rows, columns = (1, fixed) if fixed else np.clip([height, width], 1, group_size)
    amax = _block_amax(matrices, rows, columns)
    if format == "nvfp4":
        outer = amax.max(axis=(1, 2), keepdims=True, initial=0) / np.float32(448 * 6)
        outer = np.maximum(outer, MIN_OUTER_SCALE)
        own = np.clip(amax / largest / outer, 2.0**-6, 448).astype(ml_dtypes.float8_e4m3fn)
        scales, own = own.view(np.uint8), own.astype(np.float32)
        factors, multipliers = own * outer, np.float32(1) / outer / own
        outer_scales = np.hstack([outer[:, 0], np.ones_like(outer[:, 0])])
    elif fixed:
        exponent = np.frexp(amax)[1] - np.frexp(largest)[1]
        exponent = np.where(amax > 0, np.maximum(exponent, -127), -127)
        scales, factors = (exponent + 127).astype(np.uint8), np.ldexp(np.float32(1), exponent)
        multipliers = np.ldexp(np.float32(1), -np.maximum(exponent, -126))
    else:
        scales = factors = amax / largest
        multipliers = largest / np.where(amax > 0, amax, np.float32(1))

    def spread(per_block):
        return per_block[:, np.arange(height) // rows][:, :, np.arange(width) // columns]

    codes = reference.nearest_codes(matrices * spread(multipliers), element)
    sizes = reference.magnitudes(element)[codes % 2 ** (e + m)].astype(np.float32)
    with np.errstate(over="ignore"):
        values = np.copysign(sizes, matrices) * spread(factors)
    packed = _packed(codes, 1 + e + m, columns)
    return Quantized(
        packed.reshape(*x.shape[:-1], packed.shape[2]),
        scales.reshape(-1, 1),
        outer_scales,
        factors.reshape(-1, 1),
        values.reshape(x.shape),
    )


def exact_weight(rng, shape, format, group_size):
    """Numbers below 8 that this scheme and bfloat16 hold exactly. Their products sum exactly too.

    Each group starts with its largest number, which is that of the codes times a power of two.
    """
    element, fixed = FIXED.get(format, (format, None))
    largest = reference.FORMATS[element][2] * (448 if format == "nvfp4" else 1)
    rows, columns = group_size if isinstance(group_size, tuple) else (1, fixed or group_size)
    *leading, height, width = shape
    weight = rng.choice([0, 0.25, -0.25, 0.5, -0.5, 1, -1], shape)
    weight[..., ::columns] = 1
    powers = rng.integers(1, 4, (*leading, -(-height // rows), -(-width // columns)))
    powers = powers[..., np.arange(height) // rows, :][..., np.arange(width) // columns]
    return np.ldexp(weight * np.frexp(largest)[0], powers).astype(np.float32)

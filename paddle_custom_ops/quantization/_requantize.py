"""Adds a float update to a quantized matrix. An update of zero changes no value.

An update is mostly far below a step, so rounding to nearest would undo all of it. Rounding is
stochastic instead, with a fixed seed: a few codes move, and each value is right on average.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import memory
from ..formats.functions import dequantize, get_scales, quantize
from ..formats.schemes import SCHEMES, block_of
from ..formats.tensor import QuantizedTensor

_NOISE = 0.999  # In steps. It is less than one, so that a value that has a code keeps it.


def matrix_of(q: QuantizedTensor, index: int) -> QuantizedTensor:
    """A view of one matrix of a planar `[n_matrix, N, K]`."""
    own = {}
    for name, field in q._tensors().items():
        count = len(field) // q.shape[0]
        own[name] = memory.rows(field, index * count, (index + 1) * count)
    own["codes"] = own["codes"].reshape(q.codes.shape[1:])
    return replace(q, **own, shape=q.shape[1:])


def add(q: QuantizedTensor, update: Tensor) -> QuantizedTensor:
    """Both are `[N, K]`."""
    if not SCHEMES[q.format].is_integer:
        merged = dequantize(q, "float32") + update
        new = quantize(merged, q.format, q.group_size, stochastic_rounding=True, seed=0)
        return replace(new, dtype=q.dtype)
    if q.order is not None:
        parts = zip(update.chunk(len(q.order)), q.order)
        update = paddle.concat([part.index_select(columns, 1) for part, columns in parts])
    return replace(_add_to_integers(replace(q, order=None), update), order=q.order)


def _add_to_integers(q: QuantizedTensor, update: Tensor) -> QuantizedTensor:
    """A group keeps its scale and zero point, unless new ones come closer.

    New ones move every value of the group, even those that the update leaves alone.
    """
    (n_row, width), bits = q.shape, SCHEMES[q.format].bits
    size = min(block_of(q.group_size)[1], width)

    def padded(x: Tensor, multiple: int) -> Tensor:
        missing = -x.shape[1] % multiple
        return paddle.concat([x, paddle.zeros([len(x), missing], x.dtype)], 1) if missing else x

    def grouped(x: Tensor) -> Tensor:
        return padded(x, size).reshape([-1, size])

    merged = dequantize(q, "float32") + update

    def fit(grid: QuantizedTensor) -> tuple[Tensor, Tensor]:
        """The codes before rounding, and each group's expected squared error."""
        scales = get_scales(grid)
        zeros = 2 ** (bits - 1) if grid.zeros is None else grid.zeros.astype("float32")
        codes = grouped(merged) / (scales + (scales == 0).astype("float32")) + zeros
        codes = codes.clip(0, 2**bits - 1)
        clipped, fractions = (codes - zeros) * scales - grouped(merged), codes - codes.floor()
        return codes, (clipped**2 + fractions * (1 - fractions) * scales**2).sum(1, keepdim=True)

    new = quantize(merged.astype(q._tensors()["scales"].dtype), q.format, q.group_size)
    (old_codes, old_errors), (new_codes, new_errors) = fit(q), fit(new)

    def chosen(old: Tensor, other: Tensor) -> Tensor:
        keeps = (old_errors <= new_errors).expand(old.shape)
        return paddle.where(keeps, old.astype("float32"), other.astype("float32")).astype(old.dtype)

    noise = (np.random.default_rng(0).random(old_codes.shape, np.float32) - 0.5) * _NOISE
    codes = (chosen(old_codes, new_codes) + paddle.to_tensor(noise, place=merged.place)).round()
    codes = codes * grouped(paddle.ones_like(merged))  # Unused bits are zero.
    if bits == 4:
        pairs = padded(codes, 2).reshape([len(codes), -1, 2])
        codes = pairs[..., 0] + 16 * pairs[..., 1]
    return replace(
        q,
        codes=codes.reshape([n_row, -1])[:, : q.codes.shape[1]].astype("uint8"),
        scales=chosen(q.scales, new.scales),
        zeros=None if q.zeros is None else chosen(q.zeros, new.zeros),
    )

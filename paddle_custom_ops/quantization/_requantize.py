"""Adds a float update to a quantized matrix. An update of zero changes no value."""

from __future__ import annotations

from dataclasses import replace

import paddle
from paddle import Tensor

from .._paddle import memory
from ..formats.functions import dequantize, get_scales, quantize
from ..formats.schemes import SCHEMES, block_of
from ..formats.tensor import QuantizedTensor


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
        merged = quantize(dequantize(q, "float32") + update, q.format, q.group_size)
        return replace(merged, dtype=q.dtype)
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
    new = quantize(merged.astype(q._tensors()["scales"].dtype), q.format, q.group_size)
    wanted, scales = grouped(merged), get_scales(q)
    zeros = 2 ** (bits - 1) if q.zeros is None else q.zeros.astype("float32")
    codes = ((wanted / (scales + (scales == 0).astype("float32"))).round() + zeros).clip(
        0, 2**bits - 1
    )
    errors = (codes - zeros) * scales - wanted
    codes = codes * grouped(paddle.ones_like(merged))  # Unused bits are zero.
    new_errors = grouped(dequantize(new, "float32")) - wanted
    keeps = errors.square().sum(1, keepdim=True) <= new_errors.square().sum(1, keepdim=True)

    def chosen(where: Tensor, old: Tensor, other: Tensor) -> Tensor:
        return paddle.where(where, old.astype("float32"), other.astype("float32")).astype(
            other.dtype
        )

    def in_rows(x: Tensor) -> Tensor:
        return x.reshape([n_row, -1])[:, : q.codes.shape[1]]

    if bits == 4:
        pairs = padded(codes, 2).reshape([len(codes), -1, 2])
        codes = pairs[..., 0] + 16 * pairs[..., 1]
    return replace(
        q,
        codes=chosen(in_rows(keeps.expand(codes.shape)), in_rows(codes), new.codes),
        scales=chosen(keeps, q.scales, new.scales),
        zeros=None if q.zeros is None else chosen(keeps, q.zeros, new.zeros),
    )

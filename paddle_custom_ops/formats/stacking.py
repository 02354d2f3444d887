"""Brings quantized tensors into the form that layers hold, without changing a value."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import paddle
from numpy.typing import NDArray

from .. import _checks
from . import schemes
from .functions import get_scales
from .tensor import QuantizedTensor


def as_planar(op: str, name: str, q: QuantizedTensor, n_axis: int) -> QuantizedTensor:
    """`q`, checked. One that is planar already shares its tensors with the result."""
    if not isinstance(q, QuantizedTensor):
        raise _checks.wrong_type(op, name, "a QuantizedTensor", q)
    try:
        q = QuantizedTensor.from_state_dict(q.state_dict())
    except (TypeError, ValueError) as error:
        raise ValueError(f"{op}: {name} must be consistent, but is not ({error})") from None
    if len(q.shape) != n_axis:
        raise ValueError(f"{op}: {name} must have {n_axis} axes, but has shape {q.shape}")
    if q.layout == "planar":
        return q
    shape = schemes.stored_shapes(q.shape, q.format, q.group_size, "planar")["codes"]
    groups = q.codes.numpy()[:, : -schemes.DTYPE_BYTES["float32"]]
    rows = groups.reshape(*shape[:-1], groups.size // max(math.prod(shape[:-1]), 1))
    codes = paddle.to_tensor(np.ascontiguousarray(rows[..., : shape[-1]]), place=q.codes.place)
    return dataclasses.replace(q, codes=codes, scales=get_scales(q), layout="planar")


def stack(op: str, name: str, experts: Sequence[Sequence[QuantizedTensor]]) -> QuantizedTensor:
    """`[n_expert, N, K]`, where each expert's N rows are those of its matrices in turn."""
    matrices = [as_planar(op, name, q, 2) for expert in experts for q in expert]
    first = matrices[0]
    for q in matrices:
        for member in ("shape", "format", "group_size"):
            if getattr(q, member) != getattr(first, member):
                raise ValueError(
                    f"{op}: {name} must hold matrices of one {member}, "
                    f"but has {getattr(first, member)} and {getattr(q, member)}"
                )
    height, k = first.shape
    fields = schemes.stored_fields(first.format, "planar")
    if any(q.order is not None for q in matrices):
        fields.append(schemes.ORDER)
        plain = paddle.to_tensor(np.arange(k, dtype=np.int32)[None], place=first.codes.place)
        matrices = [dataclasses.replace(q, order=plain) if q.order is None else q for q in matrices]
    if len({getattr(q.scales, "dtype", None) for q in matrices}) > 1:
        matrices = [dataclasses.replace(q, scales=get_scales(q)) for q in matrices]
    if not (height and k):
        raise ValueError(f"{op}: {name} must not be empty, but has matrices of {first.shape}")
    per_expert = len(experts[0])
    block_rows, columns = schemes.block_of(first.group_size)
    block_rows = min(block_rows, height)
    # No block may straddle two matrices. Where one would, all are split, and repeat their scales.
    rows = block_rows if per_expert == 1 else math.gcd(block_rows, height)
    stacked = {}
    for field in fields:
        own = [getattr(q, field.name) for q in matrices]
        if field.per == "group" and rows < block_rows:
            blocks = np.arange(0, height, rows) // block_rows
            own = [_rows_of(scales.reshape([int(blocks[-1]) + 1, -1]), blocks) for scales in own]
        elif field.per == "part":
            parts = math.lcm(*map(len, own))
            own = [_rows_of(scales, np.arange(parts) * len(scales) // parts) for scales in own]
        shapes = {"element": [len(experts), per_expert * height], "group": [-1], "part": [-1]}
        last = getattr(matrices[0], field.name).shape[-1]
        stacked[field.name] = paddle.concat(own).reshape([*shapes[field.per], last])
    return dataclasses.replace(
        first,
        **stacked,
        shape=[len(experts), per_expert * height, k],
        group_size=columns if rows == 1 else (rows, columns),
    )


def _rows_of(scales: paddle.Tensor, rows: NDArray[np.int64]) -> paddle.Tensor:
    """`scales[rows]`, where `rows` takes each row in order, once or more."""
    if len(rows) == len(scales):
        return scales
    return paddle.to_tensor(scales.numpy()[rows], place=scales.place)

"""quantize, dequantize and their relatives."""

from __future__ import annotations

import itertools
from typing import Any

import paddle
from paddle import Tensor

from .. import _checks
from .._paddle import dtypes, modes, ops, tracing
from . import schemes
from .arguments import as_weight
from .schemes import DEFAULT_GROUP, SCHEMES, GroupSize
from .tensor import FIELDS, Flat, QuantizedTensor, dtype_name, flatten, unflatten

# Makes each unseeded stochastic call distinct, so that a static program does not merge two.
_call_numbers = itertools.count()


@tracing.traced_inside
def quantize(
    x: Tensor,
    format: str = "fp8_e4m3",
    group_size: GroupSize | None = DEFAULT_GROUP,
    *,
    stochastic_rounding: bool = False,
    seed: int | None = None,
    layout: str = "planar",
    validate: bool = True,
) -> QuantizedTensor:
    """Store `x` as small floats or integers, with one scale for each group along its last axis.

    A float32 scale is `amax / largest`, and a code is `x * (largest / amax)`, rounded to nearest
    even. The MX formats and nvfp4 have scales of one byte, as in torchao. Integers have scales
    in the dtype of `x`, and the unsigned ones a zero point for each group. It has no gradient.

    Args:
        x: A float32, float16 or bfloat16 tensor.
        format: "fp8_e4m3", "fp8_e5m2", "fp8_e4m3_full", "fp8_e5m2_full", "fp12_e4m7", "fp6_e3m2",
            "fp6_e2m3", "fp4_e2m1", "mxfp8", "mxfp4", "nvfp4", "int8", "int4", "uint8" or "uint4".
        group_size: The elements in a group, None for a whole row, or the (rows, columns) of a block
            of the last two axes. The last in a row may be short. The MX formats always have 32,
            and nvfp4 has 16: leave it out for those.
        stochastic_rounding: Whether to round up or down at random, without bias.
        seed: For stochastic rounding, from 0 to 2^64 - 1. With None, each call draws a new one from
            the generator that `paddle.seed` sets.
        layout: "planar" keeps codes and scales in two tensors. "packed" has one row of bytes for
            each group: its codes and then its scale. It is only for float32 scales within rows.
        validate: Whether NaN or infinity raises `ValueError`, which waits for the device. If not,
            its group dequantizes to NaN.

    Example:
        >>> q = quantize(paddle.to_tensor([[0.0, 0.7, -1.1, 6.0]]), "fp4_e2m1")
        >>> q.nbytes, dequantize(q).tolist()
        (6, [[0.0, 0.5, -1.0, 6.0]])
    """
    op = "quantize"
    group_size = schemes.resolve_group_size(op, format, group_size)
    outputs = _quantize(x, format, group_size, stochastic_rounding, seed, layout, validate)
    shape = list(x.shape)
    if group_size is None:
        group_size = max(shape[-1], 1) if shape else 1
    return unflatten((outputs, shape, format, group_size, layout), x.dtype)


@tracing.traced_whole
def _quantize(
    x: Tensor,
    format: str,
    group_size: GroupSize | None,
    stochastic: bool,
    seed: int | None,
    layout: str,
    validate: bool,
) -> list[Tensor | None]:
    """Returns the tensor for each of `FIELDS`, or None."""
    op = "quantize"
    _checks.tensor(op, "x", x, dtypes.UP_TO_FLOAT32)
    schemes.check_layout(op, format, group_size, layout)
    block = schemes.block_of(_checks.INT64_MAX if group_size is None else group_size)
    validate = _checks.flag(op, "validate", validate)
    if seed is not None:
        seed = _checks.integer(op, "seed", seed, 0, 2**64 - 1)
    if not _checks.flag(op, "stochastic_rounding", stochastic):
        rounding, number = "nearest", 0
    elif seed is None:
        rounding, number = "fresh", next(_call_numbers)
    else:
        rounding, number = "seeded", seed - (seed >> 63 << 64)  # The same bits, as an int64.
    not_constant = (
        ops.not_constant() if rounding == "fresh" and not modes.in_dynamic_mode() else None
    )
    outputs = ops.call(
        "pco_quantize_v2", x, not_constant, format, *block, layout, rounding, number, validate
    )
    for output in outputs:
        output.stop_gradient = True
    stored = {field.name: t for field, t in zip(schemes.stored_fields(format, layout), outputs)}
    return list(map(stored.get, FIELDS))


def _check_quantized(op: str, q: QuantizedTensor) -> None:
    if not isinstance(q, QuantizedTensor):
        raise _checks.wrong_type(op, "q", "a QuantizedTensor", q)


@tracing.traced_inside
def dequantize(q: QuantizedTensor, dtype: Any = None) -> Tensor:
    """Each code, less any zero point, times its scale, in float32, and then rounded to `dtype`.

    Args:
        q: From `quantize`.
        dtype: float32, float16 or bfloat16, by default that of the original. A value too large for
            it becomes its largest finite one.
    """
    op = "dequantize"
    _check_quantized(op, q)
    dtype = q.dtype if dtype is None else dtype
    return _decode(op, flatten(q), None, dtype, False)


@tracing.traced_inside
def selective_dequantize(
    q: QuantizedTensor, indexes: Tensor, dtype: Any = None, *, validate: bool = True
) -> Tensor:
    """`dequantize(q, dtype)[indexes]`, at the cost of only what is selected.

    Args:
        q: From `quantize`.
        indexes: Into the first axis: int64 or int32, of any shape, in any order, with repeats.
        dtype: As in `dequantize`.
        validate: Whether an index that is negative or too large raises `ValueError`, which waits
            for the device. If not, it gives zeros.

    Example:
        >>> table = quantize(paddle.to_tensor([[1.0, 6.0], [3.0, 12.0]]), "fp4_e2m1")
        >>> selective_dequantize(table, paddle.to_tensor([1, 1, 0])).tolist()
        [[3.0, 12.0], [3.0, 12.0], [1.0, 6.0]]
    """
    op = "selective_dequantize"
    _check_quantized(op, q)
    dtype = q.dtype if dtype is None else dtype
    return _decode(op, flatten(q), indexes, dtype, validate)


@tracing.traced_whole
def _decode(
    op: str,
    flat: Flat,
    indexes: Tensor | None,
    dtype: Any,
    validate: bool,
) -> Tensor:
    fields, description = as_weight(op, "q", flat)
    dtype = dtype_name(op, "dtype", dtype)
    if op == "dequantize":
        (out,) = ops.call("pco_dequantize_v3", fields, description, dtype)
    else:
        _checks.tensor(op, "indexes", indexes, dtypes.INDEX)
        validate = _checks.flag(op, "validate", validate)
        (out,) = ops.call(
            "pco_selective_dequantize_v3", fields, indexes, description, dtype, validate
        )
    out.stop_gradient = True
    return out


@tracing.traced_inside
def get_scales(q: QuantizedTensor) -> Tensor:
    """The groups' scales, in either layout, as float32 of shape `[n_group, 1]`.

    Each is the factor for its group's codes: a byte is decoded, and an outer scale is applied.

    Example:
        >>> q = quantize(paddle.to_tensor([3.0, 12.0]), "fp4_e2m1", 1, layout="packed")
        >>> get_scales(q).tolist()
        [[0.5], [2.0]]
    """
    _check_quantized("get_scales", q)
    return _scales(flatten(q))


@tracing.traced_whole
def _scales(flat: Flat) -> Tensor:
    fields, description = as_weight("get_scales", "q", flat)
    _, _, format, _, layout = flat
    if layout == "packed":
        return ops.call("pco_get_scales", fields[0])[0]
    if SCHEMES[format].fields["scales"].dtype == "float32":
        return paddle.assign(fields[1])
    (out,) = ops.call("pco_decode_scales_v2", fields, description)
    out.stop_gradient = True
    return out

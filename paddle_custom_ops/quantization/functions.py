"""quantize, dequantize and their relatives."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import paddle
from paddle import Tensor

from .. import _checks
from .._paddle import dtypes, modes, ops, tracing
from .schemes import FORMATS, LAYOUTS
from .tensor import QuantizedTensor, dtype_name

# Makes each unseeded stochastic call distinct, so that a static program does not merge two.
_call_numbers = itertools.count()


@tracing.traced_inside
def quantize(
    x: Tensor,
    format: str = "fp8_e4m3",
    group_size: int | None = 128,
    *,
    stochastic_rounding: bool = False,
    seed: int | None = None,
    layout: str = "planar",
    validate: bool = True,
) -> QuantizedTensor:
    """Store `x` as small floats, with one float32 scale for each group along its last axis.

    A group's scale is `amax / largest`, and a code is `x * (largest / amax)`, rounded to nearest
    even. It has no gradient.

    Args:
        x: A float32, float16 or bfloat16 tensor.
        format: "fp8_e4m3", "fp8_e5m2", "fp8_e4m3_full", "fp8_e5m2_full", "fp12_e4m7", "fp6_e3m2",
            "fp6_e2m3" or "fp4_e2m1".
        group_size: The elements in a group, or None for a whole row. A row's last may be short.
        stochastic_rounding: Whether to round up or down at random, without bias.
        seed: For stochastic rounding, from 0 to 2^64 - 1. With None, each call draws a new one from
            the generator that `paddle.seed` sets.
        layout: "planar" keeps codes and scales in two tensors. "packed" has one row of bytes for
            each group: its codes and then its scale.
        validate: Whether NaN or infinity raises `ValueError`, which waits for the device. If not,
            its group dequantizes to NaN.

    Example:
        >>> q = quantize(paddle.to_tensor([[0.0, 0.7, -1.1, 6.0]]), "fp4_e2m1")
        >>> q.nbytes, dequantize(q).tolist()
        (6, [[0.0, 0.5, -1.0, 6.0]])
    """
    codes, scales = _quantize(x, format, group_size, stochastic_rounding, seed, layout, validate)
    shape = list(x.shape)
    if group_size is None:
        group_size = max(shape[-1], 1) if shape else 1
    return QuantizedTensor(
        codes,
        scales if layout == "planar" else None,
        shape,
        x.dtype,
        format,
        int(group_size),
        layout,
    )


@tracing.traced_whole
def _quantize(
    x: Tensor,
    format: str,
    group_size: int | None,
    stochastic: bool,
    seed: int | None,
    layout: str,
    validate: bool,
) -> list[Tensor]:
    op = "quantize"
    _checks.tensor(op, "x", x, dtypes.UP_TO_FLOAT32)
    _checks.one_of(op, "format", format, FORMATS)
    size = (
        _checks.INT64_MAX
        if group_size is None
        else _checks.integer(op, "group_size", group_size, 1)
    )
    _checks.one_of(op, "layout", layout, LAYOUTS)
    validate = _checks.flag(op, "validate", validate)
    if seed is not None:
        seed = _checks.integer(op, "seed", seed, 0, 2**64 - 1)
    if not _checks.flag(op, "stochastic_rounding", stochastic):
        rounding, number = "nearest", 0
    elif seed is None:
        rounding, number = "fresh", next(_call_numbers)
    else:
        rounding, number = "seeded", seed - (seed >> 63 << 64)  # The same bits, as an int64.
    attributes = format, size, layout, rounding, number, validate
    if rounding == "fresh" and not modes.in_dynamic_mode():
        codes, scales = ops.call("pco_quantize_unfolded", x, ops.not_constant(), *attributes)
    else:
        codes, scales = ops.call("pco_quantize", x, *attributes)
    scales.stop_gradient = True
    return [codes, scales]


def _check_quantized(op: str, q: QuantizedTensor) -> None:
    if not isinstance(q, QuantizedTensor):
        raise _checks.wrong_type(op, "q", "a QuantizedTensor", q)


@tracing.traced_inside
def dequantize(q: QuantizedTensor, dtype: Any = None) -> Tensor:
    """Each code times its group's scale, in float32, and then rounded to `dtype`.

    Args:
        q: From `quantize`.
        dtype: float32, float16 or bfloat16, by default that of the original. A value too large for
            it becomes its largest finite one.
    """
    op = "dequantize"
    _check_quantized(op, q)
    dtype = q.dtype if dtype is None else dtype
    return _decode(
        op, q.codes, q.scales, None, q.shape, q.format, q.group_size, q.layout, dtype, False
    )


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
    return _decode(
        op, q.codes, q.scales, indexes, q.shape, q.format, q.group_size, q.layout, dtype, validate
    )


def _attributes(
    op: str, format: str, group_size: int, layout: str, *shape: int
) -> tuple[str, str, int, str]:
    """How a tensor is stored, as the ops take it."""
    _checks.one_of(op, "q.format", format, FORMATS)
    _checks.one_of(op, "q.layout", layout, LAYOUTS)
    # The TypeError for a size that SOT has left open makes it fix that size and try again.
    sizes = " ".join(str(_checks.integer(op, "q.shape", size, -1)) for size in shape)
    return sizes, format, _checks.integer(op, "q.group_size", group_size, 1), layout


_remembered_attributes = functools.lru_cache(maxsize=1024, typed=True)(_attributes)


@tracing.traced_whole
def _decode(
    op: str,
    codes: Tensor,
    scales: Tensor | None,
    indexes: Tensor | None,
    shape: list[int],
    format: str,
    group_size: int,
    layout: str,
    dtype: Any,
    validate: bool,
) -> Tensor:
    _checks.tensor(op, "q.codes", codes, dtypes.UINT8)
    if scales is not None:
        _checks.tensor(op, "q.scales", scales, dtypes.FLOAT32)
    if not isinstance(shape, (list, tuple)):
        raise _checks.wrong_type(op, "q.shape", "a list", shape)
    try:
        stored = _remembered_attributes(op, format, group_size, layout, *shape)
    except TypeError:  # It may come from the cache, whose message does not name the argument.
        stored = _attributes(op, format, group_size, layout, *shape)
    dtype = dtype_name(op, "dtype", dtype)
    if op == "dequantize":
        (out,) = ops.call("pco_dequantize", codes, scales, *stored, dtype)
    else:
        _checks.tensor(op, "indexes", indexes, dtypes.INDEX)
        validate = _checks.flag(op, "validate", validate)
        (out,) = ops.call(
            "pco_selective_dequantize", codes, scales, indexes, *stored, dtype, validate
        )
    out.stop_gradient = True
    return out


@tracing.traced_inside
def get_scales(q: QuantizedTensor) -> Tensor:
    """The groups' scales, in either layout, as float32 of shape `[n_group, 1]`.

    Example:
        >>> q = quantize(paddle.to_tensor([3.0, 12.0]), "fp4_e2m1", 1, layout="packed")
        >>> get_scales(q).tolist()
        [[0.5], [2.0]]
    """
    _check_quantized("get_scales", q)
    return _scales(q.codes, q.scales)


@tracing.traced_whole
def _scales(codes: Tensor, scales: Tensor | None) -> Tensor:
    if scales is not None:
        _checks.tensor("get_scales", "q.scales", scales, dtypes.FLOAT32)
        return paddle.assign(scales)
    _checks.tensor("get_scales", "q.codes", codes, dtypes.UINT8)
    return ops.call("pco_get_scales", codes)[0]

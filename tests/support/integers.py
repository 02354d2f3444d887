"""The NumPy definition of the integer formats."""

import numpy as np

import paddle_custom_ops as pco

FORMATS = ["int8", "int4", "uint8", "uint4"]


def pack(codes, bits, group_size):
    """Each group starts on a byte."""
    groups = np.split(codes, range(group_size, codes.shape[-1], group_size), -1)
    fields = [(g[..., None] >> np.arange(bits) & 1).reshape(*g.shape[:-1], -1) for g in groups]
    return np.concatenate([np.packbits(f, -1, "little") for f in fields], -1)


def quantize(x, format, group_size):
    """The codes, and each group's scale and zero point, as `[..., groups]`."""
    last, wide = 2 ** int(format[-1]) - 1, x.astype(np.float32)
    starts = np.arange(0, x.shape[-1], group_size)
    above, below = (
        np.maximum.reduceat(s * wide, starts, -1).clip(0).astype(float) for s in (1, -1)
    )
    wanted = (above + below if format[0] == "u" else 2 * np.maximum(above, below)) / last
    scales = np.abs(wanted).astype(np.float32).astype(x.dtype)
    bits = scales.view(f"u{x.itemsize}")
    bits += scales.astype(float) < wanted
    divisors = np.where(wanted > 0, scales, 1).astype(np.float32)
    zeros = np.rint(below.astype(np.float32) / divisors).astype(int)
    zeros = zeros if format[0] == "u" else np.full_like(zeros, (last + 1) // 2)
    group = np.arange(x.shape[-1]) // group_size
    codes = np.rint(wide / divisors[..., group]) + zeros[..., group]
    return codes.clip(0, last).astype(int), scales, zeros


def values(codes, scales, zeros, group_size):
    group = np.arange(codes.shape[-1]) // group_size
    return (codes - zeros[..., group]).astype(np.float32) * scales.astype(np.float32)[..., group]


def exact(rng, shape, format, group_size, dtype=np.float16, reorders=False):
    """Values that bfloat16 holds and whose products sum exactly, and their `QuantizedTensor`."""
    bits, grid = int(format[-1]), (*shape[:-1], -(-shape[-1] // group_size))
    codes = rng.integers(0, 2**bits, shape)
    zeros = rng.integers(0, 2**bits, grid) if format[0] == "u" else np.full(grid, 2 ** (bits - 1))
    scales = (2.0 ** rng.integers(-bits, 2 - bits, grid)).astype(dtype)
    weight = values(codes, scales, zeros, group_size).astype(float)
    state = {"version": 3, "shape": shape, "dtype": "float32", "format": format}
    state |= {"group_size": group_size, "layout": "planar", "scales": scales.reshape(-1, 1)}
    state["codes"] = pack(codes, bits, group_size)
    if format[0] == "u":
        state["zeros"] = zeros.astype(np.uint8).reshape(-1, 1)
    if reorders:
        order = np.argsort(rng.random((*shape[:-2], 1, shape[-1]))).astype(np.int32)
        state["order"] = order.reshape(-1, shape[-1])
        np.put_along_axis(weight, np.broadcast_to(order, shape), weight.copy(), -1)
    return weight, pco.QuantizedTensor.from_state_dict(state)

"""Rotary position embedding."""

from __future__ import annotations

from paddle import Tensor

from .. import _checks
from .._paddle import dtypes, ops, tracing


@tracing.traced_whole
def rope(
    x: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    *,
    interleaved: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """Turn each pair of channels by its token's position times its frequency, in float32.

    Differentiable in `x`.

    Args:
        x: `[batch, tokens, heads, size]`, in float32, float16 or bfloat16.
        positions: `[batch, tokens]`, int64 or int32.
        frequencies: `[n]`, float32. The first `2 * n` channels turn, and the others are copied.
        interleaved: Whether channel `2 * i` pairs with `2 * i + 1`, and not `i` with `i + n`.
        scale: It multiplies the channels that turn, as YaRN's attention factor does.

    Example:
        >>> x, quarter = paddle.to_tensor([[[[1.0, 0.0, 7.0]]]]), paddle.to_tensor([1.5707964])
        >>> rope(x, paddle.to_tensor([[1]]), quarter).round().abs().tolist()
        [[[[0.0, 1.0, 7.0]]]]
    """
    op = "rope"
    _checks.tensor(op, "x", x, dtypes.UP_TO_FLOAT32)
    _checks.tensor(op, "positions", positions, dtypes.INDEX)
    _checks.option_tensor(op, "frequencies", frequencies, x, dtypes.FLOAT32)
    interleaved = _checks.flag(op, "interleaved", interleaved)
    scale = _checks.float32(op, "scale", scale, 0)
    return ops.call("pco_rope", x, positions, frequencies, interleaved, scale)[0]

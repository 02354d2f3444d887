"""RMS norm, with the residual sum that comes before it."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from .. import _checks
from .._paddle import autograd, dtypes, modes, ops, tracing


@tracing.traced_whole
def rms_norm(
    x: Tensor, weight: Tensor, epsilon: float = 1e-6, *, residual: Tensor | None = None
) -> Any:
    """`x / sqrt(mean(x**2) + epsilon) * weight`, over the last axis and computed in float32.

    Differentiable in `x`, `weight` and `residual`.

    Args:
        x: `[..., width]`, in float32, float16 or bfloat16. The width is at most 16384.
        weight: `[width]`, in any of those dtypes.
        epsilon: Not negative.
        residual: Like `x`. It is added to `x` first, and the sum is rounded to their dtype.

    Returns:
        The result, in the dtype of `x`. With a residual, the pair `(result, x + residual)`.

    Example:
        >>> rms_norm(paddle.to_tensor([2.0, -2.0]), paddle.to_tensor([1.0, 3.0]), 0).tolist()
        [1.0, -3.0]
    """
    op = "rms_norm"
    dtype = _checks.tensor(op, "x", x, dtypes.UP_TO_FLOAT32)
    _checks.tensor(op, "weight", weight, dtypes.UP_TO_FLOAT32)
    epsilon = _checks.float32(op, "epsilon", epsilon, 0)
    trains_weight = bool(ops.may_need_gradients([[weight]])[0])
    if residual is None:
        return ops.call("pco_rms_norm", x, weight, epsilon, trains_weight)[0]
    _checks.tensor(op, "residual", residual, (dtype,))
    results = ops.call("pco_add_rms_norm", x, residual, weight, epsilon, trains_weight)
    if results[0].stop_gradient or not modes.in_dynamic_mode():
        return tuple(results)
    # `paddle.grad` can take a gradient with respect to only one output of a node.
    return tuple(map(autograd.add_node, results))

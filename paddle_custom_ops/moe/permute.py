"""Moves hidden states to the experts' slots and back."""

from __future__ import annotations

from paddle import Tensor

from .. import _checks
from .._paddle import dtypes, ops, tracing
from .routing import Routing

_N_FIELD = len(Routing._fields)


def _check_routing(op: str, routing: Routing) -> None:
    # to_static turns a named tuple into a plain tuple or a list.
    if not (isinstance(routing, (tuple, list)) and len(routing) == _N_FIELD):
        raise _checks.wrong_type(op, "routing", "a Routing", routing)


@tracing.traced_inside
def dispatch(x: Tensor, routing: Routing) -> Tensor:
    """Copy each token to the slots that it was given. Differentiable in `x`.

    Args:
        x: `[tokens, hidden]`, of any float dtype.
        routing: From `route` or `assign`.

    Returns:
        With a capacity, `[n_expert, capacity, hidden]`. Without one, `[tokens * k, hidden]`, where
        each expert's `routing.counts` rows follow the previous expert's. Unused rows are zero.

    Example:
        >>> routing = pco.moe.route(paddle.to_tensor([[0.0, 1.0], [1.0, 0.0]]), k=1, capacity=2)
        >>> dispatch(paddle.to_tensor([[7.0], [8.0]]), routing).tolist()
        [[[8.0], [0.0]], [[7.0], [0.0]]]
    """
    _check_routing("dispatch", routing)
    _, _, _, _, _, rows, sources = routing
    return _dispatch(x, rows, sources)


@tracing.traced_whole
def _dispatch(x: Tensor, rows: Tensor, sources: Tensor) -> Tensor:
    _checks.tensor("dispatch", "x", x, dtypes.FLOAT)
    _checks.tensor("dispatch", "routing.rows", rows, dtypes.INT64)
    _checks.tensor("dispatch", "routing.sources", sources, dtypes.INT64)
    return ops.call("pco_moe_dispatch", x, rows, sources)[0]


@tracing.traced_inside
def combine(y: Tensor, routing: Routing) -> Tensor:
    """Sum each token's rows of `y`, weighted. Differentiable in `y` and `routing.weights`.

    The sum is taken in float32 (float64 for float64), in the order of the choices. A token that
    every expert dropped gets zeros.

    Args:
        y: The experts' outputs, in the shape that `dispatch` gave, but for the last axis.
        routing: From `route` or `assign`.

    Returns:
        `[tokens, hidden]`, in the dtype of `y`.

    Example:
        >>> routing = pco.moe.route(paddle.zeros([1, 2]), k=2)
        >>> combine(paddle.to_tensor([[10.0], [20.0]]), routing).tolist()
        [[15.0]]
    """
    _check_routing("combine", routing)
    _, weights, _, _, _, rows, sources = routing
    return _combine(y, weights, rows, sources)


@tracing.traced_whole
def _combine(y: Tensor, weights: Tensor, rows: Tensor, sources: Tensor) -> Tensor:
    _checks.tensor("combine", "y", y, dtypes.FLOAT)
    _checks.tensor("combine", "routing.weights", weights, dtypes.FLOAT)
    _checks.tensor("combine", "routing.rows", rows, dtypes.INT64)
    _checks.tensor("combine", "routing.sources", sources, dtypes.INT64)
    return ops.call("pco_moe_combine", y, weights, rows, sources)[0]


@tracing.traced_whole
def zero_padding(x: Tensor, mask: Tensor) -> Tensor:
    """`x`, `[tokens, hidden]`, with zeros in the rows where `mask` is False. Differentiable."""
    return ops.call("pco_moe_zero_padding", x, mask)[0]

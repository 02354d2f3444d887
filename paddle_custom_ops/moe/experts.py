"""All experts' matrix products at once, with the experts' sizes left on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Union

from paddle import Tensor, nn

from .. import _checks
from .._paddle import amp, dtypes, ops, tracing
from .permute import _check_routing
from .routing import Routing

# An array for each expert: stacked on the first axis, or in a list.
Stack = Union[Tensor, Sequence[Tensor]]
# The same, or a pair of arrays for each expert: the gate's and up's.
GatedStack = Union[Stack, Sequence[Sequence[Tensor]]]

_ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "clamped_swiglu")


def _listed(op: str, name: str, stack: Any) -> list[Tensor]:
    tensors = list(stack) if isinstance(stack, (list, tuple, nn.ParameterList)) else [stack]
    if not tensors:
        raise ValueError(f"{op}: {name} must hold an array for each expert, but is empty")
    for tensor in tensors:
        _checks.tensor(op, name, tensor, dtypes.FLOAT)
    return tensors


def _gate_and_up(name: str, stack: Any) -> list[list[Tensor]]:
    """The second list is empty unless the stack holds pairs."""
    op = "fused_experts"
    if not (isinstance(stack, (list, tuple)) and stack and isinstance(stack[0], (list, tuple))):
        return [_listed(op, name, stack), []]
    if not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in stack):
        raise ValueError(f"{op}: if {name} holds one (gate, up) pair, it must hold only pairs")
    return [_listed(op, name, half) for half in zip(*stack)]


def _in_one_dtype(op: str, names: Sequence[str], roles: list[list[Tensor]]) -> list[list[Tensor]]:
    """The first role is x."""
    roles = [amp.cast_as_for_matmul(role) for role in roles]
    dtype = dtypes.name_of(roles[0][0].dtype)
    for name, role in zip(names, roles):
        for tensor in role:
            if (other := dtypes.name_of(tensor.dtype)) != dtype:
                raise TypeError(f"{op}: {name} must be {dtype} like x, but is {other}")
    return roles


@tracing.traced_whole
def grouped_matmul(x: Tensor, weight: Stack, counts: Tensor, *, validate: bool = True) -> Tensor:
    """Multiply each expert's rows of `x` by its matrix. Differentiable in `x` and `weight`.

    Args:
        x: `[rows, K]`, of any float dtype. Each expert's rows follow the previous expert's.
        weight: `[n_expert, K, N]`, or a list of `[K, N]`, in the dtype of `x`.
        counts: `[n_expert]`, int64 or int32. Each expert's number of rows.
        validate: Whether a negative count, or a sum past the rows, raises `ValueError`, which waits
            for the device. If not, each count is cut to fit.

    Returns:
        `[rows, N]`. Rows after the last expert's are zero.

    Example:
        >>> x, weight = paddle.ones([3, 1]), paddle.to_tensor([[[2.0]], [[5.0]]])
        >>> grouped_matmul(x, weight, paddle.to_tensor([1, 2])).tolist()
        [[2.0], [5.0], [5.0]]
    """
    op = "grouped_matmul"
    _checks.tensor(op, "x", x, dtypes.FLOAT)
    _checks.tensor(op, "counts", counts, dtypes.INDEX)
    validate = _checks.flag(op, "validate", validate)
    roles = _in_one_dtype(op, ("x", "weight"), [[x], _listed(op, "weight", weight)])
    wanted = [int(ops.may_need_gradient(role)) for role in roles]
    return ops.call("pco_moe_grouped_matmul", roles[0] + roles[1], counts, wanted, validate)[0]


@tracing.traced_inside
def fused_experts(
    x: Tensor,
    routing: Routing,
    gate_up: GatedStack,
    down: Stack,
    *,
    activation: str = "swiglu",
    gate_up_bias: GatedStack | None = None,
    down_bias: Stack | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Run each token through its experts, which are gated MLPs, and sum their outputs, weighted.

    It is differentiable in `x`, `routing.weights`, the matrices and the biases. Each of the last
    two may also be a list with a tensor for each expert, which is not copied.

    Args:
        x: `[tokens, hidden]`, of any float dtype. The matrices and biases must have the same.
        routing: From `route` or `assign`, with or without a capacity.
        gate_up: `[n_expert, hidden, 2 * width]`, with the gate's columns first. Or a list with a
            `(gate, up)` pair of `[hidden, width]` for each expert.
        down: `[n_expert, width, hidden]`.
        activation: "swiglu", "geglu", "geglu_tanh", or gpt-oss's "clamped_swiglu".
        gate_up_bias: `[n_expert, 2 * width]`, or pairs if `gate_up` holds pairs.
        down_bias: `[n_expert, hidden]`.
        interleaved: Whether the gate's columns are the even ones and up's the odd ones.

    Returns:
        `[tokens, hidden]`. A token that every expert dropped gets zeros.

    Example:
        >>> routing = pco.moe.route(paddle.randn([5, 4]), k=2)
        >>> gate_up, down = paddle.randn([4, 8, 32]), paddle.randn([4, 16, 8])
        >>> list(fused_experts(paddle.randn([5, 8]), routing, gate_up, down).shape)
        [5, 8]
    """
    _check_routing("fused_experts", routing)
    _, weights, _, counts, _, rows, sources = routing
    return _fused_experts(
        x,
        weights,
        counts,
        rows,
        sources,
        gate_up,
        down,
        gate_up_bias,
        down_bias,
        activation,
        interleaved,
    )


@tracing.traced_whole
def _fused_experts(
    x: Tensor,
    weights: Tensor,
    counts: Tensor,
    rows: Tensor,
    sources: Tensor,
    gate_up: GatedStack,
    down: Stack,
    gate_up_bias: GatedStack | None,
    down_bias: Stack | None,
    activation: str,
    interleaved: bool,
) -> Tensor:
    op = "fused_experts"
    _checks.tensor(op, "x", x, dtypes.FLOAT)
    _checks.tensor(op, "routing.weights", weights, dtypes.FLOAT)
    _checks.tensor(op, "routing.counts", counts, dtypes.INDEX)
    _checks.tensor(op, "routing.rows", rows, dtypes.INT64)
    _checks.tensor(op, "routing.sources", sources, dtypes.INT64)
    _checks.one_of(op, "activation", activation, _ACTIVATIONS)
    interleaved = _checks.flag(op, "interleaved", interleaved)
    gate, up = _gate_and_up("gate_up", gate_up)
    biases = [[], []] if gate_up_bias is None else _gate_and_up("gate_up_bias", gate_up_bias)
    if biases[0] and bool(biases[1]) != bool(up):
        raise ValueError(f"{op}: gate_up_bias must hold (gate, up) pairs just when gate_up does")
    if interleaved and up:
        raise ValueError(f"{op}: interleaved must be False when gate_up holds (gate, up) pairs")
    biases.append([] if down_bias is None else _listed(op, "down_bias", down_bias))

    names = ("x", "gate_up", "gate_up", "down", "gate_up_bias", "gate_up_bias", "down_bias")
    roles = _in_one_dtype(op, names, [[x], gate, up, _listed(op, "down", down), *biases])
    roles.insert(1, [weights])  # The order is that of csrc/moe/experts_operands.h.
    operands = [tensor for role in roles for tensor in role]
    sizes = [len(role) for role in roles]
    wanted = [int(ops.may_need_gradient(role)) for role in roles]
    options = sizes, wanted, activation, interleaved, ops.needs_gradient(operands)
    out, projections = ops.call("pco_moe_fused_experts", operands, counts, rows, sources, *options)
    projections.stop_gradient = True
    return out

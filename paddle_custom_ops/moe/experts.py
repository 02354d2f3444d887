"""All experts' matrix products at once, with the experts' sizes left on the device."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import paddle
from paddle import Tensor

from .. import _checks
from .._paddle import amp, dtypes, ops, tracing
from ..formats.arguments import Weight
from ._weights import (
    OMITTED,
    GatedMatrices,
    GatedStack,
    Matrices,
    Stack,
    read,
    read_gate_and_up,
    without_objects,
)
from .permute import _check_routing
from .routing import Routing

_ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "clamped_swiglu")

# The products that may have a low-rank adapter, in the op's order. With separate gate and up
# matrices, the first is the gate's.
GATE_UP, UP, DOWN = range(3)
# One of those, then A and B, each stacked or for each expert, the scale and the dropout.
Adapter = tuple[int, list[Tensor], list[Tensor], float, float]


def _in_one_dtype(op: str, names: Sequence[str], roles: list[list[Tensor]]) -> list[list[Tensor]]:
    """The first role is x."""
    if amp.is_on():  # Asking once for each role would show in a decoding step.
        roles = [amp.cast_as_for_matmul(role) for role in roles]
    dtype = dtypes.of(roles[0][0])
    narrow = []
    for i, (name, role) in enumerate(zip(names, roles)):
        if role and (other := dtypes.of(role[0])) != dtype:
            if dtype != "float32" or not dtypes.lacks_arithmetic(role[0]):
                raise TypeError(f"{op}: {name} must be {dtype} like x, but is {other}")
            narrow.append(i)
    # The CPU's kernels read 16-bit matrices, but no such biases, and write no such gradients.
    trains = narrow and any(
        ops.may_need_gradients([roles[i] for i in narrow if "bias" not in names[i]])
    )
    for i in narrow:
        if trains or "bias" in names[i]:
            roles[i] = [array.astype(dtype) for array in roles[i]]
    return roles


@tracing.traced_inside
def grouped_matmul(
    x: Tensor,
    weight: Matrices,
    counts: Tensor,
    *,
    validate: bool = True,
    activations: str | None = None,
) -> Tensor:
    """Multiply each expert's rows of `x` by its matrix. Differentiable in `x` and `weight`.

    Args:
        x: `[rows, K]`, of any float dtype. Each expert's rows follow the previous expert's.
        weight: `[n_expert, K, N]`, or a list of `[K, N]`, in the dtype of `x`, or on a CPU in 16
            bits beside float32. Or quantized, and then transposed and without a gradient:
            `[n_expert, N, K]`, or a list of `[N, K]`.
        counts: `[n_expert]`, int64 or int32. Each expert's number of rows.
        validate: Whether a negative count, or a sum past the rows, raises `ValueError`, which waits
            for the device. If not, each count is cut to fit.
        activations: As in `quantized_matmul`.

    Returns:
        `[rows, N]`. Rows after the last expert's are zero.

    Example:
        >>> x, weight = paddle.ones([3, 1]), paddle.to_tensor([[[2.0]], [[5.0]]])
        >>> grouped_matmul(x, weight, paddle.to_tensor([1, 2])).tolist()
        [[2.0], [5.0], [5.0]]
    """
    return _grouped_matmul(x, without_objects(weight), counts, validate, activations)


@tracing.traced_whole
def _grouped_matmul(
    x: Tensor, weight: Any, counts: Tensor, validate: bool, activations: str | None
) -> Tensor:
    op = "grouped_matmul"
    matrices = read(op, "weight", weight).taking(op, "weight", activations)
    _checks.tensor(op, "x", x, dtypes.UP_TO_FLOAT32 if matrices.description else dtypes.FLOAT)
    _checks.tensor(op, "counts", counts, dtypes.INDEX)
    validate = _checks.flag(op, "validate", validate)
    roles = _in_one_dtype(op, ("x", "weight"), [[x], matrices.floats])
    if matrices.description:
        name = "pco_moe_quantized_grouped_matmul"
        return ops.call(
            name, roles[0][0], matrices.tensors, counts, matrices.description, validate
        )[0]
    wanted = ops.may_need_gradients(roles)
    return ops.call("pco_moe_grouped_matmul", roles[0] + roles[1], counts, wanted, validate)[0]


@tracing.traced_inside
def fused_experts(
    x: Tensor,
    routing: Routing,
    gate_up: GatedMatrices,
    down: Matrices,
    *,
    activation: str = "swiglu",
    gate_up_bias: GatedStack | None = None,
    down_bias: Stack | None = None,
    interleaved: bool = False,
    activations: str | None = None,
) -> Tensor:
    """Run each token through its experts, which are gated MLPs, and sum their outputs, weighted.

    It is differentiable in `x`, `routing.weights`, the matrices and the biases. Each of the last
    two may also be a list with a tensor for each expert, which is not copied. A matrix may be a
    `QuantizedTensor`, which has its last two axes swapped and gets no gradient.

    Args:
        x: `[tokens, hidden]`, of any float dtype. The matrices and biases must have the same,
            but on a CPU, they may have 16 bits beside float32 tokens.
        routing: From `route` or `assign`, with or without a capacity.
        gate_up: `[n_expert, hidden, 2 * width]`, with the gate's columns first. Or a list with a
            `(gate, up)` pair of `[hidden, width]` for each expert.
        down: `[n_expert, width, hidden]`.
        activation: "swiglu", "geglu", "geglu_tanh", or gpt-oss's "clamped_swiglu".
        gate_up_bias: `[n_expert, 2 * width]`, or pairs if `gate_up` holds pairs.
        down_bias: `[n_expert, hidden]`.
        interleaved: Whether the gate's columns are the even ones and up's the odd ones.
        activations: As in `quantized_matmul`, for the inputs of both products.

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
    gate_up, down = without_objects(gate_up), without_objects(down)
    rest = gate_up_bias, down_bias, activation, interleaved
    return _fused_experts(x, weights, counts, rows, sources, gate_up, down, *rest, [], activations)


@tracing.traced_whole
def _fused_experts(
    x: Tensor,
    weights: Tensor,
    counts: Tensor,
    rows: Tensor,
    sources: Tensor,
    gate_up: Any,
    down: Any,
    gate_up_bias: GatedStack | None,
    down_bias: Stack | None,
    activation: str,
    interleaved: bool,
    adapters: Sequence[Adapter],
    activations: str | None = None,
) -> Tensor:
    op = "fused_experts"
    matrices = [*read_gate_and_up(op, "gate_up", gate_up), read(op, "down", down)]
    if activations is not None:
        names = "gate_up", "gate_up", "down"
        matrices = [own.taking(op, name, activations) for name, own in zip(names, matrices)]
    biases = [OMITTED] * 3
    if gate_up_bias is not None:
        biases[:2] = read_gate_and_up(op, "gate_up_bias", gate_up_bias)
    if down_bias is not None:
        biases[2] = read(op, "down_bias", down_bias)
    _checks.tensor(op, "routing.weights", weights, dtypes.FLOAT)
    _checks.tensor(op, "routing.counts", counts, dtypes.INDEX)
    _checks.tensor(op, "routing.rows", rows, dtypes.INT64)
    _checks.tensor(op, "routing.sources", sources, dtypes.INT64)
    _checks.one_of(op, "activation", activation, _ACTIVATIONS)
    interleaved = _checks.flag(op, "interleaved", interleaved)
    has_pairs = bool(matrices[1].tensors)
    if biases[0].floats and bool(biases[1].floats) != has_pairs:
        raise ValueError(f"{op}: gate_up_bias must hold (gate, up) pairs just when gate_up does")
    if interleaved and has_pairs:
        raise ValueError(f"{op}: interleaved must be False when gate_up holds (gate, up) pairs")
    routing = weights, counts, rows, sources
    floats = [bias.floats for bias in biases]
    return call_experts(x, routing, matrices, floats, activation, adapters, interleaved)


def call_experts(
    x: Tensor,
    routing: Sequence[Tensor],
    matrices: Sequence[Weight],
    biases: Sequence[list[Tensor]],
    activation: str,
    adapters: Sequence[Adapter],
    interleaved: bool,
) -> Tensor:
    """`fused_experts`, once the types of all but `x` have been checked.

    `routing` is a routing's weights, counts, rows and sources. `matrices` and `biases` are the
    gate's, up's and down's. If the first holds up's columns too, the second is empty.
    """
    op = "fused_experts"
    gate, _, down = matrices
    is_quantized = gate.description or down.description
    _checks.tensor(op, "x", x, dtypes.UP_TO_FLOAT32 if is_quantized else dtypes.FLOAT)
    weights, *indices = routing
    names = ("x", "gate_up", "gate_up", "down", "gate_up_bias", "gate_up_bias", "down_bias")
    roles = _in_one_dtype(op, names, [[x], *[weight.floats for weight in matrices], *biases])
    roles.insert(1, [weights])  # The order is that of csrc/moe/experts/experts_inputs.h.
    if adapters:
        pairs = {product: [a, b] for product, a, b, _, _ in adapters}
        roles += chain(*[pairs.get(product, [[], []]) for product in (GATE_UP, UP, DOWN)])
    floats = list(chain(*roles))
    sizes = list(map(len, roles))
    sizes[2:5] = [len(weight.tensors) for weight in matrices]
    wanted = ops.may_need_gradients(roles)
    keep = any(wanted) and ops.needs_gradient(floats)
    rest = sizes, wanted, activation, interleaved, keep
    if is_quantized or adapters:
        fields = list(chain(*[weight.tensors for weight in matrices if weight.description]))
        descriptions = gate.description, down.description
    if adapters:
        scales, dropouts = [0.0] * 3, [0.0] * 2
        for product, _, _, scale, dropout in adapters:
            scales[product], dropouts[product == DOWN] = scale, dropout
        seed = paddle.randint(0, 2**31 - 1, [1]) if any(dropouts) else indices[0]
        name, fixed = "pco_moe_adapted_experts", [*indices, seed, *fields]
        out, projections = ops.call(name, floats, fixed, *rest, *descriptions, scales, dropouts)
    elif is_quantized:
        name = "pco_moe_quantized_experts"
        out, projections = ops.call(name, floats, fields, *indices, *rest, *descriptions)
    else:
        out, projections = ops.call("pco_moe_fused_experts", floats, *indices, *rest)
    projections.stop_gradient = True
    return out

"""The decoder's small ops, from csrc/models. They serve inference in dygraph.

Where a gradient or a static program is wanted, each is made of Paddle's ops instead. So no saved
program names them, and they may change freely.
"""

from __future__ import annotations

import contextvars
from collections.abc import Sequence

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase
from paddle.nn import functional

from .._paddle import amp, dtypes, modes, ops, tracing
from ..formats.arguments import Weight

# Whether nothing writes a layer's weight between the kernels, as in a step that is replayed.
WEIGHTS_ARE_SETTLED = contextvars.ContextVar("weights_are_settled", default=False)


def infers(*tensors: Tensor | None) -> bool:
    """Whether the ops of csrc/models may take these."""
    given = [tensor for tensor in tensors if tensor is not None]
    return modes.in_dynamic_mode() and not ops.needs_gradient(given) and not amp.is_on()


def convert(x: Tensor, dtype: str, transposes: bool = False) -> Tensor:
    """A copy in `dtype`, perhaps with the last two axes swapped. It has no gradient."""
    return ops.call("pco_models_convert", x, dtype, transposes)[0]


@tracing.traced_whole
def cast(x: Tensor, dtype: str) -> Tensor:
    if dtypes.of(x) == dtype:
        return x
    return convert(x, dtype) if infers(x) else x.astype(dtype)


@tracing.traced_whole
def shaped_like(x: Tensor, other: Tensor) -> Tensor:
    """Also where a static program has left sizes open."""
    return x.reshape(other.shape if min(other.shape) >= 0 else paddle.shape(other))


@tracing.traced_whole
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`. On a CPU, a 16-bit weight meets float32 rows as it is stored."""
    if infers(x, weight, bias):
        return linears(x, [Weight([weight])], [] if bias is None else [bias])
    y = paddle.matmul(x, cast(weight, dtypes.of(x)), transpose_y=True)
    return y if bias is None else y + bias.astype(y.dtype)


def linears(x: Tensor, weights: Sequence[Weight], biases: Sequence[Tensor]) -> Tensor:
    """One linear layer, the SwiGLU of two, or three side by side. It has no gradient."""
    dtype = dtypes.of(x)
    reads_any = dtype == "float32" and dtypes.is_on_cpu(x)
    operands: list[Tensor] = []
    settled = WEIGHTS_ARE_SETTLED.get()
    for tensors, description in weights:
        operands += tensors if description or reads_any else [cast(tensors[0], dtype)]
        settled &= bool(description) or isinstance(operands[-1], EagerParamBase)  # Not a new copy.
    operands += [cast(bias, dtype) for bias in biases]
    return ops.call("pco_models_linear", x, operands, [w.description for w in weights], settled)[0]


@tracing.traced_whole
def embed(table: Tensor, ids: Tensor, dtype: str, validate: bool) -> Tensor:
    """Without `validate`, an id outside the table gives zeros."""
    if modes.in_dynamic_mode() and (validate or infers(table)):
        rows = ops.call("pco_models_embed", table.detach(), ids, dtype, validate)[0]
        if infers(table):
            return rows
    return functional.embedding(ids, cast(table, dtype))


@tracing.traced_whole
def scale(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return ops.call("pco_models_scale_add", x, None, factor)[0] if infers(x) else x * factor


@tracing.traced_whole
def add(x: Tensor, y: Tensor) -> Tensor:
    return ops.call("pco_models_scale_add", x, y, 1.0)[0] if infers(x, y) else x + y


@tracing.traced_whole
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if infers(gate, up):
        return ops.call("pco_models_swiglu", gate, up)[0]
    return functional.silu(gate) * up


def join(parts: list[Tensor]) -> Tensor:
    """Three tensors side by side, along the last axis. It has no gradient."""
    return ops.call("pco_models_join", *parts)[0]


def advance_(ids: Tensor, lengths: Tensor, history: Tensor, tokens: Tensor, logits: Tensor) -> None:
    """Make each row's new token its next id, and append it to its history.

    If the token's logit is not finite, as when the row has a NaN, the id is -1 instead.
    """
    ops.call("pco_models_advance_inplace", ids, lengths, history, tokens, logits)

"""Multiplies a prompt by dense weights with this package's kernels.

They are about 2.5 times as fast as Paddle's BLAS on a CPU that is not Intel's. On Intel's, they
call that BLAS themselves.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from ..._paddle import amp, dtypes, ops, tracing
from ...moe.experts import grouped_matmul
from ._inference import ForInference, Function, with_attributes

_MIN_ROWS = 16  # With fewer, reading the weights is the limit, and Paddle's call is shorter.


class Mlp(ForInference):
    """Stands in for a gated MLP outside the MoE blocks."""

    def _infer(self, forward: Function, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        x = next(iter((*arguments, *options.values())), None)
        return forward(with_attributes(self, stand_ins(self, x)), *arguments, **options)


def stand_ins(layer: nn.Layer, x: Any) -> dict[str, Function]:
    """A function for each plain `nn.Linear` of a layer whose input is `x`, if that is worth it."""
    if dtypes.of_eager(x) != "float32" or not x.place.is_cpu_place() or amp.is_on():
        return {}
    if x.size < _MIN_ROWS * max(x.shape[-1], 1) or x.is_dist():
        return {}
    linears = layer._sub_layers.items()
    return {name: partial(_multiply, linear) for name, linear in linears if _is_plain(linear)}


def _is_plain(linear: Any) -> bool:
    return (
        type(linear) is nn.Linear
        and not (linear._forward_pre_hooks or linear._forward_post_hooks)
        and not tracing.has_another_forward(linear)
        and dtypes.of(linear.weight) == "float32"
        and not linear.weight.is_dist()
    )


def _multiply(linear: nn.Linear, x: Tensor) -> Tensor:
    if ops.needs_gradient([x]) or dtypes.of(x) != "float32":
        return linear(x)
    rows = x.reshape([-1, x.shape[-1]])
    counts = paddle.to_tensor(rows.shape[:1], place=rows.place)
    result = grouped_matmul(rows, [linear.weight], counts).reshape([*x.shape[:-1], -1])
    return result if linear.bias is None else result + linear.bias

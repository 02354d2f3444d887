"""Which Paddle this is, and which of its modes it is in."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle
from paddle.base import core, framework

PADDLE_3 = hasattr(paddle._C_ops, "_run_custom_op")

# What stands for a tensor while a static program is built.
SYMBOL_TYPES = (framework.Variable, paddle.pir.Value)
TENSOR_TYPES = (paddle.Tensor, *SYMBOL_TYPES)

in_dynamic_mode: Callable[[], bool] = framework.in_dygraph_mode
TRACER = core.Tracer()  # All tracers share the settings of `no_grad` and `auto_cast`.


def is_grad_enabled() -> bool:
    """Paddle 2.6's own says no whenever a program is being built."""
    return TRACER._has_grad


def in_control_flow() -> bool:
    """Whether ops are being added to a branch or loop of a static program."""
    program = paddle.static.default_main_program()
    if isinstance(program, framework.Program):
        return program.current_block().idx != 0
    return paddle.pir.get_current_insertion_point().block() != program.global_block()


def may_equal(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two shapes agree, but for the sizes that a static program has left open."""
    return len(a) == len(b) and all(m == n or min(m, n) < 0 for m, n in zip(a, b))

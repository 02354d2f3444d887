"""Decorators that tell `to_static` how to treat the package's functions."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle
from paddle.base import core

from ._modes import PADDLE_3

_Function = TypeVar("_Function", bound=Callable[..., Any])


def traced_whole(function: _Function) -> _Function:
    """Make `to_static` treat a function like one of Paddle's own: one node, and no graph break."""
    if hasattr(paddle.jit, "marker"):
        return paddle.jit.marker.unified(function)
    from paddle.jit.sot.utils import paddle_api_config

    paddle_api_config.paddle_api_list.append(function)
    return paddle.jit.not_to_static(function)


def traced_inside(function: _Function) -> _Function:
    """For a function that takes or returns an object, around one that is `traced_whole`.

    SOT steps into it. In 2.6 SOT fails on such objects, so there it breaks the graph at the call.
    """
    if hasattr(paddle.jit, "marker"):
        return paddle.jit.marker.unified(function, for_sot=False)
    if PADDLE_3 or sys.version_info >= (3, 12):  # 3.0 has no marker, and 2.6 no SOT on 3.12.
        return paddle.jit.not_to_static(function)
    from paddle.jit.sot.utils import paddle_api_config

    @functools.wraps(function)
    def untraced(*arguments: Any, **options: Any) -> Any:
        tracer = core.set_eval_frame(None)
        try:
            return function(*arguments, **options)
        finally:
            core.set_eval_frame(tracer)

    paddle_api_config.add_break_graph_apis([untraced])
    core.eval_frame_skip_file_prefix((__file__,))
    return traced_whole(cast(_Function, untraced))


def traced_forward(function: _Function) -> _Function:
    """For `forward`: SOT in 2.6 skips files whose paths start like Paddle's, as ours do."""
    if not PADDLE_3 and sys.version_info < (3, 12):
        core.eval_frame_no_skip_codes((function.__code__,))
    return function

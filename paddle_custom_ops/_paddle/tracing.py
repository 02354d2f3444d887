"""Tells `to_static` how to treat the package's functions and layers."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import paddle
from paddle.base import core, dygraph
from paddle.jit.dy2static.program_translator import ProgramCache, StaticFunction

from . import patches
from .modes import PADDLE_3, in_dynamic_mode

_Function = TypeVar("_Function", bound=Callable[..., Any])

_NONE_TYPE = type(None)
_HAS_MARKER = hasattr(paddle.jit, "marker")  # Paddle 3.0 has none.
_OLD_SOT = not PADDLE_3 and sys.version_info < (3, 12)  # On later Pythons, 2.6 has no SOT.

if _OLD_SOT:
    # That SOT fails on much of the code here. It already skips files whose path starts like
    # Paddle's, as an installed package's does. This makes it skip an editable install too.
    core.eval_frame_skip_file_prefix((f"{Path(__file__).parents[1]}/",))
elif PADDLE_3:
    # After a graph break, SOT must start no trace in this folder. It would step into the wrapper
    # that `untraced` makes, and in 3.0 it fails in `dtypes.name_of`.
    core.eval_frame_skip_file_prefix((f"{Path(__file__).parent}/",))


def traced_whole(function: _Function) -> _Function:
    """Make `to_static` treat a function like one of Paddle's own: one node, and no graph break."""
    if _HAS_MARKER:
        return paddle.jit.marker.unified(function)
    from paddle.jit.sot.utils import paddle_api_config

    paddle_api_config.paddle_api_list.append(function)
    return paddle.jit.not_to_static(function)


def traced_inside(function: _Function) -> _Function:
    """For a function that takes or returns an object, around one that is `traced_whole`.

    SOT steps into it. In 2.6 SOT fails on such objects, so there it breaks the graph at the call.
    """
    if _HAS_MARKER:
        return paddle.jit.marker.unified(function, for_sot=False)
    if not _OLD_SOT:
        return paddle.jit.not_to_static(function)
    from paddle.jit.sot.utils import paddle_api_config

    plain = untraced(function)
    paddle_api_config.add_break_graph_apis([plain])
    return traced_whole(plain)


def untraced(function: _Function) -> _Function:
    """Keep SOT from starting a trace in a function, or in any code that it calls."""
    if not (PADDLE_3 or _OLD_SOT):
        return function

    @functools.wraps(function)
    def plain(*arguments: Any, **options: Any) -> Any:
        tracer = core.set_eval_frame(None)
        try:
            return function(*arguments, **options)
        finally:
            core.set_eval_frame(tracer)

    return cast(_Function, plain)


def traced_forward(function: _Function) -> _Function:
    """For a layer's `forward`, the one place in the package where SOT in 2.6 may start a trace."""
    if _OLD_SOT:
        core.eval_frame_no_skip_codes((function.__code__,))
    return function


def is_active() -> bool:
    """Whether the caller is being turned into a program, by any kind of `to_static`."""
    return not in_dynamic_mode() or (PADDLE_3 and dygraph.base.in_sot_simulation_mode())


def is_finding_shapes() -> bool:
    """SOT does that for all calls in one program, where equal shapes are one tensor. So a tensor's
    identity, views and `stop_gradient` mean nothing there. The real program comes later."""
    return patches.frame_of("paddle.jit.sot.infer_meta.infer_meta") is not None


def is_none(value: object) -> bool:
    """For code that SOT steps into. It breaks the graph at `if tensor is None`."""
    return isinstance(value, _NONE_TYPE)


def has_another_forward(layer: Any) -> bool:
    """Whether the layer has a `forward` of its own, other than one that `to_static` has left."""
    own = vars(layer).get("forward")
    if own is None or getattr(own, "__func__", None) is type(layer).forward:
        return False
    was_traced = "forward" in layer._original_funcs
    is_converted = getattr(own, "__self__", None) is layer and own.__name__ == "forward"
    return not (was_traced and (is_converted or isinstance(own, StaticFunction)))


def forget_programs(tensors: list[Any]) -> None:
    """Make `to_static` trace anew each function whose program holds one of these tensors.

    Paddle keeps no list of such functions, so the garbage collector finds them.
    """
    ids = set(map(id, tensors))
    caches = gc.get_referrers(ProgramCache) if ids else []
    stale = [
        cache
        for cache in caches
        if isinstance(cache, ProgramCache)
        for program in cache.concrete_programs()
        if not ids.isdisjoint(map(id, paddle.utils.flatten(program.parameters)))
    ]
    for cache in stale:
        cache.clear()
    if stale:
        gc.collect()  # Paddle 3.3 can crash in building a program while a dropped one awaits that.

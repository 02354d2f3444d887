"""Wraps functions of Paddle that would silently mistreat this package's layers.

docs/behaviour.md lists every use. Each wrapper leaves other layers' results as they were.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import inspect
import traceback
import types
from collections.abc import Callable
from typing import Any

from paddle import Tensor, distributed

from . import modes

_wrapped: set[tuple[Any, str]] = set()


@atexit.register
def _release_process_groups() -> None:
    """Paddle's classes are never freed, so a wrapper on one keeps this package alive at exit, and
    with it Paddle's table of groups. Rank 0's server thread would then outlive the libraries that
    it runs, and crash when another rank disconnects."""
    if distributed.is_initialized():
        distributed.destroy_process_group()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, a function of a class or module calls `wrapper(the stock function, ...)`."""
    if (owner, name) in _wrapped:
        return
    _wrapped.add((owner, name))
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(stock, *arguments, **options)

    setattr(owner, name, wrapped)


@functools.cache
def wrap_function(function: Any, wrapper: Callable[..., Any]) -> None:
    """The same for a function that programs import by name. Only its code is replaced."""
    inner = inspect.unwrap(function)
    stock = types.FunctionType(inner.__code__, inner.__globals__, argdefs=inner.__defaults__)

    def call(*arguments: Any, _wrapped: Any, **options: Any) -> Any:
        return _wrapped(*arguments, **options)

    inner.__code__, inner.__defaults__ = call.__code__, None
    inner.__kwdefaults__ = {"_wrapped": functools.partial(wrapper, stock)}


@functools.cache
def keep_gradients_under_recompute() -> None:
    """`recompute` records nothing unless an input needs a gradient, even if its block has
    parameters that do. Such a block now runs plainly. The next one's input needs a gradient."""
    for module, name in (
        ("recompute", "RecomputeFunction"),
        ("recompute_hybrid", "_HPRecomputeFunction"),
    ):
        cls = getattr(importlib.import_module(f"paddle.distributed.fleet.recompute.{module}"), name)
        wrap(cls, "apply", functools.partial(_recompute, inspect.signature(cls.forward)))


def _recompute(
    signature: inspect.Signature, stock: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    inputs = [*arguments, *options.values()]
    if not modes.is_grad_enabled() or any(
        isinstance(value, Tensor) and not value.stop_gradient for value in inputs
    ):
        return stock(*arguments, **options)
    given = signature.bind(None, *arguments, **options).arguments
    outputs = given["run_function"](*given.get("args", ()), **given.get("kwargs", {}))
    if "all_outputs" in given:  # The hybrid form returns its results through this list.
        given["all_outputs"] += [outputs] if isinstance(outputs, Tensor) else outputs
    return outputs


def frame_of(function: str) -> types.FrameType | None:
    """The running call of a function, by its full name."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    named = (f for f in frames if f"{f.f_globals.get('__name__')}.{f.f_code.co_name}" == function)
    return next(named, None)

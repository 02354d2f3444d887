"""Wraps functions of Paddle that would silently mistreat this package's layers.

docs/behaviour.md lists every use. Each wrapper leaves other layers' results as they were.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from . import modes


@functools.cache
def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, a function of a class or module calls `wrapper(the stock function, ...)`."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(stock, *arguments, **options)

    setattr(owner, name, wrapped)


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

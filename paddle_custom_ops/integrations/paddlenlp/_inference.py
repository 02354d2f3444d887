"""The base of the stand-ins that run a layer's stock code, with some of what it calls replaced.

That code finds its functions among its module's globals, which all models share, and among the
layer's attributes, which others inspect. So each call gets changed copies of both.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from paddle import nn

from ..._paddle import modes, ops, tracing

Function = Callable[..., Any]


class ForInference(nn.Layer):
    """Calls a subclass's `_infer`, or the stock `forward` in training and in static programs."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if tracing.is_active():
            return self._stock.forward(self, *arguments, **options)
        return _forward(self, arguments, options)


def forward_like(stock: Function) -> Function:
    """That `forward` with the stock signature, by which `recompute` orders its keywords."""
    forward: Any = with_globals(ForInference.forward, {})
    forward.__signature__ = inspect.signature(stock)
    return forward


@tracing.traced_inside  # After an export, dygraph goes on to run the converted `forward`.
@tracing.untraced
def _forward(layer: nn.Layer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    forward = layer._stock.forward
    if _is_learning(layer):
        return forward(layer, *arguments, **options)
    return layer._infer(forward, arguments, options)


def _is_learning(layer: nn.Layer) -> bool:
    """`recompute` first runs a layer without gradients, and must get the same result again."""
    if modes.is_grad_enabled():
        return ops.needs_gradient(layer.parameters())
    frame = sys._getframe() if layer.training else None
    while frame and not frame.f_code.co_name.startswith("recompute"):
        frame = frame.f_back
    return frame is not None


def with_globals(function: Any, changes: dict[str, Any]) -> Function:
    names = function.__globals__ | changes
    copy = types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def with_attributes(layer: nn.Layer, changes: dict[str, Any]) -> nn.Layer:
    """A shallow copy, which has the same parameters. An attribute hides a sublayer of its name."""
    if not changes:
        return layer
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), **changes)
    return copy

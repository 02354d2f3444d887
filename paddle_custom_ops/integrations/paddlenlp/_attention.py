"""Puts `pco.attention` into the stock attention layers.

A layer's `forward` finds its attention function among its module's globals, which all models share.
So the stand-in runs the stock code of `forward` with a changed copy of those globals. The
projections, the cache and the results stay the stock ones, and no other model is affected.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from paddle import Tensor, nn

from ..._paddle import modes, ops, tracing
from . import _rotary
from ._dense_masks import attend
from ._fingerprints import design_of

_Function = Callable[..., Any]

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_OWN_FUNCTION = "scaled_dot_product_attention"
_ROTATION = "apply_rotary_pos_emb"
# The arguments with which an attention function computes something else.
_UNSUPPORTED = ("attn_mask_startend_row_indices", "alibi", "reshard_layer")


class Attention(nn.Layer):
    """Stands in for any of the stock attention layers."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if tracing.is_active():
            return self._stock.forward(self, *arguments, **options)
        return _forward(self, arguments, options)


def forward_like(stock: _Function) -> _Function:
    """`Attention.forward` with the stock signature, by which `recompute` orders its keywords."""
    forward: Any = _with_globals(Attention.forward, {})
    forward.__signature__ = inspect.signature(stock)
    return forward


@tracing.traced_inside  # After an export, dygraph goes on to run the converted `forward`.
@tracing.untraced
def _forward(layer: nn.Layer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    forward = layer._stock.forward
    given = _by_name(forward, (layer, *arguments), options)
    # A hook would get the attention weights, which some layers always return.
    wants_weights = given.get("output_attentions") or layer._forward_post_hooks
    if wants_weights or _is_learning(layer):
        return forward(layer, *arguments, **options)

    names = forward.__globals__
    function = vars(layer).get("attn_func", names.get(_OWN_FUNCTION))
    design = design_of(function)
    changes: dict[str, Any] = {}
    if _INTERFACE in names:
        changes = {_INTERFACE: _Interface(names[_INTERFACE], layer)}
        if design == "interface caller":
            function = _with_globals(function, changes)
    elif design == "plain attention" and _is_plain(layer.config):
        function = partial(_plain, function, layer)
        changes = {_OWN_FUNCTION: function, "repeat_kv": lambda states, _: states}
        if design_of(names.get(_ROTATION)) == "rotation":
            rotary = layer._sub_layers.get("rotary_emb")  # There is none with ALiBi.
            changes[_ROTATION] = partial(_rotary.turn, names[_ROTATION], rotary)
    if "attn_func" in vars(layer):
        layer = _with_attribute(layer, "attn_func", function)
    return _with_globals(forward, changes)(layer, *arguments, **options)


def _is_learning(layer: nn.Layer) -> bool:
    """`recompute` first runs a layer without gradients, and must get the same result again."""
    if modes.is_grad_enabled():
        return ops.needs_gradient(layer.parameters())
    frame = sys._getframe() if layer.training else None
    while frame and not frame.f_code.co_name.startswith("recompute"):
        frame = frame.f_back
    return frame is not None


def _is_plain(config: Any) -> bool:
    """Whether the config leaves `scaled_dot_product_attention` to its matrix products."""
    settings = vars(config)
    return (
        not settings.get("use_flash_attention")
        and settings.get("_attn_implementation") != "sdpa"
        and settings.get("context_parallel_size", settings.get("context_parallel_degree", 1)) <= 1
    )


def _plain(stock: Any, layer: nn.Layer, *arguments: Any, **options: Any) -> Any:
    """For the `scaled_dot_product_attention` of a model's file. K and V have not been repeated."""
    q, config, k, v, mask, *rest = arguments
    given = _by_name(stock, arguments, options)
    drops = given.get("training") and config.attention_dropout
    if mask is not None and not (drops or given["sequence_parallel"] or _is_unsupported(given)):
        result = attend(layer, q, k, v, mask, scale=given.get("softmax_scale"))
        if result is not None:
            return result
    k, v = (stock.__globals__["repeat_kv"](x, q.shape[2] // x.shape[2]) for x in (k, v))
    return stock(q, config, k, v, mask, *rest, **options)


class _Interface:
    """paddleformers' table of attention functions, with ours ahead of those that it knows."""

    def __init__(self, stock: Any, layer: nn.Layer) -> None:
        self.stock, self.layer = stock, layer

    def __getitem__(self, name: str) -> Any:
        function = self.stock[name]
        kind, _, layout = (design_of(function) or "").partition(", ")
        if kind not in ("eager", "sdpa"):
            return function
        return partial(self._call, function, kind, layout == "heads first")

    def _call(
        self, stock: _Function, kind: str, heads_first: bool, *arguments: Any, **options: Any
    ) -> Any:
        result = self._attend(kind, heads_first, _by_name(stock, arguments, options))
        return stock(*arguments, **options) if result is None else (result, None)

    def _attend(self, kind: str, heads_first: bool, given: dict[str, Any]) -> Tensor | None:
        if given["dropout"] or given.get("is_causal") is not None or _is_unsupported(given):
            return None
        q, k, v, mask = (given[name] for name in ("query", "key", "value", "attention_mask"))
        call = partial(attend, self.layer, q, k, v, mask, heads_first=heads_first)
        if kind == "eager":
            return call(scale=given["scaling"], sinks=given.get("sink"))
        # The stock sdpa ignores `scaling`. Without a mask it is causal, but from the first key on.
        n_token, n_key = (x.shape[2 if heads_first else 1] for x in (q, k))
        causal = mask is None and n_token > 1 and getattr(given["module"], "is_causal", True)
        if given.get("sink") is not None or (causal and n_token != n_key):
            return None
        return call(causal=causal)


def _is_unsupported(given: dict[str, Any]) -> bool:
    return any(given.get(name) is not None for name in _UNSUPPORTED)


def _by_name(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, without the defaults. `inspect` would take far longer."""
    return dict(zip(function.__code__.co_varnames, arguments), **options)


def _with_globals(function: Any, changes: dict[str, Any]) -> _Function:
    names = function.__globals__ | changes
    copy = types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _with_attribute(layer: nn.Layer, name: str, value: Any) -> nn.Layer:
    """A shallow copy, which has the same parameters and sublayers."""
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), **{name: value})
    return copy

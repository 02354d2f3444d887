"""Puts `pco.attention` into the stock attention layers.

Most layers of paddleformers take their attention function from a table. The others, and
PaddleNLP's, call a `scaled_dot_product_attention` in their model's file. The cache and the form of
the results stay the stock ones.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from paddle import Tensor, nn

from . import _linears, _rotary
from ._dense_masks import attend
from ._fingerprints import design_of
from ._inference import ForInference, Function, with_attributes, with_globals

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_OWN_FUNCTION = "scaled_dot_product_attention"
_ROTATION = "apply_rotary_pos_emb"
# The arguments with which an attention function computes something else.
_UNSUPPORTED = ("attn_mask_startend_row_indices", "alibi", "reshard_layer")


class Attention(ForInference):
    """Stands in for any of the stock attention layers."""

    def _infer(self, forward: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        given = _by_name(forward, (self, *arguments), options)
        # A hook would get the attention weights, which some layers always return.
        if given.get("output_attentions") or self._forward_post_hooks:
            return forward(self, *arguments, **options)

        names = forward.__globals__
        function = vars(self).get("attn_func", names.get(_OWN_FUNCTION))
        design = design_of(function)
        changes: dict[str, Any] = {}
        if _INTERFACE in names:
            changes = {_INTERFACE: _Interface(names[_INTERFACE], self)}
            if design == "interface caller":
                function = with_globals(function, changes)
        elif design == "plain attention" and _is_plain(self.config):
            function = partial(_plain, function, self)
            changes = {_OWN_FUNCTION: function, "repeat_kv": lambda states, _: states}
            if design_of(names.get(_ROTATION)) == "rotation":
                rotary = self._sub_layers.get("rotary_emb")  # There is none with ALiBi.
                changes[_ROTATION] = partial(_rotary.turn, names[_ROTATION], rotary)
        attributes = _linears.stand_ins(self, given.get("hidden_states"))
        if "attn_func" in vars(self):
            attributes["attn_func"] = function
        layer = with_attributes(self, attributes)
        results = with_globals(forward, changes)(layer, *arguments, **options)
        if layer is not self and "attn_implementation" in vars(layer):  # Gemma 3 changes it.
            self.attn_implementation = layer.attn_implementation
        return results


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
        self, stock: Function, kind: str, heads_first: bool, *arguments: Any, **options: Any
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

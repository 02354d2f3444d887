"""Lets `generate` compute the logits of the last position only, since it reads no others."""

from __future__ import annotations

import functools
from typing import Any

from paddle import Tensor, nn

from ..._paddle import tracing


class LastLogits:
    """Runs `generate` on a view of the model, which differs only in its `lm_head`.

    So a call of the model itself gives all logits, even from a logits processor or another thread.
    """

    def generate(self: Any, *arguments: Any, **options: Any) -> Any:
        model = self
        if not (tracing.is_active() or _is_watched(self)):
            model = object.__new__(_view_class(self.__class__))
            object.__setattr__(model, "__dict__", vars(self))
        return super(LastLogits, model).generate(*arguments, **options)  # type: ignore[misc]


def _is_watched(model: nn.Layer) -> bool:
    """Whether a hook would get the logits or the view."""
    layers = model, model.lm_head
    return any(layer._forward_pre_hooks or layer._forward_post_hooks for layer in layers)


@functools.cache
def _view_class(cls: Any) -> Any:
    members = {"lm_head": property(_last_position_head), "__module__": cls.__module__}
    return type(cls.__name__, (cls,), members)


def _last_position_head(model: nn.Layer) -> Any:
    head = model._sub_layers["lm_head"]

    def call(hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        # Under sequence parallelism it has two axes, and the head gathers the tokens.
        if hidden_states.ndim == 3 and hidden_states.shape[1] > 1:
            hidden_states = hidden_states[:, -1:]
        return head(hidden_states, *arguments, **options)

    return call

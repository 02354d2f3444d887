"""Lets `generate` compute the logits of the last position only, since it reads no others."""

from __future__ import annotations

import functools
from typing import Any

from paddle import Tensor, nn

from ..._paddle import tracing
from ._fingerprints import design_of

_STOCK_PACKAGES = ("paddle", "paddlenlp", "paddleformers")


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
    """Whether a hook or the user's own code would get the logits."""
    if any(
        layer._forward_pre_hooks or layer._forward_post_hooks for layer in (model, model.lm_head)
    ):
        return True
    if design_of(model.forward) != "language model":
        return True
    readers = type(model).__call__, model.update_model_kwargs_for_generation
    modules = {getattr(reader, "__module__", "") for reader in readers} - {model.forward.__module__}
    return any(module.partition(".")[0] not in _STOCK_PACKAGES for module in modules)


@functools.cache
def _view_class(cls: Any) -> Any:
    members = {"lm_head": property(_LastPositionHead), "__module__": cls.__module__}
    return type(cls.__name__, (cls,), members)


class _LastPositionHead:
    """A model's head, which gets only the last position."""

    def __init__(self, model: nn.Layer) -> None:
        self._head = model._sub_layers["lm_head"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        # Under sequence parallelism it has two axes, and the head gathers the tokens.
        if hidden_states.ndim == 3 and hidden_states.shape[1] > 1:
            hidden_states = hidden_states[:, -1:]
        return self._head(hidden_states, *arguments, **options)

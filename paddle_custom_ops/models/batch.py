"""The sequences that are decoded together. Their whole state lies on the model's device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from .._paddle import memory
from ..penalties import apply_token_penalties_
from ..sampling import sample
from . import ops
from .context import Cached
from .decoder import Decoder
from .requests import NEUTRAL, PENALTIES, SAMPLING, Request

# The tokens of a prompt that are read at once. With more, each expert gets more rows, and the
# activations take more memory.
CHUNK_ON_CPU, CHUNK_ON_GPU = 1024, 4096


class Batch:
    """It has room for `n_step` new tokens after each prompt.

    Attributes:
        ids: `[batch, 1]`. Each sequence's last token, which is not yet in the cache.
    """

    def __init__(self, model: Decoder, requests: Sequence[Request], n_step: int) -> None:
        self._model, settings, self._place = model, model._settings, model._place()
        lengths = [len(request.prompt) for request in requests]
        history = np.full((len(requests), max(lengths) + n_step), -1, np.int64)
        for row, request in zip(history, requests):
            row[: len(request.prompt)] = request.prompt
        self.ids = self._tensor([[0]] * len(requests), "int64")
        self._history = self._tensor(history, "int64")
        self._lengths, self._prompt_lengths = [self._tensor(lengths, "int64") for _ in range(2)]
        self._frequencies = self._tensor(settings.rope.frequencies, "float32")

        options = {name: [r.options[name] for r in requests] for name in requests[0].options}
        options["seed"] = np.array(options["seed"], np.uint64).view(np.int64).tolist()
        self._penalizes = any(x != NEUTRAL[name] for name in PENALTIES for x in options[name])
        self._options = {
            name: self._tensor(values, "int64" if name in ("top_k", "seed") else "float32")
            for name, values in options.items()
        }
        shape = [*history.shape, settings.n_kv_head, settings.head_size]
        dtype, self._dtype = model._precision()
        self._caches = [
            (memory.empty(shape, dtype, self._place), memory.empty(shape, dtype, self._place))
            for _ in settings.windows
        ]

    def _tensor(self, values: Any, dtype: str) -> Tensor:
        return memory.from_array(np.asarray(values, dtype), self._place)

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Batch:
        other = copy.copy(self)
        for name in "ids", "_history", "_lengths", "_prompt_lengths":
            setattr(other, name, function(getattr(self, name)))
        other._options = {name: function(values) for name, values in self._options.items()}
        other._caches = [(function(k), function(v)) for k, v in self._caches]
        return other

    def rows(self, first: int, end: int) -> Batch:
        """Some of the sequences, in the same memory."""
        return self._mapped(lambda x: memory.rows(x, first, end))

    def move(self, source: int, target: int) -> None:
        """On a CPU, put one sequence in the place of another."""
        self._mapped(lambda x: memory.move_row(x, source, target))

    def read(self, prompt: list[int]) -> None:
        """For a batch of one: fill the cache from its prompt, and choose the first token."""
        chunk = CHUNK_ON_CPU if self._place.is_cpu_place() else CHUNK_ON_GPU
        for first in range(0, len(prompt), chunk):
            ids = prompt[first : first + chunk]
            length = self._tensor([first + len(ids)], "int64")
            hidden = self._hidden(self._tensor([ids], "int64"), length)
        self._choose(hidden)

    def step(self, has_own_layers: bool) -> None:
        """Choose each sequence's next token. With only this package's layers, it launches only
        their ops and never waits, so it can be recorded once and replayed."""
        before = ops.WEIGHTS_ARE_SETTLED.set(has_own_layers)
        try:
            self._choose(self._hidden(self.ids, self._lengths))
        finally:
            ops.WEIGHTS_ARE_SETTLED.reset(before)

    def _hidden(self, ids: Tensor, lengths: Tensor) -> Tensor:
        model = self._model
        context = Cached(model._settings, self._dtype, self._frequencies, self._caches, lengths)
        return model.model(ids, context)

    def _choose(self, hidden: Tensor) -> None:
        logits = self._model._logits(hidden.reshape([hidden.shape[0], -1]))
        if self._penalizes:
            penalties = {name: self._options[name] for name in PENALTIES}
            lengths = self._prompt_lengths
            apply_token_penalties_(
                logits, self._history, prompt_lengths=lengths, validate=False, **penalties
            )
        options = {name: self._options[name] for name in (*SAMPLING, "seed")}
        tokens = sample(logits, step=self._lengths, validate=False, **options)
        ops.advance_(self.ids, self._lengths, self._history, tokens, logits)

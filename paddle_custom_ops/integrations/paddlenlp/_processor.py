"""`apply_token_penalties` as a logits processor for `generate`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from paddle import Tensor

from ...penalties import Penalty, apply_token_penalties


@dataclasses.dataclass
class TokenPenaltyProcessor:
    """A logits processor. Its fields are the arguments of `apply_token_penalties`."""

    repetition: Penalty = 1.0
    frequency: Penalty = 0.0
    presence: Penalty = 0.0
    prompt_lengths: Tensor | None = None
    validate: bool = True

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        return apply_token_penalties(logits, input_ids, **vars(self))

    @contextlib.contextmanager
    def applied_to(self, model: Any) -> Iterator[None]:
        """Within this context, `model.generate` calls this processor after its own.

        It is needed because `generate` fails on any `logits_processors` argument.
        """
        if not hasattr(model, "get_logits_processor"):
            raise TypeError(f"applied_to: model must have generate, but is {type(model).__name__}")
        stock, was_own = model.get_logits_processor, "get_logits_processor" in vars(model)

        def with_this_one(*arguments: Any, **options: Any) -> Any:
            processors = stock(*arguments, **options)
            processors.append(self)
            return processors

        model.get_logits_processor = with_this_one
        try:
            yield
        finally:
            if was_own:
                model.get_logits_processor = stock
            else:
                del model.get_logits_processor

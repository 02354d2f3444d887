"""`apply_token_penalties` as a logits processor for `generate`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor

from ... import _checks
from ...penalties import Penalty, apply_token_penalties


@dataclasses.dataclass
class TokenPenaltyProcessor:
    """A logits processor. Its fields are the arguments of `apply_token_penalties`.

    A tensor has a value for each prompt. With beams or several return sequences, each of a prompt's
    sequences gets that value.
    """

    repetition: Penalty = 1.0
    frequency: Penalty = 0.0
    presence: Penalty = 0.0
    prompt_lengths: Tensor | None = None
    validate: bool = True

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        options = {name: for_each_row(value, logits) for name, value in vars(self).items()}
        return apply_token_penalties(logits, input_ids, **options)

    @contextlib.contextmanager
    def applied_to(self, model: Any, *, only_new_tokens: bool = False) -> Iterator[None]:
        """Within this context, `model.generate` calls this processor after its own.

        Padding in the prompts, as the attention mask marks it, is not penalized. The context is
        needed because `generate` fails on any `logits_processors` argument.

        Args:
            model: A model of PaddleNLP or paddleformers.
            only_new_tokens: Whether `frequency` and `presence` leave out the prompts, as serving
                APIs do. Each call of `generate` then supplies the `prompt_lengths`.
        """
        if not hasattr(model, "get_logits_processor"):
            raise TypeError(f"applied_to: model must have generate, but is {type(model).__name__}")
        only_new_tokens = _checks.flag("applied_to", "only_new_tokens", only_new_tokens)
        if only_new_tokens and self.prompt_lengths is not None:
            raise ValueError("applied_to: with only_new_tokens, prompt_lengths must be None")
        generation = _Generation(self, model, only_new_tokens)
        with (
            _wrapped(model, "get_logits_processor", generation.start),
            _wrapped(model, "prepare_inputs_for_generation", generation.prepare),
        ):
            yield


class _Generation:
    """Follows each call of `generate`, to learn its prompts' padding and length."""

    def __init__(self, processor: TokenPenaltyProcessor, model: Any, only_new_tokens: bool) -> None:
        self._processor, self._only_new_tokens = processor, only_new_tokens
        self._prompt_lengths: Tensor | None = None
        # An encoder's mask says nothing of the decoder's tokens.
        self._is_causal = not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self._awaits_prompt = False
        self._is_padding: Tensor | None = None

    def start(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._awaits_prompt, self._is_padding = self._is_causal, None
        self._prompt_lengths = None
        processors = stock(*arguments, **options)
        processors.append(self)
        return processors

    def prepare(
        self, stock: Callable[..., Any], input_ids: Tensor, *rest: Any, **options: Any
    ) -> Any:
        """In the first step it sees the prompts' mask, even one that `generate` made itself."""
        mask = options.get("attention_mask")
        if self._awaits_prompt and mask is not None and mask.shape[-1] == input_ids.shape[-1]:
            # The last token's row. Its largest value means "attend", in a mask of 1 and 0 as well
            # as in one that is added to the scores.
            row = mask.reshape([mask.shape[0], -1, mask.shape[-1]])[:, -1].astype("float32")
            self._is_padding = row < row.max(axis=1, keepdim=True)
        self._awaits_prompt = False
        return stock(input_ids, *rest, **options)

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        if self._is_padding is not None:
            n_row, length = self._is_padding.shape
            # Group beam search passes only some of each prompt's beams at a time.
            is_padding = self._is_padding[:: max(n_row // input_ids.shape[0], 1)]
            input_ids = input_ids.clone()
            prompts = input_ids[:, :length]
            input_ids[:, :length] = paddle.where(is_padding, paddle.full_like(prompts, -1), prompts)
        if not self._only_new_tokens:
            return self._processor(input_ids, logits)
        if self._prompt_lengths is None:  # In the first step, the prompts are all there is.
            self._prompt_lengths = paddle.full(input_ids.shape[:1], input_ids.shape[1], "int64")
        processor = copy.copy(self._processor)
        processor.prompt_lengths = self._prompt_lengths
        return processor(input_ids, logits)


def for_each_row(value: Any, logits: Tensor) -> Any:
    """`generate` repeats each prompt in consecutive rows. The op refuses any other mismatch."""
    if isinstance(value, Tensor) and isinstance(logits, Tensor) and value.ndim and logits.ndim:
        n_prompt, n_row = value.shape[0], logits.shape[0]
        if 0 < n_prompt < n_row and n_row % n_prompt == 0:
            return value.gather(paddle.arange(n_row) // (n_row // n_prompt))
    return value


@contextlib.contextmanager
def _wrapped(model: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within this context, a method of `model` calls `wrapper(the stock method, ...)`."""
    if not hasattr(model, name):
        yield
        return
    stock, was_own = getattr(model, name), name in vars(model)
    setattr(model, name, functools.wraps(stock)(functools.partial(wrapper, stock)))
    try:
        yield
    finally:
        if was_own:
            setattr(model, name, stock)
        else:
            delattr(model, name)

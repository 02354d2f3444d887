"""The sampling loop of `generate`, on `pco.sample`."""

from __future__ import annotations

import contextvars
import sys
import warnings
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ...sampling import sample
from . import _stock
from ._processor import for_each_row

# The options that the stock `generate` does not hand on to `sample`, during a call of it.
_EXTRA: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("options")
_EXTRA_NAMES = ("min_p", "seed")


class FusedSampling:
    """Stands in for `GenerationMixin.sample`, with its arguments and results."""

    def generate(
        self: Any, input_ids: Any = None, generation_config: Any = None, *rest: Any, **options: Any
    ) -> Any:
        config = self.generation_config if generation_config is None else generation_config
        extra = {name: options.pop(name, getattr(config, name, None)) for name in _EXTRA_NAMES}
        token = _EXTRA.set(extra)
        try:
            stock_generate = super().generate  # type: ignore[misc]
            return stock_generate(input_ids, generation_config, *rest, **options)
        finally:
            _EXTRA.reset(token)

    def sample(
        self: Any,
        input_ids: Tensor,
        logits_processors: Any,
        max_length: int | None,
        pad_token_id: int | None,
        eos_token_id: Any,
        top_k: int | None = None,
        top_p: float | None = None,
        temperature: float | None = None,
        min_tokens_to_keep: int = 1,
        stopping_criteria: Any = None,
        streamer: Any = None,
        fast_ptq_sampling: bool = False,
        trunc_input: bool = True,
        synced_gpus: bool = False,
        **state: Any,
    ) -> tuple[Tensor, Tensor]:
        extra = {name: state.pop(name, _EXTRA.get({}).get(name)) for name in _EXTRA_NAMES}
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, **extra}
        options = _options(given, input_ids)
        if synced_gpus or min_tokens_to_keep > 1 or _is_parallel(self):
            _check_stock_takes(options)
            top_k = top_k and max(top_k, 0)
            warnings.warn(
                "accelerate: this call uses the stock sampler, as any does with min_tokens_to_keep "
                "or with several processes",
                stacklevel=2,
            )
            first = input_ids, logits_processors, max_length, pad_token_id, eos_token_id
            second = top_k, top_p, temperature, min_tokens_to_keep, stopping_criteria, streamer
            stock_sample = super().sample  # type: ignore[misc]
            return stock_sample(
                *first, *second, fast_ptq_sampling, trunc_input, synced_gpus, **state
            )

        base = _stock.find_base(self, _stock.GENERATION)
        assert base is not None
        stock = sys.modules[base.__module__]
        should_stop = stopping_criteria or stock.StoppingCriteriaList()
        if max_length is not None:
            should_stop = stock.validate_stopping_criteria(should_stop, max_length)
        n_row, prompt_length = input_ids.shape
        is_running = paddle.ones([n_row, 1], "bool")
        scores = paddle.zeros([n_row, 1])
        state.setdefault("use_cache", True)

        while True:
            outputs, logits = _forward(self, input_ids, state)
            if logits_processors is not None:
                logits = logits_processors(input_ids, logits)
            if logits.dtype == paddle.float64:
                logits = logits.astype("float32")
            n_made = input_ids.shape[1] - prompt_length
            step = _step(given["seed"], n_made, n_row)
            tokens, logprobs = sample(logits, **options, step=step, return_logprobs=True)
            tokens, logprobs = tokens.unsqueeze(1), logprobs.unsqueeze(1).astype(scores.dtype)
            scores = self.update_scores_for_generation(scores, logprobs, n_made, is_running)
            if eos_token_id is not None:
                tokens = paddle.where(is_running, tokens, paddle.full_like(tokens, pad_token_id))
            input_ids = paddle.concat([input_ids, tokens], axis=1)
            if streamer is not None and self.config.tensor_parallel_rank == 0:
                streamer.put(tokens.cpu())
            if eos_token_id is not None:
                is_running = stock.get_unfinished_flag(input_ids, is_running, eos_token_id)
            if should_stop(input_ids, scores) or fast_ptq_sampling or not is_running.any():
                break
            state = self.update_model_kwargs_for_generation(
                outputs, state, is_encoder_decoder=self.is_encoder_decoder
            )

        if streamer is not None:
            streamer.end()
        return input_ids[:, prompt_length:] if trunc_input else input_ids, scores


def _options(given: dict[str, Any], input_ids: Tensor) -> dict[str, Any]:
    """For `sample`. A list, an array or a tensor has a value for each prompt."""
    options = {}
    for name, value in given.items():
        if isinstance(value, (list, tuple, np.ndarray)):
            value = paddle.to_tensor(value, place=input_ids.place)
        if isinstance(value, Tensor):
            is_integer = name in ("top_k", "seed")
            options[name] = for_each_row(
                value if is_integer else value.astype("float32"), input_ids
            )
        elif value is not None:
            options[name] = min(value, 1.0) if name == "top_p" else value
    return options


def _step(seed: Any, n_made: int, n_row: int) -> Any:
    """The sequences of one prompt share its seed, so each gets steps of its own."""
    if seed is None:
        return 0
    shape = seed.shape if isinstance(seed, Tensor) else np.shape(seed)
    n_sequence = n_row // max(shape[0], 1) if shape else 1
    if n_sequence <= 1:
        return n_made
    return paddle.to_tensor(n_made * n_sequence + np.arange(n_row) % n_sequence)


def _check_stock_takes(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if isinstance(value, Tensor) or name == "seed" or (name == "min_p" and value):
            raise ValueError(
                f"generate: with min_tokens_to_keep or several processes, the stock sampler runs. "
                f"It takes no min_p, no seed and no option by row, but {name} is one."
            )


def _forward(model: Any, input_ids: Tensor, state: dict[str, Any]) -> tuple[Any, Tensor]:
    """The model's outputs, and the logits of the next token."""
    inputs = model.prepare_inputs_for_generation(input_ids, **state)
    state.update(cache=None, past_key_values=None)  # So that the old cache is freed early.
    outputs = model(**inputs)
    logits = outputs[0] if isinstance(outputs, tuple) else getattr(outputs, "logits", outputs)
    return outputs, model.adjust_logits_during_generation(logits[:, -1])


def _is_parallel(model: Any) -> bool:
    names = "tensor_parallel_degree", "tensor_model_parallel_size"  # One for each package.
    is_split = any(getattr(model.config, name, 1) > 1 for name in names)
    return is_split or getattr(model, "pp_group", None) is not None

"""The sampling loop of `generate`, on `pco.sample`."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import paddle
from paddle import Tensor

from ...sampling import sample
from . import _stock


class FusedSampling:
    """Stands in for `GenerationMixin.sample`, with its arguments and results."""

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
        if synced_gpus or min_tokens_to_keep > 1 or _is_parallel(self):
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
        options: dict[str, Any] = {
            "temperature": 1.0 if temperature is None else temperature,
            "top_k": top_k or 0,
            "top_p": 1.0 if top_p is None else min(top_p, 1.0),
        }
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
            tokens, logprobs = sample(logits, **options, return_logprobs=True)
            tokens, logprobs = tokens.unsqueeze(1), logprobs.unsqueeze(1).astype(scores.dtype)
            n_made = input_ids.shape[1] - prompt_length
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

"""Checks what `generate` is asked for, and fills in the model's defaults."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .. import _checks
from .decoder import Decoder

SAMPLING = ("temperature", "top_k", "top_p", "min_p")
PENALTIES = ("repetition", "frequency", "presence")
# With these, an option does nothing.
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
NEUTRAL |= {"repetition": 1.0, "frequency": 0.0, "presence": 0.0}
_TRANSFORMERS_TOP_K = 50  # A config that samples and names no top_k was made with this one.
# Settings of generation_config.json that would change the tokens, unless they have these values.
_NOT_IMPLEMENTED = {
    **dict.fromkeys(["num_beams", "guidance_scale", "encoder_repetition_penalty", "min_length"], 1),
    **dict.fromkeys(["min_new_tokens", "no_repeat_ngram_size", "penalty_alpha", "token_healing"]),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "sequence_bias"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"]),
}
_NOT_IMPLEMENTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": 0}


def _share(op: str, name: str, value: float) -> float:
    if _checks.float32(op, name, value, 0) > 1:
        raise _checks.wrong_number(op, name, "from 0 to 1", value)
    return float(value)


_CHECKS: dict[str, Callable[..., Any]] = {
    "temperature": partial(_checks.float32, minimum=0),
    "top_k": partial(_checks.integer, minimum=-1),
    "top_p": _share,
    "min_p": _share,
    "seed": partial(_checks.integer, minimum=0, maximum=2**64 - 1),
    "repetition": partial(_checks.float32, minimum=_checks.FLOAT32_TINY),
    "frequency": partial(_checks.float32, minimum=-_checks.FLOAT32_MAX),
    "presence": partial(_checks.float32, minimum=-_checks.FLOAT32_MAX),
}


class Request(NamedTuple):
    """One prompt. `name` is for messages, and `options` has a number for each of `_CHECKS`."""

    name: str
    prompt: list[int]
    max_new_tokens: int
    options: dict[str, Any]
    end_tokens: set[int]


def read_requests(
    op: str,
    model: Decoder,
    prompts: Mapping[str, Any],
    max_new_tokens: Any,
    options: Mapping[str, Any],
) -> list[Request]:
    """`prompts` are by their names in messages."""
    for name in options.keys() - {*_CHECKS, "eos_token_id"}:
        raise TypeError(f"{op}: {name} is no option. They are {', '.join(_CHECKS)}, eos_token_id.")
    config = {key: value for key, value in model.generation_config.items() if value is not None}
    refused = _NOT_IMPLEMENTED | (_NOT_IMPLEMENTED_IN_SAMPLING if config.get("do_sample") else {})
    for name, harmless in refused.items():
        if config.get(name) and config[name] != harmless:
            raise ValueError(
                f"{op}: generation_config.json has {name}={config[name]!r}, which is not "
                "implemented. To do without it, delete it from model.generation_config."
            )
    ends, source = options.get("eos_token_id"), ""
    if ends is None:
        source = "the config's "
        ends = config.get("eos_token_id", model.config.get("eos_token_id"))
    ends = [] if ends is None else _as_list(ends) if _is_list(ends) else [ends]
    end_tokens = {_checks.integer(op, f"{source}eos_token_id", end, 0) for end in ends}

    counts = _for_each(op, "max_new_tokens", max_new_tokens, len(prompts))
    given = {name: _for_each(op, name, options.get(name), len(prompts)) for name in _CHECKS}
    requests = []
    for i, (name, prompt) in enumerate(prompts.items()):
        count = _checks.integer(op, "max_new_tokens", counts[i], 0)
        own = {option: values[i] for option, values in given.items() if values[i] is not None}
        ids = _read_prompt(op, name, prompt, count, model)
        requests.append(Request(name, ids, count, _with_defaults(op, own, config), end_tokens))
    return requests


def _is_list(value: object) -> bool:
    if isinstance(value, (np.ndarray, Tensor)):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _as_list(values: Any) -> list[Any]:
    return values.tolist() if isinstance(values, (np.ndarray, Tensor)) else list(values)


def read_list(op: str, name: str, values: Any, expected: str) -> list[Any]:
    """It may be an array or a tensor too."""
    if not _is_list(values):
        raise _checks.wrong_type(op, name, expected, values)
    return _as_list(values)


def _for_each(op: str, name: str, value: Any, count: int) -> list[Any]:
    values = _as_list(value) if _is_list(value) else [value] * count
    if len(values) != count:
        raise ValueError(
            f"{op}: {name} must be one number, or one for each of {count} prompts, "
            f"but has {len(values)}"
        )
    return values


def _read_prompt(op: str, name: str, prompt: Any, max_new_tokens: int, model: Decoder) -> list[int]:
    ids, settings = read_list(op, name, prompt, "a list of token ids"), model._settings
    if not ids:
        raise ValueError(f"{op}: {name} must have at least one token, but is empty")
    if len(ids) + max_new_tokens > settings.rope.max_tokens:
        raise ValueError(
            f"{op}: {name} has {len(ids)} tokens and max_new_tokens is {max_new_tokens}, "
            f"but the model's context holds only {settings.rope.max_tokens}"
        )
    each = f"each id in {name}"
    return [_checks.integer(op, each, token, 0, settings.n_word - 1) for token in ids]


def _with_defaults(op: str, own: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    options = NEUTRAL | {"repetition": config.get("repetition_penalty", 1.0)}
    if config.get("do_sample"):
        options["top_k"] = _TRANSFORMERS_TOP_K
        options |= {name: config[name] for name in SAMPLING if name in config}
    elif own.keys().isdisjoint(SAMPLING):
        options["temperature"] = 0.0
    for name, value in {**options, **own}.items():
        source = "" if name in own else "generation_config.json's "
        options[name] = _CHECKS[name](op, source + name, value)
    if "seed" not in options:
        options["seed"] = paddle.randint(0, 2**31 - 1).item() if options["temperature"] else 0
    return options

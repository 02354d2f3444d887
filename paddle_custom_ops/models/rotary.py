"""The frequencies of RoPE, and the ways of stretching them over a longer context."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from .architectures import Config

_OP = "load"
_KINDS = ("default", "linear", "llama3", "yarn")


class Rope(NamedTuple):
    """`frequencies` and `scale` are as in `pco.rope`."""

    frequencies: tuple[float, ...]
    scale: float
    max_tokens: int


def read_rope(config: Config, head_size: int, max_tokens: int) -> Rope:
    """Each kind slows a frequency by `factor`, by nothing, or by a blend of the two."""
    given = {k: v for k, v in dict(config["rope_parameters"]).items() if v is not None}
    # transformers 4 keeps some of these beside the dictionary, and 5 within it.
    own = {"original_max_position_embeddings": max_tokens, **config, **given}

    def number(key: str, default: float | None = None) -> float:
        value = own[key] if default is None else own.get(key, default)
        return _checks.float32(_OP, f"config.json's {key}", value, _checks.FLOAT32_TINY)

    kind = given.get("rope_type", given.get("type", "default"))
    _checks.one_of(_OP, "config.json's rope_type", kind, _KINDS)
    if own.get("partial_rotary_factor") not in (None, 1):
        raise ValueError(f"{_OP}: config.json's partial_rotary_factor is implemented only for 1")
    if any(isinstance(value, dict) for value in given.values()):
        raise ValueError(f"{_OP}: config.json's rope_parameters must be the same for all layers")

    theta, original = number("rope_theta"), number("original_max_position_embeddings")
    pairs = np.arange(head_size // 2)
    frequencies = theta ** (-2 * pairs / head_size)
    factor, scale, slowed = 1.0, 1.0, np.ones(len(pairs))
    if kind == "linear":
        factor = number("factor")
    elif kind == "llama3":
        factor, turns = number("factor"), original * frequencies / math.tau
        slowed = 1 - _ramp(turns, number("low_freq_factor"), number("high_freq_factor"))
    elif kind == "yarn":
        factor = number("factor", max_tokens / original)
        # The pairs that make these numbers of turns over the original context.
        first, last = (
            head_size / 2 * math.log(original / (math.tau * turns), theta)
            for turns in (number("beta_fast", 32), number("beta_slow", 1))
        )
        if own.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        slowed = _ramp(pairs, max(first, 0), min(last, head_size - 1))
        growth = 0.1 * math.log(max(factor, 1))
        scale = 1 + growth
        if own.get("mscale") and own.get("mscale_all_dim"):
            scale = (1 + growth * number("mscale")) / (1 + growth * number("mscale_all_dim"))
        scale = number("attention_factor", scale)
        # Qwen's instructions add YaRN to a config without raising its max_position_embeddings.
        max_tokens = max(max_tokens, int(original * factor))
    frequencies *= 1 - slowed + slowed / factor
    return Rope(tuple(frequencies.tolist()), scale, max_tokens)


def _ramp(x: NDArray[np.generic], start: float, end: float) -> NDArray[np.float64]:
    """0 up to `start`, and 1 from `end` on."""
    return np.clip((x.astype(float) - start) / (end - start or 1e-3), 0, 1)

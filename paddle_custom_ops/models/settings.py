"""Reads a model's settings from its config, as transformers 4 or 5 wrote it."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import _checks
from ..moe.routing import MAX_CHOICES, MAX_GATE_EXPERTS
from . import rotary
from .architectures import ARCHITECTURES, Architecture, Config

_OP = "load"
_DEFAULTS = {
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
# What an architecture gets that does not list them in its `options`.
_WITHOUT_OPTIONS = {
    "use_sliding_window": True,
    "norm_topk_prob": True,
    "moe_num_shared_experts": 0,
    "attention_multiplier": None,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}
_FIXED = {"hidden_act": "silu", "is_causal": True, "per_layer_config": {}}
_MAX_LAYERS, _MAX_HEAD_SIZE, _MAX_HIDDEN, _MAX_SIZE = 1024, 256, 16384, 2**28


class Mixture(NamedTuple):
    """The experts of a sparse layer."""

    n_expert: int
    k: int
    width: int
    normalizes: bool
    shared_width: int  # Of the MLP that sees every token, or 0.


class Settings(NamedTuple):
    """All that the decoder needs to know.

    Attributes:
        windows: For each layer, the tokens that it sees, or None for all.
        mixtures: For each layer, its experts, or None for an MLP of `mlp_width`.
        biased: The names of the layers that have a bias.
    """

    architecture: Architecture
    n_word: int
    hidden: int
    n_head: int
    n_kv_head: int
    head_size: int
    mlp_width: int
    windows: list[int | None]
    mixtures: list[Mixture | None]
    biased: set[str]
    is_tied: bool
    epsilon: float
    rope: rotary.Rope
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float


def read_settings(given: Config) -> Settings:
    """Raises ValueError, with its name, for a setting that is wrong or not implemented."""
    try:
        _checks.one_of(_OP, "config.json's model_type", given["model_type"], tuple(ARCHITECTURES))
        architecture = ARCHITECTURES[given["model_type"]]
        return _settings(architecture, _completed(architecture, given))
    except KeyError as error:
        raise ValueError(f"{_OP}: config.json lacks {error}") from None
    except (TypeError, ArithmeticError) as error:
        raise ValueError(f"{_OP}: config.json is malformed ({error})") from None


def _completed(architecture: Architecture, given: Config) -> Config:
    """With the defaults, and with each setting under its usual name."""
    config = {**_WITHOUT_OPTIONS, **_DEFAULTS, **architecture.defaults, **given}
    config |= {k: v for k, v in _WITHOUT_OPTIONS.items() if k not in architecture.options}
    config["rope_parameters"] = (
        given.get("rope_scaling")
        or given.get("rope_parameters")
        or architecture.defaults.get("rope_parameters", {})
    )
    for name, keys in architecture.keys.items():
        if found := [given[key] for key in keys if key in given]:
            config[name] = found[0]
    for name, value in {**_FIXED, **architecture.fixed}.items():
        if config.get(name) not in (None, value):
            raise ValueError(
                f"{_OP}: config.json has {name}={config[name]!r}, but only {value!r} is implemented"
            )
    return config


def _settings(architecture: Architecture, config: Config) -> Settings:
    def size(key: str, most: int = _MAX_SIZE, default: int | None = None, least: int = 1) -> int:
        value = default if default and config.get(key) is None else config[key]
        return _checks.integer(_OP, f"config.json's {key}", value, least, most)

    def factor(key: str, least: float = _checks.FLOAT32_TINY) -> float:
        return _checks.float32(_OP, f"config.json's {key}", config[key], least)

    def mixture() -> Mixture:
        n_expert, width = size("num_experts", MAX_GATE_EXPERTS), size("moe_intermediate_size")
        k = size("num_experts_per_tok", min(n_expert, MAX_CHOICES))
        shared_width = width * size("moe_num_shared_experts", least=0)
        return Mixture(n_expert, k, width, bool(config["norm_topk_prob"]), shared_width)

    hidden, n_head = size("hidden_size", _MAX_HIDDEN), size("num_attention_heads")
    n_kv_head = size("num_key_value_heads", default=n_head)
    if n_head % n_kv_head:
        raise ValueError(
            f"{_OP}: config.json's num_key_value_heads must divide its {n_head} heads, "
            f"but is {n_kv_head}"
        )
    head_size = size("head_dim", _MAX_HEAD_SIZE, default=hidden // n_head)
    layers = range(size("num_hidden_layers", _MAX_LAYERS))
    has_window = config["use_sliding_window"] and config.get("sliding_window") is not None
    window = size("sliding_window") if has_window else None
    windows = _windows(architecture, config, layers, window)
    mixtures = [mixture() if architecture.is_sparse(config, i) else None for i in layers]
    has_scale = config["attention_multiplier"] is not None
    biases = architecture.biases.items()
    return Settings(
        architecture,
        n_word=size("vocab_size"),
        hidden=hidden,
        n_head=n_head,
        n_kv_head=n_kv_head,
        head_size=head_size,
        mlp_width=0 if all(mixtures) else size("intermediate_size"),
        windows=windows,
        mixtures=mixtures,
        biased={name for flag, names in biases if config.get(flag) for name in names},
        is_tied=bool(config["tie_word_embeddings"]),
        epsilon=factor("rms_norm_eps", 0),
        rope=rotary.read_rope(config, head_size, size("max_position_embeddings", 2**30)),
        attention_scale=factor("attention_multiplier") if has_scale else head_size**-0.5,
        embedding_scale=factor("embedding_multiplier"),
        residual_scale=factor("residual_multiplier"),
        logit_scale=1 / factor("logits_scaling"),
    )


def _windows(
    architecture: Architecture, config: Config, layers: range, window: int | None
) -> list[int | None]:
    """A list of `layer_types` must agree with them, also where transformers would ignore it."""
    kinds: Any = config.get("layer_types")
    if not kinds or len(kinds) == len(layers):
        windows = [window if architecture.slides(config, i) else None for i in layers]
        if not kinds or kinds == ["sliding_attention" if w else "full_attention" for w in windows]:
            return windows
    raise ValueError(
        f"{_OP}: config.json has layer_types={kinds!r}, which is not implemented for "
        f"{len(layers)} layers of {config['model_type']} with a sliding window of {window}"
    )

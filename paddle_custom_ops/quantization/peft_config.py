"""Reads and writes PEFT's adapter_config.json."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from . import _files
from .adapters import Options

FILE = "adapter_config.json"

# Any other setting must be empty, since it may change what the adapter computes.
# fmt: off
_READ = {"peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern",
         "alpha_pattern", "bias", "init_lora_weights", "target_parameters"}
# These describe the model, choose the layers, or serve only an initialization.
_HARMLESS = {"task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision",
             "inference_mode", "target_modules", "exclude_modules", "layers_to_transform",
             "layers_pattern", "fan_in_fan_out", "megatron_core", "qalora_group_size",
             "eva_config", "runtime_config", "ensure_weight_tying"}
# fmt: on
# The others, such as PiSSA and LoftQ, also change the model's own weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FIRST_WITH_RIGHT_AXES = (0, 19, 1)


class Config:
    """Raises ValueError for a setting that changes the output, and that is not implemented."""

    def __init__(self, op: str, folder: Path) -> None:
        self._op, self._path = op, folder / FILE
        self._given = given = _files.read_json(op, self._path)
        fixed = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
        for key, value in given.items():
            if value not in fixed[key] if key in fixed else value and key not in _READ | _HARMLESS:
                raise ValueError(f"{op}: {self._path} has {key}={value!r}, which is not supported")

    def options(self, target: str) -> Options:
        """For a module or a parameter, by its name in transformers."""
        try:
            rank = self._for(target, "rank_pattern", self._given.get("r", 8))
            alpha = self._for(target, "alpha_pattern", self._given.get("lora_alpha", 8))
            if self._given.get("use_rslora"):
                alpha *= math.sqrt(rank)
            return Options.checked(self._op, rank, alpha, self._given.get("lora_dropout") or 0)
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise ValueError(f"{self._op}: {self._path} is malformed ({error})") from None

    def _for(self, target: str, key: str, default: Any) -> Any:
        patterns = self._given.get(key) or {}
        matches = (
            v for pattern, v in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", target)
        )
        return next(matches, default)

    def targets_parameter(self, name: str) -> bool:
        return _is_among(name, self._given.get("target_parameters") or ())

    def swaps_axes(self, of_gpt_oss: bool) -> bool:
        """Whether its release of PEFT took the experts' inputs for their outputs."""
        numbers = re.findall(r"\d+", str(self._given.get("peft_version", "0.17")))
        version = tuple(map(int, numbers[:3]))
        return version == (0, 19, 0) if of_gpt_oss else version < _FIRST_WITH_RIGHT_AXES


def _is_among(name: str, endings: Iterable[object]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def describe(
    modules: Mapping[str, Options], parameters: Mapping[str, Options], others: Iterable[str]
) -> dict[str, Any]:
    """The file's contents. `others` are the model's layers and weights that have no adapter."""
    every, others = {**modules, **parameters}, list(others)
    usual = collections.Counter(every.values()).most_common(1)[0][0]

    def shortest(names: Iterable[str], n_part: int) -> list[str]:
        """Their last parts, unless those would take in other layers too."""
        endings = {".".join(name.split(".")[-n_part:]) for name in names}
        return sorted(names if any(_is_among(other, endings) for other in others) else endings)

    def exceptions(field: str) -> dict[str, float]:
        values = {re.escape(name): getattr(own, field) for name, own in every.items()}
        return {name: value for name, value in values.items() if value != getattr(usual, field)}

    return {
        "peft_type": "LORA",
        "peft_version": ".".join(map(str, _FIRST_WITH_RIGHT_AXES)),
        "r": usual.rank,
        "lora_alpha": usual.alpha,
        "lora_dropout": 0.0 if parameters else usual.dropout,  # PEFT has none for parameters.
        "target_modules": shortest(modules, 1),
        "target_parameters": shortest(parameters, 2) or None,
        "rank_pattern": exceptions("rank"),
        "alpha_pattern": exceptions("alpha"),
    }

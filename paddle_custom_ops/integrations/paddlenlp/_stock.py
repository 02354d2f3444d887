"""Which stock blocks are known, and what keeps one from being switched.

Classes are known by name, so that neither package is imported.
"""

from __future__ import annotations

import sys
from collections.abc import Collection

from paddle import nn

from ...moe.routing import MAX_CHOICES
from . import _blocks
from ._gate import policy_obstacle

# Blocks keep their names from release to release while their arithmetic changes.
VERSIONS = {"paddlenlp": "3.0.0b4", "paddleformers": "0.4.1"}

_NLP, _FORMERS = "paddlenlp.transformers", "paddleformers.transformers"
STAND_INS: dict[str, type] = {
    f"{_NLP}.moe_layer.MoELayer": _blocks.DenseMaskLayer,
    f"{_NLP}.mixtral.modeling.MixtralSparseMoeBlock": _blocks.MixtralBlock,
    f"{_FORMERS}.moe_layer.MoELayer": _blocks.SortingLayer,
    f"{_FORMERS}.qwen2_moe.modeling.Qwen2MoeSparseMoeBlock": _blocks.Qwen2Block,
    f"{_FORMERS}.qwen3_moe.modeling.Qwen3MoeSparseMoeBlock": _blocks.Qwen3Block,
    f"{_FORMERS}.deepseek_v2.modeling.DeepseekV2MoE": _blocks.RouterBlock,
    f"{_FORMERS}.glm4_moe.modeling.Glm4MoeMoE": _blocks.RouterBlock,
}
PRETRAINED = {f"{package}.model_utils.PretrainedModel" for package in (_NLP, _FORMERS)}
GENERATION = {f"{package}.generation.utils.GenerationMixin" for package in VERSIONS}
GATE = f"{_NLP}.moe_gate.PretrainedMoEGate"

# Subclasses whose own `forward` works with the stand-in behind it.
_TRUSTED = {
    *STAND_INS,
    *GENERATION,
    GATE,
    f"{_NLP}.qwen2_moe.modeling.Qwen2MoeSparseMoEBlock",
    f"{_NLP}.qwen2_moe.modeling.Qwen2MoeGate",
    f"{_NLP}.deepseek_v2.modeling.DeepseekV2MoE",
    f"{_NLP}.deepseek_v2.modeling.MoEGate",
}


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def find_base(layer: nn.Layer, names: Collection[str]) -> type | None:
    return next((cls for cls in type(layer).__mro__ if full_name(cls) in names), None)


def version_obstacle(cls: type) -> str | None:
    package = cls.__module__.partition(".")[0]
    version = sys.modules[package].__version__
    if version.partition(".post")[0] != VERSIONS[package]:
        return f"{package} is at {version}, and only {VERSIONS[package]} is supported"
    return None


def obstacle(block: nn.Layer) -> str | None:
    """Why the block must stay as it is, or None."""
    base = find_base(block, STAND_INS)
    if base is None:
        return "it is not one of the supported blocks"
    if reason := version_obstacle(base):
        return reason
    if method := _changed(block, ("forward", "expert_forward", "moe")):
        return f"its {method} is not the stock one"
    if any(expert is None for expert in block.experts):
        return "its experts are spread over several processes"
    stand_in = STAND_INS[full_name(base)]
    if _splits_sequence(block, stand_in):
        return "it uses sequence parallelism"
    k = getattr(block.gate, "top_k", None) or getattr(block, "top_k", 0)
    if k > MAX_CHOICES:
        return f"it picks {k} experts for a token, and at most {MAX_CHOICES} are supported"
    return _gate_obstacle(block.gate) if stand_in is _blocks.DenseMaskLayer else None


def sampling_obstacle(model: nn.Layer, base: type) -> str | None:
    """Why the model must keep its sampler, or None."""
    if _changed(model, ["sample"]):
        return "its sample is not the stock one"
    return version_obstacle(base)


def _gate_obstacle(gate: nn.Layer) -> str | None:
    if find_base(gate, [GATE]) is None:
        return "its gate is not a PretrainedMoEGate"
    if method := _changed(gate, ("forward", "topkgating", "_priority")):
        return f"its gate's {method} is not the stock one"
    return policy_obstacle(gate)


def _splits_sequence(block: nn.Layer, stand_in: type) -> bool:
    # Behind a RouterBlock, the stock `forward` still gathers and scatters the sequence.
    if getattr(block, "sequence_parallel", False) and stand_in is not _blocks.RouterBlock:
        return True
    return any("SequenceParallel" in type(part).__name__ for part in block.experts.sublayers())


def _changed(layer: nn.Layer, methods: Collection[str]) -> str | None:
    """The first of these methods that the instance, or a class that is not trusted, defines."""
    for method in methods:
        owner = next((cls for cls in type(layer).__mro__ if method in vars(cls)), None)
        if method in vars(layer) or (owner and full_name(owner) not in _TRUSTED):
            return method
    return None

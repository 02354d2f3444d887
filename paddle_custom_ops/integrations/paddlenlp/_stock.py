"""Which stand-in fits a stock layer, and what keeps it from being switched.

Layers are known by their structure and their methods' fingerprints, so neither package is imported.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Collection
from typing import NamedTuple

from paddle import nn

from ...moe.routing import MAX_CHOICES
from . import _attention, _blocks, _dense_masks, _ernie, _export, _gate, _norms, _stacked
from ._fingerprints import design_of
from ._last_logits import LastLogits
from ._linears import Mlp

MIN_VERSIONS = {"paddlenlp": "3.0.0b4", "paddleformers": "0.4.1"}

PRETRAINED = {f"{package}.transformers.model_utils.PretrainedModel" for package in MIN_VERSIONS}
GENERATION = {f"{package}.generation.utils.GenerationMixin" for package in MIN_VERSIONS}


class Design(NamedTuple):
    stand_in: type
    # The stock methods that no longer run. The stand-in defines the first.
    methods: tuple[str, ...] = ("forward",)


# By their names in `_fingerprints.DESIGNS`.
_BLOCKS = {
    "dense mask": Design(_blocks.DenseMaskLayer, ("forward", "expert_forward")),
    "sorting": Design(_blocks.SortingLayer),
    "mixtral": Design(_blocks.MixtralBlock),
    "qwen2": Design(_blocks.Qwen2Block),
    "qwen3": Design(_blocks.Qwen3Block),
    "router": Design(_blocks.RouterBlock, ("moe",)),
    "router that runs idle experts": Design(_blocks.RouterBlockWithIdleExperts, ("moe",)),
    "ernie": Design(_ernie.ErnieBlock, _ernie.BYPASSED),
}
_STACKS = {"stacked": Design(_stacked.StackedExperts), "gpt-oss": Design(_stacked.GptOssExperts)}
# The gates that are switched along with a block, by the block's stand-in.
_GROUP_ROUTER = {"group router": Design(_export.GroupRouter, ("get_topk_indices",))}
_GATES: dict[type, dict[str, Design]] = {
    _blocks.DenseMaskLayer: {
        "dense gate": Design(_gate.SparseGate, ("topkgating", "_priority", "forward"))
    },
    _ernie.ErnieBlock: {"ernie gate": Design(_ernie.ErnieGate, ("_cal_aux_loss",))},
    _blocks.RouterBlock: _GROUP_ROUTER,
    _blocks.RouterBlockWithIdleExperts: _GROUP_ROUTER,
}
_PARTS = {
    "attention": Design(_attention.Attention),
    "gated mlp": Design(Mlp),
    "llama mlp": Design(Mlp),
    "norm": Design(_norms.RmsNorm),
    "gemma norm": Design(_norms.GemmaNorm, ("forward", "_norm")),
    "mask": Design(_dense_masks.StepMask, ("_prepare_decoder_attention_mask",)),
}
# What `generate` runs. The stock methods read only the last position's logits.
_SEARCHES = ("generate", "greedy_search", "sample", "beam_search", "group_beam_search")


class Switch(NamedTuple):
    """`stand_in` goes just ahead of `base`, among the classes of `layer`."""

    layer: nn.Layer
    base: type
    stand_in: type


class Unsupported(Exception):
    """Its message says why a layer must stay as it is."""


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def find_base(layer: nn.Layer, names: Collection[str]) -> type | None:
    return next((cls for cls in type(layer).__mro__ if full_name(cls) in names), None)


def version_obstacle(cls: type) -> str | None:
    package = cls.__module__.partition(".")[0]
    if package not in MIN_VERSIONS:  # A user's copy of a model's file.
        return None
    version, minimum = sys.modules[package].__version__, MIN_VERSIONS[package]
    if _release(version) < _release(minimum):
        return f"{package} is at {version}, but must be at {minimum} or later"
    return None


def _release(version: str) -> list[int]:
    """Betas count as their release: the fingerprints tell them apart where it matters."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def switches_for_block(block: nn.Layer) -> list[Switch]:
    if not isinstance(block.experts, nn.LayerList):
        return _switches_for_stacks(block)
    own, *others = _recognize_with_gate(block)
    if any(expert is None for expert in block.experts):
        raise Unsupported("its experts are spread over several processes")
    if _splits_sequence(block, own.stand_in):
        raise Unsupported("it uses sequence parallelism")
    _refuse(_too_many_choices(block))
    if own.stand_in is _ernie.ErnieBlock:
        _refuse(_ernie.obstacle(block))
    if own.stand_in is _blocks.DenseMaskLayer:
        _refuse(_gate.policy_obstacle(block.gate))
    return [own, *others]


def _switches_for_stacks(block: nn.Layer) -> list[Switch]:
    """Only the experts need a stand-in, so the block may be any. A known one can be exported."""
    switches = [_recognize(block.experts, _STACKS, "its experts'")]
    _refuse(_stacked.obstacle(block.experts), _too_many_choices(block))
    with contextlib.suppress(Unsupported):
        own, *others = _recognize_with_gate(block)
        switches += [own._replace(stand_in=_export.Exportable), *others]
    return switches


def _recognize_with_gate(block: nn.Layer) -> list[Switch]:
    own = _recognize(block, _BLOCKS, "its")
    gates = _GATES.get(own.stand_in)
    return [own, _recognize(block.gate, gates, "its gate's")] if gates else [own]


def switch_for_sampler(model: nn.Layer, stand_in: type) -> Switch:
    return _recognize(model, {"sampler": Design(stand_in, ("sample",))}, "its")


def switch_for_part(layer: nn.Layer) -> Switch | None:
    """For attention, a norm, an MLP, a decoder or a language model. None for any other layer."""
    with contextlib.suppress(Unsupported):
        if design_of(type(layer).forward) != "language model":
            return _recognize(layer, _PARTS, "its")
        base = find_base(layer, GENERATION)
        if base and all(_is_stock_search(layer, name) for name in _SEARCHES):
            _refuse(version_obstacle(base))
            return Switch(layer, base, LastLogits)
    return None


def _is_stock_search(model: nn.Layer, name: str) -> bool:
    methods = (vars(cls).get(name) for cls in type(model).__mro__ if not _is_stand_in(cls))
    method = vars(model).get(name) or next(filter(None, methods))
    return design_of(method) in ("search", "sampler")


def _is_stand_in(cls: type) -> bool:
    return cls.__module__.startswith(f"{__package__}.")


def _recognize(layer: nn.Layer, designs: dict[str, Design], whose: str) -> Switch:
    for cls in type(layer).__mro__:
        for name, (stand_in, methods) in designs.items():
            if design_of(vars(cls).get(methods[0])) == name:
                _refuse(version_obstacle(cls))
                _require_stock(layer, methods, name, whose)
                return Switch(layer, cls, stand_in)
    raise Unsupported(f"{whose} code is of no supported design, or this release has changed it")


def _require_stock(layer: nn.Layer, methods: Collection[str], design: str, whose: str) -> None:
    """A subclass may override a method only if it is known to work with the stand-in behind it."""
    for method in methods:
        if method in vars(layer) or design_of(getattr(layer, method, None)) not in (
            design,
            "caller",
        ):
            raise Unsupported(f"{whose} {method} is not the stock one")


def _refuse(*reasons: str | None) -> None:
    if reason := next(filter(None, reasons), None):
        raise Unsupported(reason)


def _too_many_choices(block: nn.Layer) -> str | None:
    owners = [block, *map(block._sub_layers.get, ("gate", "router"))]
    k = max(getattr(owner, "top_k", None) or 0 for owner in owners)
    if k > MAX_CHOICES:
        return f"it picks {k} experts for a token, and at most {MAX_CHOICES} are supported"
    return None


def _splits_sequence(block: nn.Layer, stand_in: type) -> bool:
    # Behind a RouterBlock, the stock `forward` still gathers and scatters the sequence.
    if getattr(block, "sequence_parallel", False) and not issubclass(stand_in, _blocks.RouterBlock):
        return True
    return any("SequenceParallel" in type(part).__name__ for part in block.experts.sublayers())

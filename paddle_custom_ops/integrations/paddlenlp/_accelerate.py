"""Finds the layers of a model that have stand-ins, and changes their classes in place."""

from __future__ import annotations

import functools
import warnings
from typing import Any, TypeVar, cast

from paddle import nn

from ... import _checks
from ..._paddle import tracing
from ...moe.gated import GatedExperts
from . import _stock
from ._blocks import DenseMaskLayer
from ._dense_masks import StepMask
from ._inference import ForInference, forward_like
from ._last_logits import LastLogits
from ._norms import GemmaNorm, RmsNorm
from ._sampling import FusedSampling

_Model = TypeVar("_Model", bound=nn.Layer)

_OF_MODELS = (FusedSampling, LastLogits, StepMask)
_PARTS = (ForInference, RmsNorm, GemmaNorm, LastLogits, StepMask)

_FLEET = (
    "the model has layers of PaddleFleet, which are left alone. In paddleformers 1.2, classes such "
    "as Qwen3MoeForCausalLM build those. Use the one whose name ends in Deprecated, or 0.4.1."
)


def accelerate(model: _Model, sampling: bool = False) -> _Model:
    """Switch a PaddleNLP or paddleformers model to this package's ops, in place.

    It switches the MoE blocks, the RMS norms, and attention where no gradient is wanted. `generate`
    then computes only the last position's logits.

    Parameters, outputs, dropped tokens and auxiliary losses stay the same. A layer whose code is
    unknown is left alone, and for a block a warning says why. A second call changes nothing.

    Args:
        model: A model or a single block. Any layer with a sublayer `experts` counts as a block.
        sampling: Whether `generate` also samples with `pco.sample`. A seed then gives other tokens
            than before.

    Returns:
        `model`.

    Raises:
        ValueError: The model has no MoE block and no other layer to switch, or its blocks are all
            PaddleFleet's. With `sampling`, only if it has no `generate`.
    """
    if not isinstance(model, nn.Layer):
        raise _checks.wrong_type("accelerate", "model", "an nn.Layer", model)
    if _checks.flag("accelerate", "sampling", sampling):
        _switch_sampler(model)
    blocks = {
        name: layer
        for name, layer in model.named_sublayers(include_self=True)
        if isinstance(getattr(layer, "experts", None), nn.Layer)
    }
    if any(map(_is_of_fleet, model.sublayers(include_self=True))):
        blocks = {name: block for name, block in blocks.items() if not _is_of_fleet(block)}
        if not blocks and not sampling:
            raise ValueError(f"accelerate: {_FLEET}")
        warnings.warn(f"accelerate: {_FLEET}", stacklevel=2)
    has_parts = _switch_parts(model, list(blocks.values()))
    if not (blocks or has_parts or sampling):
        raise ValueError(
            f"accelerate: {type(model).__name__} has no MoE block, and no attention or RMS norm of "
            "a supported design, but the model must have one unless sampling=True"
        )

    refused: dict[tuple[str, str], list[str]] = {}
    for name, block in blocks.items():
        if isinstance(block, _Switched) or isinstance(block.experts, (_Switched, GatedExperts)):
            continue
        try:
            _apply(_stock.switches_for_block(block))
        except _stock.Unsupported as error:
            key = type(block).__name__, str(error)
            refused.setdefault(key, []).append(name or "the top level")
    for (kind, reason), names in refused.items():
        where = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
        warnings.warn(f"accelerate: left {kind} at {where} alone: {reason}", stacklevel=2)
    return model


def _is_of_fleet(layer: nn.Layer) -> bool:
    return any(cls.__module__.partition(".")[0] == "paddlefleet" for cls in type(layer).__mro__)


def _switch_parts(model: nn.Layer, blocks: list[nn.Layer]) -> bool:
    """Returns whether the model now has any. Most layers are of no known design, so none warns."""
    # A block's stand-in knows its experts by their classes.
    in_blocks = {id(layer) for block in blocks for layer in block.sublayers()}
    layers = [layer for layer in model.sublayers(include_self=True) if id(layer) not in in_blocks]
    found = (_stock.switch_for_part(layer) for layer in layers if not isinstance(layer, _PARTS))
    _apply([switch for switch in found if switch])
    return any(isinstance(layer, _PARTS) for layer in layers)


def _switch_sampler(model: nn.Layer) -> None:
    """It takes the outermost layer that generates, which may be inside a wrapper such as LoRA's."""
    for layer in model.sublayers(include_self=True):
        if _stock.find_base(layer, _stock.GENERATION):
            break
    else:
        raise ValueError(
            "accelerate: with sampling, model must have the generate of PaddleNLP or "
            f"paddleformers, but {type(model).__name__} does not"
        )
    if isinstance(layer, FusedSampling):
        return
    try:
        _apply([_stock.switch_for_sampler(layer, FusedSampling)])
    except _stock.Unsupported as reason:
        name = type(layer).__name__
        warnings.warn(f"accelerate: left the sampler of {name} alone: {reason}", stacklevel=3)


def _apply(switches: list[_stock.Switch]) -> None:
    for layer, base, stand_in in switches:
        layer.__class__ = _switched_class(layer.__class__, base, stand_in)


class _Switched:
    """Marks the classes made here. Pickle cannot find them by name, so it makes them again."""

    _made_from: tuple[type, ...]  # The stock class, and then each switch's base and stand-in.

    def __reduce__(self) -> tuple[Any, ...]:
        # A user's subclass of a class from here is made as it is.
        made_from = vars(type(self)).get("_made_from", (type(self),))
        return _blank, made_from, cast(Any, self).__getstate__()


def _blank(cls: type, *switches: type) -> Any:
    for base, stand_in in zip(switches[::2], switches[1::2]):
        cls = _switched_class(cls, base, stand_in)
    return object.__new__(cls)


@functools.cache
def _switched_class(cls: Any, base: Any, stand_in: type) -> type:
    """A subclass of `cls` with `stand_in` just ahead of `base`, where `super()` reaches it too."""
    inserted = type(f"Fast{base.__name__}", (stand_in, base), {})
    bases: tuple[type, ...] = (inserted,) if cls is base else (cls, inserted)
    members: dict[str, Any] = {}
    if stand_in is DenseMaskLayer and cls.forward is not base.forward:
        # to_static turns the `super()` in `cls.forward` into `super(type(self), self)`. So that
        # method must be the new class's own, and the stand-in's must also come right after it.
        members = {"forward": cls.forward}
        bases = (type("Ahead", (), {"forward": DenseMaskLayer.forward}), *bases)
    if stand_in in _OF_MODELS:
        members["__module__"] = cls.__module__  # The packages read the model's type from it.
    if issubclass(stand_in, _PARTS):
        members["_stock"] = base  # Unlike `super()`, every kind of `to_static` gets this right.
        if issubclass(stand_in, ForInference):
            members["forward"] = forward_like(base.forward)
    elif stand_in is not FusedSampling:
        # SOT would break its graph many times in a block, and it gets `super()` wrong there.
        members["__call__"] = tracing.untraced(cls.__call__)
    members["_made_from"] = *vars(cls).get("_made_from", [cls]), base, stand_in
    return type(cls.__name__, bases if issubclass(cls, _Switched) else (_Switched, *bases), members)

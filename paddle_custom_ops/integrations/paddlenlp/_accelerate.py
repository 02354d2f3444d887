"""Finds a model's MoE blocks and its sampler, and changes their classes in place."""

from __future__ import annotations

import functools
import warnings
from typing import Any, TypeVar

from paddle import nn

from ... import _checks
from . import _blocks, _stock
from ._gate import SparseGate
from ._sampling import FusedSampling

_Model = TypeVar("_Model", bound=nn.Layer)


def accelerate(model: _Model, sampling: bool = False) -> _Model:
    """Switch the MoE blocks of a PaddleNLP or paddleformers model to sparse routing, in place.

    Parameters, outputs, dropped tokens and auxiliary losses stay the same. A block that cannot be
    switched is left alone, with a warning that says why. A second call changes nothing.

    Args:
        model: A model or a single block. Any layer with a sublayer `experts` counts as a block.
        sampling: Whether `generate` also samples with `pco.sample`. A seed then gives other tokens
            than before. The model need not have an MoE block.

    Returns:
        `model`.

    Raises:
        ValueError: The model has no MoE block, or with `sampling` no `generate`.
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
    if not blocks and not sampling:
        raise ValueError(
            f"accelerate: {type(model).__name__} has no MoE block, but the model must have one "
            "unless sampling=True"
        )

    refused: dict[tuple[str, str], list[str]] = {}
    for name, block in blocks.items():
        if isinstance(block, _Switched):
            continue
        if reason := _stock.obstacle(block):
            refused.setdefault((type(block).__name__, reason), []).append(name or "the top level")
        else:
            _switch(block)
    for (kind, reason), names in refused.items():
        where = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
        warnings.warn(f"accelerate: left {kind} at {where} alone: {reason}", stacklevel=2)
    return model


def _switch_sampler(model: nn.Layer) -> None:
    """It takes the outermost layer that generates, so as to see through a wrapper such as LoRA's."""
    for layer in model.sublayers(include_self=True):
        if base := _stock.find_base(layer, _stock.GENERATION):
            break
    else:
        raise ValueError(
            "accelerate: with sampling, model must have the generate of PaddleNLP or paddleformers, "
            f"but {type(model).__name__} has not"
        )
    if isinstance(layer, FusedSampling):
        return
    if reason := _stock.sampling_obstacle(layer, base):
        name = type(layer).__name__
        warnings.warn(f"accelerate: left the sampler of {name} alone: {reason}", stacklevel=3)
    else:
        layer.__class__ = _switched_class(layer.__class__, base, FusedSampling)


def _switch(block: nn.Layer) -> None:
    base = _stock.find_base(block, _stock.STAND_INS)
    assert base is not None
    stand_in = _stock.STAND_INS[_stock.full_name(base)]
    block.__class__ = _switched_class(block.__class__, base, stand_in)
    if stand_in is _blocks.DenseMaskLayer:
        gate = block.gate
        gate_base = _stock.find_base(gate, [_stock.GATE])
        gate.__class__ = _switched_class(gate.__class__, gate_base, SparseGate)


class _Switched:
    """Marks the classes made here. Pickle cannot find them by name, so it makes them again."""

    _made_from: tuple[type, type, type]

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, self._made_from, vars(self)


def _blank(cls: type, base: type, stand_in: type) -> Any:
    return object.__new__(_switched_class(cls, base, stand_in))


@functools.cache
def _switched_class(cls: type, base: type, stand_in: type) -> type:
    """A subclass of `cls` with `stand_in` just ahead of `base`, where `super()` reaches it too."""
    inserted = type(f"Fast{base.__name__}", (stand_in, base), {})
    bases = (inserted,) if cls is base else (cls, inserted)
    return type(cls.__name__, (_Switched, *bases), {"_made_from": (cls, base, stand_in)})

"""Finds a model's MoE blocks, and changes their classes in place."""

from __future__ import annotations

import functools
import warnings
from typing import Any, TypeVar

from paddle import nn

from ... import _checks
from . import _blocks, _stock
from ._gate import SparseGate

_Model = TypeVar("_Model", bound=nn.Layer)


def accelerate(model: _Model) -> _Model:
    """Switch the MoE blocks of a PaddleNLP or paddleformers model to sparse routing, in place.

    Parameters, outputs, dropped tokens and auxiliary losses stay the same. A block that cannot be
    switched is left alone, with a warning that says why. A second call changes nothing.

    Args:
        model: A model or a single block. Any layer with a sublayer `experts` counts as a block.

    Returns:
        `model`.

    Raises:
        ValueError: The model has no MoE block.
    """
    if not isinstance(model, nn.Layer):
        raise _checks.wrong_type("accelerate", "model", "an nn.Layer", model)
    blocks = {
        name: layer
        for name, layer in model.named_sublayers(include_self=True)
        if isinstance(getattr(layer, "experts", None), nn.Layer)
    }
    if not blocks:
        raise ValueError(
            f"accelerate: {type(model).__name__} has no MoE block, but the model must have one"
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
    inserted = type(f"Sparse{base.__name__}", (stand_in, base), {})
    bases = (inserted,) if cls is base else (cls, inserted)
    return type(cls.__name__, (_Switched, *bases), {"_made_from": (cls, base, stand_in)})

"""Puts a layer's setting into its state, so that a state from another setting can be refused.

A mark is a buffer whose name says it all. Its value means nothing, so no cast or broadcast can
change it. quantization/_states.py compares the marks.
"""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from . import modes

_PREFIX = "saved_with_"


def add(layer: nn.Layer, setting: str) -> str | None:
    """Returns the buffer's name. A layer that is made in a static program can have no buffer."""
    if not modes.in_dynamic_mode():
        return None
    name = f"{_PREFIX}{setting.replace('.', 'p')}"
    layer.register_buffer(name, value())
    return name


def value() -> Tensor:
    return paddle.to_tensor([0], "float32")


def setting_in(key: object) -> str | None:
    """What a key of a state says, or None if it is no mark."""
    name = str(key).rpartition(".")[2]
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else None

"""Makes `set_state_dict` refuse a state that does not fit this package's layers.

Paddle itself warns and loads the rest, and asks no sublayer, so its method is wrapped. A state may
still leave tensors out, as one of adapters alone or one shard of a checkpoint does.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from paddle import nn

from .._paddle import marks, patches
from ..formats.quantized_layer import QuantizedLayer
from ..moe.state import spread_experts
from . import sublayers
from .lora import LoRALinear

_OP = "set_state_dict"
_QUANTIZED = re.compile(r"\w+_v\d+_\w+_g[\dx]+_(codes|scales)")  # See `QuantizedLayer._hold`.
_QUANTIZE_ALIKE = (
    "Load a float state before quantizing. For a quantized state, quantize the model as the saved "
    'one was: with layers="linear", if that was done by default before release 0.3.0.'
)
_ADAPT_ALIKE = (
    "Load a state without adapters before add_lora. For one with adapters, first call add_lora "
    "with the same targets, rank and alpha."
)
_SPREAD_ALIKE = (
    "Load a rank's own state only on that rank, and one with all the experts by "
    "moe.set_full_state_dict."
)


def install() -> None:
    for name in (_OP, "set_dict", "load_dict"):
        patches.wrap(nn.Layer, name, _set_state_dict)


def _set_state_dict(
    stock: Callable[..., Any],
    model: nn.Layer,
    state_dict: Mapping[str, Any],
    use_structured_name: bool = True,
) -> Any:
    layers = sublayers.by_name(model)
    if not use_structured_name:
        if any(isinstance(layer, QuantizedLayer) for layer in layers.values()):
            raise ValueError(
                f"{_OP}: use_structured_name must be True for a quantized model, because only "
                "those names say which format the codes have"
            )
        return stock(model, state_dict, False)
    own = model._state_dict_impl(use_hook=False)
    _check(layers, own, state_dict)
    # States of earlier releases have no marks.
    absent = {key: own[key] for key in own if marks.setting_in(key) and key not in state_dict}
    return stock(model, {**state_dict, **absent} if absent else state_dict)


def _check(layers: dict[str, nn.Layer], own: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    spread = {prefix.removesuffix(".") for prefix, _, _ in spread_experts(layers[""])}
    for key in [key for key in state if isinstance(key, str) and "@@" not in key]:
        path, _, name = key.rpartition(".")
        holder = path
        while holder not in layers:
            holder = holder.rpartition(".")[0]
        setting = marks.setting_in(key)
        is_adapted = name.startswith("lora_") or holder != path
        if isinstance(layers[holder], LoRALinear):
            advice = _ADAPT_ALIKE
        elif holder in spread:
            advice = _SPREAD_ALIKE
        elif key not in own and holder == path and setting:
            advice = _ADAPT_ALIKE if setting.startswith("alpha") else _SPREAD_ALIKE
        elif isinstance(layers[holder], QuantizedLayer):
            advice = _ADAPT_ALIKE if is_adapted else _QUANTIZE_ALIKE
        elif holder == path and _QUANTIZED.fullmatch(name):
            advice = _QUANTIZE_ALIKE
        else:
            continue
        if key not in own:
            names = [k.rpartition(".")[2] for k in own if k.rpartition(".")[0] == holder]
            _refuse(f"{key!r}, but the model's layer {holder!r} has {names}", advice)
        shape = getattr(state[key], "shape", None)
        if isinstance(shape, (list, tuple)) and list(shape) != list(own[key].shape):
            _refuse(f"{key!r} of shape {list(shape)}, not {list(own[key].shape)}", advice)


def _refuse(found: str, advice: str) -> NoReturn:
    raise ValueError(f"{_OP}: state_dict has {found}. Nothing was loaded. {advice}")

"""Makes `set_state_dict` refuse a state that does not fit this package's layers.

Paddle itself warns and loads the rest, and asks no sublayer, so its method is wrapped. A state may
still leave tensors out, as one of adapters alone or one shard of a checkpoint does.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle import Tensor, nn

from .._paddle import dtypes, marks, patches
from ..formats.quantized_layer import QuantizedLayer
from ..moe.gated import GatedExperts
from ..moe.layer import MoELayer
from ..moe.state import spread_experts
from . import sublayers
from .adapters import EXPERT_ADAPTERS, Adapter

_OP = "set_state_dict"
_OUR_LAYERS = (QuantizedLayer, Adapter, GatedExperts, MoELayer)
_QUANTIZED = re.compile(r"\w+_v\d+_\w+_g[\dx]+_(codes|scales)")  # See `QuantizedLayer._hold`.
_QUANTIZE_ALIKE = (
    "Load a float state before quantizing. For a quantized state, quantize the model as the saved "
    'one was: with layers="linear", if that was done by default before release 0.3.0.'
)
_ADAPT_ALIKE = (
    "Load a state without adapters before add_lora. For one with adapters, first call add_lora "
    "with the same targets, rank and alpha."
)
_CAST_ALIKE = "Give the model the saved dtype with Layer.to, or use quantization.save and load."
_QUANTIZE_IN_DTYPE = "Quantize the model in the saved dtype, or use quantization.save and load."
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
    state_dict = _with_float32_adapters(layers, state_dict)
    _check(layers, own, state_dict)
    # Only a mark's name counts, and the states of earlier releases have none.
    own_marks = {key: own[key] for key in own if marks.setting_in(key)}
    return stock(model, {**state_dict, **own_marks} if own_marks else state_dict)


def _with_float32_adapters(
    layers: dict[str, nn.Layer], state: Mapping[str, Any]
) -> Mapping[str, Any]:
    """In the states of earlier releases, `Layer.to` may have cast them."""
    widened = {}
    for name, layer in layers.items():
        for key in (f"{name}.lora_A", f"{name}.lora_B") if isinstance(layer, Adapter) else ():
            value = state.get(key.removeprefix("."))
            if isinstance(value, (Tensor, np.ndarray)) and _dtype_of(value) != "float32":
                widened[key.removeprefix(".")] = paddle.to_tensor(value).astype("float32")
    return {**state, **widened} if widened else state


def _check(layers: dict[str, nn.Layer], own: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    spread = {prefix.removesuffix(".") for prefix, _, _ in spread_experts(layers[""])}
    ours = {name for name, layer in layers.items() if isinstance(layer, _OUR_LAYERS)}
    for key in [key for key in state if isinstance(key, str) and "@@" not in key]:
        path, _, name = key.rpartition(".")
        above = [".".join(path.split(".")[:n]) for n in range(path.count(".") + 1, -1, -1)]
        holder = next(prefix for prefix in above if prefix in layers)
        advice = _advice(layers[holder], holder in spread, key.removeprefix(holder).lstrip("."))
        if key not in own:
            if advice:
                names = [k.rpartition(".")[2] for k in own if k.rpartition(".")[0] == holder]
                _refuse(f"{key!r}, but the model's layer {holder!r} has {names}", advice)
        elif ours and not marks.setting_in(name) and isinstance(state[key], (Tensor, np.ndarray)):
            shape, dtype = list(state[key].shape), _dtype_of(state[key])
            if shape == list(own[key].shape):
                if dtype != dtypes.of(own[key]):  # Paddle would raise, but only halfway through.
                    advice = _QUANTIZE_IN_DTYPE if _QUANTIZED.fullmatch(name) else _CAST_ALIKE
                    _refuse(f"{key!r} in {dtype}, not {dtypes.of(own[key])}", advice)
            elif not ours.isdisjoint(above):
                found = f"{key!r} of shape {shape}, not {list(own[key].shape)}"
                _refuse(found, advice or "Build the model with the saved sizes.")


def _advice(layer: nn.Layer, is_spread: bool, name: str) -> str | None:
    """What to do if the layer has no tensor that fits this name. None if that is not our matter."""
    setting = marks.setting_in(name) if "." not in name else None
    if is_spread or (setting or "").startswith("rank"):
        return _SPREAD_ALIKE
    is_quantized = isinstance(layer, QuantizedLayer)
    is_in_adapter = name.startswith("base.") and isinstance(layer, (nn.Linear, QuantizedLayer))
    is_in_adapter = is_in_adapter or name.partition(".")[0] in EXPERT_ADAPTERS.values()
    if isinstance(layer, Adapter) or setting or is_in_adapter:
        return _ADAPT_ALIKE
    if is_quantized and name.startswith("lora_"):
        return _ADAPT_ALIKE
    return _QUANTIZE_ALIKE if is_quantized or _QUANTIZED.fullmatch(name) else None


def _dtype_of(value: Any) -> str:
    if isinstance(value, Tensor):
        return dtypes.of(value)
    return "bfloat16" if value.dtype == np.uint16 else value.dtype.name


def _refuse(found: str, advice: str) -> NoReturn:
    raise ValueError(f"{_OP}: state_dict has {found}. Nothing was loaded. {advice}")

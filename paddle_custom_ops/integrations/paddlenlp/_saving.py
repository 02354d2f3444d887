"""Saves a quantized pretrained model with its config, and builds it again from both."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import paddle
from paddle import nn
from paddle.base.framework import EagerParamBase

from ... import _checks, quantization
from ..._paddle import dtypes
from ...formats.quantized_layer import QuantizedLayer
from ...formats.tensor import dtype_name
from ...quantization import _files, _saved_folder, saving
from . import _refusal, _stock

_Model = TypeVar("_Model", bound=nn.Layer)

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"


def save_quantized(model: nn.Layer, folder: str | os.PathLike[str]) -> None:
    """Use this in place of `model.save_pretrained`. It adds the configs to `quantization.save`.

    Args:
        model: A `PretrainedModel` of PaddleNLP or paddleformers.
        folder: It is made if it does not exist.
    """
    op = "save_quantized"
    if _stock.find_base(model, _stock.PRETRAINED) is None:
        raise _checks.wrong_type(op, "model", "a PretrainedModel", model)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], _float_dtype(model)

    def write_configs(subfolder: Path) -> None:
        config.save_pretrained(str(subfolder))
        if model.can_generate():
            model.generation_config.save_pretrained(str(subfolder))

    saving.save_with(op, model, folder, write_configs)


def load_quantized(
    model_class: type[_Model], folder: str | os.PathLike[str], *, dtype: Any = None
) -> _Model:
    """Use this in place of `model_class.from_pretrained`. It never holds the float weights.

    Args:
        model_class: Such as `LlamaForCausalLM`, and not an `Auto` class.
        folder: What `save_quantized` wrote. Nothing is downloaded. Saved adapters are added.
        dtype: float32, float16 or bfloat16, for what is not quantized. By default the saved one.

    Raises:
        ValueError: If the folder is damaged, or does not fit the class.
    """
    op = "load_quantized"
    bases = model_class.__mro__ if isinstance(model_class, type) else ()
    base = next((cls for cls in bases if _stock.full_name(cls) in _stock.PRETRAINED), None)
    if base is None:
        found = model_class.__name__ if bases else f"a {type(model_class).__name__}"
        raise TypeError(f"{op}: model_class must be a subclass of PretrainedModel, but is {found}")
    path = _files.as_folder(op, folder)
    if not (path / _CONFIG).is_file():
        raise ValueError(
            f"{op}: folder must hold what save_quantized wrote, but {path} has no {_CONFIG}"
        )
    dtype = None if dtype is None else dtype_name(op, "dtype", dtype)
    with _saved_folder.locked(path):  # So that the configs and the weights are of one save.
        return _load(op, model_class, sys.modules[base.__module__], path, dtype)


def _load(
    op: str, model_class: type[_Model], package: Any, path: Path, dtype: str | None
) -> _Model:
    settings = _files.read_json(op, path / _CONFIG)
    if not any(path.glob("quantized_model*.json")):
        raise ValueError(f"{op}: folder must hold what save wrote, but {path} has no manifest")
    if (
        settings.get("quantization_config") == _refusal.MARK
    ):  # `save_pretrained` has written here too.
        del settings["quantization_config"]
    config = model_class.config_class.from_dict(settings)
    if dtype:
        config.dtype = dtype
    with package.no_init_weights(), _without_values():
        model = model_class.from_config(config)
    quantization.load(model, path)
    if model.can_generate() and (path / _GENERATION_CONFIG).is_file():
        settings = _files.read_json(op, path / _GENERATION_CONFIG)
        model.generation_config = package.GenerationConfig.from_dict(settings)
    return model


@contextlib.contextmanager
def _without_values() -> Iterator[None]:
    """`LazyGuard`, under which Paddle 3.0's `nn.Embedding` raises as it zeroes its padding row."""
    EagerParamBase.__setitem__ = lambda *_: None  # The saved values replace all that is written.
    try:
        with paddle.LazyGuard():
            yield
    finally:
        del EagerParamBase.__setitem__


def _float_dtype(model: nn.Layer) -> str:
    """That of the first layer with weights, which is the embedding."""
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, QuantizedLayer):
            return dtype_name("save_quantized", "model's dtype", layer._dtype)
        for parameter in layer.parameters(include_sublayers=False):
            return dtypes.name_of(parameter.dtype)
    return model.config.dtype

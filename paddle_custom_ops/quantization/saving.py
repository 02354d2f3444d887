"""Saves a model with quantized layers, and loads it without its float weights."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor, nn

from .. import _checks
from .._paddle import dtypes, memory
from ..formats.quantized_layer import QuantizedLayer
from ..formats.tensor import QuantizedTensor
from . import _files, _saved_folder, replacement, sublayers
from ._files import Entry
from ._saved_folder import SavedModel


def save(model: nn.Layer, folder: str | os.PathLike[str]) -> None:
    """Write the model's parameters, persistable buffers and quantized weights into `folder`.

    An earlier save there is replaced only once the new one is complete. Other files are left alone.

    Example:
        >>> import tempfile
        >>> model = paddle.nn.Sequential(paddle.nn.Linear(32, 2))
        >>> _ = pco.quantization.quantize_model(model, "mxfp4")
        >>> with paddle.LazyGuard():
        ...     copy = paddle.nn.Sequential(paddle.nn.Linear(32, 2))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(model, folder)
        ...     load(copy, folder)
        >>> copy[0].format
        'mxfp4'
    """
    op = "save"
    model, path = _checked_model(op, model), _files.as_folder(op, folder)
    tensors = {}
    for name, tensor in _plain_tensors(_layers(model)).items():
        if memory.holds_data(tensor):
            _checks.tensor(op, f"model's {name!r}", tensor, dtypes.ANY)
            tensors[name] = tensor
        elif not _is_placeholder(tensor):
            raise ValueError(
                f"{op}: model's {name!r} must have values, but was made under LazyGuard"
            )
    layers: dict[str, dict[str, Any]] = {}
    for name, weights in replacement.quantized_weights(model).items():
        for role, q in weights.items():
            state = q.state_dict()
            layers.setdefault(name, {})[role] = {key: state[key] for key in _saved_folder.FIELDS}
            tensors.update({f"{name}.{role}.{part}": t for part, t in q._tensors().items()})
    _saved_folder.write(path, layers, tensors)


def load(model: nn.Layer, folder: str | os.PathLike[str]) -> None:
    """Fill `model` from what `save` wrote, and swap in the layers that were quantized then.

    Build the model under `paddle.LazyGuard()`, so that its float weights never take memory. One
    that has values, or is quantized already, works too. Each tensor keeps its dtype and its device.
    One without values goes to the current device.

    Raises:
        ValueError: If the folder is damaged or does not fit. The model is then unchanged.
    """
    op = "load"
    model = _checked_model(op, model)
    saved = _saved_folder.read(op, _files.as_folder(op, folder))
    layers = _layers(model)
    entries = dict(saved.entries)
    weights = _take_weights(op, saved, entries, layers)
    replacements = replacement.replacements(op, model, weights)
    values = [
        (tensor, _files.read_tensor(op, entry, dtype, memory.place_of(tensor)))
        for tensor, entry, dtype in _match(op, _plain_tensors(layers | replacements), entries)
    ]
    # Nothing has changed so far, and nothing can fail from here on.
    for tensor, value in values:
        memory.adopt(tensor, value)
    replacement.install(model, replacements)


def _checked_model(op: str, model: nn.Layer) -> nn.Layer:
    """As in `state_dict`, the names leave `DataParallel` out."""
    if not isinstance(model, nn.Layer):
        raise _checks.wrong_type(op, "model", "a Layer", model)
    _files.check_mode(op)
    model = model._layers if isinstance(model, paddle.DataParallel) else model
    if isinstance(model, QuantizedLayer):
        raise ValueError(f"{op}: model is itself a quantized layer: put it in an nn.Sequential")
    return model


def _layers(model: nn.Layer) -> dict[str, nn.Layer]:
    return {"": model, **{slot.name: slot.layer for slot in sublayers.slots(model)}}


def _plain_tensors(layers: Mapping[str, nn.Layer]) -> dict[str, Tensor]:
    """The parameters and persistable buffers under all their names, but for codes and scales."""
    tensors = {}
    for name, layer in layers.items():
        weights = layer._weights().values() if isinstance(layer, QuantizedLayer) else ()
        quantized = {id(tensor) for q in weights for tensor in q._tensors().values()}
        for key, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            is_kept = key not in layer._non_persistable_buffer_names_set
            if tensor is not None and is_kept and id(tensor) not in quantized:
                tensors[f"{name}.{key}" if name else key] = tensor
    return tensors


def _is_placeholder(tensor: Tensor) -> bool:
    """Whether it is a buffer from `create_tensor`, which gets its shape with its first value."""
    return type(tensor) is Tensor and not memory.holds_data(tensor)


def _take_weights(
    op: str, saved: SavedModel, entries: dict[str, Entry], layers: Mapping[str, nn.Layer]
) -> dict[str, dict[str, QuantizedTensor]]:
    """Read the quantized weights, and remove their tensors from `entries`. Ties are kept."""
    if lacking := [name for name in saved.layers if name not in layers]:
        raise ValueError(f"{op}: model lacks the saved layer {_some(lacking)}")
    read: dict[str, Tensor] = {}
    sources: dict[int, dict[str, str]] = {}
    weights: dict[str, dict[str, QuantizedTensor]] = {}
    for name, roles in saved.layers.items():
        layer, weights[name], source = layers[name], {}, {}
        own = [t for t in (*layer._parameters.values(), *layer._buffers.values()) if t is not None]
        place = next(filter(None, map(memory.place_of, own)), None)
        for role, fields in roles.items():
            state = {key: fields.get(key) for key in _saved_folder.FIELDS}
            for part in _saved_folder.PARTS:
                if entry := entries.pop(f"{name}.{role}.{part}", None):
                    if entry.name not in read:
                        read[entry.name] = _files.read_tensor(op, entry, place=place)
                    state[part], source[f"{role}.{part}"] = read[entry.name], entry.name
            try:
                q = QuantizedTensor.from_state_dict({**state, "version": 2, "layout": "planar"})
            except ValueError as error:
                raise ValueError(
                    f"{op}: {name}.{role} in {saved.path} is damaged ({error})"
                ) from None
            weights[name][role] = q
        if sources.setdefault(id(layer), source) != source:
            raise ValueError(f"{op}: model shares its layer {name!r}, but the saved one did not")
    return weights


def _match(
    op: str, tensors: Mapping[str, Tensor], entries: Mapping[str, Entry]
) -> list[tuple[Tensor, Entry, str]]:
    """Each of the model's tensors once, with its saved value and the dtype to read that in."""
    if lacking := [name for name in entries if name not in tensors]:
        raise ValueError(f"{op}: model lacks the saved tensor {_some(lacking)}")
    if extra := [n for n, t in tensors.items() if n not in entries and not _is_placeholder(t)]:
        raise ValueError(f"{op}: folder lacks the model's tensor {_some(extra)}")
    matches: dict[int, tuple[Tensor, Entry, str]] = {}
    for name, entry in entries.items():
        tensor = tensors[name]
        shape, dtype = list(tensor.shape), dtypes.name_of(tensor.dtype)
        if _is_placeholder(tensor):
            shape, dtype = entry.shape, entry.dtype
        converts = dtype == entry.dtype or {dtype, entry.dtype} <= set(dtypes.FLOAT)
        if shape != entry.shape or not converts:
            raise ValueError(
                f"{op}: model's {name!r} is {dtype} of shape {shape}, "
                f"but the saved one is {entry.dtype} of shape {entry.shape}"
            )
        first = matches.setdefault(id(tensor), (tensor, entry, dtype))[1]
        if first != entry:
            raise ValueError(
                f"{op}: model ties {name!r} to {first.name!r}, but the saved one did not"
            )
    return list(matches.values())


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if names[1:] else "")

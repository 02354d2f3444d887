"""Saves a model with quantized layers, and loads it without its float weights."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from paddle import Tensor, nn

from .. import _checks
from .._paddle import dtypes, marks, memory
from ..formats.quantized_layer import QuantizedLayer
from ..formats.tensor import QuantizedTensor
from . import _files, _saved_folder, _settings, lora, replacement, rules, sublayers
from ._files import Entry
from ._saved_folder import SavedModel


def save(model: nn.Layer, folder: str | os.PathLike[str]) -> None:
    """Write the model's parameters, persistable buffers and quantized weights into `folder`.

    An earlier save there is replaced only once the new one is complete. Other files are left alone.
    If the model is split over several ranks, each must call this at the same step.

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
    save_with("save", model, folder, None)


def save_with(
    op: str,
    model: nn.Layer,
    folder: str | os.PathLike[str],
    write_others: Callable[[Path], None] | None,
) -> None:
    """`save`, plus the files that `write_others` puts into the folder that it is given."""
    layers, path = sublayers.by_name(_checked_model(op, model)), _files.as_folder(op, folder)
    tensors = {}
    for name, tensor in _plain_tensors(layers).items():
        if memory.holds_data(tensor):
            _checks.tensor(op, f"model's {name!r}", tensor, dtypes.ANY)
            tensors[name] = tensor
        elif not _is_placeholder(tensor):
            raise ValueError(
                f"{op}: model's {name!r} must have values, but was made under LazyGuard"
            )
    fields: dict[str, dict[str, Any]] = {}
    for name, layer in layers.items():
        for role, q in _weights_of(layer).items():
            state = q.state_dict()
            fields.setdefault(name, {})[role] = {key: state[key] for key in _saved_folder.FIELDS}
            tensors.update({f"{name}.{role}.{part}": t for part, t in q._tensors().items()})
    settings = {name: _settings.stored_settings(layer) for name, layer in layers.items()}
    contents = {"layers": fields, "settings": {name: own for name, own in settings.items() if own}}
    rank = _settings.rank_for_saving(layers, path)
    _saved_folder.write(op, path, rank, contents, tensors, write_others)


def load(model: nn.Layer, folder: str | os.PathLike[str]) -> None:
    """Fill `model` from what `save` wrote, and give it the quantized layers and adapters it had.

    Build the model under `paddle.LazyGuard()`, so that its float weights never take memory. One
    that has values, or is quantized already, works too, but must have its adapters.
    Each tensor keeps its dtype and its device.
    One without values goes to the current device.

    Raises:
        ValueError: If the folder is damaged or does not fit. The model is then unchanged.
    """
    op = "load"
    model = _checked_model(op, model)
    rank = _settings.rank_of(sublayers.by_name(model))
    with _saved_folder.opened(op, _files.as_folder(op, folder), rank) as saved:
        replaced = _fill(op, model, saved)
    # A float weight that has outlived its layer is still in use somewhere.
    for reference, layer, role, transposed in replaced:
        if (weight := reference()) is not None and weight._is_initialized():
            values = layer._as_floats(role, transposed).contiguous()
            memory.assign(weight, values)


def _fill(op: str, model: nn.Layer, saved: SavedModel) -> list[tuple[Any, Any, str, bool]]:
    """For each float weight that it drops, returns a weak reference and where its values are."""
    layers = sublayers.by_name(model)
    adapters = _settings.missing_adapters(op, saved, layers)
    for name, adapter in adapters.items():
        layers |= {name: adapter, **{f"{name}.{key}": own for key, own in adapter.named_children()}}
    _settings.check(op, saved, layers)
    entries = dict(saved.entries)
    weights = _take_weights(op, saved, entries, layers)
    values = _keep_fitting_layers(layers, weights)
    replacements = replacement.replacements(op, layers, weights)
    tensors = _plain_tensors(layers | replacements)
    activations = _settings.activations_of(op, saved, layers | replacements)
    kept = {id(tensor): name for name, tensor in tensors.items()}
    replaced = []
    for name, new in replacements.items():
        rule = rules.rule_for(layers[name])
        for parameter, role in rule.roles.items() if rule else ():
            weight = getattr(layers[name], parameter)
            if id(weight) in kept:
                raise ValueError(
                    f"{op}: model ties {kept[id(weight)]!r} to its layer {name!r}, "
                    "but the saved one did not"
                )
            replaced.append((weakref.ref(weight), new, role, bool(rule and rule.transposed)))
    values += [
        (tensor, _files.read_tensor(op, entry, dtype, memory.place_of(tensor)))
        for tensor, entry, dtype in _match(op, tensors, entries)
    ]
    # Nothing has changed so far, and nothing can fail from here on.
    for tensor, value in values:
        memory.assign(tensor, value)
    changed = [
        layers[n]
        for n in activations.keys() - replacements.keys()
        if layers[n].activations != activations[n]
    ]
    for name, own in activations.items():
        replacements.get(name, layers[name])._set_activations(op, own)
    if adapters:
        lora.install(model, adapters, op)
    replacement.install(model, replacements, op, changed)
    for name in saved.layers.keys() - replacements.keys():
        layers[name]._has_float_weights = True
    return replaced


def _keep_fitting_layers(
    layers: Mapping[str, nn.Layer], weights: dict[str, dict[str, QuantizedTensor]]
) -> list[tuple[Tensor, Tensor]]:
    """Take those layers out of `weights` that are quantized in the saved way already.

    Returns their buffers with the new values. A layer stays only if it has the saved ties too.
    """
    pairs: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for name, given in weights.items():
        layer = layers[name]
        if isinstance(layer, QuantizedLayer) and layer._can_take(given):
            own = layer._weights()
            pairs[name] = [
                (getattr(own[role], part), value)
                for role, q in given.items()
                for part, value in q._tensors().items()
            ]
    users: dict[int, set[str]] = {}
    for name, given in weights.items():
        for q in (*given.values(), *_weights_of(layers[name]).values()):
            users.setdefault(id(q.codes), set()).add(name)
    values = []
    for name, own_pairs in pairs.items():
        buffer, value = own_pairs[0]
        if users[id(buffer)] == users[id(value)] <= pairs.keys():
            values += own_pairs
            del weights[name]
    return values


def _checked_model(op: str, model: nn.Layer) -> nn.Layer:
    model = _files.as_model(op, model)
    if isinstance(model, QuantizedLayer):
        raise ValueError(f"{op}: model is itself a quantized layer: put it in an nn.Sequential")
    return model


def _weights_of(layer: nn.Layer) -> dict[str, QuantizedTensor]:
    return layer._weights() if isinstance(layer, QuantizedLayer) else {}


def _plain_tensors(layers: Mapping[str, nn.Layer]) -> dict[str, Tensor]:
    """The parameters and persistable buffers under all their names, but for codes and scales."""
    tensors = {}
    for name, layer in layers.items():
        quantized = {id(t) for q in _weights_of(layer).values() for t in q._tensors().values()}
        for key, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            is_kept = key not in layer._non_persistable_buffer_names_set and not marks.setting_in(
                key
            )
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
        raise ValueError(f"{op}: model lacks the saved layer {_some(lacking)}{_hint(lacking)}")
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
                q = QuantizedTensor.from_state_dict({**state, "version": 3, "layout": "planar"})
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
        raise ValueError(f"{op}: model lacks the saved tensor {_some(lacking)}{_hint(lacking)}")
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


def _hint(names: list[str]) -> str:
    """Folders of version 1 hold adapters without their settings."""
    has_adapters = any(name.endswith((".base", ".lora_A")) for name in names)
    return ". First call add_lora, as for the saved model." if has_adapters else ""

"""Moves adapters to and from the files of Hugging Face's PEFT.

A file has `lora_A` as `[rank, in]` and `lora_B` as `[out, rank]`. For stacked experts they are
`[n_expert * rank, in]` and `[out, rank * n_expert]`. If both of their weights have an adapter, that
of `gate_up_proj` stands one `base_layer` deeper.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
import safetensors.numpy
from numpy.typing import NDArray
from paddle import Tensor, nn

from .._paddle import dtypes
from ..formats.functions import dequantize, quantize
from ..formats.quantized_layer import QuantizedLayer
from ..moe.state import spread_experts
from . import _files, lora, peft_config, rules, sublayers
from ._files import Entry
from .adapters import EXPERT_ADAPTERS, LoRALinear, Options
from .peft_config import Config
from .sublayers import Slot

Array = NDArray[Any]

_LOAD = "load_adapter"
_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(.+?)(\.base_layer)?\.lora_A\.weight")
_OF_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate_proj|up_proj|down_proj)")


class Values(NamedTuple):
    """An adapter, with its matrices as this package holds them."""

    a: Array
    b: Array
    options: Options


def save_adapter(model: nn.Layer, folder: str | os.PathLike[str]) -> None:
    """Write the model's adapters into `folder` as PEFT does, for it or for `load_adapter`.

    Example:
        >>> import tempfile
        >>> model, copy = (paddle.nn.Sequential(paddle.nn.Linear(8, 8)) for _ in range(2))
        >>> _ = pco.quantization.add_lora(model, ["0"], rank=2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_adapter(model, folder)
        ...     list(load_adapter(copy, folder))
        ['0.lora_A', '0.lora_B']
    """
    op = "save_adapter"
    model, path = _checked_model(op, model), _files.as_folder(op, folder)
    arrays, others = {}, []
    modules: dict[str, Options] = {}
    parameters: dict[str, Options] = {}
    for slot in lora.places(model).values():
        name, adapter = _name_in_files(model, slot.name), lora.adapter_at(slot)
        if adapter is None:
            others += [name, f"{name}.weight"]
        if adapter is None or slot.key in EXPERT_ADAPTERS.values():
            continue
        a, b, stem = adapter.lora_A.numpy(), adapter.lora_B.numpy(), name
        if lora.is_of_experts(slot):
            b = b[..., np.argsort(_gate_first(slot, b.shape[-1]))]
            a, b = np.concatenate(a, 1), b.swapaxes(0, 1).reshape(-1, b.shape[-1])
            is_inner = slot.key == "gate_up_proj" and len(rules.adapter_names(slot.layer)) > 1
            stem = name.rpartition(".")[0] + ".base_layer" * is_inner
            parameters[name] = adapter._options()
        elif _is_router_of_stack(slot):
            parameters[f"{name}.weight"] = adapter._options()
        else:
            modules[name] = adapter._options()
        for letter, matrix in ("A", a), ("B", b):
            arrays[f"{_PREFIX}{stem}.lora_{letter}.weight"] = np.ascontiguousarray(matrix.T)
    if not arrays:
        raise ValueError(f"{op}: model must have an adapter, but has none")
    config = peft_config.describe(modules, parameters, others)
    config |= getattr(model, "_peft_settings", {})
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path) as new:  # A kill leaves no file cut short.
        safetensors.numpy.save_file(arrays, Path(new, _FILE), {"format": "pt"})
        Path(new, peft_config.FILE).write_text(json.dumps(config, indent=2) + "\n")
        shutil.copymode(Path(new, peft_config.FILE), Path(new, _FILE))  # It has ignored the umask.
        for file in (_FILE, peft_config.FILE):
            os.replace(Path(new, file), path / file)


def load_adapter(model: nn.Layer, folder: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Give the model the adapters in a folder that PEFT or `save_adapter` wrote.

    Those that it has already are filled in place. All other parameters are frozen.

    Returns:
        What `add_lora` does.

    Raises:
        ValueError: If the folder is damaged, does not fit the model, or has an option that changes
            the output and is not implemented, such as DoRA. The model is then unchanged.
    """
    model, path = _checked_model(_LOAD, model), _files.as_folder(_LOAD, folder)
    if not os.path.lexists(path / _FILE) and (path / "adapter_model.bin").exists():
        raise ValueError(f"{_LOAD}: {path} holds a pickle. Let PEFT save it again, as safetensors.")
    slots = lora.places(model)
    found = _Reader(model, slots, path).read()
    for name, slot in slots.items():
        adapter = None if slot.key in EXPERT_ADAPTERS.values() else lora.adapter_at(slot)
        if adapter and (
            name not in found
            or not np.allclose(adapter._options()[:2], found[name].options[:2], 1e-7, 0)
        ):
            theirs = (
                "rank {} and alpha {}".format(*found[name].options) if name in found else "none"
            )
            raise ValueError(
                "{}: model's {!r} has an adapter of rank {} and alpha {}, but {} has {}".format(
                    _LOAD, name, *adapter._options()[:2], path, theirs
                )
            )
    missing = {n: own.options for n, own in found.items() if not lora.adapter_at(slots[n])}
    trained = lora.install(model, lora.new_adapters(_LOAD, str(path), slots, missing))
    layers = sublayers.by_name(model)
    for name, (a, b, _) in found.items():
        adapter = layers[lora.adapter_name(slots[name])]
        adapter.lora_A.set_value(np.ascontiguousarray(a))
        adapter.lora_B.set_value(np.ascontiguousarray(b))
    return trained


def _checked_model(op: str, model: nn.Layer) -> nn.Layer:
    model = _files.as_model(op, model)
    for prefix, _, _ in spread_experts(model):
        raise ValueError(
            f"{op}: model must have all its experts, but {prefix[:-1]!r} is spread over ranks. "
            "Move its state to one process with moe.full_state_dict."
        )
    return model


def _name_in_files(model: nn.Layer, name: str) -> str:
    """PaddleNLP names a language model's body after its architecture."""
    first, dot, rest = name.partition(".")
    is_body = (
        dot
        and first == getattr(model, "base_model_prefix", None)
        and rest.startswith(("layers", "embed_tokens"))
    )
    return f"model.{rest}" if is_body else name


def _is_router_of_stack(slot: Slot) -> bool:
    """In transformers that is no linear layer, so PEFT adapts its parameter."""
    siblings = slot.parent.children()
    return rules.is_router(slot.parent, slot.key) and any(map(lora.expert_shapes, siblings))


def _is_gpt_oss(experts: nn.Layer) -> bool:
    return vars(experts).get("_activation") == "clamped_swiglu" or "alpha" in vars(experts)


def _gate_first(slot: Slot, n_column: int) -> Array:
    """For each of B's columns here, its place in the files. gpt-oss has gate and up in turns."""
    columns = np.arange(n_column)
    interleaves = slot.key == "gate_up_proj" and _is_gpt_oss(slot.layer)
    return np.concatenate([columns[::2], columns[1::2]]) if interleaves else columns


class _Reader:
    def __init__(self, model: nn.Layer, slots: dict[str, Slot], folder: Path) -> None:
        self._config = Config(_LOAD, folder)
        entries = _files.read_header(_LOAD, folder, _FILE)
        self._unread = {name.removeprefix(_PREFIX): entry for name, entry in entries.items()}
        self._slots = {_name_in_files(model, name): slot for name, slot in slots.items()}
        self._renamed: dict[str, str] = getattr(model, "_renamed_parts", {})
        if not entries:
            raise ValueError(f"{_LOAD}: {folder / _FILE} holds no tensor")

    def read(self) -> dict[str, Values]:
        """By the names of `lora.places`."""
        found: dict[str, Values] = {}
        listed: dict[str, dict[tuple[int, bool], Values]] = {}
        for stem, is_inner in list(self._stems()):
            name = self._own_name(stem)
            one, key = _OF_ONE_EXPERT.fullmatch(name), stem + ".base_layer" * is_inner
            if f"{name}.down_proj" in self._slots and lora.expert_shapes(self._slots[name].layer):
                is_down = not is_inner and self._config.targets_parameter(f"{stem}.down_proj")
                role = "down_proj" if is_down else "gate_up_proj"
                slot = self._slots[f"{name}.{role}"]
                found[slot.name] = self._stacked(key, f"{stem}.{role}", slot)
            elif name in self._slots and not is_inner:
                slot = self._slots[name]
                layer = slot.layer.base if lora.adapter_at(slot) else slot.layer
                if not (features := lora.linear_features(layer)):
                    raise self._error(f"{key}.lora_A.weight", "belongs to no linear layer")
                is_parameter = self._config.targets_parameter(f"{stem}.weight")
                found[slot.name] = self._plain(key, stem + ".weight" * is_parameter, *features)
            elif (
                one and (shapes := self._shapes_of(one[1])) and int(one[2]) < shapes["down_proj"][0]
            ):
                role = "down_proj" if one[3] == "down_proj" else "gate_up_proj"
                _, width, hidden = shapes["down_proj"]
                features = (width, hidden) if role == "down_proj" else (hidden, width)
                parts = listed.setdefault(f"{one[1]}.{role}", {})
                parts[int(one[2]), one[3] == "up_proj"] = self._plain(key, stem, *features)
        for name in sorted(self._unread):
            self._check_copy(name)
        for name, parts in listed.items():
            found[self._slots[name].name] = _joined(self._slots[name], parts)
        return found

    def _stems(self) -> Iterator[tuple[str, bool]]:
        for match in filter(None, map(_MATRIX.fullmatch, self._unread)):
            yield match[1], bool(match[2])

    def _own_name(self, stem: str) -> str:
        """transformers 4 had other names for some layers."""
        name = f"{stem}."
        for old, new in self._renamed.items():
            name = name.replace(old, new)
        return stem if stem in self._slots else name[:-1]

    def _shapes_of(self, name: str) -> dict[str, list[int]]:
        return lora.expert_shapes(self._slots[name].layer) if name in self._slots else {}

    def _error(self, name: str, fault: str) -> ValueError:
        entry = self._unread[name]
        return ValueError(f"{_LOAD}: {entry.name!r} in {entry.path} {fault}")

    def _matrices(self, key: str, n_in: int, rank: int, n_out: int) -> list[Array]:
        """`[in, rank]` and `[rank, out]`."""
        names = [f"{key}.lora_{letter}.weight" for letter in "AB"]
        if names[1] not in self._unread:
            raise self._error(names[0], "has no lora_B beside it")
        for name, shape in zip(names, ([rank, n_in], [n_out, rank])):
            entry = self._unread[name]
            if entry.shape != shape or entry.dtype not in dtypes.FLOAT:
                raise self._error(
                    name, f"must be floats of shape {shape}, but is {entry.dtype} of {entry.shape}"
                )
        return [_read(self._unread.pop(name)).T for name in names]

    def _plain(self, key: str, target: str, n_in: int, n_out: int) -> Values:
        options = self._config.options(target)
        a, b = self._matrices(key, n_in, options.rank, n_out)
        return Values(a, b, options)

    def _stacked(self, key: str, target: str, slot: Slot) -> Values:
        n_expert, n_in, n_out = lora.expert_shapes(slot.layer)[slot.key]
        options = self._config.options(target)
        swaps = self._config.swaps_axes(_is_gpt_oss(slot.layer))
        sizes = [n_in, n_expert * options.rank, n_out]
        a, b = self._matrices(key, *(sizes[::-1] if swaps else sizes))
        a = np.stack(np.split(a, n_expert, 1))
        b = b.reshape(options.rank, n_expert, -1).swapaxes(0, 1)
        a, b = (b.swapaxes(1, 2), a.swapaxes(1, 2)) if swaps else (a, b)
        return Values(a, b[..., _gate_first(slot, n_out)], options)

    def _check_copy(self, name: str) -> None:
        """Beside an adapted head, PEFT also stores the weights of the head and the embedding."""
        slot = self._slots.get(name.removesuffix(".weight").removesuffix(".base_layer"))
        layer = slot and (slot.layer.base if isinstance(slot.layer, LoRALinear) else slot.layer)
        q = layer._weights().get("weight") if isinstance(layer, QuantizedLayer) else None
        weight: Any = layer and layer._parameters.get("weight")
        if q is None and weight is None:
            raise self._error(
                name, "is no LoRA matrix of a linear layer or of this model's experts"
            )
        stored = paddle.to_tensor(_read(self._unread[name]))
        if q is not None:
            weight = dequantize(q, "float32")
            stored = dequantize(quantize(stored.astype(q.dtype), q.format, q.group_size), "float32")
        elif (rule := rules.rule_for(layer)) and rule.transposed:
            weight = weight.T
        if not np.array_equal(weight.astype("float32").numpy(), stored.numpy()):
            raise self._error(name, "differs from the model's weight, and cannot take its place")


def _read(entry: Entry) -> Array:
    array = _files.read_array(_LOAD, entry).astype(np.float32).reshape(entry.shape)
    if not np.isfinite(array).all():
        raise ValueError(f"{_LOAD}: {entry.name!r} in {entry.path} must be finite, but is not")
    return array


def _joined(slot: Slot, parts: dict[tuple[int, bool], Values]) -> Values:
    """One adapter from those of single experts, by the expert and by whether it is that of up.

    The gate's and up's ranks lie side by side. An expert that has none gets zeros.
    """
    n_expert, n_in, n_out = lora.expert_shapes(slot.layer)[slot.key]
    ranks = [
        max((own.options.rank for (_, up), own in parts.items() if up == is_up), default=0)
        for is_up in (False, True)
    ]
    first, rank = next(iter(parts.values())).options, sum(ranks)
    scale = first.alpha / first.rank
    a, b = (
        np.zeros((n_expert, n_in, rank), np.float32),
        np.zeros((n_expert, rank, n_out), np.float32),
    )
    for (expert, is_up), own in parts.items():
        height, width = own.b.shape
        rows = slice(is_up * ranks[0], is_up * ranks[0] + height)
        a[expert, :, rows] = own.a
        b[expert, rows, is_up * width :][:, :width] = own.b * (own.options.alpha / height / scale)
    return Values(a, b, Options(rank, scale * rank, first.dropout))

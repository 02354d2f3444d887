"""The files that `save` writes. docs/quantization.md specifies them, and they must always open.

Each save puts its shards into a new subfolder. Replacing the manifest is then the one step that
turns the folder from the old model into the new one.
"""

from __future__ import annotations

import fcntl
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paddle import Tensor

from .._paddle import dtypes
from . import _files
from ._files import Entry

MANIFEST = "quantized_model.json"
FIELDS = ("shape", "dtype", "format", "group_size")  # Those of a weight, in the manifest,
PARTS = ("codes", "scales", "outer_scales")  # and its tensors, in the shards.

_VERSION = 1
_SUBFOLDER = re.compile(r"quantized_model-[0-9a-f]{16}")
_SHARD_BYTES = 2**28  # Writing a shard takes a copy of it in memory.

Layers = Mapping[str, Mapping[str, Mapping[str, Any]]]


class SavedModel(NamedTuple):
    """A folder that has been checked, but whose tensors have not been read.

    Attributes:
        path: The manifest's.
        layers: The fields of each quantized layer's weights, by the layer's name and their role.
        entries: Each tensor under all its names. Tied ones have the same entry.
    """

    path: Path
    layers: Layers
    entries: dict[str, Entry]


def write(folder: Path, layers: Layers, tensors: Mapping[str, Tensor]) -> None:
    """A tensor with several names is stored once."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # Or one save might delete another's new shards.
        subfolder = folder / f"quantized_model-{secrets.token_hex(8)}"
        try:
            _write_subfolder(subfolder, layers, tensors)
        except BaseException:
            shutil.rmtree(subfolder, ignore_errors=True)
            raise
        os.replace(subfolder / MANIFEST, folder / MANIFEST)
        os.fsync(descriptor)
        for path in list(folder.iterdir()):
            if _SUBFOLDER.fullmatch(path.name) and path != subfolder:
                shutil.rmtree(path, ignore_errors=True)
    finally:
        os.close(descriptor)


def _write_subfolder(subfolder: Path, layers: Layers, tensors: Mapping[str, Tensor]) -> None:
    first_names: dict[int, str] = {}
    stored = {name: first_names.setdefault(id(tensor), name) for name, tensor in tensors.items()}
    groups = _split({name: tensors[name] for name in first_names.values()})
    shards = {f"{number:05}.safetensors": group for number, group in enumerate(groups, 1)}
    manifest = {
        "version": _VERSION,
        "shards": [f"{subfolder.name}/{name}" for name in shards],
        "layers": layers,
        "aliases": {name: first for name, first in stored.items() if name != first},
    }
    subfolder.mkdir()
    (subfolder / MANIFEST).write_text(json.dumps(manifest) + "\n")
    for name, group in shards.items():
        _files.write_shard(subfolder / name, group)
        shutil.copymode(subfolder / MANIFEST, subfolder / name)  # The library ignores the umask.
    for path in (*subfolder.iterdir(), subfolder):
        _flush(path)


def _split(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        nbytes = math.prod(tensor.shape) * tensor.element_size()
        if shard and size + nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += nbytes
    yield shard


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read(op: str, folder: Path) -> SavedModel:
    path = folder / MANIFEST
    if not path.exists():
        raise ValueError(
            f"{op}: folder must hold what save wrote, but {path} is missing. "
            "Open other checkpoints with read_checkpoint."
        )
    manifest = _files.read_json(op, path)
    if manifest.get("version") != _VERSION:
        raise ValueError(
            f"{op}: {path} has version {manifest.get('version')!r}, "
            f"but this release reads only {_VERSION}"
        )
    shards, layers, aliases = (manifest.get(key) for key in ("shards", "layers", "aliases"))
    if not (isinstance(shards, list) and _nests(layers, 2, dict) and _nests(aliases, 1, str)):
        raise ValueError(f"{op}: {path} must list shards, layers and aliases, but is malformed")
    entries: dict[str, Entry] = {}
    for shard in shards:
        for name, entry in _files.read_header(op, folder, shard).items():
            if name in entries or entry.dtype not in dtypes.ANY:
                fault = "is stored twice" if name in entries else f"has the dtype {entry.dtype}"
                raise ValueError(f"{op}: {name!r} in {entry.path} {fault}")
            entries[name] = entry
    for name, first in manifest["aliases"].items():
        if name in entries or first not in entries:
            raise ValueError(f"{op}: {path} has a wrong alias, from {name!r} to {first!r}")
        entries[name] = entries[first]
    return SavedModel(path, manifest["layers"], entries)


def _nests(value: object, depth: int, kind: type) -> bool:
    """Whether it is `depth` levels of dicts, with values of this kind inside."""
    if depth == 0:
        return isinstance(value, kind)
    return isinstance(value, dict) and all(_nests(v, depth - 1, kind) for v in value.values())

"""The files that `save` writes. docs/storage.md specifies them, and they must always open.

Each save puts its shards into a new subfolder. Moving its manifest up into the folder is then the
one step that makes it count. A model that is split over several ranks has a manifest for each.

The folder is locked only for that step, and while a reader picks a manifest. Whoever writes or
reads a subfolder holds a lock on it, and no other save deletes it then.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paddle import Tensor

from .._paddle import dtypes
from . import _files
from ._files import Entry

MANIFEST = "quantized_model.json"
FIELDS = ("shape", "dtype", "format", "group_size")  # Those of a weight, in the manifest,
PARTS = ("codes", "scales", "outer_scales", "zeros", "order")  # and its tensors, in the shards.

_VERSION = 2
_SUBFOLDER = re.compile(r"quantized_model-[0-9a-f]{16}")
# The same for one rank, with the number of its save. Its manifest has this name plus ".json".
_OF_RANK = re.compile(r"quantized_model-rank-(\d+)-of-(\d+)-(\d+)-[0-9a-f]{16}")
_SHARD_BYTES = 2**28  # Writing a shard takes a copy of it in memory.

Layers = Mapping[str, Mapping[str, Mapping[str, Any]]]
Settings = Mapping[str, Mapping[str, Any]]


class Rank(NamedTuple):
    """Which share of a model this process has.

    Attributes:
        moment: The same on all ranks that save at one point of one run, and otherwise different.
    """

    number: int = 0
    of: int = 1
    moment: str = ""


class SavedModel(NamedTuple):
    """A folder that has been checked, but whose tensors have not been read.

    Attributes:
        path: The manifest's.
        layers: The fields of each quantized layer's weights, by the layer's name and their role.
        settings: Those of this package's layers, by the layer's name. Version 1 has none.
        entries: Each tensor under all its names. Tied ones have the same entry.
    """

    path: Path
    layers: Layers
    settings: Settings
    entries: dict[str, Entry]


class _RankSave(NamedTuple):
    rank: int
    of: int
    number: int
    subfolder: Path

    @property
    def manifest(self) -> Path:
        return self.subfolder.with_suffix(".json")


@contextlib.contextmanager
def locked(folder: Path, mode: int = fcntl.LOCK_SH) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def write(
    op: str,
    folder: Path,
    rank: Rank,
    contents: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    write_others: Callable[[Path], None] | None,
) -> None:
    """`contents` go into the manifest. `write_others` fills a folder with files to go beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with locked(folder):
            name, manifest = f"quantized_model-{secrets.token_hex(8)}", MANIFEST
            if rank.of > 1:
                own = [s.number for s in _rank_saves(folder) if s[:2] == rank[:2]]
                label = f"rank-{rank.number}-of-{rank.of}-{max(own, default=0) + 1}"
                name = name.replace("-", f"-{label}-")
                manifest, contents = f"{name}.json", {**contents, "moment": rank.moment}
            subfolder = folder / name
            subfolder.mkdir()
            stack.enter_context(locked(subfolder))
        try:
            if write_others:
                write_others(subfolder)
            others = list(subfolder.iterdir())
            _write_subfolder(subfolder, contents, tensors)
        except BaseException:
            shutil.rmtree(subfolder, ignore_errors=True)
            raise
        with locked(folder, fcntl.LOCK_EX):
            for path in others:
                path.replace(folder / path.name)
            (subfolder / MANIFEST).replace(folder / manifest)
            _flush(folder)
            _delete_earlier(op, folder, rank, subfolder)
            stack.close()


def _write_subfolder(
    subfolder: Path, contents: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """A tensor with several names is stored once."""
    first_names: dict[int, str] = {}
    stored = {name: first_names.setdefault(id(tensor), name) for name, tensor in tensors.items()}
    groups = _split({name: tensors[name] for name in first_names.values()})
    shards = {f"{number:05}.safetensors": group for number, group in enumerate(groups, 1)}
    checksums = {}
    for name, group in shards.items():
        checksums.update(_files.write_shard(subfolder / name, group))
    manifest = {
        "version": _VERSION,
        "shards": [f"{subfolder.name}/{name}" for name in shards],
        **contents,
        "aliases": {name: first for name, first in stored.items() if name != first},
        "checksums": checksums,
    }
    (subfolder / MANIFEST).write_text(json.dumps(manifest) + "\n")
    for name in shards:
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


def _rank_saves(folder: Path) -> list[_RankSave]:
    """In the order of the ranks, and then of their saves. Unfinished ones have no manifest."""
    names = {path.name.removesuffix(".json") for path in folder.iterdir()}
    matches = filter(None, map(_OF_RANK.fullmatch, names))
    return sorted(_RankSave(int(m[1]), int(m[2]), int(m[3]), folder / m[0]) for m in matches)


def _latest_together(op: str, folder: Path, n_rank: int) -> dict[int, _RankSave]:
    """By rank, the saves of the last moment at which every rank that the folder knows has one."""
    by_moment: dict[str, dict[int, _RankSave]] = {}
    ranks = set()
    for save in _rank_saves(folder):
        if save.of == n_rank and save.manifest.exists():
            moment = str(_files.read_json(op, save.manifest).get("moment"))
            by_moment.setdefault(moment, {})[save.rank] = save
            ranks.add(save.rank)
    whole = [saves for saves in by_moment.values() if saves.keys() == ranks]
    return max(whole, key=lambda saves: saves[min(ranks)].number, default={})


def _delete_earlier(op: str, folder: Path, rank: Rank, new: Path) -> None:
    """A rank's earlier save stays until the other ranks have finished theirs too."""
    kept = {}
    if rank.of > 1:
        with contextlib.suppress(ValueError):  # Another machine is deleting, or a file is damaged.
            kept = _latest_together(op, folder, rank.of)
    is_whole = rank.of in (1, len(kept))
    old = []
    for save in _rank_saves(folder):
        is_earlier = save.rank in kept and save.number < kept[save.rank].number
        if is_earlier if save.of == rank.of else is_whole:
            save.manifest.unlink(missing_ok=True)
            old.append(save.subfolder)
    if is_whole:
        if rank.of > 1:
            (folder / MANIFEST).unlink(missing_ok=True)
        old += [path for path in folder.iterdir() if _SUBFOLDER.fullmatch(path.name)]
    for path in set(old) - {new}:
        # One that is in use is left to the next save.
        with contextlib.suppress(OSError), locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(path)


@contextlib.contextmanager
def opened(op: str, folder: Path, rank: Rank) -> Iterator[SavedModel]:
    """Within this context, no save deletes the files of its entries."""
    with contextlib.ExitStack() as stack:
        with locked(folder) if folder.exists() else contextlib.nullcontext():
            saved = _read(op, folder, _find_manifest(op, folder, rank))
            for subfolder in {entry.path.parent for entry in saved.entries.values()} - {folder}:
                stack.enter_context(locked(subfolder))
        yield saved


def _find_manifest(op: str, folder: Path, rank: Rank) -> Path:
    saves = [s for s in _rank_saves(folder) if s.manifest.exists()] if folder.exists() else []
    if any(save[:2] == rank[:2] for save in saves):
        together = _latest_together(op, folder, rank.of)
        latest = {save.rank: save for save in saves if save.of == rank.of}
        # If every rank has saved since, that was no unfinished save.
        if together.items() & latest.items():
            return together[rank.number].manifest
        raise ValueError(
            f"{op}: {folder} holds the ranks' shares of different saves. "
            "Every rank must save, and at the same step."
        )
    if saves and (rank.of > 1 or not (folder / MANIFEST).exists()):
        found = ", ".join(sorted({f"rank {save.rank} of {save.of}" for save in saves}))
        raise ValueError(
            f"{op}: model is rank {rank.number} of {rank.of}, but {folder} holds only {found}. "
            "To change the number of ranks, use moe.full_state_dict."
        )
    if not (folder / MANIFEST).exists():
        raise ValueError(
            f"{op}: folder must hold what save wrote, but {folder / MANIFEST} is missing. "
            "Open other checkpoints with read_checkpoint."
        )
    return folder / MANIFEST


def _read(op: str, folder: Path, path: Path) -> SavedModel:
    manifest = _files.read_json(op, path)
    version = manifest.get("version")
    if version not in (1, _VERSION):
        raise ValueError(
            f"{op}: {path} has version {version!r}, but this release reads up to {_VERSION}"
        )
    if version == 1:
        manifest |= {"settings": {}, "checksums": {}}
    depths = {
        "layers": (2, dict),
        "aliases": (1, str),
        "settings": (1, dict),
        "checksums": (1, int),
    }
    if not isinstance(manifest.get("shards"), list) or not all(
        _nests(manifest.get(key), *depth) for key, depth in depths.items()
    ):
        raise ValueError(f"{op}: {path} must list shards, {', '.join(depths)}, but is malformed")
    entries: dict[str, Entry] = {}
    for shard in manifest["shards"]:
        for name, entry in _files.read_header(op, folder, shard).items():
            if name in entries or entry.dtype not in dtypes.ANY:
                fault = "is stored twice" if name in entries else f"has the dtype {entry.dtype}"
                raise ValueError(f"{op}: {name!r} in {entry.path} {fault}")
            checksum = None if version == 1 else manifest["checksums"].get(name, -1)
            entries[name] = entry._replace(checksum=checksum)
    for name, first in manifest["aliases"].items():
        if name in entries or first not in entries:
            raise ValueError(f"{op}: {path} has a wrong alias, from {name!r} to {first!r}")
        entries[name] = entries[first]
    return SavedModel(path, manifest["layers"], manifest["settings"], entries)


def _nests(value: object, depth: int, kind: type) -> bool:
    """Whether it is `depth` levels of dicts, with values of this kind inside."""
    if depth == 0:
        return isinstance(value, kind)
    return isinstance(value, dict) and all(_nests(v, depth - 1, kind) for v in value.values())

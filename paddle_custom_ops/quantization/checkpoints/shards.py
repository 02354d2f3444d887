"""Finds the safetensors files of a published checkpoint, and checks them against their index."""

from __future__ import annotations

import re
from pathlib import Path

from .. import _files
from .._files import Entry
from .errors import OP

USUAL_FILE, MISTRAL_FILE = "model.safetensors", "consolidated.safetensors"
_INDEX = ".index.json"
_SHARD_NUMBER = re.compile(r"\d+(?=-of-\d+)")


def main_file(folder: Path) -> str | None:
    """The name of the single file, which an index may stand for. Mistral often publishes both."""
    for name in (USUAL_FILE, MISTRAL_FILE):
        if (folder / name).exists() or (folder / (name + _INDEX)).exists():
            return name
    of_autogptq = sorted(path.name for path in folder.glob("gptq_model-*bit-*g.safetensors"))
    return of_autogptq[0] if len(of_autogptq) == 1 else None


def is_published(folder: Path) -> bool:
    return main_file(folder) is not None


def read_headers(folder: Path) -> dict[str, Entry]:
    """As in transformers, a single file beats an index, unless that lists it among its shards."""
    single = main_file(folder)
    if single is None:
        raise ValueError(
            f"{OP}: folder must hold {USUAL_FILE} or {USUAL_FILE}{_INDEX}, but {folder} has neither"
        )
    index = folder / (single + _INDEX)
    shard_of = _files.read_json(OP, index).get("weight_map") if index.exists() else {}
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise ValueError(f"{OP}: {index} must have a weight_map from names to files")
    if (folder / single).exists() and single not in shard_of.values():
        return _files.read_header(OP, folder, single)
    shards = set(shard_of.values())
    # A shard that the index has forgotten shows by its name, such as model-00002-of-00003.
    series = {_SHARD_NUMBER.sub("", shard) for shard in shards}
    shards |= {p.name for p in folder.iterdir() if _SHARD_NUMBER.sub("", p.name) in series}
    headers = {shard: _files.read_header(OP, folder, shard) for shard in sorted(shards)}
    for name, shard in shard_of.items():
        if name not in headers[shard]:
            raise ValueError(f"{OP}: {folder / shard} lacks {name!r}, which the index puts there")
    for shard, entries in headers.items():
        for name in entries:
            if shard_of.get(name) != shard:
                found = f"puts into {shard_of[name]}" if name in shard_of else "lacks"
                raise ValueError(f"{OP}: {folder / shard} has {name!r}, which the index {found}")
    return {name: headers[shard][name] for name, shard in shard_of.items()}

"""Joins a checkpoint's tensors into weights, and reads each when it is looked up."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Union

import numpy as np
from paddle import Tensor

from ..._paddle import dtypes
from ...formats.tensor import QuantizedTensor
from .. import _files
from .._files import Entry
from . import shards, writers
from .config import read_config
from .errors import OP
from .layout import Config, Layout, Weight

# A tensor with such a name belongs to a quantized weight, of a layer or of stacked experts.
_PART_OF_LAYER = re.compile(
    r"(?<![^.])(weight_(packed|scale|scale_inv|scale_2|global_scale|zero_point|g_idx)"
    r"|pre_quant_scale|qscale_weight|qweight|qzeros|g_idx)$"
)
_PART_OF_STACK = re.compile(r"(?<=_proj)_(blocks|scales?|scale_inv|weight_scale(_2)?)$")


class _Unreadable(NamedTuple):
    message: str


_Item = Union[Entry, Weight, _Unreadable]


def read_checkpoint(folder: str | os.PathLike[str]) -> Mapping[str, Tensor | QuantizedTensor]:
    """Open a folder of safetensors files, as on the Hugging Face Hub, without reading a tensor yet.

    The result maps names to tensors, and reads one onto the current device at each look-up. The
    codes and scales of a quantized weight come as one `QuantizedTensor` of shape
    `[..., out_features, in_features]`. docs/checkpoints.md lists the layouts.

    Raises:
        ValueError: If a file is missing or damaged, or if the scheme is one that cannot be read.
            A look-up raises it for a weight whose tensors fit no layout, or that is not finite.
    """
    return open_checkpoint(_files.as_folder(OP, folder))


def open_checkpoint(path: Path) -> _Checkpoint:
    entries = shards.read_headers(path)
    config = read_config(path, any(name.endswith(".qweight") for name in entries))
    rest = dict(entries)
    items: dict[str, _Item] = {}
    for layout in (*config.layouts, *writers.LAYOUTS):
        items.update(_take_weights(layout, rest, entries, config))
    # Older releases of compressed-tensors write zero points even for symmetric schemes.
    ignored = ("_zero_point",) if config.is_symmetric else ()
    plain = [entry for entry in rest.values() if not entry.name.endswith(ignored)]
    faults = {}
    for entry in plain:
        if owner := _spoiled_weight(entry, items):
            faults[owner] = _Unreadable(
                f"{OP}: the {entry.dtype} tensor {entry.name!r} in {entry.path} is part of a "
                "weight in an unknown scheme, or of one that lacks its other tensors"
            )
        else:
            items[entry.name] = entry
    return _Checkpoint(path, {**items, **faults}, config.dtype)


def _take_weights(
    layout: Layout, rest: dict[str, Entry], entries: Mapping[str, Entry], config: Config
) -> Iterator[tuple[str, _Item]]:
    """Remove the tensors that are in this layout from `rest`, and yield their weights."""
    parts = layout.parts()
    rarest = max(parts, key=len)
    for stem in [name.removesuffix(rarest) for name in rest if name.endswith(rarest)]:
        if all(stem + s in rest and rest[stem + s].dtype in parts[s] for s in parts):
            found = [rest.pop(stem + suffix) for suffix in parts]
            try:
                yield stem + layout.name, layout.check(found, entries, config)
            except ValueError as error:
                yield stem + layout.name, _Unreadable(str(error))


def _spoiled_weight(entry: Entry, weights: Mapping[str, _Item]) -> str | None:
    """The weight that a tensor which no layout took is part of.

    Codes that are handed out as if they were values would silently ruin a model.
    """
    for pattern, replacement in ((_PART_OF_STACK, ""), (_PART_OF_LAYER, "weight")):
        owner, is_part = pattern.subn(replacement, entry.name)
        if is_part:
            return owner
    is_weight = entry.name.rpartition(".")[2] == "weight" or entry.name.endswith("_proj")
    is_plain = entry.dtype in (dtypes.FLOAT if is_weight else dtypes.ANY)
    return None if is_plain and entry.name not in weights else entry.name


class _Checkpoint(Mapping[str, "Tensor | QuantizedTensor"]):
    def __init__(self, folder: Path, items: dict[str, _Item], dtype: str) -> None:
        self._folder, self._items, self._dtype = folder, items, dtype

    def _item(self, name: str) -> Entry | Weight:
        item = self._items[name]
        if isinstance(item, _Unreadable):
            raise ValueError(item.message)
        return item

    def __getitem__(self, name: str) -> Tensor | QuantizedTensor:
        item = self._item(name)
        return _files.read_tensor(OP, item) if isinstance(item, Entry) else item.read(self._dtype)

    def is_quantized(self, name: str) -> bool:
        return not isinstance(self._item(name), Entry)

    def dtype_of(self, name: str) -> str:
        item = self._item(name)
        return item.dtype if isinstance(item, Entry) else self._dtype

    def are_copies(self, name: str, other: str) -> bool:
        """Whether both are plain tensors of one dtype, shape and checksum."""
        a, b = self._item(name), self._item(other)
        if not (isinstance(a, Entry) and isinstance(b, Entry)):
            return False
        sums = {zlib.crc32(_files.read_array(OP, entry).view(np.uint8).data) for entry in (a, b)}
        return (a.dtype, a.shape) == (b.dtype, b.shape) and len(sums) == 1

    def __contains__(self, name: object) -> bool:
        return name in self._items  # Mapping's own would read the tensor.

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._items))

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<checkpoint of {len(self)} tensors in {self._folder}>"

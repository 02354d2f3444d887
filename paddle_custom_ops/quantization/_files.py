"""Reads and writes safetensors and JSON files, for `read_checkpoint`, `save` and `load`.

The safetensors library parses and checks each header. The bytes are then read straight into a
tensor: the library's own readers lack FP8 for NumPy and for older Paddles, and cost a second copy.
"""

from __future__ import annotations

import functools
import json
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from paddle import DataParallel, Tensor, nn

from .. import _checks
from .._paddle import dtypes, memory, modes

# By their names in a header. Those that Paddle has everywhere are named as in `dtypes.ANY`.
_DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
}
_MAX_AXES = 8
_MAX_SIZE = 2**40  # The file bounds a tensor's size, but not the other axes of an empty one.


class Entry(NamedTuple):
    """A tensor in a file, not yet read. `dtype` is NumPy's name."""

    name: str
    dtype: str
    shape: list[int]
    path: Path
    offset: int
    stamp: tuple[int, int]
    checksum: int | None = None  # The CRC-32 that its bytes must have.


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes  # Not at the top, because importing it can take a second.

    return np.dtype(getattr(ml_dtypes, name, name))


def check_mode(op: str) -> None:
    if not modes.in_dynamic_mode():
        raise ValueError(f"{op}: tensors have values only in dygraph, so call it there")


def as_model(op: str, model: nn.Layer) -> nn.Layer:
    """As in `state_dict`, the stored names leave `DataParallel` out."""
    if not isinstance(model, nn.Layer):
        raise _checks.wrong_type(op, "model", "a Layer", model)
    check_mode(op)
    return model._layers if isinstance(model, DataParallel) else model


def as_folder(op: str, folder: str | os.PathLike[str]) -> Path:
    """It is absolute, so that a later change of the working directory does not matter."""
    if not isinstance(folder, (str, os.PathLike)):
        raise _checks.wrong_type(op, "folder", "a str or a path", folder)
    path = Path(folder).expanduser().absolute()
    if path.exists() and not path.is_dir():
        raise ValueError(f"{op}: folder must be a directory, but {path} is a file")
    return path


def read_json(op: str, path: Path) -> dict[str, Any]:
    _check_is_file(op, path)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{op}: {path} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise ValueError(f"{op}: {path} must hold an object, but has a {type(content).__name__}")
    return content


def read_header(op: str, folder: Path, shard: object) -> dict[str, Entry]:
    """The tensors of a file whose name comes from the folder itself, and so is not trusted."""
    if not isinstance(shard, str) or shard.startswith("/") or ".." in PurePosixPath(shard).parts:
        raise ValueError(f"{op}: a shard must be a file inside {folder}, but is {shard!r}")
    path = folder / shard
    _check_is_file(op, path)
    stamp = _stamp(path.stat())
    try:
        with safetensors.safe_open(path, "numpy") as file:
            views = {name: file.get_slice(name) for name in file.offset_keys()}
            found = {name: (view.get_dtype(), view.get_shape()) for name, view in views.items()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{op}: {path} is cut short, or no safetensors file ({error})") from None
    # The library has checked that the tensors lie end to end, and that the last ends the file.
    offset, entries = stamp[0], {}
    for name, (code, shape) in reversed(found.items()):
        if code not in _DTYPES:
            raise ValueError(f"{op}: {name!r} in {path} has the unsupported dtype {code}")
        if len(shape) > _MAX_AXES or math.prod(max(size, 1) for size in shape) > _MAX_SIZE:
            raise ValueError(f"{op}: {name!r} in {path} has the unsupported shape {shape}")
        offset -= math.prod(shape) * numpy_dtype(_DTYPES[code]).itemsize
        entries[name] = Entry(name, _DTYPES[code], shape, path, offset, stamp)
    return entries


def read_tensor(op: str, entry: Entry, dtype: str | None = None, place: Any = None) -> Tensor:
    """By default in its own dtype, and on the current device. Paddle must have the dtype."""

    def fill(buffer: Any) -> None:
        if dtype in (None, entry.dtype):
            _read_into(op, entry, buffer)
        else:
            np.frombuffer(buffer, numpy_dtype(dtype))[:] = read_array(op, entry)

    check_mode(op)
    return memory.filled(entry.shape, dtype or entry.dtype, place, fill)


def read_bytes(op: str, entry: Entry, shape: Sequence[int]) -> Tensor:
    """A tensor of one-byte elements as uint8, in another shape of the same size."""
    return read_tensor(op, entry._replace(dtype="uint8", shape=list(shape)))


def to_tensor(array: NDArray[Any]) -> Tensor:
    """On the current device. The array may have any strides, and is copied only once on the CPU."""

    def fill(buffer: Any) -> None:
        np.frombuffer(buffer, array.dtype).reshape(array.shape)[:] = array

    return memory.filled(list(array.shape), array.dtype.name, None, fill)


def read_array(op: str, entry: Entry) -> NDArray[Any]:
    """With one axis."""
    array = np.empty(math.prod(entry.shape), numpy_dtype(entry.dtype))
    _read_into(op, entry, array.view(np.uint8))
    return array


def write_shard(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns their checksums. It holds a copy of them all on the CPU."""
    arrays = {name: _as_array(tensor) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(arrays, path)
    return {
        name: zlib.crc32(array.reshape(-1).view(np.uint8).data) for name, array in arrays.items()
    }


def _as_array(tensor: Tensor) -> NDArray[Any]:
    dtype = numpy_dtype(dtypes.name_of(tensor.dtype))
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    # A strided tensor gives a strided array, and bfloat16 comes as uint16.
    return np.asarray(tensor.numpy(), order="C").reshape(tensor.shape).view(dtype)


def _check_is_file(op: str, path: Path) -> None:
    """Opening a pipe would wait for ever."""
    if not os.path.isfile(path):
        raise ValueError(f"{op}: {path} is missing, or is not a file")


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _read_into(op: str, entry: Entry, buffer: Any) -> None:
    _check_is_file(op, entry.path)
    with entry.path.open("rb") as file:
        file.seek(entry.offset)
        if file.readinto(buffer) != len(buffer) or _stamp(os.fstat(file.fileno())) != entry.stamp:
            raise ValueError(f"{op}: {entry.path} has changed since it was opened")
    if entry.checksum is not None and zlib.crc32(buffer) != entry.checksum:
        raise ValueError(f"{op}: {entry.path} is damaged: {entry.name!r} has the wrong checksum")

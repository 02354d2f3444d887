"""A quantized tensor, and its stored form."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from .. import _checks
from .._paddle import dtypes

FORMAT_BITS = {
    "fp8_e4m3": 8,
    "fp8_e5m2": 8,
    "fp8_e4m3_full": 8,
    "fp8_e5m2_full": 8,
    "fp12_e4m7": 12,
    "fp6_e3m2": 6,
    "fp6_e2m3": 6,
    "fp4_e2m1": 4,
}
FORMATS = tuple(FORMAT_BITS)
LAYOUTS = ("planar", "packed")
DTYPES = {"float32": paddle.float32, "float16": paddle.float16, "bfloat16": paddle.bfloat16}

_VERSION = 1
_SCALE_BYTES = 4
_MAX_AXES = 8
_PLACES = (core.Place, core.CPUPlace, core.CUDAPlace, core.CUDAPinnedPlace)


@dataclasses.dataclass(eq=False)
class QuantizedTensor:
    """What `quantize` returns. docs/quantization.md specifies its bytes.

    Attributes:
        codes: The packed codes, as uint8.
        scales: `[n_group, 1]` float32, or None in the packed layout, where `codes` holds them.
        shape: The shape of the tensor that it stands for,
        dtype: and that tensor's dtype.
        format: The name of the codes' number format.
        group_size: The elements of the last axis that share a scale.
        layout: "planar" or "packed".
    """

    codes: Tensor
    scales: Tensor | None
    shape: list[int]
    dtype: Any
    format: str
    group_size: int
    layout: str

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and the scales."""
        n_scale = 0 if self.scales is None else math.prod(self.scales.shape)
        return math.prod(self.codes.shape) + _SCALE_BYTES * n_scale

    def to(self, device: Any) -> QuantizedTensor:
        """The same on a device, given as a name such as "gpu:0" or as a Paddle place."""
        _check_device("to", device)
        codes, scales = (
            None if t is None else paddle.to_tensor(t, place=device)
            for t in (self.codes, self.scales)
        )
        return dataclasses.replace(self, codes=codes, scales=scales)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values for `paddle.save`, with the version of their format.

        Example:
            >>> q = pco.quantize(paddle.to_tensor([1.0, -6.0]), "fp4_e2m1")
            >>> pco.dequantize(QuantizedTensor.from_state_dict(q.state_dict())).tolist()
            [1.0, -6.0]
        """
        state = {
            "version": _VERSION,
            "codes": self.codes,
            "shape": [int(size) for size in self.shape],
            "dtype": dtype_name("state_dict", "q.dtype", self.dtype),
            "format": self.format,
            "group_size": self.group_size,
            "layout": self.layout,
        }
        return state if self.scales is None else {**state, "scales": self.scales}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> QuantizedTensor:
        """The reverse of `state_dict`. The tensors may be NumPy arrays.

        Raises:
            ValueError: If the state is incomplete or inconsistent, or from a later release.
        """
        op = "from_state_dict"
        if not isinstance(state, Mapping):
            raise _checks.wrong_type(op, "state", "a dict", state)
        try:
            return cls(**_read_fields(op, state))
        except KeyError as error:
            raise ValueError(f"{op}: state has no {error}") from None
        except TypeError as error:
            raise ValueError(str(error)) from None


def dtype_name(op: str, name: str, dtype: Any) -> str:
    """The name of a dtype that can be quantized, given by name or as Paddle's or NumPy's."""
    found = dtype
    if type(dtype) in dtypes.ENUMS:
        found = dtypes.name_of(dtype)
    elif isinstance(dtype, np.dtype) or dtype is np.float32 or dtype is np.float16:
        found = np.dtype(dtype).name
    if not isinstance(found, str):
        raise _checks.wrong_type(op, name, " or ".join(DTYPES), dtype)
    if found not in DTYPES:
        raise TypeError(f"{op}: {name} must be {' or '.join(DTYPES)}, but is {found}")
    return found


def _check_device(op: str, device: Any) -> None:
    """Paddle may end the process if it is asked for a GPU that is not there."""
    if isinstance(device, _PLACES):
        return
    if not isinstance(device, str):
        raise _checks.wrong_type(op, "device", "a name or a place", device)
    n_gpu = paddle.device.cuda.device_count()
    names = ["cpu", *(["gpu", "gpu_pinned"] if n_gpu else []), *(f"gpu:{i}" for i in range(n_gpu))]
    _checks.one_of(op, "device", device.lower(), tuple(names))


def _stored_shapes(
    shape: list[int], bits: int, group_size: int, packed: bool
) -> dict[str, list[int]]:
    *rows, width = shape or [1]
    group_size = max(min(group_size, width), 1)
    n_whole, rest = divmod(width, group_size)
    n_group = math.prod(rows) * (n_whole + (rest > 0))
    group_bytes = (group_size * bits + 7) // 8
    if packed:
        return {"codes": [n_group, group_bytes + _SCALE_BYTES]}
    return {
        "codes": [*rows, n_whole * group_bytes + (rest * bits + 7) // 8],
        "scales": [n_group, 1],
    }


def _read_fields(op: str, state: Mapping[str, Any]) -> dict[str, Any]:
    if _checks.integer(op, "version", state["version"], 1) > _VERSION:
        raise ValueError(
            f"{op}: state has version {state['version']}, but this release reads up to {_VERSION}"
        )
    _checks.one_of(op, "format", state["format"], FORMATS)
    _checks.one_of(op, "layout", state["layout"], LAYOUTS)
    if not isinstance(state["shape"], (list, tuple)):
        raise ValueError(f"{op}: shape must be a list, but is {type(state['shape']).__name__}")
    if len(state["shape"]) > _MAX_AXES:
        raise ValueError(f"{op}: shape must have at most {_MAX_AXES} axes, but has more")
    fields = {
        "scales": None,
        "shape": [_checks.integer(op, "shape", size, 0) for size in state["shape"]],
        "dtype": DTYPES[dtype_name(op, "dtype", state["dtype"])],
        "format": state["format"],
        "group_size": _checks.integer(op, "group_size", state["group_size"], 1),
        "layout": state["layout"],
    }
    bits, packed = FORMAT_BITS[state["format"]], state["layout"] == "packed"
    for name, shape in _stored_shapes(fields["shape"], bits, fields["group_size"], packed).items():
        tensor, dtype = state[name], "uint8" if name == "codes" else "float32"
        if isinstance(tensor, np.ndarray):
            if tensor.dtype != dtype:
                raise ValueError(f"{op}: {name} must be {dtype}, but is {tensor.dtype}")
            tensor = paddle.to_tensor(tensor)
        _checks.tensor(op, name, tensor, (dtype,))
        if list(tensor.shape) != shape:
            raise ValueError(f"{op}: {name} must have shape {shape}, but has {list(tensor.shape)}")
        fields[name] = tensor
    return fields

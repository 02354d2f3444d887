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
from . import schemes
from .schemes import GroupSize

DTYPES = {"float32": paddle.float32, "float16": paddle.float16, "bfloat16": paddle.bfloat16}

_VERSION = 2
# The tensors that a scheme may store, in the order of `flatten`.
FIELDS = ("codes", "scales", "outer_scales")
_MAX_AXES = 8
_PLACES = (core.Place, core.CPUPlace, core.CUDAPlace, core.CUDAPinnedPlace)


@dataclasses.dataclass(eq=False)
class QuantizedTensor:
    """What `quantize` returns. docs/quantization.md specifies its bytes.

    Attributes:
        codes: The packed codes, as uint8.
        scales: `[n_group, 1]`, or None in the packed layout, where `codes` holds them. They are
            float32, or uint8 in the MX formats and nvfp4.
        shape: The shape of the tensor that it stands for,
        dtype: and that tensor's dtype.
        format: The name of the scheme.
        group_size: The elements of the last axis that share a scale, or a block's (rows, columns).
        layout: "planar" or "packed".
        outer_scales: For nvfp4, `[n_matrix * parts, 2]` float32: a multiplier and a divisor for
            each of the equal parts into which a matrix's rows are split. Otherwise None.
    """

    codes: Tensor
    scales: Tensor | None
    shape: list[int]
    dtype: Any
    format: str
    group_size: GroupSize
    layout: str
    outer_scales: Tensor | None = None

    def _tensors(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None}

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and of all scales."""
        return sum(
            math.prod(getattr(self, field.name).shape) * schemes.DTYPE_BYTES[field.dtype]
            for field in schemes.stored_fields(self.format, self.layout)
        )

    def to(self, device: Any) -> QuantizedTensor:
        """The same on a device, given as a name such as "gpu:0" or as a Paddle place."""
        _check_device("to", device)
        moved: dict[str, Any] = {
            name: paddle.to_tensor(tensor, place=device) for name, tensor in self._tensors().items()
        }
        return dataclasses.replace(self, **moved)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values for `paddle.save`, with the version of their format.

        That is the lowest version that can hold them, so that earlier releases open what they can.

        Example:
            >>> q = pco.quantize(paddle.to_tensor([1.0, -6.0]), "fp4_e2m1")
            >>> pco.dequantize(QuantizedTensor.from_state_dict(q.state_dict())).tolist()
            [1.0, -6.0]
        """
        group_size = check_scheme("state_dict", self.format, self.group_size, self.layout, "q.")
        return {
            "version": 1 if schemes.fits_version_1(self.format, group_size) else 2,
            "shape": [int(size) for size in self.shape],
            "dtype": dtype_name("state_dict", "q.dtype", self.dtype),
            "format": self.format,
            "group_size": list(group_size) if isinstance(group_size, tuple) else group_size,
            "layout": self.layout,
            **self._tensors(),
        }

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
            return cls(**_read_state(op, state))
        except KeyError as error:
            raise ValueError(f"{op}: state has no {error}") from None
        except TypeError as error:
            raise ValueError(str(error)) from None


# A quantized tensor as plain values, since SOT can pass no object to a function that is traced
# whole. Such a function must take it as one argument: in `*flat`, SOT would not fix an open size.
Flat = tuple[Any, ...]


def flatten(q: QuantizedTensor) -> Flat:
    return (q.codes, q.scales, q.outer_scales), q.shape, q.format, q.group_size, q.layout


def unflatten(flat: Flat, dtype: Any) -> QuantizedTensor:
    (codes, scales, outer_scales), shape, format, group_size, layout = flat
    return QuantizedTensor(
        codes, scales, list(shape), dtype, format, group_size, layout, outer_scales
    )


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


def check_scheme(
    op: str, format: str, group_size: GroupSize, layout: str, prefix: str = ""
) -> GroupSize:
    """Check these attributes of a quantized tensor, and return its group size in the usual form."""
    resolved = schemes.resolve_group_size(op, format, group_size, prefix)
    if resolved is None:
        raise _checks.wrong_type(op, f"{prefix}group_size", "an int or (rows, columns)", None)
    schemes.check_layout(op, format, resolved, layout, prefix)
    return resolved


def _check_device(op: str, device: Any) -> None:
    """Paddle may end the process if it is asked for a GPU that is not there."""
    if isinstance(device, _PLACES):
        return
    if not isinstance(device, str):
        raise _checks.wrong_type(op, "device", "a name or a place", device)
    n_gpu = paddle.device.cuda.device_count()
    names = ["cpu", *(["gpu", "gpu_pinned"] if n_gpu else []), *(f"gpu:{i}" for i in range(n_gpu))]
    _checks.one_of(op, "device", device.lower(), tuple(names))


def _read_state(op: str, state: Mapping[str, Any]) -> dict[str, Any]:
    if _checks.integer(op, "version", state["version"], 1) > _VERSION:
        raise ValueError(
            f"{op}: state has version {state['version']}, but this release reads up to {_VERSION}"
        )
    format, layout = state["format"], state["layout"]
    group_size = check_scheme(op, format, state["group_size"], layout)
    if not isinstance(state["shape"], (list, tuple)):
        raise ValueError(f"{op}: shape must be a list, but is {type(state['shape']).__name__}")
    if len(state["shape"]) > _MAX_AXES:
        raise ValueError(f"{op}: shape must have at most {_MAX_AXES} axes, but has more")
    shape = [_checks.integer(op, "shape", size, 0) for size in state["shape"]]
    members = {
        "scales": None,
        "shape": shape,
        "dtype": DTYPES[dtype_name(op, "dtype", state["dtype"])],
        "format": format,
        "group_size": group_size,
        "layout": layout,
    }
    shapes = schemes.stored_shapes(shape, format, group_size, layout)
    known = schemes.SCHEMES[format].fields
    for name in FIELDS:
        if name not in known and state.get(name) is not None:
            raise ValueError(f"{op}: {name} must be left out for {format}, but is given")
    for name, expected in shapes.items():
        members[name] = _read_tensor(op, name, state[name], known[name].dtype)
        found = list(members[name].shape)
        if known[name].per == "part":
            _check_outer_shape(op, found, n_matrix=expected[0], height=[1, 1, *shape][-2])
        elif found != expected:
            raise ValueError(f"{op}: {name} must have shape {expected}, but has {found}")
    return members


def _read_tensor(op: str, name: str, value: Any, dtype: str) -> Tensor:
    if isinstance(value, np.ndarray):
        if value.dtype != dtype:
            raise ValueError(f"{op}: {name} must be {dtype}, but is {value.dtype}")
        value = paddle.to_tensor(value)
    _checks.tensor(op, name, value, (dtype,))
    return value


def _check_outer_shape(op: str, found: list[int], n_matrix: int, height: int) -> None:
    parts = max(found[0] // n_matrix, 1) if found and n_matrix else 1
    if found != [n_matrix * parts, 2] or height % parts:
        raise ValueError(
            f"{op}: outer_scales must have shape [{n_matrix} * parts, 2], where parts divides "
            f"{height}, but has {found}"
        )

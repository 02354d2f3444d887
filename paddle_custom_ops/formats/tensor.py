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

_VERSION = 3
# The tensors that a scheme may store, in the order of `flatten`.
FIELDS = ("codes", "scales", "outer_scales", "zeros", "order")
_MAX_AXES = 8
_PLACES = (core.Place, core.CPUPlace, core.CUDAPlace, core.CUDAPinnedPlace)


@dataclasses.dataclass(eq=False)
class QuantizedTensor:
    """What `quantize` returns. docs/storage.md specifies its bytes.

    Attributes:
        codes: The packed codes, as uint8.
        scales: `[n_group, 1]`, or None in the packed layout, where `codes` holds them. They are
            float32, or uint8 in the MX formats and nvfp4. Those of integers may have 16 bits.
        shape: The shape of the tensor that it stands for,
        dtype: and that tensor's dtype.
        format: The name of the scheme.
        group_size: The elements of the last axis that share a scale, or a block's (rows, columns).
        layout: "planar" or "packed".
        outer_scales: For nvfp4, `[n_matrix * parts, 2]` float32: a multiplier and a divisor for
            each of the equal parts into which a matrix's rows are split. Otherwise None.
        zeros: For uint4 and uint8, `[n_group, 1]` uint8: the code that stands for 0.
        order: For integers whose groups are reordered, `[n_matrix * parts, columns]` int32: the
            column that each stored one stands for.
    """

    codes: Tensor
    scales: Tensor | None
    shape: list[int]
    dtype: Any
    format: str
    group_size: GroupSize
    layout: str
    outer_scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None

    def _tensors(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None}

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and of all other tensors."""
        tensors = self._tensors().values()
        return sum(math.prod(t.shape) * schemes.DTYPE_BYTES[dtypes.of(t)] for t in tensors)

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
            "version": schemes.lowest_version(self.format, group_size),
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
    tensors = q.codes, q.scales, q.outer_scales, q.zeros, q.order
    return tensors, q.shape, q.format, q.group_size, q.layout


def unflatten(flat: Flat, dtype: Any) -> QuantizedTensor:
    (codes, scales, outer_scales, zeros, order), shape, format, group_size, layout = flat
    return QuantizedTensor(
        codes, scales, list(shape), dtype, format, group_size, layout, outer_scales, zeros, order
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
    n_matrix, height = math.prod(shape[:-2]), [1, 1, *shape][-2]
    if schemes.SCHEMES[format].is_integer and len(shape) > 1 and state.get("order") is not None:
        known, shapes["order"] = {**known, "order": schemes.ORDER}, [n_matrix, shape[-1]]
    for name in FIELDS:
        if name not in known and state.get(name) is not None:
            raise ValueError(f"{op}: {name} must be left out for {format}, but is given")
    for name, expected in shapes.items():
        members[name] = _read_tensor(op, name, state[name], known[name].dtypes)
        found = list(members[name].shape)
        if known[name].per == "part":
            _check_parts(op, name, found, expected, height)
        elif found != expected:
            raise ValueError(f"{op}: {name} must have shape {expected}, but has {found}")
    if "order" in members and (np.sort(members["order"].numpy()) != np.arange(shape[-1])).any():
        raise ValueError(f"{op}: each row of order must hold each column once, but one does not")
    return members


def _read_tensor(op: str, name: str, value: Any, allowed: tuple[str, ...]) -> Tensor:
    if isinstance(value, np.ndarray):
        if value.dtype.name == "bfloat16":
            value = value.view(np.uint16)  # As Paddle has it.
        if ("bfloat16" if value.dtype == np.uint16 else str(value.dtype)) not in allowed:
            raise ValueError(f"{op}: {name} must be {' or '.join(allowed)}, but is {value.dtype}")
        value = paddle.to_tensor(value)
    _checks.tensor(op, name, value, allowed)
    return value


def _check_parts(op: str, name: str, found: list[int], whole: list[int], height: int) -> None:
    """`whole` is the shape for matrices of one part."""
    n_matrix, length = whole
    parts = max(found[0] // n_matrix, 1) if found and n_matrix else 1
    if found != [n_matrix * parts, length] or height % parts:
        raise ValueError(
            f"{op}: {name} must have shape [{n_matrix} * parts, {length}], where parts divides "
            f"{height}, but has {found}"
        )

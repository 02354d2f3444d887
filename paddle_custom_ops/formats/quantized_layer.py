"""What every quantized layer shares: it holds codes and scales as buffers."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase

from .. import _checks
from .._paddle import dtypes, modes, tracing
from .._paddle.read_only import ReadOnly
from . import schemes
from .arguments import check_activations
from .functions import dequantize, quantize
from .schemes import GroupSize
from .tensor import FIELDS, Flat, QuantizedTensor, unflatten

# A layer's quantized weights by role. A role is usually the name of the float layer's parameter.
ByRole = Mapping[str, QuantizedTensor]

# Saved states hold these names. They keep out codes that have the same shape and another meaning.
_BUFFER_NAME = "{role}_v{version}_{format}_g{group}_{field}"
_READ_ONLY = (
    "the weight of a quantized layer cannot be written to. Change it before quantize_model, or "
    "name the layer in skip."
)


class QuantizedLayer(nn.Layer):
    """A layer whose weights are frozen, and stored only as codes and scales.

    Its `_dtype` is the one that float weights would have, so it follows `Layer.to`.
    """

    _has_float_weights = False  # Whether `_float_weight` may be read.
    activations: str | None = None  # As in `quantized_matmul`, for a layer that multiplies.

    @classmethod
    def _empty(cls) -> Any:
        """A layer with nothing in it, for the constructors that do not quantize."""
        layer = cls.__new__(cls)
        nn.Layer.__init__(layer)
        return layer

    @classmethod
    def _replacing(cls, layer: nn.Layer, weights: ByRole) -> QuantizedLayer:
        """One that computes what `layer` does, with these weights. It reads no values."""
        raise NotImplementedError

    def _hold(self, weights: ByRole) -> None:
        """Register the tensors of weights in the planar layout, without copying them."""
        # For each of `FIELDS`, or "" if the scheme lacks it.
        self._buffer_names: dict[str, list[str]] = {}
        self._descriptions: dict[str, tuple[list[int], str, GroupSize]] = {}
        self._original_dtypes = {role: q.dtype for role, q in weights.items()}
        for role, q in weights.items():
            group_size = _fitted_group(q)
            version = schemes.lowest_version(q.format, group_size)
            group = "x".join(map(str, group_size)) if isinstance(group_size, tuple) else group_size
            format = q.format if q.order is None else f"{q.format}_reordered"
            stem = {"role": role, "version": version, "format": format, "group": group}
            # Interned, so that looking one up in hundreds of experts compares no characters.
            names = {f: sys.intern(_BUFFER_NAME.format(field=f, **stem)) for f in q._tensors()}
            for field, name in names.items():
                self.register_buffer(name, getattr(q, field))
            self._buffer_names[role] = [names.get(field, "") for field in FIELDS]
            self._descriptions[role] = list(q.shape), q.format, group_size
            self._dtype = dtypes.name_of(q.dtype)

    def _activations_repr(self) -> str:
        """For the end of `extra_repr`."""
        return f", activations={self.activations}" if self.activations else ""

    def _flat(self, role: str) -> Flat:
        shape, format, group_size = self._descriptions[role]
        tensors = [getattr(self, name) if name else None for name in self._buffer_names[role]]
        return tensors, shape, format, group_size, "planar"

    def _weights(self) -> dict[str, QuantizedTensor]:
        return {
            role: unflatten(self._flat(role), dtype)
            for role, dtype in self._original_dtypes.items()
        }

    def _can_take(self, weights: ByRole) -> bool:
        """Whether its buffers have the meaning and the shapes that these weights need."""

        def form(q: QuantizedTensor) -> list[Any]:
            tensors = [(t.shape, t.dtype) for t in q._tensors().values()]
            return [q.shape, q.format, _fitted_group(q), *tensors]

        own = {role: form(q) for role, q in self._weights().items()}
        return own == {role: form(q) for role, q in weights.items()}

    def _as_floats(self, role: str, transposed: bool) -> Tensor:
        """The dequantized values, as the float layer's parameter of this role has them."""
        return _expanded(self._dtype, transposed, self._flat(role))

    def _float_weight(self, role: str, transposed: bool) -> Tensor:
        """A dequantized copy, for model code that reads the replaced layer's parameter."""
        if not self._has_float_weights:
            raise AttributeError(f"{type(self).__name__} has no {role}: it is stored quantized")
        _warn_of_copy()
        copy = self._read_only(self._as_floats(role, transposed))
        if isinstance(copy, ReadOnly) and role == "weight":
            copy._codes = self._flat(role)[0][0]
        return copy

    def _read_only(self, copy: Tensor) -> Tensor:
        if not modes.in_dynamic_mode():
            return copy
        return ReadOnly(copy, _READ_ONLY, self._report_lost_write)

    def _report_lost_write(self) -> None:
        def refuse(*_: Any) -> None:
            hook.remove()
            raise ValueError(f"{type(self).__name__}: an earlier write was lost: {_READ_ONLY}")

        hook = self.register_forward_pre_hook(refuse)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(value, "_codes") and any(value._codes is own for own in self._buffers.values()):
            return  # It ties this layer to one whose codes it shares already.
        if name in ("weight", "gate_up_proj", "down_proj"):
            raise ValueError(f"{type(self).__name__}: {_READ_ONLY}")
        if name == "activations" and value != self.activations:
            self._check_activations(type(self).__name__, value)
            tracing.forget_programs(list(self.buffers()))
        super().__setattr__(name, value)

    def _set_activations(self, op: str, activations: str | None) -> None:
        """For a layer that no program holds. Looking for those takes milliseconds."""
        self._check_activations(op, activations)
        object.__setattr__(self, "activations", activations)

    def _check_activations(self, op: str, activations: str | None) -> None:
        for role, (_, format, _) in self._descriptions.items():
            check_activations(op, activations, role, format)

    def _apply(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        """`Layer.to` and `amp.decorate` come through here: move the buffers, but cast none."""

        def keep_buffer_dtypes(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            return func(tensor, device, None if is_buffer else dtype, blocking)

        before = self._dtype
        super()._apply(keep_buffer_dtypes, *args, **kwargs)
        if self._dtype is None:  # Paddle leaves that after a move without a cast.
            self._dtype = before


@tracing.traced_whole
def _expanded(dtype: Any, transposed: bool, flat: Flat) -> Tensor:
    weight = dequantize(unflatten(flat, dtype))
    return _swap_last_axes(weight) if transposed else weight


def _warn_of_copy() -> None:
    warnings.warn(
        "this reads the weight of a quantized layer, which dequantizes all of it each time. Name "
        "the layer in quantize_model's skip to keep it as it was.",
        stacklevel=4,
    )


def _swap_last_axes(x: Tensor) -> Tensor:
    *rest, rows, columns = range(len(x.shape))
    return x.transpose([*rest, columns, rows])


def _fitted_group(q: QuantizedTensor) -> GroupSize:
    """No larger than the matrix, so that group sizes of one meaning give one buffer name."""
    if schemes.SCHEMES[q.format].group_size:
        return q.group_size
    block = schemes.block_of(q.group_size)
    rows, columns = (max(min(size, limit), 1) for size, limit in zip(block, q.shape[-2:]))
    return columns if rows == 1 else (rows, columns)


def quantize_weight(
    op: str, name: str, weight: Tensor, transposed: bool, format: str, group_size: GroupSize | None
) -> QuantizedTensor:
    """If `transposed`, its last two axes are `[in, out]`, as in `nn.Linear`."""
    if not modes.in_dynamic_mode():
        raise ValueError(f"{op}: {name} has values only in dygraph, so make the layer there")
    _checks.tensor(op, name, weight, dtypes.UP_TO_FLOAT32)
    if all(weight.shape) and not weight._is_initialized():
        raise ValueError(f"{op}: {name} must have values, but was made under LazyGuard")
    weight = weight.detach()
    try:
        return quantize(_swap_last_axes(weight) if transposed else weight, format, group_size)
    except ValueError as error:
        raise ValueError(f"{op}: {name} cannot be quantized ({error})") from None


def as_bias(op: str, name: str, bias: Tensor | None, shape: list[int]) -> Tensor | None:
    """A parameter is shared. Any other tensor is copied into one, so that states hold it."""
    if bias is None:
        return None
    _checks.tensor(op, name, bias, dtypes.UP_TO_FLOAT32)
    if list(bias.shape) != shape:
        raise ValueError(f"{op}: {name} must have shape {shape}, but has {list(bias.shape)}")
    if isinstance(bias, EagerParamBase):
        return bias
    return EagerParamBase.from_tensor(paddle.to_tensor(bias.detach(), place=bias.place))

"""A layer that holds the weights of gated experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Union

import paddle
from paddle import Tensor, nn

from .. import _checks
from .._paddle import tracing
from ..formats.quantized_layer import ByRole, QuantizedLayer, as_bias
from ..formats.stacking import as_planar, stack
from ..formats.tensor import QuantizedTensor
from ._weights import quantized
from .experts import _ACTIVATIONS, Adapter, _fused_experts
from .permute import _check_routing
from .routing import MAX_GATE_EXPERTS, Routing

_MAX_SIZE = 2**29

_Quantized = Union[QuantizedTensor, Sequence[QuantizedTensor]]


class StackedLayer(nn.Layer):
    """Experts whose weights are stacked, and to which `add_lora` may add sublayers."""

    _adapter_names: tuple[str, ...] = ()

    def _adapters(self) -> list[Adapter]:
        adapters = []
        for name in self._adapter_names:
            adapters.append(getattr(self, name).operands())
        return adapters


class GatedExperts(StackedLayer):
    """The stacked weights of `n_expert` gated MLPs. `experts(x, routing)` calls `fused_experts`.

    Attributes:
        gate_up_proj: `[n_expert, hidden, 2 * width]`, with the gate's columns first.
        down_proj: `[n_expert, width, hidden]`.
        gate_up_bias: `[n_expert, 2 * width]`, or None without `bias`.
        down_bias: `[n_expert, hidden]`, or None.

    Example:
        >>> experts = GatedExperts(n_expert=4, hidden=8, width=16)
        >>> list(experts(paddle.randn([5, 8]), pco.moe.route(paddle.randn([5, 4]), k=2)).shape)
        [5, 8]
    """

    def __init__(
        self,
        n_expert: int,
        hidden: int,
        width: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
    ) -> None:
        super().__init__()
        op = "GatedExperts"
        self.n_expert = n_expert = _checks.integer(op, "n_expert", n_expert, 1, MAX_GATE_EXPERTS)
        hidden = _checks.integer(op, "hidden", hidden, 1, _MAX_SIZE)
        width = _checks.integer(op, "width", width, 1, _MAX_SIZE)
        _checks.one_of(op, "activation", activation, _ACTIVATIONS)
        bias = _checks.flag(op, "bias", bias)
        self._activation = activation
        self._dtype = paddle.get_default_dtype()

        def matrices(*shape: int) -> Tensor:
            like_a_linear = nn.initializer.XavierUniform(fan_in=hidden, fan_out=width)
            return self.create_parameter([n_expert, *shape], default_initializer=like_a_linear)

        def vectors(size: int) -> Tensor | None:
            return self.create_parameter([n_expert, size], is_bias=True) if bias else None

        self.gate_up_proj = matrices(hidden, 2 * width)
        self.down_proj = matrices(width, hidden)
        self.gate_up_bias = vectors(2 * width)
        self.down_bias = vectors(hidden)

    @staticmethod
    def from_quantized(
        gate_up: _Quantized | Sequence[Sequence[QuantizedTensor]],
        down: _Quantized,
        *,
        activation: str = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        interleaved: bool = False,
        activations: str | None = None,
    ) -> GatedExperts:
        """Experts whose weights are frozen, and stored only as codes and scales.

        The layer shares the tensors of a stacked weight, if it is planar. It stacks a list into new
        ones, without changing a value.

        Args:
            gate_up: `[n_expert, 2 * width, hidden]`, with the gate's rows first. Or a list with a
                `[2 * width, hidden]` or a `(gate, up)` pair of `[width, hidden]` for each expert.
            down: `[n_expert, hidden, width]`, or a list of `[hidden, width]`.
            activation: As in `fused_experts`.
            gate_up_bias: `[n_expert, 2 * width]`. A parameter is shared, and any other tensor is
                copied into one.
            down_bias: `[n_expert, hidden]`, likewise.
            interleaved: Whether the gate's rows are the even ones and up's the odd ones.
            activations: As in `fused_experts`. The attribute of this name may be set later.

        Example:
            >>> gate_up, down = paddle.randn([4, 64, 32]), paddle.randn([4, 32, 32])
            >>> experts = GatedExperts.from_quantized(pco.quantize(gate_up), pco.quantize(down))
            >>> list(experts(paddle.randn([5, 32]), pco.moe.route(paddle.randn([5, 4]), 2)).shape)
            [5, 32]
        """
        op = "from_quantized"
        _checks.one_of(op, "activation", activation, _ACTIVATIONS)
        interleaved = _checks.flag(op, "interleaved", interleaved)
        has_pairs = isinstance(gate_up, (list, tuple)) and any(map(_is_list, gate_up))
        role = "gate_up_interleaved" if interleaved else "gate_up_proj"
        weights = {
            role: _stacked(op, "gate_up", gate_up, has_pairs),
            "down_proj": _stacked(op, "down", down, False),
        }
        if has_pairs and interleaved:
            raise ValueError(f"{op}: interleaved must be False when gate_up holds (gate, up) pairs")
        layer = QuantizedExperts._made_of(weights, activation, gate_up_bias, down_bias)
        layer._set_activations(op, activations)
        return layer

    @tracing.traced_forward
    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        _check_routing("fused_experts", routing)
        _, weights, _, counts, _, rows, sources = routing
        gate_up, down = self.gate_up_proj, self.down_proj
        rest = self.gate_up_bias, self.down_bias, self._activation, False, self._adapters()
        return _fused_experts(x, weights, counts, rows, sources, gate_up, down, *rest)


class QuantizedExperts(QuantizedLayer, GatedExperts):
    """What `GatedExperts.from_quantized` and `quantize_model` make."""

    @classmethod
    def _made_of(
        cls,
        weights: ByRole,
        activation: str,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
    ) -> QuantizedExperts:
        op = "from_quantized"
        (role,) = set(weights) - {"down_proj"}
        n_expert, hidden, width = weights["down_proj"].shape
        expected, found = [n_expert, 2 * width, hidden], weights[role].shape
        if found != expected:
            raise ValueError(
                f"{op}: gate_up must have shape {expected} to go with down, but has {found}"
            )
        if not (0 < n_expert <= MAX_GATE_EXPERTS and hidden and width):
            raise ValueError(
                f"{op}: down must hold 1 to {MAX_GATE_EXPERTS} matrices that are not empty, "
                f"but has shape {[n_expert, hidden, width]}"
            )
        layer = cls._empty()
        layer._hold({role: weights[role], "down_proj": weights["down_proj"]})
        layer.n_expert, layer._activation, layer._gate_up_role = n_expert, activation, role
        layer.gate_up_bias = as_bias(op, "gate_up_bias", gate_up_bias, [n_expert, 2 * width])
        layer.down_bias = as_bias(op, "down_bias", down_bias, [n_expert, hidden])
        return layer

    @classmethod
    def _replacing(cls, layer: nn.Layer, weights: ByRole) -> QuantizedExperts:
        if cls in (QuantizedExperts, InterleavedExperts):
            cls = InterleavedExperts if "gate_up_interleaved" in weights else QuantizedExperts
        biases = map(layer._parameters.get, ("gate_up_bias", "down_bias"))
        return cls._made_of(weights, layer._activation, *biases)

    def _as_floats(self, role: str, transposed: bool) -> Tensor:
        return super()._as_floats(role if role == "down_proj" else self._gate_up_role, transposed)

    @property
    def gate_up_proj(self) -> Tensor:
        return self._float_weight("gate_up_proj", True)

    @property
    def down_proj(self) -> Tensor:
        return self._float_weight("down_proj", True)

    @tracing.traced_forward
    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        _check_routing("fused_experts", routing)
        _, weights, _, counts, _, rows, sources = routing
        role = self._gate_up_role
        gate_up, down = quantized(self._flat(role)), quantized(self._flat("down_proj"))
        rest = self._stored_bias(), self.down_bias, self._activation, role == "gate_up_interleaved"
        last = self._adapters(), self.activations
        return _fused_experts(x, weights, counts, rows, sources, gate_up, down, *rest, *last)

    def _stored_bias(self) -> Tensor | None:
        return self.gate_up_bias

    def extra_repr(self) -> str:
        (n_expert, hidden, width), format, _ = self._descriptions["down_proj"]
        weights = f"n_expert={n_expert}, hidden={hidden}, width={width}, format={format}"
        return weights + self._activations_repr()


class InterleavedExperts(QuantizedExperts):
    """What `load` makes of interleaved weights. It shows them gate first, like float ones."""

    def _as_floats(self, role: str, transposed: bool) -> Tensor:
        values = super()._as_floats(role, transposed)
        return values if role == "down_proj" else _gate_first(values)

    def _stored_bias(self) -> Tensor | None:
        return self._parameters.get("gate_up_bias")

    @property
    def gate_up_bias(self) -> Tensor | None:
        bias = self._stored_bias()
        return None if bias is None else self._read_only(_gate_first(bias))

    @gate_up_bias.setter
    def gate_up_bias(self, _: None) -> None:
        """Paddle stores a parameter itself, and comes here only for None."""


def _gate_first(x: Tensor) -> Tensor:
    return paddle.concat([x[..., 0::2], x[..., 1::2]], axis=-1)


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple))


def _stacked(op: str, name: str, weight: Any, has_pairs: bool) -> QuantizedTensor:
    if not _is_list(weight):
        return as_planar(op, name, weight, 3)
    if not weight:
        raise ValueError(f"{op}: {name} must hold a matrix for each expert, but is empty")
    if has_pairs and not all(_is_list(pair) and len(pair) == 2 for pair in weight):
        raise ValueError(f"{op}: if {name} holds one (gate, up) pair, it must hold only pairs")
    return stack(op, name, weight if has_pairs else [[matrix] for matrix in weight])

"""A layer that holds the weights of gated experts."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from .. import _checks
from .._paddle import tracing
from .experts import _ACTIVATIONS, _fused_experts
from .permute import _check_routing
from .routing import MAX_GATE_EXPERTS, Routing

_MAX_SIZE = 2**29


class GatedExperts(nn.Layer):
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

    @tracing.traced_forward
    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        _check_routing("fused_experts", routing)
        _, weights, _, counts, _, rows, sources = routing
        return _fused_experts(
            x,
            weights,
            counts,
            rows,
            sources,
            self.gate_up_proj,
            self.down_proj,
            self.gate_up_bias,
            self.down_bias,
            self._activation,
            False,
        )

"""Low-rank adapters, which train beside frozen weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from paddle import Tensor, nn

from .. import _checks
from ..formats.layers import QuantizedLinear
from . import replacement, sublayers

_MAX_RANK = 2**16


class LoRALinear(nn.Layer):
    """`base(x) + scale * x @ lora_A @ lora_B`. The two matrices are float32, whatever `x` is."""

    def __init__(self, base: nn.Layer, rank: int, scale: float) -> None:
        super().__init__()
        if isinstance(base, QuantizedLinear):
            n_in, n_out = base.in_features, base.out_features
        else:
            n_in, n_out = base.weight.shape
        bound = max(n_in, 1) ** -0.5
        random, zeros = nn.initializer.Uniform(-bound, bound), nn.initializer.Constant(0)
        self.base, self.scale, self.training = base, scale, base.training
        self.lora_A = self.create_parameter([n_in, rank], None, "float32", False, random)
        self.lora_B = self.create_parameter([rank, n_out], None, "float32", False, zeros)

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        y = self.base(x, *arguments, **options)
        update = x.astype(self.lora_A.dtype) @ self.lora_A * self.scale @ self.lora_B
        return y + update.astype(y.dtype)


def add_lora(
    model: nn.Layer, targets: Iterable[str], rank: int = 8, alpha: float = 8.0
) -> dict[str, Tensor]:
    """Give linear layers a LoRA adapter each, and freeze every other parameter of `model`.

    The adapters start at zero, so the model computes what it did. If this raises, it is unchanged.

    Args:
        model: Changed in place.
        targets: Quantized or float linear layers: full names, or patterns such as "*.q_proj".
        rank: The inner size of each adapter's two matrices.
        alpha: An adapter's output is scaled by `alpha / rank`.

    Returns:
        The parameters of all the model's adapters, by their names in its state.

    Example:
        >>> model = paddle.nn.Sequential(pco.quantization.QuantizedLinear(paddle.nn.Linear(8, 8)))
        >>> list(add_lora(model, ["0"], rank=2))
        ['0.lora_A', '0.lora_B']
    """
    op = "add_lora"
    if not isinstance(model, nn.Layer):
        raise _checks.wrong_type(op, "model", "a Layer", model)
    rank = _checks.integer(op, "rank", rank, 1, _MAX_RANK)
    alpha = _checks.float32(op, "alpha", alpha, _checks.FLOAT32_TINY)
    slots = list(sublayers.slots(model))
    names = set(sublayers.matching(op, "targets", slots, targets))
    if not names:
        raise ValueError(f"{op}: targets must name at least one layer, but is empty")
    adapters = {}
    for name, parent, _, layer in (slot for slot in slots if slot.name in names):
        if not isinstance(layer, (nn.Linear, QuantizedLinear)) or isinstance(parent, LoRALinear):
            raise ValueError(
                f"{op}: targets must name linear layers that have no adapter, "
                f"but {name!r} is a {type(layer).__name__} in a {type(parent).__name__}"
            )
        adapters[id(layer)] = LoRALinear(layer, rank, alpha / rank)
    replacement.install(
        model, {s.name: adapters[id(s.layer)] for s in slots if id(s.layer) in adapters}
    )
    trained = {
        f"{name}.{key}": parameter
        for name, layer in model.named_sublayers()
        if isinstance(layer, LoRALinear)
        for key, parameter in layer.named_parameters(include_sublayers=False)
    }
    ids = set(map(id, trained.values()))
    for parameter in model.parameters():
        parameter.stop_gradient = id(parameter) not in ids
    return trained

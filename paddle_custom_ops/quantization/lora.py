"""Low-rank adapters, which train beside frozen weights."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from paddle import Tensor, nn
from paddle.framework import io

from .. import _checks
from .._paddle import dtypes, marks, patches, tracing
from ..formats.layers import QuantizedLinear
from . import replacement, rules, sublayers

_MAX_RANK = 2**16


class LoRALinear(nn.Layer):
    """`base(x) + alpha / rank * x @ lora_A @ lora_B`. The two matrices are float32."""

    def __init__(self, base: nn.Layer, n_in: int, n_out: int, rank: int, alpha: float) -> None:
        super().__init__()
        bound = max(n_in, 1) ** -0.5
        random, zeros = nn.initializer.Uniform(-bound, bound), nn.initializer.Constant(0)
        self.base, self.training = base, base.training
        self._alpha, self._scale = alpha, alpha / rank
        self.lora_A = self.create_parameter([n_in, rank], None, "float32", False, random)
        self.lora_B = self.create_parameter([rank, n_out], None, "float32", False, zeros)
        self._mark = marks.add(self, f"alpha_{alpha:.9g}")
        self._prepare()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare()

    def _prepare(self) -> None:
        """A copy of a parameter loses its attributes, and another process has wrapped nothing."""
        self.lora_B._mark = self._mark
        patches.keep_gradients_under_recompute()
        for name in vars(io).keys() & {"_legacy_save", "_pickle_save", "_safe_save"}:
            patches.wrap(io, name, _save)

    @property
    def scale(self) -> float:
        return self._scale

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        y = self.base(x, *arguments, **options)
        return _add_update(y, x, self.lora_A, self.lora_B, self._scale)


@tracing.traced_whole
def _add_update(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    if dtypes.lacks_arithmetic(a):  # `Layer.to` has cast the adapter.
        a, b = a.astype("float32"), b.astype("float32")
    return dtypes.add(y, x.astype(a.dtype) @ a * scale @ b)


def _save(stock: Callable[..., None], value: Any, *arguments: Any, **options: Any) -> None:
    """`paddle.save` of a dict of adapters also stores their alpha, as a model's state does."""
    stock(_with_marks(value), *arguments, **options)


def _with_marks(value: Any) -> Any:
    if type(value) not in (dict, collections.OrderedDict):
        return value
    result = type(value)((key, _with_marks(item)) for key, item in value.items())
    for key, item in value.items():
        if str(key).endswith("lora_B") and (mark := getattr(item, "_mark", None)):
            result.setdefault(key.removesuffix("lora_B") + mark, marks.value())
    return result


def _features(layer: nn.Layer) -> tuple[int, int] | None:
    """The inputs and outputs of a linear layer, or None for any other."""
    if isinstance(layer, QuantizedLinear):
        return layer.in_features, layer.out_features
    rule = rules.rule_for(layer)
    if not (isinstance(layer, nn.Linear) or (rule and rule.replacement is QuantizedLinear)):
        return None
    rows, columns = layer.weight.shape
    return (columns, rows) if rule and not rule.transposed else (rows, columns)


def checked(op: str, rank: int, alpha: float) -> tuple[int, float]:
    rank = _checks.integer(op, "rank", rank, 1, _MAX_RANK)
    return rank, _checks.float32(op, "alpha", alpha, _checks.FLOAT32_TINY)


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
    rank, alpha = checked(op, rank, alpha)
    slots = list(sublayers.slots(model))
    names = set(sublayers.matching(op, "targets", slots, targets))
    if not names:
        raise ValueError(f"{op}: targets must name at least one layer, but is empty")
    adapters = {}
    for name, parent, _, layer in (slot for slot in slots if slot.name in names):
        features = _features(layer)
        if features is None or isinstance(parent, LoRALinear):
            raise ValueError(
                f"{op}: targets must name linear layers that have no adapter, "
                f"but {name!r} is a {type(layer).__name__} in a {type(parent).__name__}"
            )
        adapters[id(layer)] = LoRALinear(layer, *features, rank, alpha)
    return install(model, {s.name: adapters[id(s.layer)] for s in slots if id(s.layer) in adapters})


def install(
    model: nn.Layer, adapters: Mapping[str, LoRALinear], op: str | None = None
) -> dict[str, Tensor]:
    """As `replacement.install`, and freezes the rest. Returns what `add_lora` does."""
    replacement.install(model, adapters, op)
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

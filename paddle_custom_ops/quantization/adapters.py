"""The layers that hold low-rank adapters."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paddle import Tensor, nn
from paddle.framework import io

from .. import _checks
from .._paddle import dtypes, marks, patches, tracing
from ..moe import experts

_MAX_RANK = 2**16

# For each weight of stacked experts: the name of the sublayer that is its adapter.
EXPERT_ADAPTERS = {"gate_up_proj": "gate_up_lora", "down_proj": "down_lora"}


class Options(NamedTuple):
    rank: int
    alpha: float
    dropout: float

    @classmethod
    def checked(cls, op: str, rank: int, alpha: float, dropout: float) -> Options:
        rank = _checks.integer(op, "rank", rank, 1, _MAX_RANK)
        alpha = _checks.float32(op, "alpha", alpha, _checks.FLOAT32_TINY)
        if _checks.float32(op, "dropout", dropout, 0) >= 1:
            raise _checks.wrong_number(op, "dropout", "less than 1", dropout)
        return cls(rank, alpha, float(dropout))


class Adapter(nn.Layer):
    """What is added to a product: `alpha / rank * dropout(x) @ lora_A @ lora_B`.

    The two matrices are float32, and stay so. `shape` is that of their product.
    """

    _dropout = 0.0

    def __init__(self, shape: Sequence[int], options: Options, training: bool) -> None:
        super().__init__()
        *stack, n_in, n_out = shape
        rank, self._alpha, self._dropout = options
        bound = max(n_in, 1) ** -0.5
        random, zeros = nn.initializer.Uniform(-bound, bound), nn.initializer.Constant(0)
        self.training, self._scale = training, self._alpha / rank
        self.lora_A = self.create_parameter([*stack, n_in, rank], None, "float32", False, random)
        self.lora_B = self.create_parameter([*stack, rank, n_out], None, "float32", False, zeros)
        self._mark = marks.add(self, f"alpha_{self._alpha:.9g}")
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

    def _options(self) -> Options:
        return Options(self.lora_A.shape[-1], self._alpha, self._dropout)

    def _apply(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        """`Layer.to` and `amp.decorate` come through here: move the matrices, but cast neither."""

        def keep_dtypes(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            is_own = tensor is self.lora_A or tensor is self.lora_B
            is_own = is_own or any(map(tensor._is_shared_buffer_with, gradients))
            return func(tensor, device, None if is_own else dtype, blocking)

        gradients = [p.grad for p in (self.lora_A, self.lora_B) if p.grad is not None]
        super()._apply(keep_dtypes, *args, **kwargs)


class LoRALinear(Adapter):
    """`base(x)` plus the adapter's term. It shows the attributes of `base` as its own."""

    def __init__(self, base: nn.Layer, n_in: int, n_out: int, options: Options) -> None:
        super().__init__([n_in, n_out], options, base.training)
        self.base = base

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "base" not in vars(self).get("_sub_layers", ()):
                raise
        return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias", "activations"):
            setattr(self.base, name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        y = self.base(x, *arguments, **options)
        dropout = self._dropout if self.training else 0.0
        return _add_update(y, x, self.lora_A, self.lora_B, self._scale, dropout)


class ExpertsAdapter(Adapter):
    """A sublayer of stacked experts, which run it. B has the gate's columns first."""

    def __init__(self, role: str, shape: Sequence[int], options: Options, training: bool) -> None:
        super().__init__(shape, options, training)
        self._is_down = role == "down_proj"

    def operands(self) -> experts.Adapter:
        product = experts.DOWN if self._is_down else experts.GATE_UP
        dropout = self._dropout if self.training else 0.0
        return product, [self.lora_A], [self.lora_B], self._scale, dropout


@tracing.traced_whole
def _add_update(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float, dropout: float) -> Tensor:
    x = x.astype(a.dtype)
    return dtypes.add(y, (nn.functional.dropout(x, dropout) if dropout else x) @ a * scale @ b)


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

"""What a family's benchmark describes, and the helpers that it describes it with."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from timer import Call, on_gpu

Array = NDArray[Any]
DTYPES: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "u8": np.uint8,
}
HAS_TORCH = importlib.util.find_spec("torch") is not None


@dataclasses.dataclass
class Work:
    """One row of the results. Its maker has checked that `calls` compute the right thing."""

    name: str
    bytes_moved: float  # The least that the op must read and write, or 0 for no floor.
    calls: Sequence[Call]  # The same work on several inputs, where one would fit in the cache.
    peers: dict[str, Call] = dataclasses.field(default_factory=dict)
    waits: bool = False  # Whether it waits for the device, and so cannot be captured.
    products: Call | None = None  # Its matrix products alone, which are a floor too.
    # Peers that are timed as `calls` are.
    rivals: dict[str, Sequence[Call]] = dataclasses.field(default_factory=dict)
    torch_rivals: dict[str, Sequence[Call]] = dataclasses.field(default_factory=dict)


def noise(shape: tuple[int, ...], dtype: str, seed: int = 0, scale: float = 1) -> Array:
    """Normal numbers. A block of prime length repeats, since drawing them all takes seconds."""
    block = np.random.default_rng(seed).standard_normal(1_000_003, np.float32) * scale
    return np.resize((np.abs(block) * 50 if dtype == "u8" else block).astype(DTYPES[dtype]), shape)


def _raw(array: Array, offset: int) -> Array:
    """Flat, with `offset` elements before it, and bfloat16 as integers."""
    flat = (array.view(np.uint16) if array.dtype == DTYPES["bf16"] else array).ravel()
    return np.concatenate([flat[:offset], flat]) if offset else flat


def to_paddle(array: Array, grad: bool = False, offset: int = 0) -> Tensor:
    """With an offset, a view that starts so many elements into its memory."""
    tensor = paddle.to_tensor(_raw(array, offset))
    tensor = (tensor[offset:] if offset else tensor).reshape(array.shape)
    tensor.stop_gradient = not grad
    return tensor


def to_torch(array: Array, grad: bool = False, offset: int = 0) -> Any:
    import torch

    tensor = torch.from_numpy(_raw(array, offset)).to("cuda" if on_gpu() else "cpu", copy=True)
    if array.dtype == DTYPES["bf16"]:
        tensor = tensor.view(torch.bfloat16)
    return tensor[offset:].view(array.shape).requires_grad_(grad)


def compiled(function: Callable[..., Any], *inputs: Any, **options: Any) -> dict[str, Call]:
    """A torch function as peers: eager, and on the GPU also compiled, with these options."""
    import torch
    import torch._functorch.config

    peers: dict[str, Call] = {"torch": partial(function, *inputs)}
    if on_gpu():
        torch.compiler.reset()  # After a few shapes, it would silently stop compiling a function.
        torch._functorch.config.donated_buffer = False  # Or a backward pass could run only once.
        peers["torch.compile"] = partial(
            torch.compile(function, dynamic=False, options=options), *inputs
        )
    return peers


def backwards_of(peers: dict[str, Call], inputs: Sequence[Any], grad: Any) -> dict[str, Call]:
    """The backward pass of each of torch's forms."""
    import torch

    return {
        name: partial(torch.autograd.grad, call(), inputs, grad, retain_graph=True)
        for name, call in peers.items()
    }


def check(actual: Tensor, expected: Array) -> None:
    if actual.numpy().tobytes() != expected.tobytes():
        raise SystemExit("a result is wrong, so its time would mean nothing")


def _on_cpu() -> Tensor:
    return paddle.to_tensor(np.zeros(1, np.float32), place="cpu")


class _Inject(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, out: Tensor, grad: Tensor) -> Tensor:
        context.grad = grad
        return _on_cpu()

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, None]:
        return context.grad, None


def backward_of(out: Tensor, inputs: list[Tensor], grad: Tensor) -> Call:
    """A call of the backward pass alone. Given `grad` directly, Paddle would first copy it."""
    loss, seed = _Inject.apply(out, grad), _on_cpu()
    return lambda: paddle.grad(loss, inputs, seed, retain_graph=True)

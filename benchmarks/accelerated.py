"""What `accelerate` runs for a block's list of experts, beside `fused_experts` on stacked weights.

The experts are plain `Linear` layers at Qwen3-30B's sizes, so PaddleNLP is not needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase

import paddle_custom_ops as pco
from experts import MAX_TOKENS, MODELS
from harness import Array, Work, backward_of, noise, to_paddle
from paddle_custom_ops import moe
from paddle_custom_ops.integrations.paddlenlp import _experts, _fingerprints
from timer import on_gpu

_ROUTINGS = 8  # So that a few tokens' weights do not stay in the cache.


def _linear(weight: Array) -> nn.Linear:
    with paddle.LazyGuard():
        layer = nn.Linear(*weight.shape, bias_attr=False)
    layer.weight = EagerParamBase.from_tensor(to_paddle(weight), trainable=True)
    layer.weight.stop_gradient = False
    return layer


def _quantized_linear(format: str, weight: Array) -> nn.Layer:
    q = pco.quantize(to_paddle(np.ascontiguousarray(weight.T)), format)
    return pco.quantization.QuantizedLinear.from_quantized(q)


class Expert(nn.Layer):
    def __init__(
        self, gate_up: Array, down: Array, linear: Callable[[Array], Any] = _linear
    ) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = map(linear, np.split(gate_up, 2, axis=1))
        self.down_proj, self.act_fn = linear(down), nn.Silu()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def _step(
    run: Callable[..., Tensor], weights: list[Tensor], x: Tensor, routing: moe.Routing
) -> Any:
    with paddle.set_grad_enabled(not x.stop_gradient):
        out = run(x, routing)
    return out if x.stop_gradient else backward_of(out, [x, *weights], x.detach())()


def works() -> Iterator[Work]:
    if not on_gpu():  # paddlenlp_models.py times whole models there.
        return
    (name, hidden, width, n_expert, k), dtype, most = MODELS[0], "bf16", MAX_TOKENS
    shapes = [(n_expert, hidden, 2 * width), (n_expert, width, hidden)]
    arrays = [noise(shape, dtype, scale=shape[1] ** -0.5) for shape in shapes]
    stacks = [to_paddle(array, grad=True) for array in arrays]
    experts = nn.LayerList(map(Expert, *arrays))
    _fingerprints.DESIGNS[_fingerprints.fingerprint(Expert.forward)] = "gated mlp"
    listed = partial(_step, partial(_experts.run, experts, run_idle=True), experts.parameters())
    stacked = partial(_step, lambda x, routing: moe.fused_experts(x, routing, *stacks), stacks)

    def inputs(n_token: int, trains: bool = False, seed: int = 0) -> tuple[Tensor, moe.Routing]:
        logits = np.random.default_rng(seed).standard_normal((n_token, n_expert), np.float32)
        return to_paddle(noise((n_token, hidden), dtype), trains), moe.route(to_paddle(logits), k)

    found, expected = (
        step(*inputs(32)).numpy().view(arrays[0].dtype).astype(float) for step in (listed, stacked)
    )
    if not np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected):
        raise SystemExit("a result is wrong, so its time would mean nothing")
    for n_token in [1, 32, most // 4, most]:
        sets = [inputs(n_token, seed=seed) for seed in range(_ROUTINGS if n_token <= 32 else 1)]
        ours, theirs = ([partial(step, *given) for given in sets] for step in (listed, stacked))
        yield Work(f"{name}, {n_token} tokens, graph", 0, ours, rivals={"stacked": theirs})
    for n_token, trains in [
        (1, False),
        (32, False),
        (most // 4, False),
        (most, False),
        (most, True),
    ]:
        call, floor = (partial(step, *inputs(n_token, trains)) for step in (listed, stacked))
        label = f"{name}, {n_token} tokens, eager" + ", with backward" * trains
        yield Work(label, 0, [call], waits=True, products=floor)
    # One token's kernels take a fraction of these rows, which so show the host's time.
    for format in ("fp8_e4m3", "nvfp4"):
        made = partial(Expert, linear=partial(_quantized_linear, format))
        run = partial(_experts.run, nn.LayerList(map(made, *arrays)), run_idle=True)
        yield Work(
            f"{name} {format}, 1 tokens, eager",
            0,
            [partial(_step, run, [], *inputs(1))],
            waits=True,
        )

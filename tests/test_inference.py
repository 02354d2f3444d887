"""Saved programs give dygraph's results under `paddle.inference`, in another process."""

import inspect
import sys

import numpy as np
import paddle
import pytest
from paddle import nn

import checkout
import manual
import paddle_custom_ops as pco
import predictor
from support import PADDLE_VERSION, numpy, tensor


class Scatter(nn.Layer):
    def forward(self, x, ids):
        mask = x > 0
        updated = pco.masked_scatter_(x * 2, mask, x)
        return pco.masked_scatter(x, ids[:, :1] > 1, -x), updated + 1


class Capacity(nn.Layer):
    def forward(self, ids):
        asked = pco.number_count(ids, 4)
        granted = pco.limit_by_capacity(asked, paddle.to_tensor([3, 5]), 2)
        return granted, pco.prune_gate_by_capacity(ids, granted, 2, 2)


class Routing(nn.Layer):
    def forward(self, x, ids):
        routed = pco.moe.route(x, 2, 3, priority="score")
        assigned = pco.moe.assign(ids, x[:, :2], 4)
        moved = [pco.moe.combine(pco.moe.dispatch(x, r) * 2, r) for r in (routed, assigned)]
        kept = pco.random_routing(ids, x[:, :2], x[:, 2])
        return *moved, routed.slots, pco.assign_pos(kept, pco.number_count(kept, 4).cumsum())


class Quantization(nn.Layer):
    def forward(self, x, ids):
        planar = pco.quantize(x, "fp6_e3m2", 3)
        packed = pco.quantize(x, "fp4_e2m1", stochastic_rounding=True, seed=2**40, layout="packed")
        selected = pco.selective_dequantize(planar, ids, "float16")
        return pco.dequantize(planar), pco.dequantize(packed), pco.get_scales(packed), selected


class Penalties(nn.Layer):
    def forward(self, x, ids, penalty):
        updated = pco.sampling_scaling_penalties_(x * 2, 1.5)
        pco.apply_token_penalties_(updated, ids, repetition=1.3, presence=penalty)
        sparse = pco.apply_token_penalties(x, ids, frequency=0.5, prompt_lengths=ids[:, 0] % 2)
        return pco.sampling_scaling_penalties(x, penalty), sparse, updated + 1


class Layers(nn.Layer):
    """With weights, on which the optimizer may run an op ahead of time."""

    def __init__(self):
        super().__init__()
        experts = [nn.Linear(8, 8) for _ in range(4)]
        self.moe = pco.moe.MoELayer(nn.Linear(8, 4), experts, 2, capacity_factor=0.8)
        self.head = nn.Linear(8, 3)
        pco.quantization.quantize_model(self, "fp6_e2m3", 4, skip=["moe.gate", "moe.experts.0"])

    def forward(self, x):
        y, balance, load = self.moe(x)
        return self.head(y), balance, load


MODELS = [Scatter, Capacity, Routing, Quantization, Penalties, Layers]
# Paddle 3.0's predictor cannot load a model that has no weights.
LOADABLE = [Layers] if PADDLE_VERSION == (3, 0) else MODELS
BATCHES = [6, 11]
SPECS = {
    "x": paddle.static.InputSpec([-1, 8], "float32", "x"),
    "ids": paddle.static.InputSpec([-1, 2], "int64", "ids"),
    "penalty": paddle.static.InputSpec([-1, 1], "float32", "penalty", stop_gradient=True),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder that the other process has filled, and dygraph's results."""
    paddle.set_device("cpu")
    paddle.seed(0)
    root, rng, expected = tmp_path_factory.mktemp("models"), np.random.default_rng(0), {}
    for kind in LOADABLE:
        model, folder = kind(), root / kind.__name__
        model.eval()
        folder.mkdir()
        names = inspect.signature(model.forward).parameters
        for n in BATCHES:
            drawn = {
                "x": rng.standard_normal((n, 8), np.float32),
                "ids": rng.integers(0, 4, (n, 2)),
                "penalty": 1 + rng.random((n, 1), np.float32),
            }
            inputs = {name: drawn[name] for name in names}
            np.savez(folder / f"inputs{n}", **inputs)
            expected[kind, n] = [numpy(t) for t in model(*map(tensor, inputs.values()))]
        given = {"specs": [SPECS[name] for name in names], "path": str(folder / "model")}
        manual.run("behaviour.md", "jit.save", paddle=paddle, model=model, **given)
    checkout.run(sys.executable, predictor.__file__, root, cwd=root)
    return root, expected


@pytest.mark.parametrize("n", BATCHES)
@pytest.mark.parametrize("kind", MODELS)
def test_the_same_results_as_in_dygraph(saved, kind, n):
    if kind not in LOADABLE:
        pytest.skip("this Paddle cannot load a model without weights")
    root, expected = saved
    results = list(np.load(root / kind.__name__ / f"outputs{n}.npz").values())
    assert len(results) == len(expected[kind, n])
    tolerance = 1e-5 if kind is Layers else 0  # Paddle fuses its own ops.
    for result, right in zip(results, expected[kind, n]):
        assert (result.shape, result.dtype) == (right.shape, right.dtype)
        np.testing.assert_allclose(result, right, tolerance, tolerance)

"""Saved programs give dygraph's results under `paddle.inference`, in another process."""

import functools
import inspect

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_custom_ops as pco
from paddle_custom_ops._samples import SAMPLES, TOKENS
from sample_functions import call_of
from support import PADDLE_VERSION, manual, numpy, predictor, tensor

BATCHES = [6, TOKENS]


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


def models():
    """Each by name, with the function whose parameters name its inputs, and those inputs."""
    paddle.seed(0)
    layers = Layers()
    layers.eval()
    x = np.random.default_rng(0).standard_normal((TOKENS, 8), np.float32)
    yield "Layers", layers, layers.forward, [x]
    if PADDLE_VERSION != (3, 0):
        for name in SAMPLES:
            function, arrays, _ = call_of(name)
            yield name, function, function, arrays


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """For a device, {(model, batch): (the predictor's results, dygraph's)}."""

    @functools.cache
    def serve(device):
        folder, batches, expected = tmp_path_factory.mktemp("models"), {}, {}
        for name, model, function, arrays in models():
            path, inputs = folder / name, dict(zip(inspect.signature(function).parameters, arrays))
            batches[path] = [
                {key: a[:n] if len(a) == TOKENS else a for key, a in inputs.items()}
                for n in BATCHES
            ]
            for n, batch in zip(BATCHES, batches[path]):
                expected[name, n] = [numpy(t) for t in model(*map(tensor, batch.values()))]
            specs = [
                paddle.static.InputSpec(
                    [-1, *a.shape[1:]],
                    a.dtype.name,
                    key,
                    stop_gradient=not key.startswith(("x", "logits")),
                )
                for key, a in inputs.items()
            ]
            manual.run(
                "behaviour.md", "jit.save", paddle=paddle, model=model, specs=specs, path=str(path)
            )
        outputs = predictor.predict(batches, device, folder)
        return {
            (name, n): (outputs[folder / name][BATCHES.index(n)], right)
            for (name, n), right in expected.items()
        }

    return serve


@pytest.mark.parametrize("n", BATCHES)
@pytest.mark.parametrize("name", ["Layers", *SAMPLES])
def test_the_same_results_as_in_dygraph(builtins, served, name, n):
    if PADDLE_VERSION == (3, 0) and name != "Layers":
        pytest.skip("this Paddle cannot load a model without weights")
    results, expected = served(builtins)[name, n]
    assert len(results) == len(expected)
    tolerance = 1e-5 if name == "Layers" else 0  # Paddle fuses its own ops.
    for result, right in zip(results, expected):
        assert (result.shape, result.dtype) == (right.shape, right.dtype)
        np.testing.assert_allclose(result, right, tolerance, tolerance)

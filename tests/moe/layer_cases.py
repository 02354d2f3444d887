"""Models and data for the tests of MoELayer, and the same layer, dense and without our ops."""

import math
from fractions import Fraction

import numpy as np
import paddle

import paddle_custom_ops as pco
from support import numpy, tensor

HIDDEN, WIDTH, N_EXPERT = 5, 3, 6


class Affine(paddle.nn.Layer):
    def __init__(self, weight, bias, squash):
        super().__init__()
        self.weight, self.bias = (
            self.create_parameter(a.shape, dtype=a.dtype.name) for a in (weight, bias)
        )
        self.weight.set_value(weight)
        self.bias.set_value(bias)
        self.squash = squash

    def forward(self, x):
        y = paddle.matmul(x, self.weight) + self.bias
        for _ in range(self.squash):
            y = paddle.tanh(y)
        return y


def parts(shunned=(), dtype=np.float64, width=WIDTH):
    """A gate and its experts, the same each time. No token chooses the shunned ones."""
    rng = np.random.default_rng(1)

    def normal(*shape):
        return rng.normal(size=shape).astype(dtype)

    bias = normal(N_EXPERT)
    bias[list(shunned)] = -40
    gate = Affine(normal(HIDDEN, N_EXPERT), bias, squash=0)
    return gate, [Affine(normal(HIDDEN, width), normal(width), 1) for _ in range(N_EXPERT)]


def data(*leading, dtype=np.float64):
    """An input, and a gradient for the output."""
    rng = np.random.default_rng(2)
    return [rng.normal(size=(*leading, size)).astype(dtype) for size in (HIDDEN, WIDTH)]


def gated_layer(group=None, shunned=(), seed=3, **options):
    """A float32 layer with every option, and with this rank's part of the same stacked experts."""
    rng = np.random.default_rng(seed)
    rank, n_local = (group.rank, N_EXPERT // group.nranks) if group else (0, N_EXPERT)
    gate, shared = paddle.nn.Linear(HIDDEN, N_EXPERT), paddle.nn.Linear(HIDDEN, HIDDEN)
    experts = pco.moe.GatedExperts(n_local, HIDDEN, 4, bias=True)
    options |= {"score": "sigmoid", "n_group": 3, "topk_group": 2, "scale": 2.5, "z_weight": 0.25}
    layer = pco.moe.MoELayer(
        gate, experts, 2, selection_bias=True, shared_expert=shared, group=group, **options
    )
    for name, parameter in layer.named_parameters():
        values = rng.normal(0, 0.5, (N_EXPERT, *parameter.shape[1:])).astype(np.float32)
        first = rank * n_local if name.startswith("experts.") else 0
        parameter.set_value(values[first:][: parameter.shape[0]])
    bias = rng.random(N_EXPERT, np.float32) / 4
    bias[list(shunned)] = -9
    layer.selection_bias.set_value(bias)
    return layer


def padded_data(*leading):
    """For `gated_layer`: an input, a gradient for the output, and a mask. Padding holds NaN."""
    rng = np.random.default_rng(4)
    x, seed = rng.standard_normal((2, *leading, HIDDEN), np.float32)
    mask = rng.random(leading) < 0.7
    x[~mask] = np.nan
    return x, seed, mask


def masked_step(layer, x, seed, mask, call=None):
    return step(layer, x, seed, call=lambda given: (call or layer)(given, tensor(mask)))


class Dense(paddle.nn.Layer):
    """Every expert computes every token, and a mask made in a Python loop picks among them."""

    def __init__(self, gate, experts, k, capacity_factor=None, score="softmax", normalize=True):
        super().__init__()
        self.gate, self.experts = gate, paddle.nn.LayerList(experts)
        self.options = k, capacity_factor, score, normalize

    def forward(self, x):
        k, factor, score, normalize = self.options
        tokens = x.reshape([-1, HIDDEN])
        n = tokens.shape[0]
        logits = self.gate(tokens)
        capacity = math.ceil(n * k * Fraction(str(factor)) / N_EXPERT) if factor else n
        chosen, kept = np.zeros((2, n, N_EXPERT), logits.numpy().dtype)
        for token, row in enumerate(logits.numpy()):
            for expert in np.argsort(-row, kind="stable")[:k]:
                chosen[token, expert] = 1
                kept[token, expert] = kept[:, expert].sum() < capacity
        assert (kept.sum() < chosen.sum()) == (capacity < n), "the case is meant to drop tokens"

        terms = logits.exp() if score == "softmax" else 1 / (1 + (-logits).exp())
        probability = terms / terms.sum(1, keepdim=True)
        weights = probability if score == "softmax" else terms
        if normalize:
            weights = weights / (weights * tensor(chosen)).sum(1, keepdim=True)
        weights = weights * tensor(kept)
        y = sum(weights[:, e : e + 1] * expert(tokens) for e, expert in enumerate(self.experts))
        loss = N_EXPERT * (tensor(chosen.mean(0) / k) * probability.mean(0)).sum()
        return y.reshape([*x.shape[:-1], -1]), loss, tensor(chosen.sum(0), np.int64)


def step(layer, x, seed, *, call=None, x_needs_gradient=True):
    """The results and all gradients of one pass forward and back."""
    layer.clear_gradients()
    x = tensor(x, grad=x_needs_gradient)
    y, loss, load = (call or layer)(x)
    paddle.autograd.backward([y, loss], [tensor(seed), paddle.full_like(loss, 0.5)])
    results = {"y": y, "loss": loss, "load": load}
    if x_needs_gradient and 0 not in x.shape:
        results["x"] = x.grad
    results.update({name: parameter.grad for name, parameter in layer.named_parameters()})
    return {name: numpy(value) for name, value in results.items()}


def assert_close(actual, expected, tolerance=1e-10):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (value.shape, value.dtype), name
        np.testing.assert_allclose(actual[name], value, tolerance, tolerance, err_msg=name)

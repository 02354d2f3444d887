"""Models and data for the tests of MoELayer, and the same layer written densely, without our ops.

Run as a script, it is one rank of the test of expert parallelism.
"""

import math
import pickle
import sys
from fractions import Fraction
from typing import NamedTuple

import numpy as np

import paddle_custom_ops as pco  # isort: skip
import paddle

from support import PADDLE_3, numpy, tensor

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
        return paddle.tanh(y) if self.squash else y


def parts(shunned=(), dtype=np.float64, width=WIDTH):
    """A gate and its experts, the same each time. No token chooses the shunned ones."""
    rng = np.random.default_rng(1)

    def normal(*shape):
        return rng.normal(size=shape).astype(dtype)

    bias = normal(N_EXPERT)
    bias[list(shunned)] = -40
    gate = Affine(normal(HIDDEN, N_EXPERT), bias, squash=False)
    return gate, [Affine(normal(HIDDEN, width), normal(width), True) for _ in range(N_EXPERT)]


def data(*leading, dtype=np.float64):
    """An input, and a gradient for the output."""
    rng = np.random.default_rng(2)
    return [rng.normal(size=(*leading, size)).astype(dtype) for size in (HIDDEN, WIDTH)]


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


class Sharded(NamedTuple):
    tokens: tuple  # of each rank
    factor: float = None
    shunned: tuple = ()
    constant_input: int = None  # the rank whose input needs no gradient


SHARDED = {
    "no dropping": Sharded((9, 14)),
    "dropping": Sharded((9, 14), 0.8),
    "first rank fills every expert": Sharded((60, 2), 0.05),
    "last rank receives nothing": Sharded((9, 14), None, (3, 4, 5)),
    "first rank receives nothing, dropping": Sharded((9, 14), 1.0, (0, 1, 2)),
    "last rank has no tokens": Sharded((11, 0)),
    "first rank has no tokens, dropping": Sharded((0, 11), 0.8),
    "a rank neither has nor receives": Sharded((11, 0), 1.0, (3, 4, 5)),
    "one input needs no gradient": Sharded((9, 14), constant_input=0),
    "three ranks": Sharded((9, 4, 7)),
    "three ranks, dropping, middle one idle": Sharded((9, 0, 7), 0.8, (2, 3)),
}


def sharded_layer(group, factor=None, shunned=(), width=WIDTH):
    gate, experts = parts(shunned, width=width)
    n_local = N_EXPERT // group.nranks
    mine = experts[group.rank * n_local :][:n_local]
    return pco.moe.MoELayer(gate, mine, 2, capacity_factor=factor, group=group)


class Stacked(paddle.nn.Layer):
    """Two layers, of which the first must get its gradient through a rank that has no tokens."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        return self.second(self.first(x)[0])


def run_rank():
    """Of three processes, the last two make the pair: there a rank differs from its number."""
    world = paddle.distributed.init_parallel_env()
    groups = {3: world, 2: paddle.distributed.new_group([1, 2])}
    results = {}
    for name, case in SHARDED.items():
        group = groups[len(case.tokens)]
        if group.rank >= 0:
            start = sum(case.tokens[: group.rank])
            x, seed = (a[start:][: case.tokens[group.rank]] for a in data(sum(case.tokens)))
            layer = sharded_layer(group, case.factor, case.shunned)
            results[name] = step(layer, x, seed, x_needs_gradient=group.rank != case.constant_input)

    x, seed = (a[world.rank] for a in data(3, 7))
    layer = sharded_layer(world)
    if PADDLE_3:
        results["DataParallel"] = step(layer, x, seed, call=paddle.DataParallel(layer))
    with paddle.no_grad():
        y = layer(tensor(x))[0]
    results["no_grad"] = numpy(y), y.stop_gradient
    stacked = Stacked(sharded_layer(world, width=HIDDEN), sharded_layer(world, 0.8))
    results["stacked"] = step(stacked, *(np.split(a, [4, 4])[world.rank] for a in data(7, 2)))
    results["no tokens at all"] = step(sharded_layer(world, 1.0), *data(0))
    paddle.distributed.barrier()
    return results


if __name__ == "__main__":
    with open(sys.argv[1], "wb") as file:
        pickle.dump(run_rank(), file)

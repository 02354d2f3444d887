"""MoELayer in one process, against a dense layer made of Paddle's own ops."""

import itertools
import json
import re

import numpy as np
import paddle
import pytest
from paddle.distributed.communication.group import Group

import paddle_custom_ops as pco
import support
from layer_cases import HIDDEN, N_EXPERT, WIDTH, Dense, assert_close, data, parts, step
from paddle_custom_ops.moe import MoELayer
from support import examples, numpy, tensor
from support.programs import counting_sot_graphs


def both(k=2, shunned=(), dtype=np.float64, **options):
    return [kind(*parts(shunned, dtype), k, **options) for kind in (MoELayer, Dense)]


@pytest.mark.parametrize("capacity_factor", [None, 0.7, 1e30])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("k", "normalize"), [(1, False), (2, True), (N_EXPERT, True)])
def test_results_and_gradients(builtins, k, normalize, score, capacity_factor):
    layer, dense = both(k, capacity_factor=capacity_factor, score=score, normalize=normalize)
    assert_close(step(layer, *data(23)), step(dense, *data(23)))


class Applying(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("odd", "like"),
    [([-np.inf], [-500]), ([np.inf], [500]), ([-np.inf] * 3, [-500] * 3)],
)
def test_infinite_logits_give_a_finite_balance(builtins, rng, score, odd, like):
    results = []
    logits = rng.standard_normal((5, 3), np.float32)
    for values in (odd, like):
        logits[:, : len(values)] = values
        x = tensor(logits, grad=True)
        experts = [Applying(paddle.ones_like) for _ in range(3)]
        balance = MoELayer(Applying(paddle.clone), experts, 2, score=score)(x)[1]
        results.append([float(balance), *numpy(paddle.grad(balance, x)[0])[:, len(odd) :].ravel()])
        assert np.isfinite(results[-1]).all()
    np.testing.assert_allclose(*results, atol=1e-6)


def test_a_gate_of_nan_gives_a_loss_of_nan(builtins):
    layer = MoELayer(Applying(paddle.clone), [Applying(paddle.ones_like)] * 3, 2)
    assert np.isnan(float(layer(paddle.full([5, 3], np.nan))[1]))


def test_a_gate_or_an_expert_that_returns_the_wrong_thing(builtins):
    x, same = paddle.randn([3, 2]), Applying(paddle.clone)
    with pytest.raises(ValueError, match=r"gate must return \[tokens, 2\], but returns \[1, 2\]"):
        MoELayer(Applying(lambda x: x[:1]), [same, same], 2)(x)
    with pytest.raises(TypeError, match=r"experts\[1\] must be float32, but is float64"):
        MoELayer(same, [same, Applying(lambda x: x.astype("float64"))], 2)(x)


@pytest.mark.parametrize("leading", [(), (1,), (2, 5), (2, 1, 3)])
def test_any_leading_shape(builtins, leading):
    layer, dense = both()
    assert_close(step(layer, *data(*leading)), step(dense, *data(*leading)))


@pytest.mark.parametrize("shunned", [(0,), (2, 3), (1, 3, 4, 5)])
def test_idle_experts_get_zero_gradients(builtins, shunned):
    layer, dense = both(shunned=shunned, capacity_factor=1.0)
    results = step(layer, *data(23))
    assert_close(results, step(dense, *data(23)))
    assert not results[f"experts.{shunned[0]}.bias"].any()


def test_inference_skips_idle_experts(builtins):
    (layer, dense), called = both(), []
    for i, expert in enumerate(layer.experts):
        expert.register_forward_pre_hook(lambda _, inputs, i=i: called.append(i))
    x = tensor(data(1)[0])
    expected = numpy(dense(x)[0])
    for training, with_gradients in itertools.product([False, True], repeat=2):
        called.clear()
        layer.train() if training else layer.eval()
        with paddle.set_grad_enabled(with_gradients):
            y, _, load = layer(x)
        np.testing.assert_allclose(numpy(y), expected)
        busy = np.flatnonzero(numpy(load)).tolist()
        assert called == (list(range(N_EXPERT)) if training or with_gradients else busy)


def test_inference_on_nothing_but_padding(builtins):
    layer = MoELayer(*parts(), 2)
    layer.eval()
    with paddle.no_grad():
        y, loss, load = layer(tensor(data(3)[0]), tensor([False] * 3))
    assert (y.tolist(), loss.item(), load.tolist()) == ([[0] * WIDTH] * 3, 0, [0] * N_EXPERT)


@pytest.mark.parametrize("capacity_factor", [None, 0.7])
def test_padding_changes_nothing(builtins, rng, capacity_factor):
    layer, dense = both(capacity_factor=capacity_factor)
    (x, seed), mask = data(4, 9), rng.random((4, 9)) < 0.6
    x[~mask] = seed[~mask] = np.nan
    results = step(layer, x, seed, call=lambda given: layer(given, tensor(mask)))
    for name in ("y", "x"):
        assert not results[name][~mask].any()
        results[name] = results[name][mask]
    assert_close(results, step(dense, x[mask], seed[mask]))


@pytest.mark.parametrize("leading", [(0,), (0, 4), (2, 0)])
def test_no_tokens(builtins, leading):
    results = step(MoELayer(*parts(), 2, capacity_factor=1.0), *data(*leading))
    assert results.pop("y").shape == (*leading, WIDTH)
    assert {name: np.abs(value).sum() for name, value in results.items()} == dict.fromkeys(
        results, 0
    )


@pytest.mark.parametrize("factor", [1.1, 1 / 3, 5 / 3, 0.1 + 0.2, 1e-30, 2, np.float32(1.1)])
def test_capacity_is_that_of_expert_capacity(builtins, factor):
    layer = MoELayer(*parts(shunned=range(1, N_EXPERT)), 1, normalize=True, capacity_factor=factor)
    for n in (1, 17, 18, 60, 600):
        kept = numpy(layer(tensor(data(n)[0]))[0]).any(axis=1)
        assert kept.tolist() == [
            i < pco.moe.expert_capacity(n, N_EXPERT, 1, factor) for i in range(n)
        ]


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("options", [{}, {"capacity_factor": 0.7, "score": "sigmoid"}], ids=str)
def test_to_static(builtins, full_graph, options):
    if not full_graph:
        support.require_sot()
    layer, dense = both(shunned=[1], dtype=np.float32, **options)
    with counting_sot_graphs() as count:
        static = paddle.jit.to_static(layer, full_graph=full_graph)
        x, seed = data(3, 7, dtype=np.float32)
        for sign in (1, -1):  # The same program, with other loads.
            assert_close(step(static, sign * x, seed), step(dense, sign * x, seed), 1e-5)
        assert count() == (0 if full_graph else 1)
        for n in (4, 5):  # SOT leaves a size open once it has changed.
            arrays = data(n, 7, dtype=np.float32)
            assert_close(step(static, *arrays), step(dense, *arrays), 1e-5)


def test_open_sizes_train_and_are_saved(builtins, tmp_path):
    layer, dense = both(dtype=np.float32, capacity_factor=0.7)
    spec = paddle.static.InputSpec([-1, -1, HIDDEN], "float32", stop_gradient=False)
    static = paddle.jit.to_static(layer, [spec], full_graph=True)
    paddle.jit.save(static, str(tmp_path / "model"))
    loaded = paddle.jit.load(str(tmp_path / "model"))
    for leading in [(3, 7), (2, 20)]:
        x, seed = data(*leading, dtype=np.float32)
        expected = step(dense, x, seed)
        assert_close(step(static, x, seed), expected, 1e-5)
        results = dict(zip(["y", "loss", "load"], map(numpy, loaded(tensor(x)))))
        assert_close(results, {name: expected[name] for name in results}, 1e-5)


class Returns(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_half_precision_keeps_the_loss_in_float32(builtins):
    x = data(9)[0].astype(np.float16)
    layer = MoELayer(Returns(lambda x: x), [Returns(lambda x: x)] * HIDDEN, 2)
    y, loss, _ = layer(tensor(x))
    np.testing.assert_array_equal(numpy(y), x)
    assert (y.dtype, loss.dtype) == (paddle.float16, paddle.float32)
    assert loss.item() == layer(tensor(x, np.float32))[1].item()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gate": len}, TypeError, "gate must be a Layer"),
        ({"experts": 4}, TypeError, "experts must be a list of Layers"),
        ({"experts": [None]}, TypeError, r"experts\[0\] must be a Layer"),
        ({"experts": []}, ValueError, "experts must have at least one"),
        ({"k": 2.0}, TypeError, "k must be an int"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"k": 7}, ValueError, "k must be at most 6"),
        ({"capacity_factor": "1"}, TypeError, "capacity_factor must be a number"),
        ({"capacity_factor": 0}, ValueError, "capacity_factor must be positive"),
        ({"capacity_factor": np.nan}, ValueError, "capacity_factor must be positive"),
        ({"score": "tanh"}, ValueError, "score must be one of"),
        ({"normalize": 1}, TypeError, "normalize must be a bool"),
        ({"n_group": 4}, ValueError, "n_group must divide the 6 experts"),
        ({"n_group": 6, "topk_group": 1}, ValueError, "topk_group must be at least 2"),
        ({"n_group": 6, "topk_group": 2}, ValueError, "group_score must be one of .'max',."),
        ({"group": [0, 1]}, TypeError, "group must be a process group"),
        ({"group": Group(-1, 1, [1, 2])}, ValueError, "group must include this rank"),
    ],
)
def test_bad_arguments(change, error, message):
    gate, experts = parts()
    with pytest.raises(error, match=f"MoELayer: {message}"):
        MoELayer(**{"gate": gate, "experts": paddle.nn.LayerList(experts), "k": 2, **change})


@pytest.mark.parametrize(
    ("x", "error"), [([1.0], TypeError), (np.ones(5, int), TypeError), (np.ones(()), ValueError)]
)
def test_bad_input(x, error):
    with pytest.raises(error, match="MoELayer: x must be"):
        MoELayer(*parts(), 2)(x if isinstance(x, list) else tensor(x))


@pytest.mark.parametrize(
    ("function", "error"),
    [(lambda x: x, ValueError), (lambda x: x[0, :WIDTH], ValueError), (lambda x: (x,), TypeError)],
)
def test_bad_output_of_gate_or_expert(function, error):
    (gate, experts), x = parts(), tensor(data(9)[0])
    with pytest.raises(error, match=r"MoELayer: .*gate must"):
        MoELayer(Returns(function), experts, 2)(x)
    with pytest.raises(error, match=r"MoELayer: .*experts\[5\] must"):
        MoELayer(gate, [*experts[:5], Returns(function)], 2)(x)
    with pytest.raises(error, match=r"MoELayer: .*shared_expert must"):
        MoELayer(gate, experts, 2, shared_expert=Returns(function))(x)


def test_a_group_of_one_is_no_group():
    layer = MoELayer(*parts(), 2, group=Group(0, 1, [0]))
    assert_close(step(layer, *data(9)), step(Dense(*parts(), 2), *data(9)))


def test_a_group_is_refused_in_a_static_program():
    gate, experts = parts()
    layer = MoELayer(gate, experts[:3], 2, group=Group(0, 1, [0, 1]))
    with pytest.raises(ValueError, match="group runs only in dygraph"):
        paddle.jit.to_static(layer, full_graph=True)(tensor(data(9)[0]))


class Branching(paddle.nn.Layer):
    def forward(self, x):
        if x.abs().sum() >= 0:
            return x * 2
        return x


def test_to_static_converts_the_experts_own_branches():
    layer = MoELayer(Returns(lambda x: x * 1), [Branching() for _ in range(HIDDEN)], 2)
    x = data(9, dtype=np.float32)[0]
    y = paddle.jit.to_static(layer, full_graph=True)(tensor(x))[0]
    np.testing.assert_allclose(numpy(y), 2 * x, 1e-6)


@pytest.mark.parametrize("options", [[], ["--static"]], ids=["dygraph", "to_static"])
def test_the_example_learns(options, capsys):
    out = examples.run("train_moe.py", capsys, *options).out
    lines = re.findall(r"loss (\S+) .* load (.*)", out)
    assert float(lines[-1][0]) < float(lines[0][0]) / 10
    load = json.loads(lines[-1][1])
    assert sum(load) == 256 * 2
    assert max(load) < 2 * min(load)


def test_one_choice_needs_a_word_on_normalizing():
    with pytest.raises(ValueError, match="with k=1, normalize must be given"):
        MoELayer(*parts(), 1)
    for normalize in (False, True):
        layer = MoELayer(*parts(), 1, normalize=normalize)
        layer(tensor(data(9)[0]))[0].sum().backward()
        assert (abs(layer.gate.weight.grad.numpy()).max() < 1e-12) == normalize

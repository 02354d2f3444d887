"""Every op and layer in dygraph's backward pass: twice, under recompute, and in place."""

import gc
import itertools
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import paddle_custom_ops as pco
import support
from paddle_custom_ops._paddle import autograd
from paddle_custom_ops._samples import SAMPLES
from sample_functions import call_of
from support import assert_same_bits, numpy, programs, tensor

DIFFERENTIABLE = [name for name, sample in SAMPLES.items() if sample.differentiable]
MASK = np.array([[True, False], [False, False]])


def sample_graph(name, wrapper=lambda function, *inputs: function(*inputs)):
    """The sample's result, and the leaves that it has a gradient in."""
    function, arrays, wrt = call_of(name)
    inputs = [tensor(array, grad=i in wrt) for i, array in enumerate(arrays)]
    return wrapper(lambda *given: function(*given)[0], *inputs), [inputs[i] for i in wrt]


def moe_layer():
    return pco.moe.MoELayer(nn.Linear(2, 3), [nn.Linear(2, 2) for _ in range(3)], 2)


def quantized(bias):
    return pco.quantization.QuantizedLinear(nn.Linear(2, 2, bias_attr=None if bias else False))


OTHER_GRAPHS = {
    "route": lambda x: pco.moe.route(x, 1, normalize=False).weights,
    "assign": lambda x: pco.moe.assign(tensor([[0, 1], [0, 1]]), x, 2, 1).weights,
    "masked_scatter_": lambda x: pco.masked_scatter_(x.clone(), tensor(MASK), x),
    "masked_scatter_ into a constant": lambda x: pco.masked_scatter_(
        x.detach().clone(), tensor(MASK), x
    ),
    "sampling_scaling_penalties_": lambda x: pco.sampling_scaling_penalties_(x.clone(), 2),
    "QuantizedLinear": lambda x: quantized(bias=False)(x),
    "QuantizedLinear with a bias": lambda x: quantized(bias=True)(x),
    "MoELayer": lambda x: moe_layer()(x)[0],
    "MoELayer without tokens": lambda x: moe_layer()(x)[0],
}


def input_of(name):
    values = np.array([[1, -2], [3, 1]], np.float32)
    return tensor(values[: 0 if "without tokens" in name else 2], grad=True)


def graph_of(name):
    if name in DIFFERENTIABLE:
        out, leaves = sample_graph(name)
        return out, leaves[0]
    leaf = input_of(name)
    return OTHER_GRAPHS[name](leaf), leaf


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *OTHER_GRAPHS])
def test_a_second_backward_pass_needs_retain_graph(builtins, name):
    out, leaf = graph_of(name)
    seed = tensor(np.ones(out.shape, np.float32))
    out.backward(seed, retain_graph=True)
    first = numpy(leaf.grad) if seed.size else None
    out.backward(seed)
    if first is not None:
        np.testing.assert_allclose(numpy(leaf.grad), 2 * first, 1e-6, 1e-7)
    with pytest.raises((RuntimeError, SystemError), match="retain_graph=True"):
        out.backward(seed)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_retained_graph_gives_the_same_gradients_again(device, name):
    out, leaves = sample_graph(name)
    first, second = (paddle.grad(out, leaves, out.detach(), retain_graph=True) for _ in range(2))
    for again, gradient in zip(second, first):
        assert_same_bits(again, numpy(gradient))


def test_a_second_pass_through_a_second_derivative(builtins):
    x, seed = (tensor(np.ones((2, 2), np.float32), grad=True) for _ in range(2))
    (slope,) = paddle.grad(
        pco.masked_scatter(x, tensor(MASK), x.detach()), x, seed, create_graph=True
    )
    slope.backward()
    assert seed.grad.tolist() == [[0, 1], [1, 1]]
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        slope.backward()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_recompute(builtins, name, reentrant):
    function, arrays, wrt = call_of(name)
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    out, leaves = sample_graph(name, lambda f, *inputs: recompute(f, *inputs, **options))
    seed = numpy(out)
    out.backward(tensor(seed))
    expected = programs.dygraph(function, arrays, wrt, seed, None)
    for leaf, right in zip(leaves, expected[-len(wrt) :]):
        assert_same_bits(leaf.grad, right)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("make", [moe_layer, lambda: quantized(bias=True)], ids=["moe", "linear"])
def test_recompute_of_a_layer(builtins, rng, make, reentrant):
    layer, x = make(), rng.standard_normal((5, 2), np.float32)
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    gradients = []
    for run in (layer, lambda given: recompute(layer, given, **options)):
        layer.clear_gradients()
        given = tensor(x, grad=True)
        out = run(given)
        (out[0] if isinstance(out, tuple) else out).square().sum().backward()
        gradients.append([numpy(t.grad) for t in (given, *layer.parameters())])
    for recomputed, plain in zip(*gradients):
        np.testing.assert_allclose(recomputed, plain, 1e-6)


UPDATES = {
    "masked_scatter_": lambda x: pco.masked_scatter_(
        x, tensor(MASK), tensor([5], np.float32, grad=True), validate=False
    ),
    "sampling_scaling_penalties_": lambda x: pco.sampling_scaling_penalties_(x, 2),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("tracked", [False, True])
def test_an_update_keeps_the_name_and_retain_grads(builtins, name, tracked):
    """As after Paddle's own in-place ops, the retained gradient is that of the old values."""
    leaf = tensor(np.ones((2, 2), np.float32), grad=tracked)
    x = leaf.clone()
    x.name = "hidden"
    x.retain_grads()
    UPDATES[name](x)
    assert x.name == "hidden"
    if tracked:
        x.sum().backward()
        assert (
            x.grad.tolist()
            == leaf.grad.tolist()
            == ([[0, 1], [1, 1]] if "scatter" in name else [[0.5] * 2] * 2)
        )


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_an_op_lets_a_dropped_graph_go(builtins, name):
    function, arrays, wrt = call_of(name)
    inputs = [tensor(array) for array in arrays]
    for i in wrt:
        assert not support.keeps_graph(
            lambda x, i=i: function(*inputs[:i], x, *inputs[i + 1 :]), tensor(arrays[i], grad=True)
        )


@pytest.mark.parametrize("name", OTHER_GRAPHS)
def test_a_layer_or_an_update_lets_a_dropped_graph_go(builtins, name):
    assert not support.keeps_graph(OTHER_GRAPHS[name], input_of(name))


@pytest.mark.parametrize("stop", range(6))
def test_reading_a_node_keeps_its_references_under_a_debugger(stop):
    x, events = tensor([1], np.float32, grad=True).tanh(), itertools.count()
    node = x.grad_fn

    def debugger(frame, *_):
        if next(events) == stop:
            assert "x" in frame.f_locals  # Reading them adds a reference to each.
        return debugger

    before, tracer = sys.getrefcount(node), sys.gettrace()
    sys.settrace(debugger)
    try:
        autograd._node_of(x)
    finally:
        sys.settrace(tracer)
    after = sys.getrefcount(node)
    assert after == before


def allocated():
    gc.collect()
    return paddle.base.core.host_memory_stat_current_value("Allocated", 0)


def test_an_updated_tensor_is_freed():
    support.require_memory_pool()
    leaf = tensor(np.ones((2**16, 2, 2), np.float32), grad=True)
    before = allocated()
    x = leaf.clone()
    for update in [*UPDATES.values()] * 2:
        update(x)
    assert allocated() - before >= 2**20
    del x
    assert allocated() - before < 2**20


def test_a_reused_buffer_keeps_no_old_graph():
    support.require_memory_pool()
    leaf, x = (tensor(np.ones((2**16, 2, 2), np.float32), grad=grad) for grad in (True, False))
    mask, before = tensor(MASK), allocated()
    for _ in range(5):
        for _ in range(2):
            pco.masked_scatter_(x, mask, leaf.tanh())
        x.detach_()
    assert allocated() - before < 2**20


def test_no_tokens_get_an_empty_gradient():
    x = tensor(np.ones((0, 2), np.float32), grad=True)
    y = moe_layer()(x)[0]
    (gradient,) = paddle.grad(y, x, y.detach())
    assert gradient.shape == [0, 2]


class OnlySecond(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, first, second):
        return second.clone()

    @staticmethod
    def backward(context, gradient):
        return None, gradient


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "QuantizedLinear", "route"])
def test_a_result_that_gets_no_gradient(name):
    """Paddle's own ops take zeros for it, or crash."""
    (out, leaf), other = graph_of(name), tensor([1], np.float32, grad=True)
    result = OnlySecond.apply(out, other)
    if name.startswith(("masked_scatter", "QuantizedLinear", "quantized_matmul", "rms_norm")):
        result.backward()
        assert not numpy(leaf.grad).any()
    else:
        with pytest.raises(ValueError, match="return zeros instead"):
            result.backward()


def third_derivative(function):
    x = tensor(np.linspace(0.5, 1, 32, dtype=np.float32), grad=True)
    result = (function(x) ** 3).sum()
    for order in (1, 2):
        result = (paddle.grad(result, x, create_graph=True)[0] ** 2).sum()
        assert float(result) > 0, order
    return paddle.grad(result, x)


@pytest.mark.parametrize("op", ["matmul", "linear", "masked_scatter", "masked_scatter_"])
def test_a_third_derivative_raises(builtins, op):
    q, mask = pco.quantize(paddle.full([1, 32], 1 / 32)), tensor(np.arange(32) < 16)
    function = {
        "matmul": lambda x: pco.quantized_matmul(x, q),
        "linear": lambda x: pco.quantized_matmul(x.detach(), q, x.mean(keepdim=True)),
        "masked_scatter": lambda x: pco.masked_scatter(paddle.ones([32]), mask, x),
        "masked_scatter_": lambda x: pco.masked_scatter_(x * 2, mask, paddle.ones([32])),
    }[op]
    with pytest.raises(ValueError, match="third derivatives are not implemented"):
        third_derivative(function)

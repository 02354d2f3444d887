"""Every op on tensors that are not plain arrays on its device: pinned, distributed or aliased."""

import copy

import numpy as np
import paddle
import pytest
from paddle import distributed, nn

import paddle_custom_ops as pco
from paddle_custom_ops._samples import SAMPLES
from sample_functions import call_of
from support import PADDLE_3, assert_same_bits, numpy, programs, reference, tensor

pytestmark = pytest.mark.usefixtures("either_way")


def assert_results(name, inputs):
    function, arrays, _ = call_of(name)
    results, expected = function(*inputs), programs.dygraph(function, arrays, (), None, None)
    assert len(results) == len(expected)
    for result, right in zip(results, expected):
        assert_same_bits(result, right)
    return results


def with_each_and_all(name, convert):
    """The sample's inputs, with each in turn converted, and then with all converted."""
    arrays = call_of(name).arrays
    for chosen in [*({i} for i in range(len(arrays))), set(range(len(arrays)))]:
        yield [convert(tensor(a)) if i in chosen else tensor(a) for i, a in enumerate(arrays)]


@pytest.mark.parametrize("name", SAMPLES)
def test_pinned_tensors_are_used_on_the_gpu(gpu, name):
    for inputs in with_each_and_all(name, lambda t: t.pin_memory()):
        assert assert_results(name, inputs)[0].place.is_gpu_place()


def test_a_batch_from_a_data_loader(gpu, rng):
    x = rng.standard_normal((4, 8), np.float32)
    (batch, mask), *_ = paddle.io.DataLoader(list(zip(x, x > 0)), batch_size=4)
    assert batch.place.is_cuda_pinned_place()
    value = tensor(-x, grad=True)
    out = pco.masked_scatter(batch, mask, value)
    out.backward(tensor(x))
    assert_same_bits(out, reference.masked_scatter(x, x > 0, -x))
    assert_same_bits(value.grad, reference.masked_scatter_grad(x.shape, x > 0, x.shape, x)[1])
    pco.sampling_scaling_penalties_(batch, 2)
    assert_same_bits(batch, np.where(x > 0, x / 2, x * 2))


def replicated(local):
    mesh = distributed.ProcessMesh([0], dim_names=["x"])
    result = distributed.shard_tensor(local.detach(), mesh, [distributed.Replicate()])
    result.stop_gradient = local.stop_gradient
    return result


@pytest.mark.parametrize("name", SAMPLES)
def test_replicated_tensors(name):
    for inputs in with_each_and_all(name, replicated):
        results = assert_results(name, inputs)
    assert all(result.is_dist() for result in results)


@pytest.mark.parametrize("name", [name for name in SAMPLES if SAMPLES[name].differentiable])
def test_gradients_of_replicated_tensors(name):
    function, arrays, wrt = call_of(name)
    inputs = [replicated(tensor(a, grad=i in wrt)) for i, a in enumerate(arrays)]
    if not PADDLE_3:
        with pytest.raises(TypeError, match="no gradient can reach a distributed tensor"):
            function(*inputs)
        return
    out, *_ = function(*inputs)
    out.backward(out.detach())
    for i, right in zip(
        wrt, programs.dygraph(function, arrays, wrt, numpy(out), None)[-len(wrt) :]
    ):
        assert_same_bits(inputs[i].grad, right)


@pytest.mark.parametrize("others", [replicated, paddle.assign])
def test_an_update_reaches_a_replicated_tensor(others):
    x = replicated(tensor([1.0, 2.0], np.float32))
    mask, value = others(tensor([True, False])), others(tensor([7], np.float32))
    assert pco.masked_scatter_(x, mask, value) is x
    assert (x.is_dist(), x.tolist()) == (True, [7, 2])


@pytest.mark.skipif(not PADDLE_3, reason="Paddle 2.6's own ops that they call refuse such tensors")
def test_layers_take_replicated_tensors(rng):
    x = rng.standard_normal((5, 4), np.float32)
    moe = pco.moe.MoELayer(nn.Linear(4, 3), [nn.Linear(4, 4) for _ in range(3)], 2)
    for layer in (moe, pco.quantization.QuantizedLinear(nn.Linear(4, 3))):
        results = []
        for given in (tensor(x, grad=True), replicated(tensor(x, grad=True))):
            y = copy.deepcopy(layer)(given)
            y = y[0] if layer is moe else y
            y.sum().backward()
            results.append([numpy(y), numpy(given.grad)])
        for plain, served in zip(*results):
            np.testing.assert_allclose(served, plain, 1e-6)


@pytest.mark.parametrize("key", ["repetition", "frequency", "presence"])
def test_a_penalty_that_is_a_view_of_the_logits(device, rng, key):
    logits, ids = 1 + rng.random((64, 64), np.float32), tensor(np.tile(np.arange(64), (64, 1)))
    expected = numpy(pco.apply_token_penalties(tensor(logits), ids, **{key: tensor(logits[0])}))
    x = tensor(logits)
    penalty = x[0]
    assert penalty.data_ptr() == x.data_ptr()
    assert_same_bits(pco.apply_token_penalties_(x, ids, **{key: penalty}), expected)


def test_a_history_that_is_a_view_of_the_logits(device):
    """The logits are the smallest floats, whose bits are small integers."""
    ids = np.tile(np.arange(1, 4097, dtype=np.int32) % 4096, (8, 1))
    x = tensor(ids.view(np.float32))
    expected = numpy(pco.apply_token_penalties(x, tensor(ids), presence=1))
    assert_same_bits(pco.apply_token_penalties_(x, x.view("int32"), presence=1), expected)

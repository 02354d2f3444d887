"""The gate's losses, and the step of the selection bias."""

import numpy as np
import paddle
import pytest

import support
from paddle_custom_ops import moe
from paddle_custom_ops.moe.balance import step_bias
from support import FLOATS, assert_same_bits, numpy, reference, tensor

each_score = pytest.mark.parametrize("score", ["softmax", "sigmoid"])
WEIGHTS = [{}, {"balance_weight": 0, "z_weight": 1}, {"balance_weight": 0.5, "z_weight": 0.125}]


def loss_and_gradient(logits, load, k, mask=None, **options):
    leaf = tensor(logits, grad=True, offset=1).detach()
    leaf.stop_gradient = False
    loss = moe.gate_loss(
        leaf, tensor(load), k, mask=None if mask is None else tensor(mask), **options
    )
    return numpy(loss), numpy(paddle.grad(loss, leaf, tensor(3, numpy(loss).dtype))[0])


@each_score
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(0, 4), (1, 1), (32, 33), (33, 2048), (40_000, 7)])
def test_loss(device, rng, score, dtype, shape):
    logits, k = rng.normal(0, 3, shape).astype(dtype), min(shape[1], 3)
    load = np.bincount(reference.top_k(logits, k, score, True)[0].ravel(), minlength=shape[1])
    for weights in WEIGHTS:
        loss = numpy(moe.gate_loss(tensor(logits), tensor(load), k, score=score, **weights))
        assert (loss.shape, loss.dtype) == ((), np.float64 if dtype == np.float64 else np.float32)
        expected = reference.gate_loss(logits, load, k, score, **weights)
        np.testing.assert_allclose(loss, expected, 1e-12 if dtype == np.float64 else 3e-6)


@each_score
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("weights", WEIGHTS, ids=["balance", "z", "both"])
def test_gradient_matches_finite_differences(device, rng, score, dtype, weights):
    logits = (rng.normal(0, 2, (4, 37)) + np.c_[[0, 5, -5, -50]]).astype(dtype)
    load = rng.integers(0, 3, 37)
    slopes = [
        reference.gate_loss(logits.astype(np.float64) + step, load, 2, score, **weights) / 2e-4
        - reference.gate_loss(logits.astype(np.float64) - step, load, 2, score, **weights) / 2e-4
        for step in np.eye(logits.size).reshape(-1, *logits.shape) * 1e-4
    ]
    grad = loss_and_gradient(logits, load, 2, score=score, **weights)[1]
    assert grad.dtype == dtype
    tolerance = {2: 5e-3, 4: 1e-5, 8: 1e-7}[grad.itemsize]
    np.testing.assert_allclose(
        grad.astype(np.float64).ravel(), 3 * np.array(slopes), tolerance, 1e-7
    )


@each_score
def test_padding_adds_nothing(device, rng, score):
    logits, mask = rng.standard_normal((100, 9), np.float32), rng.random(100) < 0.5
    logits[~mask], load = np.nan, rng.integers(0, 20, 9)
    loss, grad = loss_and_gradient(logits, load, 2, mask, score=score, z_weight=1)
    bare_loss, bare_grad = loss_and_gradient(logits[mask], load, 2, score=score, z_weight=1)
    np.testing.assert_allclose(loss, bare_loss, 1e-7)
    assert_same_bits(grad[mask], bare_grad)
    assert not grad[~mask].any()


@each_score
def test_experts_that_are_masked_out_count_as_absent(device, rng, score):
    logits, load = rng.standard_normal((5, 4), np.float32), np.array([0, 5, 2, 3])
    results = []
    for value in (-np.inf, -500):
        logits[:, 0] = value
        results.append(loss_and_gradient(logits, load, 2, score=score, z_weight=1))
    for actual, expected in zip(*results):
        np.testing.assert_array_equal(actual, expected)


@each_score
@pytest.mark.parametrize("where", [np.s_[3, 2], np.s_[:]])
def test_nan_reaches_the_loss_and_its_gradient(device, rng, score, where):
    logits = rng.standard_normal((70, 9), np.float32)
    logits[where] = np.nan
    loss, grad = loss_and_gradient(logits, np.arange(9), 2, score=score)
    assert np.isnan(loss)
    assert np.isnan(grad).all(1).tolist() == np.isnan(logits).any(1).tolist()


@each_score
def test_the_same_bits_for_any_number_of_threads(device, rng, score):
    logits, load = rng.standard_normal((3001, 60)), rng.integers(0, 200, 60)
    results = []
    for count in (1, 2, 3):
        with support.threads(count):
            results.append(loss_and_gradient(logits, load, 2, score=score, z_weight=1))
    for others in results[1:]:
        for actual, expected in zip(others, results[0]):
            assert_same_bits(actual, expected)


def test_a_second_derivative_raises(device):
    logits, seed = tensor(np.eye(2), grad=True), tensor(1.0, grad=True)
    loss = moe.gate_loss(logits, tensor([2, 0]), 1)
    (first,) = paddle.grad(loss, logits, seed, create_graph=True)
    with pytest.raises(ValueError, match="second derivatives are not implemented"):
        first.backward(tensor(np.eye(2)))


@pytest.mark.parametrize("n_expert", [1, 33, 2048])
def test_step_bias(device, rng, n_expert):
    """The loads are too close together for float32 to tell them apart."""
    bias, offsets = rng.standard_normal(n_expert, np.float32), rng.integers(-2, 3, n_expert)
    offsets[0] -= offsets.sum()
    updated = step_bias(tensor(bias), tensor(2**40 + offsets), 0.001)
    assert_same_bits(updated, bias - np.float32(0.001) * np.sign(offsets).astype(np.float32))

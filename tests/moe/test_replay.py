"""`route` and `MoELayer` with the experts of an earlier pass."""

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_custom_ops import moe
from support import assert_same_bits, bfloat16, numpy, tensor


def test_the_weights_come_from_the_logits_of_today(device):
    routing = moe.route(tensor([[0, 1, 2, 9]], np.float32), 2, experts=tensor([[1, 0]]))
    np.testing.assert_allclose(numpy(routing.weights), [[0.731, 0.269]], atol=1e-3)
    assert (routing.experts.tolist(), routing.counts.tolist()) == ([[1, 0]], [1, 1, 0, 0])


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float64])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("is_biased", [False, True])
@pytest.mark.parametrize(("capacity", "priority"), [(None, "token"), (9, "choice"), (9, "score")])
def test_its_own_choice_gives_the_same_bits(
    device, rng, capacity, priority, is_biased, normalize, score, dtype
):
    logits = tensor(rng.standard_normal((300, 72)) * 3, dtype, grad=True)
    options = {"score": score, "normalize": normalize, "scale": 2.5}
    options["mask"] = tensor(rng.random(300) < 0.9)
    if is_biased:
        options |= {"bias": tensor(rng.random(72), np.float32), "n_group": 4, "topk_group": 2}
    ids = moe.route(logits, 6, **options).experts
    own, replayed = (
        moe.route(logits, 6, capacity, priority=priority, experts=experts, **options)
        for experts in (None, ids)
    )
    for found, right in zip(replayed, own):
        assert_same_bits(found, numpy(right))
    grad = tensor(rng.standard_normal((300, 6)), numpy(own.weights).dtype)
    found, right = (paddle.grad(each.weights, logits, grad)[0] for each in (replayed, own))
    assert_same_bits(found, numpy(right))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [True, False])
def test_any_experts_and_their_gradient(device, rng, score, normalize):
    values, grad = rng.standard_normal((20, 7)) * 2, rng.standard_normal((20, 3))
    ids = np.where(rng.random((20, 3)) < 0.3, -1, np.argsort(rng.random((20, 7)))[:, :3])

    def weights(logits):
        terms = np.exp(logits)
        scores = terms / (terms.sum(1, keepdims=True) if score == "softmax" else 1 + terms)
        chosen = np.take_along_axis(scores, ids, 1) * (ids >= 0)
        return chosen / chosen.sum(1, keepdims=True).clip(1e-30) if normalize else chosen

    logits = tensor(values, grad=True)
    found = moe.route(logits, 3, score=score, normalize=normalize, experts=tensor(ids, np.int32))
    np.testing.assert_allclose(numpy(found.weights), weights(values), atol=1e-12)
    slopes = [(weights(values + step) - weights(values - step)) / 2e-6 for step in np.eye(7) * 1e-6]
    expected = np.stack([(slope * grad).sum(1) for slope in slopes], 1)
    np.testing.assert_allclose(
        numpy(paddle.grad(found.weights, logits, tensor(grad))[0]), expected, atol=1e-7
    )


@pytest.mark.parametrize("wrong", [-2, 4, 2**40, 3])
def test_an_id_that_is_out_of_range_or_repeated(device, wrong):
    logits, ids = tensor(np.zeros((2, 4), np.float32)), tensor([[0, 1], [3, wrong]])
    with pytest.raises(ValueError, match=f"route: experts must .* element 3 is {wrong}"):
        moe.route(logits, 2, experts=ids)
    routing = moe.route(logits, 2, experts=ids, validate=False)
    assert routing.experts.tolist() == [[0, 1], [3, -1]]
    assert routing.weights.tolist() == [[0.5, 0.5], [1, 0]]


@pytest.mark.parametrize("to_static", [False, True])
def test_a_layer_replays_its_choice(rng, to_static):
    layer = moe.MoELayer(nn.Linear(8, 6), moe.GatedExperts(6, 8, 16), k=2, capacity_factor=0.7)
    x, gate = tensor(rng.standard_normal((3, 9, 8), np.float32)), layer.gate
    call = paddle.jit.to_static(layer, full_graph=True) if to_static else layer
    *first, ids = call(x, return_experts=True)
    assert np.array_equal(numpy(ids), np.argsort(-numpy(gate(x)))[..., :2])
    for found, right in zip(call(x, experts=ids), first):
        assert_same_bits(found, numpy(right))
    gate.weight.set_value(-gate.weight)
    y, _, load = call(x, experts=ids)
    assert_same_bits(load, numpy(first[2]))
    assert not np.allclose(numpy(y), numpy(first[0]))
    with pytest.raises(ValueError, match=r"experts must have shape \[3, 9, 2\]"):
        call(x, experts=ids[0])

"""Paddle's own incubate MoE layer and gates, running on our ops."""

import math

import numpy as np
import paddle
import pytest
from paddle.distributed.models.moe import utils as definitions
from paddle.incubate.distributed.models import moe

from paddle_custom_ops.integrations import incubate
from support import tensor

TOKENS, HIDDEN, EXPERTS = 24, 6, 4
RATE = 0.2  # of the tokens, for each expert
GATES = {
    "naive": lambda: moe.NaiveGate(HIDDEN, EXPERTS, 1),
    "naive_top1": lambda: moe.NaiveGate(HIDDEN, EXPERTS, 1, topk=1),
    "switch": lambda: moe.SwitchGate(HIDDEN, EXPERTS, 1, capacity=(RATE, RATE)),
    "gshard": lambda: moe.GShardGate(
        HIDDEN, EXPERTS, 1, capacity=(RATE, RATE), random_routing=False
    ),
    "gshard_random": lambda: moe.GShardGate(HIDDEN, EXPERTS, 1),
}


@pytest.fixture
def patched(builtins):
    incubate.patch()
    yield
    incubate.unpatch()


def build(gate, rng):
    experts = paddle.nn.LayerList([paddle.nn.Linear(HIDDEN, HIDDEN) for _ in range(EXPERTS)])
    layer = moe.MoELayer(HIDDEN, experts, gate=gate)
    for parameter in layer.parameters():
        parameter.set_value(rng.normal(0, 0.3, parameter.shape).astype(np.float32))
    layer.eval()
    return layer, rng.normal(size=(TOKENS, HIDDEN)).astype(np.float32)


def run(layer, x):
    paddle.seed(0)
    return layer(x.unsqueeze(0).clone())[0]  # The layer reshapes its input in place.


def expected_choices(name, layer, x):
    logits = layer.gate.gate(tensor(x))
    scores = paddle.nn.functional.softmax(logits) if name == "switch" else logits
    weights, chosen = (t.numpy() for t in paddle.topk(scores, layer.top_k, sorted=False))
    if name in ("switch", "gshard"):
        for expert in range(EXPERTS):
            chosen.flat[np.flatnonzero(chosen == expert)[math.ceil(RATE * TOKENS) :]] = -1
    if name == "gshard_random":
        paddle.seed(0)
        chosen[2 * weights[:, 1] < paddle.rand([TOKENS]).numpy(), 1] = -1
    assert (chosen == -1).any() == ("naive" not in name)
    return weights, chosen


def dense(layer, x, weights, chosen):
    """Every expert on every token, weighted by 0 where it was not chosen."""
    return sum(
        expert(x) * tensor((weights * (chosen == index)).sum(axis=1, keepdims=True))
        for index, expert in enumerate(layer.experts)
    )


@pytest.mark.parametrize("name", GATES)
def test_outputs_and_expert_gradients(name, patched, rng):
    layer, x = build(GATES[name](), rng)
    expected = dense(layer, tensor(x), *expected_choices(name, layer, x))
    wanted = paddle.grad(expected.square().sum(), layer.experts.parameters())
    actual = run(layer, tensor(x, grad=True))
    actual.square().sum().backward()
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-5)
    for parameter, gradient in zip(layer.experts.parameters(), wanted):
        np.testing.assert_allclose(parameter.grad.numpy(), gradient.numpy(), atol=1e-4)


@pytest.mark.parametrize("name", ["naive", "switch", "gshard"])
def test_training_lowers_the_loss(name, patched, rng):
    layer, x = build({"type": name, "top_k": 1 if name == "switch" else 2}, rng)
    layer.train()
    optimizer = paddle.optimizer.Adam(0.03, parameters=layer.parameters())
    losses = []
    for _ in range(30):
        loss = (run(layer, tensor(x, grad=True)) - tensor(x)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("name", ["naive_top1", "naive", "gshard"])
def test_the_input_gradient_matches_finite_differences(name, patched, rng):
    """With two choices, Paddle's own layer overwrites where it should add."""
    layer, x = build(GATES[name](), rng)
    point, direction = tensor(x, grad=True), rng.normal(size=x.shape).astype(np.float32)
    run(layer, point).sum().backward()
    ahead, behind = (float(run(layer, tensor(x + s * direction)).sum()) for s in (1e-3, -1e-3))
    slope = (point.grad.numpy() * direction).sum()
    assert slope == pytest.approx((ahead - behind) / 2e-3, abs=1e-2)


def test_every_token_dropped(patched, rng):
    layer, x = build(moe.GShardGate(HIDDEN, EXPERTS, 1, capacity=(0, 0)), rng)
    np.testing.assert_array_equal(run(layer, tensor(x)).numpy(), np.zeros_like(x))


def test_paddles_signatures(patched):
    ids = tensor([[0, 2], [0, -1]])
    assert definitions._number_count(numbers=ids, upper_range=3).tolist() == [2, 0, 1]
    assert definitions._assign_pos(x=ids, cum_count=tensor([2, 2, 3])).tolist() == [0, 2, 1]
    with pytest.raises(ValueError, match="topk must be 2"):
        definitions._random_routing(ids, ids.astype("float32"), tensor([0.5, 0.5]), topk=3)


def test_unpatch_restores_everything_even_after_two_patches():
    def contents():
        return [dict(vars(module)) for module in (definitions, moe.utils, moe.moe_layer)]

    before = contents()
    incubate.patch()
    incubate.patch()
    changed = [sum(old[k] is not new[k] for k in old) for old, new in zip(before, contents())]
    incubate.unpatch()
    incubate.unpatch()
    assert changed == [5, 4, 1]
    assert contents() == before

"""route's bias, groups, scale and mask, and the limits that the layer applies afterwards."""

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import published
import support
from paddle_custom_ops import moe
from paddle_custom_ops.moe.permute import zero_padding
from paddle_custom_ops.moe.routing import compact
from support import FLOATS, assert_same_bits, bfloat16, numpy, reference, tensor

SCORES = ["softmax", "sigmoid"]
# Experts, groups, the groups that a token keeps, and k.
GROUPINGS = [
    (1, 1, None, 1),
    (4, 2, 1, 2),
    (33, 1, 1, 5),
    (35, 5, 2, 14),
    (64, 32, 7, 3),
    (96, 3, 2, 32),
    (160, 8, 3, 6),
    (256, 8, 4, 8),
    (391, 17, 16, 4),
    (1000, 2, 1, 3),
    (2048, 32, 5, 32),
]


def dense(routing, n_expert):
    table = np.zeros((routing.experts.shape[0], n_expert))
    np.put_along_axis(table, numpy(routing.experts), numpy(routing.weights), axis=1)
    return table


def all_scores(logits, score):
    """In the op's own rounding, which decides near ties. test_routing.py checks these."""
    n_expert, scores = logits.shape[1], []
    for first in range(0, n_expert, 32):
        favoured = tensor(4 * (np.arange(n_expert) // 32 == first // 32), np.float32)
        k = min(32, n_expert - first)
        routing = moe.route(tensor(logits), k, score=score, normalize=False, bias=favoured)
        scores.append(dense(routing, n_expert))
    return sum(scores).astype(np.float64 if logits.dtype == np.float64 else np.float32)


@settings(max_examples=120)
@given(
    st.sampled_from(GROUPINGS),
    st.sampled_from(FLOATS),
    st.sampled_from(SCORES),
    st.sampled_from(["top2", "max"]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_choices_and_weights(device, grouping, dtype, score, by, normalize, biased, many_ties):
    n_expert, n_group, topk_group, k = grouping
    rng = np.random.default_rng(n_expert)
    logits, bias = rng.normal(0, 2, (9, n_expert)), rng.normal(-1, 0.1, n_expert)
    if many_ties:
        logits, bias = np.round(logits / 4), np.round(bias * 4) / 4
    logits, bias = logits.astype(dtype), (bias * biased).astype(np.float32)
    groups = {"n_group": n_group, "topk_group": topk_group, "group_score": by}
    options = {"score": score, "normalize": normalize, "scale": 2.5, **groups}
    given_bias = tensor(bias, offset=1) if biased else None
    routing = moe.route(tensor(logits, offset=1), k, bias=given_bias, **options)

    scores, rounded = reference.gate_scores(logits, score), all_scores(logits, score)
    tolerance = 1e-13 if dtype == np.float64 else 2e-6
    np.testing.assert_allclose(rounded, scores, tolerance)
    experts = reference.choose(rounded + bias, k, **groups)
    assert_same_bits(routing.experts, experts)
    weights = reference.gate_weights(scores, experts, normalize, 2.5)
    np.testing.assert_allclose(numpy(routing.weights), weights, tolerance)


def test_the_gate_of_deepseek_v2(device, rng):
    logits = rng.standard_normal((200, 160), np.float32)
    options = {"n_group": 8, "topk_group": 3, "group_score": "max", "scale": 16}
    routing = moe.route(tensor(logits), 6, normalize=False, **options)
    np.testing.assert_allclose(dense(routing, 160), published.deepseek_v2(logits), 1e-5)


def test_the_gate_of_deepseek_v3(device, rng):
    logits, bias = rng.standard_normal((200, 256), np.float32), rng.random(256, np.float32) / 4
    options = {"bias": tensor(bias), "n_group": 8, "topk_group": 4, "scale": 2.5}
    routing = moe.route(tensor(logits), 8, score="sigmoid", **options)
    np.testing.assert_allclose(dense(routing, 256), published.deepseek_v3(logits, bias), 1e-5)


def test_the_gate_of_ernie_4_5(device, rng):
    logits, bias = rng.standard_normal((200, 64), np.float32), rng.random(64, np.float32) / 16
    routing = moe.route(tensor(logits), 6, bias=tensor(bias))
    np.testing.assert_allclose(dense(routing, 64), published.ernie_4_5(logits, bias), 1e-5)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("best", [None, 50])
def test_tiny_scores_that_a_bias_chooses_are_normalized(device, score, best):
    logits = tensor([[-85, -86, best or -90]], np.float32, grad=True)
    weights = moe.route(logits, 2, score=score, bias=tensor([3, 2, 0], np.float32)).weights
    np.testing.assert_allclose(numpy(weights), [[0.731, 0.269]], atol=1e-3)
    weights.backward(tensor([[1, 0]], np.float32))
    np.testing.assert_allclose(numpy(logits.grad), [[0.1966, -0.1966, 0]], atol=1e-4)


def test_the_bias_is_added_in_float32(device):
    logits, bias = tensor(np.zeros((1, 2), bfloat16)), np.array([8, 8.01], np.float32)
    assert moe.route(logits, 1, score="sigmoid", bias=tensor(bias)).experts.tolist() == [[1]]
    with pytest.raises(TypeError, match="route: bias must be float32, but is bfloat16"):
        moe.route(logits, 1, bias=tensor(bias.astype(bfloat16)))


@pytest.mark.parametrize("group_score", ["top2", "max"])
def test_a_group_that_lost_is_never_chosen(device, group_score):
    """All that are left are below 0, and so would lose to experts that were masked with 0."""
    options = {"n_group": 2, "topk_group": 1, "group_score": group_score}
    bias = tensor([-9, -9, -3, -2], np.float32)
    routing = moe.route(tensor([[0] * 4], np.float32), 2, score="sigmoid", bias=bias, **options)
    assert routing.experts.tolist() == [[3, 2]]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [True, False])
def test_logits_and_biases_that_are_not_finite(device, rng, score, normalize):
    odd = np.array([np.nan, -np.inf, np.inf, 0, 100, -100, 3e38], np.float32)
    logits = tensor(rng.choice(odd, (300, 6)), grad=True)
    for bias in rng.choice(odd, (5, 6)):
        options = {"score": score, "normalize": normalize, "n_group": 3, "topk_group": 2}
        routing = moe.route(logits, 4, bias=tensor(bias), **options)
        experts, weights = np.sort(numpy(routing.experts)), numpy(routing.weights)
        assert (np.diff(experts) > 0).all()
        assert (experts[:, ::2] // 2 == experts[:, 1::2] // 2).all()
        assert ((weights >= 0) & (weights <= 1)).all()
        (grad,) = paddle.grad(routing.weights, logits, tensor(weights + np.float32([0, 1, 2, 3])))
        assert np.isfinite(numpy(grad)).all()


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradient_matches_finite_differences(device, rng, score, normalize, dtype):
    logits, seed = rng.normal(0, 3, (9, 40)).astype(dtype), rng.normal(size=(9, 3)).astype(dtype)
    leaf, bias = tensor(logits, grad=True), tensor(rng.normal(size=40), np.float32, grad=True)
    options = {"score": score, "normalize": normalize, "n_group": 4, "topk_group": 2, "scale": 1.5}
    chosen = numpy(moe.route(leaf, 3, bias=bias, **options).experts)
    assert (chosen != logits.argmax(1)[:, None]).all(1).any()
    routing = moe.route(leaf, 3, 5, bias=bias, **options)
    kept = numpy(routing.experts) >= 0
    assert 0 < kept.sum() < kept.size

    def losses(shifted):
        weights = reference.gate_weights(reference.gate_scores(shifted, score), chosen, normalize)
        return 1.5 * (weights * seed * kept).sum(axis=1)

    slopes = [(losses(logits + step) - losses(logits - step)) / 2e-6 for step in np.eye(40) * 1e-6]
    routing.weights.backward(tensor(seed))
    tolerance = 3e-9 if dtype == np.float64 else 1e-6
    np.testing.assert_allclose(numpy(leaf.grad), np.transpose(slopes), 0, tolerance)
    assert bias.grad is None


@pytest.mark.parametrize("priority", ["token", "choice", "score"])
@pytest.mark.parametrize(("capacity", "biased"), [(None, False), (90, False), (90, True)])
@pytest.mark.parametrize(("score", "normalize"), [("softmax", False), ("sigmoid", True)])
def test_padding_changes_nothing(device, rng, priority, capacity, biased, score, normalize):
    logits, seed = (rng.standard_normal((1500, n), np.float32) for n in (24, 3))
    mask = rng.random(1500) < 0.5
    logits[~mask], seed[~mask] = rng.choice([np.nan, np.inf, 9], (2, (~mask).sum(), 1))
    options = {"score": score, "normalize": normalize, "priority": priority}
    options["bias"] = tensor(rng.random(24, np.float32) / 9) if biased else None
    leaves = tensor(logits, grad=True), tensor(logits[mask], grad=True)
    padded = moe.route(leaves[0], 3, capacity, mask=tensor(mask, offset=1), **options)
    bare = moe.route(leaves[1], 3, capacity, **options)
    padded.weights.backward(tensor(seed))
    bare.weights.backward(tensor(seed[mask]))

    pairs = [(getattr(padded, n), getattr(bare, n), -1) for n in ("experts", "slots", "rows")]
    pairs += [(padded.weights, bare.weights, 0), (leaves[0].grad, leaves[1].grad, 0)]
    for actual, expected, filling in pairs:
        assert_same_bits(numpy(actual)[mask], numpy(expected))
        assert (numpy(actual)[~mask] == filling).all()
    assert_same_bits(padded.counts, numpy(bare.counts))
    assert_same_bits(padded.requested, numpy(bare.requested))


def test_score_priority_compares_scores_without_the_bias(device):
    logits = tensor([[9, 0, 1], [0, 0, -9], [5, 1, 0]], np.float32)
    options = {"bias": tensor([0, 2, 0], np.float32), "priority": "score"}
    assert moe.route(logits, 1, 3, **options).slots.tolist() == [[2], [0], [1]]


def test_no_tokens(device):
    options = {"bias": tensor([0, 1], np.float32), "mask": tensor(np.zeros(0, bool))}
    routing = moe.route(tensor(np.zeros((0, 2), np.float32)), 1, **options)
    assert (routing.experts.shape, routing.counts.tolist()) == ([0, 1], [0, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_group": 4, "topk_group": 1}, "k must be at most the 2 experts of topk_group = 1"),
        ({"n_group": 8, "topk_group": 3}, "group_score must be 'max' for groups of one expert"),
    ],
)
def test_groups_that_are_too_small(options, message):
    with pytest.raises(ValueError, match=f"route: {message}"):
        moe.route(paddle.zeros([1, 8]), 3, **options)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_the_gpu_routes_as_the_cpu_does(gpu, rng, score, dtype):
    logits = rng.normal(rng.choice([0, 0, -50, -95], (5000, 1)), 3, (5000, 160)).astype(dtype)
    inputs = [tensor(a) for a in (logits, rng.random(160, np.float32) / 9, rng.random(5000) < 0.9)]
    options = {"score": score, "priority": "score", "n_group": 8, "topk_group": 3, "scale": 2.446}
    on_gpu, on_cpu = (
        moe.route(logits, 6, 150, bias=bias, mask=mask, **options)
        for logits, bias, mask in (inputs, [t.cpu() for t in inputs])
    )
    for actual, expected in zip(on_gpu, on_cpu):
        assert_same_bits(actual, numpy(expected))


@pytest.mark.parametrize("pad_idle", [False, True])
@pytest.mark.parametrize(
    ("n_token", "n_expert", "k"), [(0, 3, 1), (1, 128, 8), (37, 2048, 2), (9000, 33, 3)]
)
def test_compact(device, rng, n_token, n_expert, k, pad_idle):
    logits = rng.standard_normal((n_token, n_expert), np.float32) + np.linspace(0, 2, n_expert)
    mask, limits = rng.random(n_token) < 0.8, rng.integers(-1, n_token // 8 + 2, n_expert)
    routing = moe.route(tensor(logits), k, mask=tensor(mask))
    experts, weights, _, requested = map(numpy, routing[:4])
    capacity = moe.expert_capacity(int(mask.sum()), n_expert, k)
    for share, given_limits, budgets in [
        ((0, 0, 0), None, requested),
        ((k, n_expert - 1, n_expert), None, np.full(n_expert, capacity)),
        ((0, 0, 0), tensor(limits), limits),
    ]:
        kept = reference.prune_gate_by_capacity(experts, budgets)
        expected = moe.Routing(*reference.assign(kept, weights, n_expert, None, "token"))
        rows, sources = expected.rows, expected.sources
        if pad_idle:
            rows = np.where(kept < 0, -1, rows + np.cumsum(expected.counts == 0)[kept])
            sources = np.full(kept.size + n_expert, -1)
            sources[rows[kept >= 0]] = np.flatnonzero(kept >= 0)
        expected = expected._replace(requested=requested, rows=rows, sources=sources)
        for field, right in zip(compact(routing, share, given_limits, pad_idle), expected):
            assert_same_bits(field, right)


def test_compact_is_memory_safe_on_any_integers(device, rng):
    odd = np.array([-(2**63), -1, 0, 1, 2, 99, 2**63 - 1])
    experts, slots, counts = (tensor(rng.choice(odd, shape)) for shape in [(50, 2), (50, 2), 9])
    routing = (experts, tensor(np.ones((50, 2))), slots, counts, counts, None, None)
    rows = numpy(compact(routing, (2**63 - 1, 2**63 - 1, 1), pad_idle=True).rows)
    assert ((rows >= -1) & (rows < 109)).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(0, 8), (5, 3), (300, 256)])
def test_zero_padding(device, rng, dtype, shape):
    x, mask = support.random_bits(rng, shape, dtype), rng.random(shape[0]) < 0.5
    expected = np.where(mask[:, None], x, np.zeros((), dtype))
    leaf = tensor(x, grad=True)
    y = zero_padding(leaf, tensor(mask))
    assert_same_bits(y, expected)
    if x.size:
        assert_same_bits(paddle.grad(y, leaf, tensor(x))[0], expected)

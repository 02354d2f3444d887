"""route, assign and the single steps on expert ids."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_custom_ops as pco
import support
from paddle_custom_ops import moe
from paddle_custom_ops._paddle import ops
from support import FLOATS, assert_same_bits, numpy, reference, tensor

PRIORITIES = ["token", "choice", "score"]
SCORES = ["softmax", "sigmoid"]
index_types = st.sampled_from([np.int64, np.int32])


def assert_same_routing(actual, expected):
    for field, right in zip(actual, expected):
        assert_same_bits(field, right)


@given(
    st.sampled_from([0, 1, 5, 33, 130]),
    st.sampled_from([1, 2, 31, 32, 33, 64, 65, 160, 256, 300, 1024, 2048]),
    st.sampled_from([1, 2, 3, 8, 16, 32]),
    st.sampled_from(FLOATS),
    st.sampled_from(SCORES),
    st.booleans(),
    st.booleans(),
)
def test_choices_and_weights(device, n_token, n_expert, k, dtype, score, normalize, many_ties):
    k = min(k, n_expert)
    logits = np.random.default_rng([n_token, k]).normal(0, 4, (n_token, n_expert))
    logits = (np.round(logits / 4) if many_ties else logits).astype(dtype)
    routing = moe.route(tensor(logits, offset=1), k, score=score, normalize=normalize)
    experts, weights, _ = reference.top_k(logits, k, score, normalize)
    assert_same_bits(routing.experts, experts)
    assert numpy(routing.weights).dtype == (np.float64 if dtype == np.float64 else np.float32)
    np.testing.assert_allclose(
        numpy(routing.weights), weights, 1e-13 if dtype == np.float64 else 2e-6
    )


def test_scores_over_the_whole_range(device):
    logits = np.linspace(-85, 85, 200_001, dtype=np.float32)[:, None]
    weights = moe.route(tensor(logits), 1, score="sigmoid", normalize=False).weights
    np.testing.assert_allclose(
        numpy(weights), reference.top_k(logits, 1, "sigmoid", False)[1], 3e-7
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("best", [-39.5, -40.5, -85, -200, -2000])
def test_tiny_sigmoid_scores_are_normalized(device, best, dtype):
    logits = tensor([[best - 1, best - 3, best]], dtype, grad=True)
    weights = moe.route(logits, 2, score="sigmoid").weights
    first = np.e / (1 + np.e)  # 0.731
    np.testing.assert_allclose(numpy(weights), [[first, 1 - first]], 1e-6)
    weights.backward(tensor([[1, 0]], dtype))
    slope = first * (1 - first)
    np.testing.assert_allclose(numpy(logits.grad), [[-slope, 0, slope]], 1e-5)


@pytest.mark.parametrize("priority", PRIORITIES)
@pytest.mark.parametrize("capacity", [None, 0, 70, 5000])
@pytest.mark.parametrize("score", SCORES)
def test_route_is_top_k_and_then_assign(device, rng, priority, capacity, score):
    logits = tensor(rng.standard_normal((700, 24)), np.float32)
    scores = numpy(moe.route(logits, 3, score=score, normalize=False).weights)
    experts, weights = map(numpy, moe.route(logits, 3, score=score)[:2])
    expected = reference.assign(experts, weights, 24, capacity, priority, scores)
    assert_same_routing(moe.route(logits, 3, capacity, score=score, priority=priority), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("n_expert", "k"), [(1, 1), (5, 3), (128, 8), (40, 32), (300, 2)])
def test_the_few_tokens_that_one_launch_routes(device, rng, n_expert, k, dtype):
    for n_token in range(1, 6):
        logits, kept = rng.standard_normal((n_token, n_expert)), np.arange(n_token) != 1
        routing = moe.route(tensor(logits.astype(dtype)), k, mask=tensor(kept))
        chosen, _, _ = reference.top_k(logits.astype(dtype), k, "softmax", True)
        experts = np.where(kept[:, None], chosen, -1)
        expected = reference.assign(experts, numpy(routing.weights), n_expert, None, "token")
        assert_same_routing(routing, expected)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("dtype", FLOATS[:1] + FLOATS[2:])
def test_the_gpu_routes_as_the_cpu_does(gpu, rng, score, dtype):
    centers = rng.choice([0, 0, 0, -50, -95], (20_000, 1))
    logits = tensor(rng.normal(centers, 3, (20_000, 200)).astype(dtype))
    on_gpu, on_cpu = (
        moe.route(t, 6, 500, score=score, priority="score") for t in (logits, logits.cpu())
    )
    assert_same_routing(on_gpu, map(numpy, on_cpu))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [True, False])
def test_the_op_in_saved_programs_agrees_with_route(device, rng, score, normalize):
    logits = tensor(rng.standard_normal((50, 40)), np.float32, grad=True)
    weights, experts, _ = ops.call("pco_moe_top_k", logits, 3, score, normalize)
    routing, seed = moe.route(logits, 3, score=score, normalize=normalize), weights.detach()
    assert_same_routing([experts, weights], map(numpy, routing[:2]))
    old, new = (paddle.grad(out, logits, seed)[0] for out in (weights, routing.weights))
    assert_same_bits(old, numpy(new))


def test_score_priority_by_hand(device):
    logits = tensor([[-1, -3], [-2, -2.5], [-3, -1], [-1, -5]], np.float32)
    assert moe.route(logits, 1, 2, priority="score").experts.tolist() == [[0], [-1], [1], [0]]


def test_rows_that_are_permutations_tie_exactly(device, rng):
    rest = rng.standard_normal(99)
    logits = np.float32([[5, *rng.permutation(rest)] for _ in range(50)])
    assert moe.route(tensor(logits), 1, 50, priority="score").slots.tolist() == [
        [i] for i in range(50)
    ]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [True, False])
def test_logits_that_are_not_finite(device, dtype, score, normalize):
    nan, inf = np.nan, np.inf
    rows = [[nan] * 4, [-inf] * 4, [nan, -inf, 1, nan], [0, inf, 1, inf], [-0.0, 0, -1, -0.0]]
    logits = tensor(np.array(rows).astype(dtype), grad=True)
    routing = moe.route(logits, 2, score=score, normalize=normalize)
    assert routing.experts.tolist() == [[0, 1], [0, 1], [2, 0], [1, 3], [0, 1]]
    weights = numpy(routing.weights)
    assert ((weights >= 0) & (weights <= 1)).all()
    (grad,) = paddle.grad(routing.weights, logits, tensor(weights + np.arange(2), weights.dtype))
    assert np.isfinite(numpy(grad).astype(np.float64)).all()


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("dtype", FLOATS)
def test_gradient_matches_finite_differences(device, rng, score, normalize, dtype):
    logits = np.stack([rng.permutation(40) / 8 - 2 for _ in range(9)])  # Exact in every dtype.
    seed = rng.standard_normal((9, 3)).astype(np.float64 if dtype == np.float64 else np.float32)
    leaf = tensor(logits.astype(dtype), grad=True)
    routing = moe.route(leaf, 3, 1, score=score, normalize=normalize)
    kept = numpy(routing.experts) >= 0
    assert 0 < kept.sum() < kept.size

    def losses(shifted):
        return (reference.top_k(shifted, 3, score, normalize)[1] * seed * kept).sum(axis=1)

    slopes = [(losses(logits + step) - losses(logits - step)) / 2e-6 for step in np.eye(40) * 1e-6]
    (grad,) = paddle.grad(routing.weights, leaf, tensor(seed))
    tolerance = {2: 2e-3, 4: 3e-7, 8: 1e-9}[np.dtype(dtype).itemsize]
    np.testing.assert_allclose(numpy(grad).astype(np.float64), np.transpose(slopes), 0, tolerance)


@given(
    st.sampled_from([0, 1, 7, 300, 1025]),
    st.sampled_from([0, 1, 2, 5]),
    st.sampled_from([0, 1, 3, 64, 100, 1024, 1025]),
    st.sampled_from([None, 0, 1, 4, 200]),
    st.sampled_from(PRIORITIES),
    index_types,
    st.sampled_from(FLOATS),
)
def test_assign(device, n_token, k, n_expert, capacity, priority, index_type, dtype):
    rng = np.random.default_rng([n_token, k, n_expert])
    experts = rng.integers(-2, n_expert + 1, (n_token, k)).astype(index_type)
    weights = np.round(rng.standard_normal((n_token, k)), 1).astype(dtype)
    inputs = tensor(experts, offset=1), tensor(weights, offset=1)
    routing = moe.assign(*inputs, n_expert, capacity, priority=priority, validate=False)
    assert_same_routing(routing, reference.assign(experts, weights, n_expert, capacity, priority))


@pytest.mark.parametrize("priority", PRIORITIES)
@pytest.mark.parametrize(
    ("n_token", "n_expert"), [(16384, 64), (16385, 1), (70_000, 300), (30_000, 3000)]
)
def test_assign_for_many_tokens(device, rng, priority, n_token, n_expert):
    experts, weights = rng.zipf(1.2, (n_token, 2)) % n_expert, rng.random((n_token, 2), np.float32)
    for capacity in (None, 2 * n_token // n_expert - 1):
        routing = moe.assign(
            tensor(experts), tensor(weights), n_expert, capacity, priority=priority
        )
        assert_same_routing(
            routing, reference.assign(experts, weights, n_expert, capacity, priority)
        )


@pytest.mark.parametrize(
    ("n_token", "n_expert"), [(20_000, 255), (20_000, 256), (600_001, 1024), (600_001, 5)]
)
def test_assign_across_many_tiles(device, rng, n_token, n_expert):
    experts, weights = rng.integers(-1, n_expert, (n_token, 2)), np.ones((n_token, 2), np.float32)
    capacity = 2 * n_token // (n_expert + 1)
    routing = moe.assign(tensor(experts), tensor(weights), n_expert, capacity, priority="token")
    assert_same_routing(routing, reference.assign(experts, weights, n_expert, capacity, "token"))


@pytest.mark.parametrize("priority", PRIORITIES)
def test_assign_names_a_bad_id(device, priority):
    experts, weights = tensor([[0, 1], [7, -1], [1, 0]]), tensor([[1.0, 2], [3, 4], [5, 6]])
    with pytest.raises(
        ValueError, match="assign: experts must hold ids from -1 to 1, but element 2 is 7"
    ):
        moe.assign(experts, weights, 2, priority=priority)


def test_assigns_gradient_skips_dropped_choices(device):
    weights = tensor([[0.5], [0.25]], grad=True)
    routing = moe.assign(tensor([[0], [0]]), weights, 1, 1)
    assert paddle.grad(routing.weights, weights, tensor([[3.0], [4.0]]))[0].tolist() == [[3], [0]]
    assert [field.stop_gradient for field in routing] == [True, False, *[True] * 5]


def test_indices_that_ask_for_a_gradient_do_not_stall_the_backward_pass(builtins):
    scores = tensor([[1.0, 3.0, 2.0]], grad=True)
    weights, experts = paddle.topk(scores, 2)
    experts.stop_gradient = False
    moe.assign(experts, weights, 3).weights.backward(tensor([[5.0, 6.0]]))
    assert scores.grad.tolist() == [[0, 5, 6]]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((8, 4, 1), 2),
        ((10, 4, 2, 1.25), 7),
        ((0, 4, 2), 0),
        ((100, 1, 1, 1.1), 110),
        ((3, 2, 1, 2), 3),
    ],
)
def test_expert_capacity(arguments, expected):
    assert moe.expert_capacity(*arguments) == expected


@pytest.mark.parametrize("factor", [0, -1.0, np.nan, np.inf, None, "1"])
def test_expert_capacity_refuses_a_bad_factor(factor):
    with pytest.raises((TypeError, ValueError), match="factor"):
        moe.expert_capacity(8, 4, 1, factor)


def test_number_count_and_assign_pos_by_hand(device):
    gate_idx = tensor([[0, 2], [0, 2]])
    assert pco.number_count(gate_idx, 6).tolist() == [2, 0, 2, 0, 0, 0]
    assert pco.assign_pos(gate_idx, tensor([2, 2, 4, 4])).tolist() == [0, 2, 1, 3]


@given(
    st.sampled_from([0, 1, 100, 4097, 70_000]), st.sampled_from([0, 1, 64, 1025, 5000]), index_types
)
def test_number_count_and_assign_pos(device, n_token, n_expert, dtype):
    ids = np.random.default_rng(n_token).integers(-2, n_expert + 1, n_token).astype(dtype)
    valid = np.flatnonzero((ids >= 0) & (ids < n_expert))
    counts = np.bincount(ids[valid], minlength=n_expert)
    assert_same_bits(pco.number_count(tensor(ids), n_expert, validate=False), counts)
    places = np.full(n_token, -1)
    places[: valid.size] = valid[np.argsort(ids[valid], kind="stable")]
    assert_same_bits(pco.assign_pos(tensor(ids), tensor(counts.cumsum(), dtype)), places)


def test_number_count_names_a_bad_id(device):
    with pytest.raises(ValueError, match="element 1 is 6"):
        pco.number_count(tensor([0, 6, -1, 9]), 6)


@pytest.mark.parametrize(
    ("cum_count", "expected"),
    [
        ([1, 2, 3], [0, 1, 3, -1, -1]),
        ([3, 4, 99], [0, 2, -1, 1, 3]),
        ([2, 0, 2], [3, 4, -1, -1, -1]),
        ([-(2**63), 2**63 - 1, 2**63 - 1], [1, -1, -1, -1, -1]),
    ],
)
def test_assign_pos_with_counts_that_do_not_match(device, cum_count, expected):
    assert pco.assign_pos(tensor([0, 1, 0, 2, 2]), tensor(cum_count)).tolist() == expected


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("index_type", [np.int64, np.int32])
@pytest.mark.parametrize("n_token", [0, 3000])
def test_random_routing(device, rng, dtype, index_type, n_token):
    ids = rng.integers(0, 9, (n_token, 2)).astype(index_type)
    weights, draws = rng.integers(0, 9, (n_token, 2)) / 16, rng.integers(0, 9, n_token) / 8
    kept = pco.random_routing(tensor(ids), tensor(weights.astype(dtype)), tensor(draws, np.float32))
    ids[2 * weights[:, 1] < draws, 1] = -1
    assert_same_bits(kept, ids)


@pytest.mark.parametrize("priority", PRIORITIES)
def test_captured_graph_follows_changed_logits(gpu, rng, priority):
    logits, x = tensor(np.zeros((3000, 16), np.float32)), tensor(rng.random((3000, 64), np.float32))

    def run():
        routing = moe.route(logits, 2, 300, priority=priority)
        return moe.combine(moe.dispatch(x, routing), routing)

    with support.captured(run) as replay:
        for fresh in rng.standard_normal((2, 3000, 16), np.float32):
            logits.copy_(tensor(fresh), True)
            assert_same_bits(replay(), numpy(run()))

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_custom_ops as pco
import support
from support import assert_same_bits, numpy, reference, tensor

INDEX = [np.int64, np.int32]
index_types = st.sampled_from(INDEX)
offsets = st.sampled_from([0, 1])


def test_limit_by_hand(device):
    asked, capacity = tensor([1, 2, 2, 8, 3, 6]), tensor([5, 5, 5])
    assert pco.limit_by_capacity(asked, capacity, 2).tolist() == [1, 2, 2, 4, 3, 3]
    assert capacity.tolist() == [5, 5, 5]
    assert asked.tolist() == [1, 2, 2, 8, 3, 6]


@given(st.integers(1, 700), st.integers(0, 70), index_types, index_types, st.booleans(), offsets)
def test_limit_for_any_shape(device, n_worker, n_expert, dtype, capacity_dtype, flat, offset):
    rng = np.random.default_rng([n_worker, n_expert])
    asked = rng.integers(-3, 20, (n_worker, n_expert)).astype(dtype)
    asked = asked.ravel() if flat else asked
    capacity = rng.integers(-5, 12 * n_worker, n_expert).astype(capacity_dtype)
    inputs = tensor(asked, offset=offset), tensor(capacity, offset=offset)
    expected = reference.limit_by_capacity(asked, capacity, n_worker)
    assert_same_bits(pco.limit_by_capacity(*inputs, n_worker), expected)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 65536),
        (8192, 1),
        (8192, 64),
        (9, 5000),
        (70_001, 3),
        (2100, 1023),
        (2100, 1025),
        (300, 9001),
    ],
    ids=str,
)
def test_limit_for_many_workers_or_experts(device, rng, shape):
    asked, capacity = rng.integers(0, 20, shape), rng.integers(0, 12 * shape[0], shape[1])
    granted = pco.limit_by_capacity(tensor(asked), tensor(capacity), shape[0])
    assert_same_bits(granted, reference.limit_by_capacity(asked, capacity, shape[0]))


@pytest.mark.parametrize("dtype", INDEX)
@pytest.mark.parametrize("n_worker", [5, 3000])
def test_limit_does_not_overflow(device, rng, dtype, n_worker):
    most, least = np.iinfo(dtype).max, np.iinfo(dtype).min
    asked = rng.choice(np.array([most, most - 1, most // 3, least, 1], dtype), (n_worker, 40))
    capacity = rng.choice(np.array([most, most // 2, least], dtype), 40)
    granted = pco.limit_by_capacity(tensor(asked), tensor(capacity), n_worker)
    assert_same_bits(granted, reference.limit_by_capacity(asked, capacity, n_worker))


@pytest.mark.parametrize(
    ("ids", "budgets", "expected"),
    [
        ([1, 3, 3, 3, 3, 2, 1, 1], [0, 3, 1, 3, 0, 0, 0, 0], [1, 3, 3, 3, -1, 2, 1, 1]),
        ([0, -1, 0, 1, -1], [1, 1], [0, -1, -1, 1, -1]),
        ([0, 1, 1], [-(2**63), 2**63 - 1], [-1, 1, 1]),
        (1, [0, 1], 1),
    ],
)
def test_prune_by_hand(device, ids, budgets, expected):
    inputs = tensor(ids), tensor(budgets)
    assert pco.prune_gate_by_capacity(*inputs, len(budgets), 1).tolist() == expected
    assert [t.tolist() for t in inputs] == [ids, budgets]


@given(
    st.sampled_from([0, 1, 31, 33, 500, 2047, 2048, 2049, 9000, 16384, 16385]),
    st.sampled_from([0, 1, 2, 3, 32, 63, 64, 1000, 1024, 1025]),
    st.integers(1, 3),
    index_types,
    index_types,
    offsets,
)
def test_prune_for_any_shape(device, n_token, n_expert, n_worker, dtype, budget_dtype, offset):
    rng = np.random.default_rng([n_token, n_expert])
    total = n_expert * n_worker
    ids = rng.integers(-2, total + 2, (n_token, 2)).astype(dtype)
    budgets = rng.integers(-1, 4 * n_token // (total + 1) + 2, (n_worker, n_expert))
    inputs = tensor(ids, offset=offset), tensor(budgets, budget_dtype, offset=offset)
    kept = pco.prune_gate_by_capacity(*inputs, n_expert, n_worker, validate=False)
    assert_same_bits(kept, reference.prune_gate_by_capacity(ids, budgets))


@pytest.mark.parametrize("n_expert", [1, 2, 64, 255, 256, 1024, 8192, 8193, 65536])
@pytest.mark.parametrize("skewed", [False, True])
def test_prune_is_stable_for_many_tokens(device, rng, n_expert, skewed):
    n_token = 1_200_001
    ids = (rng.zipf(1.5, n_token) if skewed else rng.integers(0, 2**40, n_token)) % n_expert
    budgets = rng.integers(0, 1.5 * np.bincount(ids, minlength=n_expert) + 1)
    kept = pco.prune_gate_by_capacity(tensor(ids), tensor(budgets), n_expert, 1)
    assert_same_bits(kept, reference.prune_gate_by_capacity(ids, budgets))


@pytest.mark.parametrize("n_expert", [3, 8191])
def test_prune_for_millions_of_tokens(device, rng, n_expert):
    ids = rng.integers(-1, n_expert, 8_500_001, np.int32)
    budgets = rng.integers(0, np.bincount(ids + 1)[1:] + 1)
    kept = pco.prune_gate_by_capacity(tensor(ids), tensor(budgets), n_expert, 1)
    assert_same_bits(kept, reference.prune_gate_by_capacity(ids, budgets))


@pytest.mark.parametrize("beyond", [-1, 0, 1])
def test_a_budget_that_ends_with_a_tile(device, beyond):
    ids, budgets = np.resize([0, 1, 1, -1], 100_000), np.array([512 * 20, 1024 * 33]) + beyond
    kept = pco.prune_gate_by_capacity(tensor(ids), tensor(budgets), 2, 1)
    assert_same_bits(kept, reference.prune_gate_by_capacity(ids, budgets))


@pytest.mark.parametrize("budget", [-(2**63), 0, 1, 2**16 - 1, 2**16, 2**32 + 1, 2**63 - 1])
def test_a_budget_that_ends_at_either_end_or_never(device, budget):
    ids, budgets = np.full(2**16, 299), np.full(300, budget)
    kept = pco.prune_gate_by_capacity(tensor(ids), tensor(budgets), 300, 1)
    assert_same_bits(kept, np.where(np.arange(2**16) < budget, ids, -1))


def test_prune_gives_the_same_bits_in_100_runs(device, rng):
    ids, budgets = rng.integers(0, 64, 2**20), np.full(64, 12_000)
    inputs, expected = (
        (tensor(ids), tensor(budgets)),
        reference.prune_gate_by_capacity(ids, budgets),
    )
    for run in range(100):
        with support.threads(1 + run % 4):
            assert np.array_equal(numpy(pco.prune_gate_by_capacity(*inputs, 64, 1)), expected)


@pytest.mark.parametrize("n_expert", [4, 5000, 9000])
@pytest.mark.parametrize("bad", [-2, "n_expert", 2**32, 2**63 - 1, -(2**63)])
def test_prune_names_the_first_bad_id(device, n_expert, bad):
    ids, bad = np.zeros(300_000, np.int64), n_expert if bad == "n_expert" else bad
    ids[[170_000, 290_000]] = bad, -7
    inputs = tensor(ids), tensor(np.full(n_expert, 10**6))
    with pytest.raises(ValueError, match=f"from -1 to {n_expert - 1}, but element 170000 is {bad}"):
        pco.prune_gate_by_capacity(*inputs, n_expert, 1)
    kept = pco.prune_gate_by_capacity(*inputs, n_expert, 1, validate=False)
    assert_same_bits(kept, np.where(ids == 0, 0, -1))


def test_strided_views(builtins, rng):
    asked, capacity = rng.integers(0, 5, (6, 4)), rng.integers(0, 9, 12)
    views = tensor(asked).transpose([1, 0]), tensor(capacity)[::2]
    expected = reference.limit_by_capacity(asked.T, capacity[::2], 4)
    assert_same_bits(pco.limit_by_capacity(*views, 4), expected)
    expected = reference.prune_gate_by_capacity(asked.T, capacity[::2])
    assert_same_bits(pco.prune_gate_by_capacity(*views, 6, 1), expected)


@pytest.mark.parametrize("n_expert", [8, 9000])
def test_captured_graph_follows_changed_inputs(gpu, rng, n_expert):
    ids, asked = tensor(np.zeros(50_000, np.int64)), rng.integers(0, 9, (1, n_expert))
    inputs = tensor(asked), tensor(np.full(n_expert, 5))

    def run():
        budgets = pco.limit_by_capacity(*inputs, 1)
        return pco.prune_gate_by_capacity(ids, budgets, n_expert, 1, validate=False)

    with support.captured(run) as replay:
        for fresh in rng.integers(0, n_expert, (2, 50_000)):
            ids.copy_(tensor(fresh), True)
            assert_same_bits(
                replay(), reference.prune_gate_by_capacity(fresh, np.minimum(asked, 5))
            )


@pytest.mark.large
def test_prune_past_two_to_the_31(device):
    ids = np.zeros(2**31 + 5000, np.int32)
    ids[-3:] = 1
    ids = tensor(ids)
    kept = pco.prune_gate_by_capacity(ids, tensor([2**31 + 100, 2]), 2, 1)
    del ids
    kept = numpy(kept)  # Paddle 2.6 cannot slice this far in.
    assert kept[2**31 + 98 : 2**31 + 102].tolist() == [0, 0, -1, -1]
    assert kept[2**31 + 4996 :].tolist() == [-1, 1, 1, -1]


@pytest.mark.large
def test_prune_for_many_tokens_and_many_experts(device, rng):
    ids = np.tile(rng.permutation(8192).astype(np.int32), (8201, 1))
    budgets = rng.integers(0, 8300, 8192)
    kept = pco.prune_gate_by_capacity(tensor(ids), tensor(budgets), 8192, 1)
    assert_same_bits(kept, np.where(np.arange(8201)[:, None] < budgets[ids[0]], ids, -1))

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_custom_ops as pco
import support
from support import assert_same_bits, bfloat16, numpy, reference, tensor

dtypes = st.sampled_from([np.float32, np.float16, bfloat16])
offsets = st.sampled_from([0, 0, 1, 4])


@st.composite
def shapes(draw):
    vocabulary = draw(st.sampled_from([2048, 32767, 151_936, 0, 1, 4, 7, 8, 13, 200_001]))
    return draw(st.sampled_from([n for n in (1, 2, 0, 7, 65) if n * vocabulary < 3e6])), vocabulary


def make_logits(shape, dtype):
    block = np.random.default_rng(shape).normal(0, 5, 10_007).astype(dtype)
    return np.resize(block, shape)


@settings(max_examples=120)
@given(
    shapes(),
    dtypes,
    st.sampled_from(["number", "0-D", "rows", "columns", "all"]),
    st.booleans(),
    offsets,
    offsets,
)
def test_dense(device, shape, dtype, kind, in_float32, offset, penalty_offset):
    logits = make_logits(shape, dtype)
    penalty_shape = {"rows": (shape[0], 1), "columns": shape[1:], "all": shape}.get(kind, ())
    block = (
        np.random.default_rng(0).uniform(0.5, 2, 1009).astype(np.float32 if in_float32 else dtype)
    )
    penalties = np.resize(block, penalty_shape)
    penalty = float(penalties) if kind == "number" else tensor(penalties, offset=penalty_offset)
    expected = reference.scaling_penalties(logits, penalties)
    leaf = tensor(logits, grad=True, offset=offset)
    out = pco.sampling_scaling_penalties(leaf, penalty)
    assert_same_bits(out, expected)
    seed = np.roll(logits, 3)
    assert_same_bits(
        paddle.grad(out, leaf, tensor(seed))[0],
        reference.scaling_penalties(logits, penalties, seed),
    )
    leaf.stop_gradient = True
    assert pco.sampling_scaling_penalties_(leaf, penalty) is leaf
    assert_same_bits(leaf, expected)


def test_dense_by_hand(device):
    assert pco.sampling_scaling_penalties(tensor([-np.inf, 0, 3], np.float32), 1.5).tolist() == [
        -np.inf,
        0,
        2,
    ]


@pytest.mark.parametrize("full_graph", [False, True])
def test_in_place_is_seen_by_a_later_read_under_to_static(device, full_graph):
    def step(logits):
        pco.sampling_scaling_penalties_(logits, 2)
        return logits.clone()

    assert paddle.jit.to_static(step, full_graph=full_graph)(
        tensor([2, -2], np.float32)
    ).tolist() == [1, -4]


def test_in_place_has_a_gradient(device):
    leaf = tensor([2, -2], np.float32, grad=True)
    logits = leaf.clone()
    pco.sampling_scaling_penalties_(logits, 2)
    logits.backward(tensor([1, 1], np.float32))
    assert (logits.tolist(), leaf.grad.tolist()) == ([1, -4], [0.5, 2])


def test_in_place_with_a_row_of_the_logits_as_penalties(device, rng):
    x = rng.uniform(1, 2, (50, 4096)).astype(np.float32)
    logits = tensor(x)
    assert_same_bits(pco.sampling_scaling_penalties_(logits, logits[0]), x / x[0])


@pytest.mark.parametrize("bad", [0.0, -1.0, np.nan, np.inf])
def test_a_bad_penalty_changes_nothing(device, bad):
    logits, penalties = tensor(np.ones((3, 5000), np.float32)), np.full((3, 5000), 2, np.float32)
    penalties[1, 7] = penalties[2, -1] = bad
    for penalty, where in [(bad, ""), (tensor(penalties), ".*element 5007 ")]:
        for scale in (pco.sampling_scaling_penalties, pco.sampling_scaling_penalties_):
            with pytest.raises(
                ValueError, match="scaling_penalties must be finite and positive" + where
            ):
                scale(logits, penalty)
    for penalty, where in [(bad, ""), (tensor(penalties[:, 7]), ".*row 1")]:
        with pytest.raises(ValueError, match="repetition must be finite and positive" + where):
            pco.apply_token_penalties_(logits, tensor([[0], [0], [0]]), repetition=penalty)
    assert (numpy(logits) == 1).all()
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            numpy(pco.sampling_scaling_penalties(logits, tensor(penalties), validate=False)),
            1 / penalties,
        )


def test_gradients_that_do_not_exist_raise(device):
    logits = tensor([[1, 2]], np.float32, grad=True)
    with pytest.raises(ValueError, match="scaling_penalties has no gradient"):
        pco.sampling_scaling_penalties(logits, logits)
    for penalize in (pco.apply_token_penalties, pco.apply_token_penalties_):
        with pytest.raises(ValueError, match="gradient is not implemented"):
            penalize(logits.clone(), tensor([[0]])).backward(tensor([[1, 1]], np.float32))


def check_sparse(logits, ids, penalties, prompts, offset=0):
    expected = reference.token_penalties(
        logits, ids, *penalties, [0] * len(ids) if prompts is None else prompts
    )
    names, values = ["repetition", "frequency", "presence", "prompt_lengths"], [*penalties, prompts]
    options = {n: tensor(v) if isinstance(v, np.ndarray) else v for n, v in zip(names, values)}
    inputs = tensor(logits, offset=offset), tensor(ids, offset=offset)
    assert_same_bits(pco.apply_token_penalties(*inputs, **options, validate=False), expected)
    assert_same_bits(inputs[0], logits)
    pco.apply_token_penalties_(*inputs, **options, validate=False)
    assert_same_bits(inputs[0], expected)


@settings(max_examples=150)
@given(
    shapes(),
    st.sampled_from([1024, 0, 1, 50, 2048, 2049, 9000]),
    dtypes,
    st.tuples(*[st.booleans()] * 6),
    offsets,
)
def test_sparse(device, shape, length, dtype, switches, offset):
    rng, (n_row, vocabulary) = np.random.default_rng([*shape, length]), shape
    ids = rng.integers(-1, vocabulary + 1, (n_row, length))
    ids = np.where(rng.random(ids.shape) < 0.4, ids % 9, ids).astype(
        np.int64 if switches[4] else np.int32
    )
    numbers = [1.3, 0.1 * switches[5], -0.7]
    penalties = [
        rng.uniform(0.5, 2, n_row).astype(np.float32) if on else n
        for on, n in zip(switches, numbers)
    ]
    prompts = rng.integers(-1, length + 2, n_row) if switches[3] else None
    check_sparse(make_logits(shape, dtype), ids, penalties, prompts, offset)


@pytest.mark.parametrize("frequency", [0.0, 0.01])
def test_the_longest_histories_in_the_largest_batch(device, rng, frequency):
    ids = np.resize(rng.integers(0, 151_936, 500_009), (65, 131_072))
    ids[3] = 151_935
    check_sparse(
        make_logits((65, 151_936), bfloat16), ids, [1.2, frequency, 0.5], np.arange(65) * 1000
    )


@pytest.mark.parametrize("length", [2**16 - 1, 2**16])
def test_a_count_does_not_spill_into_the_next_token(device, length):
    logits = tensor(np.zeros((1, 4), np.float32))
    out = pco.apply_token_penalties(logits, tensor(np.full((1, length), 2)), frequency=1)
    assert out.tolist() == [[0, 0, -length, 0]]


def test_sparse_by_hand(device):
    logits, history = (
        tensor([[2, -2, 4, 1]] * 2, np.float32),
        tensor([[0, 1, 1, -1], [2, 2, 3, -1]]),
    )
    out = pco.apply_token_penalties(logits, history, repetition=tensor([[2], [4]], np.float32))
    assert out.tolist() == [[1, -4, 4, 1], [2, -2, 1, 0.25]]


def test_sparse_names_bad_values(device):
    logits = tensor([[2, -2], [1, 1]], np.float32)
    with pytest.raises(ValueError, match="token_ids must be below 2, but element 3 is 2"):
        pco.apply_token_penalties_(logits, tensor([[0, -9], [1, 2]]), repetition=2)
    with pytest.raises(ValueError, match="presence must be finite, but is not for row 1"):
        pco.apply_token_penalties_(logits, tensor([[0], [1]]), presence=tensor([1, np.inf]))
    assert logits.tolist() == [[2, -2], [1, 1]]


def test_captured_graph_follows_a_changed_history(gpu):
    logits, history = tensor([[4, 8]], np.float32), tensor([[0]])

    def run():
        halved = pco.sampling_scaling_penalties(logits, 2)
        return pco.apply_token_penalties_(halved, history, presence=1, validate=False)

    with support.captured(run) as replay:
        assert replay().tolist() == [[1, 4]]
        history.copy_(tensor([[1]]), True)
        assert replay().tolist() == [[2, 3]]


@pytest.mark.large
def test_past_two_to_the_31(device):
    logits = tensor(np.full((2**14 + 1, 2**17), 8, np.float16))
    pco.sampling_scaling_penalties_(logits, 2)
    pco.apply_token_penalties_(logits, tensor(np.full((2**14 + 1, 1), 2**17 - 1)), presence=1)
    assert numpy(logits)[-1, -2:].tolist() == [4, 3]

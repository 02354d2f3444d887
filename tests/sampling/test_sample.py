"""`sample`'s options, its promise of the same tokens anywhere, and its answers to bad rows."""

import functools

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
from support import assert_same_bits, bfloat16, captured, numpy, reference, tensor, threads

DTYPES = [np.float32, np.float16, bfloat16]


def sample(logits, offset=0, **options):
    options = {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    result = pco.sample(tensor(logits, offset=offset), **options)
    return tuple(map(numpy, result)) if options.get("return_logprobs") else numpy(result)


def requests(rng, n_row, vocabulary, dtype=np.float32):
    """Rows of logits, each with its own options."""
    logits = rng.standard_normal((n_row, vocabulary), np.float32)
    logits *= rng.choice(np.float32([0.01, 1, 4, 30]), (n_row, 1))
    logits[:, 1::11] = -np.inf
    return {
        "logits": logits.astype(dtype),
        "temperature": rng.choice(np.float32([0, 0.3, 0.8, 1, 1, 2.5]), n_row),
        "top_k": rng.choice([0, 0, 0, 1, 2, 50, 700, 2**40], n_row),
        "top_p": rng.choice(np.float32([1, 1, 0.99, 0.9, 0.5, 0.01]), n_row),
        "min_p": rng.choice(np.float32([0, 0, 0.01, 0.3]), n_row),
        "seed": rng.integers(-(2**63), 2**63, n_row),
        "step": rng.integers(0, 10_000, n_row),
    }


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [1, 2, 255, 256, 257, 8193, 50_257, 300_000])
def test_each_row_draws_from_its_own_kept_set(device, rng, vocabulary, dtype):
    batch = requests(rng, 24, vocabulary, dtype)
    tokens, logprobs = sample(**batch, return_logprobs=True)
    assert (tokens.dtype, logprobs.dtype) == (np.int64, np.float32)
    for i, (row, token) in enumerate(zip(batch["logits"], tokens)):
        options = {name: batch[name][i] for name in ("temperature", "top_k", "top_p", "min_p")}
        if options["temperature"] == 0:
            assert token == row.astype(np.float32).argmax()
        else:
            assert reference.sampling_probabilities(row, **options)[token] > 0
    expected = reference.log_softmax(batch["logits"])[np.arange(24), tokens]
    np.testing.assert_allclose(logprobs, expected, rtol=2e-7, atol=2e-6)
    assert_same_bits(sample(**batch), tokens)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-45}, {"top_p": 0}, {"top_k": 1}], ids=str
)
def test_greedy_takes_the_first_largest(device, rng, options):
    logits = rng.integers(-400, 0, (50, 3000)).astype(np.float32)
    assert_same_bits(sample(logits, **options), logits.argmax(1))


def test_temperature_0_in_some_rows(device):
    logits = np.tile(np.float32([0, 1, 1, 0]), (400, 1))
    tokens = sample(logits, temperature=np.resize(np.float32([0, 1]), 400), seed=0)
    assert (set(tokens[::2]), set(tokens[1::2])) == ({1}, {0, 1, 2, 3})


def test_extreme_logits_and_temperatures(device):
    logits = np.tile(np.float32([-3e38, 3e38, 3e38, 0]), (200, 1))
    for temperature in (1e-37, 1, 1e30):
        tokens, logprobs = sample(logits, temperature=temperature, seed=0, return_logprobs=True)
        assert set(tokens) == {1, 2}
        np.testing.assert_allclose(logprobs, np.log(0.5), rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_request_gets_the_same_token_in_any_row_batch_and_thread(device, rng, dtype):
    batch = requests(rng, 300, 9001, dtype)
    with threads(1):
        tokens = sample(**batch)
    for rows in [rng.permutation(300), rng.permutation(300)[:7], *np.arange(8)[:, None]]:
        with threads(3):
            moved = sample(**{name: value[rows] for name, value in batch.items()}, offset=1)
        assert_same_bits(moved, tokens[rows])


def test_a_number_and_a_tensor_mean_the_same(device, rng):
    logits = rng.normal(0, 2, (1, 20_000)).astype(np.float32)
    numbers = {"temperature": 0.75, "top_k": 90, "top_p": 0.875, "min_p": 2**-7, "seed": 2**31 - 1}
    for step in range(10):
        numbers["step"] = step
        for shape, real, whole in [((1,), np.float16, np.int32), ((1, 1), np.float64, np.int64)]:
            arrays = {
                name: np.full(shape, value, real if isinstance(value, float) else whole)
                for name, value in numbers.items()
            }
            assert sample(logits, **arrays) == sample(logits, **numbers)
    assert sample(logits, seed=2**64 - 5) == sample(logits, seed=np.array([-5]))


def test_one_seed_is_mixed_with_the_row(device):
    logits = np.zeros((64, 1000), np.float32)
    assert len(set(sample(logits, seed=5))) > 50
    assert_same_bits(sample(logits[:9], seed=5), sample(logits, seed=5)[:9])
    assert len(set(sample(logits, seed=np.full(64, 5)))) == 1


@pytest.mark.parametrize("mode", ["dygraph", "to_static"])
def test_without_a_seed_each_call_draws_anew_and_paddles_seed_decides(device, mode):
    def draw_twice(logits):
        return pco.sample(logits), pco.sample(logits)

    function = draw_twice
    if mode == "to_static":
        function = paddle.jit.to_static(draw_twice, full_graph=True)
    logits = tensor(np.zeros((8, 1000), np.float32))

    def draws(seed):
        paddle.seed(seed)
        return [tuple(numpy(tokens)) for _ in range(2) for tokens in function(logits)]

    assert len({*draws(1), *draws(2)}) == 8
    assert sorted(draws(1)) == sorted(draws(1))


@pytest.mark.parametrize(
    ("n_row", "vocabulary", "dtype"),
    [(100_000, 1000, np.float32), (3000, 8000, np.float16), (500, 151_936, bfloat16)],
)
def test_cpu_and_gpu_draw_the_same_tokens(gpu, rng, n_row, vocabulary, dtype):
    batch = requests(rng, n_row, vocabulary, dtype)
    on_gpu = sample(**batch, return_logprobs=True)
    paddle.set_device("cpu")
    for ours, theirs in zip(on_gpu, sample(**batch, return_logprobs=True)):
        assert_same_bits(ours, theirs)


FAULTS = [
    ("logits", np.s_[2, 700], np.nan, "logits must not hold NaN"),
    ("logits", np.s_[2, 700], -np.nan, "logits must not hold NaN"),
    ("logits", 2, np.nan, "logits must not hold NaN"),
    ("logits", np.s_[2, 999], np.inf, r"logits must not hold \+inf"),
    ("logits", 2, -np.inf, "logits must have a finite value"),
    *(("temperature", 2, value, "temperature must") for value in (-1, np.nan, np.inf)),
    ("top_k", 2, -2, "top_k must"),
    *((n, 2, value, f"{n} must") for n in ("top_p", "min_p") for value in (-0.1, 1.1, np.nan)),
]


@pytest.mark.parametrize(("name", "where", "value", "message"), FAULTS)
def test_a_bad_row_raises_or_changes_no_other(device, rng, name, where, value, message):
    batch = requests(rng, 5, 1000)
    good = sample(**batch)
    batch[name][where] = value
    with pytest.raises(ValueError, match=f"sample: {message}.* in row 2"):
        sample(**batch)
    tokens = sample(**batch, validate=False)
    assert tokens[2] == batch["logits"][2].argmax()
    assert_same_bits(np.delete(tokens, 2), np.delete(good, 2))


def test_no_rows(device):
    tokens, logprobs = sample(np.zeros((0, 5), np.float32), return_logprobs=True)
    assert tokens.shape == logprobs.shape == (0,)


def test_logits_may_need_a_gradient_but_the_logprobs_give_none(builtins):
    logits = tensor([[0, 50]], np.float32, grad=True)
    tokens, logprobs = pco.sample(logits, return_logprobs=True)
    assert numpy(tokens).tolist() == [1]
    with pytest.raises(Exception, match="gradient of the log-probabilities is not implemented"):
        logprobs.backward()


def test_penalties_and_sampling_replay_from_one_graph(gpu, rng):
    array = rng.normal(0, 2, (16, 32_000)).astype(np.float32)
    logits, history = tensor(array), tensor(np.argsort(-array)[:, :20])
    seeds, step = tensor(np.arange(16)), tensor([0])

    def next_tokens():
        penalized = pco.apply_token_penalties(logits, history, presence=1.5, validate=False)
        return pco.sample(penalized, top_k=50, top_p=0.9, seed=seeds, step=step, validate=False)

    draws = set()
    with captured(next_tokens) as replay:
        for position in range(4):
            step.copy_(tensor([position]), True)
            assert_same_bits(next_tokens(), replay())
            draws.add(tuple(replay()))
    assert len(draws) == 4


def test_a_graph_that_could_never_draw_anew_is_refused(gpu):
    logits, step = tensor(np.zeros((2, 9), np.float32)), tensor([0])

    def attempt():
        with pytest.raises(ValueError, match="pass step as a tensor"):
            pco.sample(logits, validate=False)
        return pco.sample(logits, step=step, validate=False)

    with captured(attempt) as replay:
        assert replay().shape == (2,)


def test_a_top_k_of_minus_one_keeps_all(device, rng):
    logits = tensor(rng.standard_normal((64, 700), np.float32))
    expected = pco.sample(logits, seed=1).tolist()
    for top_k in (-1, tensor([-1] * 64)):
        assert pco.sample(logits, top_k=top_k, seed=1).tolist() == expected


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_one_element_tensor_on_the_cpu_counts_as_its_number(gpu, rng, shape):
    """`to_static` makes one of `ids.shape[1]`."""
    logits, ids = tensor(rng.standard_normal((64, 700), np.float32)), tensor([[1, 2]] * 64)
    for function, name, number in [
        (functools.partial(pco.sample, logits, seed=1), "step", np.int64(5)),
        (functools.partial(pco.sample, logits, seed=1), "temperature", np.float32(0.5)),
        (functools.partial(pco.apply_token_penalties, logits, ids), "presence", np.float32(2)),
        (
            functools.partial(pco.sampling_scaling_penalties, logits),
            "scaling_penalties",
            np.float32(2),
        ),
    ]:
        on_cpu = paddle.to_tensor(np.full(shape, number), place="cpu")
        assert function(**{name: on_cpu}).tolist() == function(**{name: number}).tolist()

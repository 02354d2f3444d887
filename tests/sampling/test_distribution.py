"""Which tokens `sample` keeps, and how often it draws each, against a definition in float64."""

import numpy as np
import pytest

import paddle_custom_ops as pco
from support import bfloat16, numpy, reference, tensor

QWEN = 151_936
ROUNDING = 1e-5  # Of the boundaries of top-p and min-p, as docs/sampling.md states it.


def counts_of(row, n_draw, **options):
    """How often each token is drawn, over the rows of a batch and over steps."""
    batch = tensor(np.tile(row, (min(n_draw, 2**22 // row.size), 1)))
    steps = range(-(-n_draw // batch.shape[0]))
    tokens = [numpy(pco.sample(batch, seed=7, step=step, **options)) for step in steps]
    return np.bincount(np.concatenate(tokens), minlength=row.size)


def fits(counts, chances):
    """Pearson's chi-squared test, which a true distribution fails once in 30,000 times."""
    expected = chances * counts.sum()
    is_rare = expected < 5
    seen, expected = (np.append(a[~is_rare], a[is_rare].sum()) for a in (counts, expected))
    statistic = ((seen - expected) ** 2 / np.maximum(expected, 1)).sum()
    freedom = np.count_nonzero(expected) - 1
    variance = 2 / (9 * freedom)  # The cube root of the statistic is nearly normal.
    return (statistic / freedom) ** (1 / 3) < 1 - variance + 4 * variance**0.5


OPTIONS = [
    {},
    {"temperature": 0.6},
    {"top_k": 40},
    {"top_k": 700, "temperature": 3},
    {"top_p": 0.8},
    {"top_p": 0.3, "temperature": 2},
    {"min_p": 0.02},
    {"temperature": 1.4, "top_k": 50, "top_p": 0.9},
    {"temperature": 1.4, "top_k": 200, "top_p": 0.95, "min_p": 0.05},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_frequencies_fit_and_a_planted_bias_shows(device, rng, options):
    row = rng.normal(0, 2, 1001).astype(np.float32)
    chances = reference.sampling_probabilities(row, **options)
    counts = counts_of(row, 100_000, **options)
    assert not counts[chances == 0].any()
    assert fits(counts, chances)

    biased = row.copy()
    biased[::2] += 0.15 * options.get("temperature", 1)
    assert not fits(counts_of(biased, 100_000, **options), chances)


def test_successive_steps_and_neighbouring_seeds_are_independent(device):
    logits, seeds = tensor(np.zeros((50_000, 8), np.float32)), np.arange(50_000)

    def draw(seeds, step):
        return numpy(pco.sample(logits, seed=tensor(seeds), step=step))

    first = draw(seeds, 1)
    for other in [draw(seeds, 2), draw(seeds + 1, 1), draw(seeds + 1, 0)]:
        assert fits(np.bincount(first * 8 + other, minlength=64), np.full(64, 1 / 64))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize(
    ("vocabulary", "top_k"),
    [(3, 2), (255, 254), (257, 2), (257, 9999), (5000, 20), (5000, 21), (5000, 300), (QWEN, 50)],
)
def test_top_k_keeps_the_reference_set(device, rng, dtype, vocabulary, top_k):
    """The temperature makes the kept tokens equally likely. In 16 bits, many logits tie."""
    row = rng.normal(0, 3, vocabulary).astype(dtype)
    options = {"top_k": top_k, "temperature": 1e6}
    counts = counts_of(row, 20 * min(top_k, vocabulary), **options)
    np.testing.assert_array_equal(counts > 0, reference.sampling_probabilities(row, **options) > 0)


ARRANGEMENTS = {
    "all equal": lambda n: np.zeros(n),
    "zeros of both signs": lambda n: np.resize([-0.0, 0.0, -1], n),
    "rising": lambda n: np.arange(n) / n,
    "falling": lambda n: -np.arange(n) / n,
    "ties at the cut": lambda n: np.where(np.arange(n) % 500 == 499, 2, np.arange(n) % 7 == 3),
    "one bit apart": lambda n: 1 + np.arange(n) % 89 * 2.0**-23,
    "fewer than k finite": lambda n: np.where(np.arange(n) % 900 == 5, 0, -np.inf),
    "a wide range": lambda n: np.resize([-3e38, -1e-40, 1e-40, -1e20, 1], n),
}


@pytest.mark.parametrize("top_k", [2, 12, 100])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_exactly_k_stay_and_in_a_tie_the_lower_ids(device, arrangement, top_k):
    row = ARRANGEMENTS[arrangement](4000).astype(np.float32)
    counts = counts_of(row, 60 * top_k, top_k=top_k)
    np.testing.assert_array_equal(counts > 0, reference.sampling_probabilities(row, 1, top_k) > 0)


def test_top_p_keeps_the_lower_ids_in_a_tie(device):
    counts = counts_of(np.zeros(1000, np.float32), 10_000, top_p=0.3005)
    assert np.flatnonzero(counts).tolist() == list(range(301))


@pytest.mark.parametrize("top_k", [0, 50, 5000])
@pytest.mark.parametrize("spread", [0.01, 1, 4])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_the_boundaries_of_top_p_and_min_p(device, rng, dtype, spread, top_k):
    """A seed keeps its token for as long as that is kept, which shows where each boundary lies."""
    array = rng.normal(5, spread, (16, QWEN)).astype(dtype)
    logits = tensor(array)

    def draw(**limits):
        limits = {name: tensor(np.clip(v, 0, 1), np.float32) for name, v in limits.items()}
        return numpy(pco.sample(logits, temperature=0.75, top_k=top_k, seed=3, **limits))

    tokens, ahead, ratio = draw(), np.zeros(16), np.zeros(16)
    for i, row in enumerate(array):
        ids, shares = reference.ranked(row, 0.75, top_k)
        (place,) = np.flatnonzero(ids == tokens[i])
        ahead[i], ratio[i] = shares[:place].sum(), shares[place] / shares[0]
    assert (draw(top_p=ahead + ROUNDING) == tokens).all()
    assert (draw(top_p=ahead - ROUNDING) != tokens)[ahead > 0].all()
    assert (draw(min_p=ratio * (1 - ROUNDING)) == tokens).all()
    assert (draw(min_p=ratio * (1 + ROUNDING)) != tokens)[ratio < 1 - ROUNDING].all()


def seed_whose_second_number_is(bits):
    """Runs SplitMix64 backwards. The first number picks a chunk, and the second a token in it."""

    def unshift(value, by):
        return value ^ value >> by ^ value >> 2 * by

    def unmix(value):
        value = unshift(value % 2**64, 31) * pow(0x94D049BB133111EB, -1, 2**64) % 2**64
        return unshift(unshift(value, 27) * pow(0xBF58476D1CE4E5B9, -1, 2**64) % 2**64, 30)

    gamma = 0x9E3779B97F4A7C15
    return (unmix(unmix(unmix(unmix(bits) - 2 * gamma))) - gamma) % 2**64


def test_a_very_unlikely_token_stays_possible_with_its_own_chance(device):
    logits, edge = tensor([[0, -25]], np.float32), int(2**64 * np.exp(-25))
    for below_the_end, token in [(1, 1), (edge * 999 // 1000, 1), (edge * 1001 // 1000, 0)]:
        seed = seed_whose_second_number_is(2**64 - below_the_end)
        assert numpy(pco.sample(logits, top_p=1, seed=seed)).tolist() == [token]


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.99}, {"temperature": 3e38}])
def test_minus_infinity_is_never_drawn(device, options):
    row = np.full(700, -np.inf, np.float32)
    row[[1, 300, 698]] = 0
    assert np.flatnonzero(counts_of(row, 20_000, **options)).tolist() == [1, 300, 698]
    for bits in (0, 2**64 - 1):
        seed = seed_whose_second_number_is(bits)
        assert row[numpy(pco.sample(tensor(row[None]), seed=seed, **options))] == 0

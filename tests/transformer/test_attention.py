"""attention, against float64 with the whole matrix of scores."""

import ml_dtypes
import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import support
from support import assert_same_bits, bfloat16, numpy, reference, tensor

# The result and, on tensor cores, the weights are rounded. In float32 it is the scores' error.
ROUNDING = {np.float32: 2e-6, np.float16: 2**-11, bfloat16: 2**-8}


def operands(rng, n_token, capacity, heads=(8, 2, 64), dtype=bfloat16, batch=2, cache_dtype=None):
    """`heads` has those of q and of the cache, their size, and optionally that of a value."""
    n_head, n_kv_head, size, *_ = heads
    shapes = [
        (n_token, n_head, size),
        (capacity, n_kv_head, size),
        (capacity, n_kv_head, heads[-1]),
    ]
    dtypes = [dtype, cache_dtype or dtype, cache_dtype or dtype]
    return [rng.standard_normal((batch, *s), np.float32).astype(d) for s, d in zip(shapes, dtypes)]


def attend(q, k, v, offset=0, **options):
    """With NaN past each length."""
    if "lengths" in options:
        k, v, options["lengths"] = k.copy(), v.copy(), np.asarray(options["lengths"])
        for sequence, length in enumerate(options["lengths"]):
            k[sequence, max(length, 0) :] = v[sequence, max(length, 0) :] = np.nan
    options = {key: tensor(o) if isinstance(o, np.ndarray) else o for key, o in options.items()}
    axes = (0, 2, 1, 3) if options.get("heads_first") else (0, 1, 2, 3)
    inputs = [tensor(array.transpose(axes), offset=offset) for array in (q, k, v)]
    return numpy(pco.attention(*inputs, **options)).transpose(axes)


def check(q, k, v, heads_first=False, **options):
    """The bound is the rounding of each query's terms, so one wrong key in thousands fails."""
    found = attend(q, k, v, heads_first=heads_first, **options)
    weights = reference.attention_weights(q, k, **options)
    expected = reference.weighted_values(weights, v)
    assert (found.shape, found.dtype) == (expected.shape, q.dtype)
    terms = reference.weighted_values(weights**2, v.astype(np.float64) ** 2).sum(-1) ** 0.5
    bound = ROUNDING[q.dtype.type] * (np.linalg.norm(expected, axis=-1) + terms)
    assert (np.linalg.norm(found.astype(np.float64) - expected, axis=-1) <= bound).all()
    return found


def column(*values):
    return np.float32(values).reshape(1, -1, 1, 1)


def test_the_causal_mask_is_aligned_to_the_end(kernels):
    q, v = column(0, 0), column(1, 2, 6)
    assert attend(q, v, v).ravel().tolist() == [1.5, 3]
    assert attend(q, v, v, window=2).ravel().tolist() == [1.5, 4]


def test_a_sink_takes_its_share(kernels):
    assert attend(column(0), column(1), column(4), sinks=np.float32([0])).item() == 2


HEADS = [(14, 2, 64), (32, 1, 128), (3, 3, 80), (4, 2, 192, 128), (2, 1, 256), (5, 1, 7, 33)]
HEADS += [(12, 12, 16)]


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("n_token", [1, 2, 37])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_heads_of_any_number_and_size(kernels, rng, heads, n_token, dtype):
    check(*operands(rng, n_token, 150, heads, dtype), lengths=[150, 67])


@pytest.mark.parametrize("cache_dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("n_token", [1, 20])
def test_a_16_bit_cache_beside_float32_queries(kernels, rng, n_token, cache_dtype):
    check(*operands(rng, n_token, 200, dtype=np.float32, cache_dtype=cache_dtype))


OPTIONS = {
    "causal": {},
    "not causal": {"causal": False},
    "heads first": {"heads_first": True},
    "a window of 1": {"window": 1},
    "a window": {"window": 150},
    "a huge window": {"window": 2**40},
    "sinks and a scale": {"sinks": np.float32([-np.inf, -3, 4, 9]), "scale": 0.2},
}


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("n_token", [1, 4, 16, 270])
@pytest.mark.parametrize("case", OPTIONS)
def test_options_on_sequences_of_any_length(kernels, rng, case, n_token, size):
    """The short ones have fewer keys than queries, whose first then see nothing."""
    lengths = np.int32([400, 0, 3, 257])
    check(*operands(rng, n_token, 401, (4, 2, size), batch=4), lengths=lengths, **OPTIONS[case])


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_a_long_context(kernels, rng, dtype):
    check(*operands(rng, 1, 40000, (2, 1, 16), dtype), lengths=[40000, 4097])


@pytest.mark.parametrize("n_token", [1, 70])
@pytest.mark.parametrize("mask_dtype", [np.bool_, np.float32, np.float16])
@pytest.mark.parametrize("axes", ["bhtk", "b-tk", "---k", "-ht-"])
def test_masks(kernels, rng, axes, mask_dtype, n_token):
    shape = [1 if axis == "-" else size for axis, size in zip(axes, (2, 8, n_token, 300))]
    mask = rng.random(shape) < 0.7
    if mask_dtype != np.bool_:
        hidden = rng.choice([-np.inf, ml_dtypes.finfo(mask_dtype).min], shape)
        mask = np.where(mask, rng.standard_normal(shape), hidden).astype(mask_dtype)
    given = operands(rng, n_token, 300, dtype=np.float16)
    check(*given, mask=mask, causal=axes != "b-tk", lengths=[300, 131])


@pytest.mark.parametrize("n_token", [1, 300])
@pytest.mark.parametrize("dtype", ROUNDING)
def test_padding_that_a_mask_hides_gives_zeros(kernels, rng, dtype, n_token):
    q, k, v = operands(rng, n_token, 300, (2, 1, 64), dtype)
    is_padding = np.arange(300) < np.reshape([210, 300], (2, 1, 1, 1))
    k[:, :210] = np.nan
    found = check(q, k, v, mask=(is_padding * float(ml_dtypes.finfo(dtype).min)).astype(dtype))
    assert not found[1].any() and not found[0, :-90].any() and found[0, -1].all()


@pytest.mark.parametrize("n_token", [1, 40])
def test_a_mask_just_above_the_lowest_number_hides_nothing(kernels, rng, n_token):
    mask = np.full((1, 1, 1, 300), ml_dtypes.finfo(bfloat16).min, np.float32)
    assert check(*operands(rng, n_token, 300), mask=mask).any()


@pytest.mark.parametrize("n_token", [1, 40])
@pytest.mark.parametrize("score", [1e4, 3e10])
def test_huge_scores_in_float16(kernels, rng, n_token, score):
    q, k, v = operands(rng, n_token, 300, dtype=np.float16)
    q[:] = (score / 8) ** 0.5
    k[:] = rng.choice([-1, 1], (2, 300, 2, 1)) * (score / 8) ** 0.5
    check(q, k, v)


@pytest.mark.parametrize("n_token", [1, 40])
def test_nan_in_a_query_or_a_seen_key_is_not_swallowed(kernels, rng, n_token):
    q, k, v = operands(rng, n_token, 300, batch=3)
    q[0], k[1, 100] = np.nan, np.nan
    found = attend(q, k, v)
    assert np.isnan(found[:2]).all() and np.isfinite(found[2]).all()


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("n_token", [1, 3, 20])
def test_the_same_bits_alone_and_in_any_batch(kernels, rng, n_token, window, dtype):
    lengths = [1500, 30, 64, 65, 700]
    q, k, v = operands(rng, n_token, 2100, (4, 1, 64), dtype, len(lengths))
    together = attend(q, k, v, lengths=lengths, window=window)
    with support.threads(1):
        for i, length in enumerate(lengths):
            own = q[i : i + 1], k[i : i + 1, :length], v[i : i + 1, :length]
            alone = attend(*own, window=window, offset=i % 2, heads_first=i > 2)
            assert_same_bits(alone[0], together[i])


@pytest.mark.parametrize(("n_token", "batch"), [(1, 300), (3, 70), (130, 40)])
def test_more_sequences_than_a_gpu_runs_at_once(gpu, rng, n_token, batch):
    """A block then takes several parts, heads or tiles in a row."""
    q, k, v = operands(rng, n_token, 700, (6, 3, 32), batch=batch)
    lengths = rng.integers(-50, 700, batch).clip(0)
    together = check(q, k, v, lengths=lengths)
    for i in range(0, batch, 9):
        alone = attend(q[i : i + 1], k[i : i + 1], v[i : i + 1], lengths=lengths[i : i + 1])
        assert_same_bits(alone[0], together[i])


def test_lengths_that_the_previous_kernel_writes(gpu, rng):
    """On Hopper, attention starts while that still runs, and first sees the old lengths."""
    given = [tensor(array) for array in operands(rng, 1, 3000, batch=8)]
    asked, room = tensor(np.zeros((4096, 8), np.int64)), tensor([2**40] * 8)

    def step():  # One slow block copies `asked`, and its last row last.
        lengths = pco.limit_by_capacity(asked, room, 4096)[-1]
        return pco.attention(*given, lengths=lengths, validate=False)

    with support.captured(step) as replay:
        for lengths in rng.integers(0, 3000, (5, 8)):
            asked.copy_(tensor(np.tile(lengths, (4096, 1))), True)
            assert_same_bits(replay(), numpy(pco.attention(*given, lengths=tensor(lengths))))


@pytest.mark.parametrize("n_token", [1, 20])
@pytest.mark.parametrize("length", [-1, 101, 2**40])
def test_a_bad_length_raises_or_is_clamped(device, rng, length, n_token):
    given = operands(rng, n_token, 100)
    with pytest.raises(ValueError, match=f"element 1 (of lengths )?is {length}"):
        attend(*given, lengths=[5, length])
    clamped = attend(*given, lengths=[5, np.clip(length, 0, 100)])
    assert_same_bits(attend(*given, lengths=[5, length], validate=False), clamped)


@pytest.mark.parametrize(("batch", "n_token", "capacity"), [(0, 1, 5), (2, 0, 5), (2, 20, 0)])
def test_empty_tensors(device, rng, batch, n_token, capacity):
    q, k, v = operands(rng, n_token, capacity, batch=batch)
    mask = np.ones((batch, 1, n_token, capacity), np.bool_)
    for options in ({}, {"mask": mask, "lengths": np.zeros(batch, np.int64)}):
        assert_same_bits(attend(q, k, v, **options), np.zeros_like(q))


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "mask"])
def test_it_has_no_gradient(name):
    shapes = {**dict.fromkeys(["q", "k", "v", "mask"], (1, 1, 1, 1)), "sinks": (1,)}
    given = {key: tensor(np.ones(s, np.float32), grad=key == name) for key, s in shapes.items()}
    with pytest.raises(ValueError, match=f"no gradient, but {name} needs one"):
        pco.attention(**given)
    with paddle.no_grad():
        assert pco.attention(**given).stop_gradient


@pytest.mark.skipif(not support.SOT_TRACES_OBJECTS, reason="SOT's cache differs before Paddle 3.1")
def test_sot_asks_the_real_tensors_whether_they_need_a_gradient():
    """Its stand-ins for finding shapes are shared, and an earlier call may have changed one."""
    from paddle.jit.sot.infer_meta import VariableCreator

    def call(x, sinks):
        return pco.attention(x, x, x, sinks=sinks)

    def run(size, grad):
        given = paddle.ones([1, 1, 11, size]), tensor(np.zeros(11, np.float32), grad=grad)
        return paddle.jit.to_static(call, full_graph=False)(*given)

    run(1, False)
    (shared,) = (v for k, v in VariableCreator().var_cache.items() if k.endswith("32_True_11"))
    shared.stop_gradient = False
    try:
        assert run(2, False).shape == [1, 1, 11, 2]
    finally:
        shared.stop_gradient = True
    with pytest.raises(Exception, match="no gradient, but sinks needs one"):
        run(3, True)


@pytest.mark.parametrize("n_token", [1, 256])
def test_memory_grows_no_faster_than_the_context(gpu, rng, n_token):
    def peak(factor):
        given = operands(rng, n_token * factor if n_token > 1 else 1, 256 * factor)
        inputs = [tensor(array) for array in given]
        return support.peak_gpu_bytes(lambda: pco.attention(*inputs))

    assert 0 < peak(10) <= 10 * peak(1)


@pytest.mark.large
@pytest.mark.parametrize("n_token", [1, 20])
@pytest.mark.parametrize("heads_first", [False, True])
def test_a_cache_past_2_to_the_31_elements(kernels, rng, heads_first, n_token):
    """Its last sequence's window lies wholly past that many."""
    q, k, _ = operands(rng, n_token, 300, (2, 2, 128), np.float16, 3)
    capacity = 2**31 // (3 * 2 * 128) + 1000
    cache = np.zeros((3, 2, capacity, 128) if heads_first else (3, capacity, 2, 128), np.float16)
    axes = (0, 2, 1, 3) if heads_first else (0, 1, 2, 3)
    cache.transpose(axes)[:, -300:] = k
    cache = paddle.to_tensor(cache)
    found = pco.attention(
        tensor(q.transpose(axes)), cache, cache, window=200, heads_first=heads_first
    )
    assert_same_bits(numpy(found).transpose(axes), check(q, k, k, window=200))

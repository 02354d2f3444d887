"""append_kv_, against the references of the norm and of RoPE, and with attention."""

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import support
from support import assert_same_bits, bfloat16, numpy, programs, reference, tensor
from test_norm import assert_rounded

CAPACITY, TOKENS = 12, 5
LENGTHS = np.array([12, 7, 3, 0])  # The last two have padding.
POSITIONS = LENGTHS[:, None] - TOKENS + np.arange(TOKENS)
# The heads of q and of the cache, their size, and the pairs that turn.
HEADS = [(32, 4, 128, 64), (14, 2, 64, 16), (3, 1, 80, 10), (1, 1, 7, 3), (9, 3, 256, 128)]


def operands(rng, heads=HEADS[1], dtype=np.float32, cache_dtype=None):
    n_head, n_kv_head, size, n_pair = heads
    k, v = rng.standard_normal((2, 4, CAPACITY, n_kv_head, size)).astype(cache_dtype or dtype)
    qkv = rng.standard_normal((4, TOKENS, (n_head + 2 * n_kv_head) * size)).astype(dtype)
    return k, v, qkv, (1e4 ** -(np.arange(n_pair) / n_pair)).astype(np.float32)


def split(qkv, cache):
    n_kv_head, size = cache.shape[2:]
    return np.split(qkv.reshape(*qkv.shape[:2], -1, size), [-2 * n_kv_head, -n_kv_head], 2)


def stored(cache, new, positions=POSITIONS):
    cache, fits = cache.astype(new.dtype), (positions >= 0) & (positions < CAPACITY)
    cache[np.nonzero(fits)[0], positions[fits]] = new[fits]
    return cache


def without_padding(q):
    return np.where((POSITIONS >= 0)[..., None, None], q, np.zeros_like(q))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "dtypes", [(np.float32,), (np.float16,), (bfloat16,), (np.float32, bfloat16)], ids=str
)
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_norms_and_rope(device, rng, heads, dtypes, interleaved):
    k, v, qkv, frequencies = operands(rng, heads, *dtypes)
    weights = rng.standard_normal((2, heads[2])).astype(k.dtype)
    caches = tensor(k), tensor(v)
    q = pco.append_kv_(
        *(*caches, tensor(qkv), tensor(LENGTHS), tensor(frequencies)),
        q_weight=tensor(weights[0]),
        k_weight=tensor(weights[1]),
        epsilon=0.1,
        interleaved=interleaved,
        scale=1.25,
    )
    *turning, values = split(qkv, k)
    queries, keys = (
        reference.rope(reference.rms_norm(x, w, 0.1), POSITIONS, frequencies, interleaved, 1.25)
        for x, w in zip(turning, weights)
    )
    assert q.dtype == tensor(qkv).dtype
    assert_rounded(q, without_padding(queries))
    assert_rounded(caches[0], stored(k, keys))
    assert_same_bits(caches[1], stored(v, values.astype(v.dtype)))


@pytest.mark.parametrize("turns", [False, True])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("heads_first", [False, True])
def test_without_norms_it_has_the_bits_of_rope(device, either_way, rng, heads_first, offset, turns):
    k, v, qkv, frequencies = operands(rng, dtype=bfloat16)
    axes = (0, 2, 1, 3) if heads_first else (0, 1, 2, 3)
    caches = [tensor(cache.transpose(axes), offset=offset) for cache in (k, v)]
    frequencies = tensor(frequencies) if turns else None
    lengths = tensor(LENGTHS, np.int32)
    q = pco.append_kv_(*caches, tensor(qkv), lengths, frequencies, heads_first=heads_first)
    *turned, values = split(qkv, k)
    if turns:
        turned = [numpy(pco.rope(tensor(x), tensor(POSITIONS), frequencies)) for x in turned]
    expected = without_padding(turned[0]), stored(k, turned[1]), stored(v, values)
    for found, right in zip((q, *caches), expected):
        assert_same_bits(numpy(found).transpose(axes), right)


def test_a_long_prompt(device, rng):
    """On a GPU, a thread then takes several heads."""
    qkv, frequencies = rng.standard_normal((1, 3001, 11 * 24), np.float32), np.float32([1, 0.1] * 5)
    k, v = (tensor(np.zeros((1, 3001, 2, 24), np.float32)) for _ in range(2))
    q = pco.append_kv_(k, v, tensor(qkv), tensor([3001]), tensor(frequencies))
    *turning, values = split(qkv, numpy(k))
    for found, x in zip((q, k), turning):
        assert_rounded(found, reference.rope(x, np.arange(3001)[None], frequencies))
    assert_same_bits(v, values)


@pytest.mark.parametrize("length", [13, 16, 2**40, -1, -(2**63)])
def test_a_full_cache_raises_or_drops_what_does_not_fit(device, rng, length):
    k, v, qkv, _ = operands(rng)
    lengths = np.array([5, 6, 7, length])
    given = tensor(k), tensor(v), tensor(qkv), tensor(lengths)
    with pytest.raises(ValueError, match="cache is full" if length > 0 else "not be negative"):
        pco.append_kv_(*given)
    assert_same_bits(given[0], k)
    pco.append_kv_(*given, validate=False)
    positions = lengths.clip(0)[:, None] - TOKENS + np.arange(TOKENS)
    for found, cache, new in zip(given, (k, v), split(qkv, k)[1:]):
        assert_same_bits(found, stored(cache, new, positions))


@pytest.mark.parametrize("axis", [0, 3], ids=["contiguous", "strided"])
def test_caches_that_are_views_of_one_tensor(builtins, rng, axis):
    k, v, qkv, _ = operands(rng)
    both = tensor(np.stack([k, v], axis))
    index = (slice(None),) * axis
    pco.append_kv_(both[(*index, 0)], both[(*index, 1)], tensor(qkv), tensor(LENGTHS))
    expected = [stored(cache, new) for cache, new in zip((k, v), split(qkv, k)[1:])]
    assert_same_bits(both, np.stack(expected, axis))


def test_k_and_v_must_not_share_memory(rng):
    k, _, qkv, _ = map(tensor, operands(rng))
    for v in (k, k.detach()):
        with pytest.raises(ValueError, match="must not share memory"):
            pco.append_kv_(k, v, qkv, tensor(LENGTHS))
    strided = paddle.concat([k, k], 3)[..., :64]
    with pytest.raises(ValueError, match="must not share memory"):
        pco.append_kv_(strided, strided, qkv, tensor(LENGTHS))
    with pytest.raises(ValueError, match="must not share memory"):
        given = [numpy(k), numpy(qkv), LENGTHS]
        programs.static(lambda k, *rest: pco.append_kv_(k, k, *rest), given, (), None, None)


def test_it_has_no_gradient(rng):
    k, v, qkv, _ = operands(rng)
    given = tensor(k), tensor(v), tensor(qkv, grad=True), tensor(LENGTHS)
    with pytest.raises(ValueError, match="no gradient, but qkv needs one"):
        pco.append_kv_(*given)
    with paddle.no_grad():
        assert pco.append_kv_(*given).stop_gradient
    assert_same_bits(given[1], stored(v, split(qkv, k)[2]))


def test_no_tokens(device, rng):
    k, v, qkv, _ = operands(rng)
    cache = tensor(k)
    q = pco.append_kv_(cache, tensor(v), tensor(qkv[:, :0]), tensor(LENGTHS))
    assert list(q.shape) == [4, 0, 14, 64]
    assert_same_bits(cache, k)


def step(k, v, qkv, lengths, frequencies):
    q = pco.append_kv_(k, v, qkv, lengths, frequencies, validate=False)
    return pco.attention(q, k, v, lengths=lengths, validate=False)


def whole_prompt(k, qkv, frequencies):
    q, k, v = split(qkv, k)
    q, k = (reference.rope(x, np.arange(TOKENS)[None], frequencies) for x in (q, k))
    return reference.weighted_values(reference.attention_weights(q, k), v)


@pytest.mark.parametrize("mode", ["dygraph", "sot", "full_graph"])
def test_decoding_token_by_token(device, rng, mode):
    if mode == "sot":
        support.require_sot()
    k, _, qkv, frequencies = operands(rng)
    caches = [tensor(np.full_like(k, np.nan)) for _ in range(2)]
    run = step if mode == "dygraph" else paddle.jit.to_static(step, full_graph=mode != "sot")
    found = [
        numpy(run(*caches, tensor(qkv[:, t : t + 1]), tensor([t + 1] * 4), tensor(frequencies)))
        for t in range(TOKENS)
    ]
    np.testing.assert_allclose(np.hstack(found), whole_prompt(k, qkv, frequencies), atol=1e-5)


def test_a_static_program_reads_what_it_has_stored(device, rng):
    k, v, qkv, frequencies = operands(rng)
    (found,) = programs.static(step, [k, v, qkv, np.full(4, TOKENS), frequencies], (), None, None)
    np.testing.assert_allclose(found, whole_prompt(k, qkv, frequencies), atol=1e-5)


def two_steps(k, v, qkv, lengths, frequencies):
    step(k, v, qkv[:, :-1], lengths - 1, frequencies)
    return step(k, v, qkv[:, -1:], lengths, frequencies), k, v


def test_a_saved_program_must_return_its_caches(builtins, rng, tmp_path):
    k, v, qkv, frequencies = operands(rng)
    given = [k, v, qkv, np.full(4, TOKENS), frequencies]
    expected = programs.dygraph(two_steps, given, (), None, None)
    np.testing.assert_equal(programs.saved(two_steps, given, (), None, tmp_path), expected)
    with pytest.raises(ValueError, match="Return the caches"):
        programs.saved(step, given, (), None, tmp_path)
    with programs.static_program():
        inputs = [paddle.static.data(f"x{i}", a.shape, a.dtype.name) for i, a in enumerate(given)]
        outputs, executor = [step(*inputs)], paddle.static.Executor()
        with pytest.raises(ValueError, match="saving would drop its updates"):
            paddle.static.save_inference_model(str(tmp_path / "static"), inputs, outputs, executor)


def with_own_caches(qkv, lengths, frequencies):
    shape = [4, CAPACITY, 2, 64]
    return step(paddle.zeros(shape), paddle.zeros(shape), qkv, lengths, frequencies)


@pytest.mark.parametrize("mode", [programs.full_graph, programs.static, programs.saved])
def test_caches_that_start_equal_inside_a_program(builtins, rng, mode, tmp_path):
    """Paddle may make one tensor of them."""
    k, _, qkv, frequencies = operands(rng)
    (found,) = mode(with_own_caches, [qkv, np.full(4, TOKENS), frequencies], (), None, tmp_path)
    np.testing.assert_allclose(found, whole_prompt(k, qkv, frequencies), atol=1e-5)


def test_one_graph_serves_every_length(gpu, rng):
    _, _, qkv, frequencies = operands(rng, dtype=bfloat16)
    k, v = rng.standard_normal((2, 4, 3000, 2, 64)).astype(bfloat16)
    replayed, eager = (
        [tensor(a) for a in (k, v, qkv[:, :1], np.ones(4, np.int64), frequencies)] for _ in range(2)
    )
    with support.captured(lambda: step(*replayed)) as replay:
        for lengths in rng.integers(1, 3000, (4, 4)):
            replayed[3].copy_(tensor(lengths), True)
            eager[3] = tensor(lengths)
            assert_same_bits(replay(), numpy(step(*eager)))

import ml_dtypes
import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_custom_ops as pco
import support
from support import assert_same_bits, bfloat16, numpy, programs, reference, tensor

FORMATS = list(reference.FORMATS)
LAYOUTS = ["planar", "packed"]
DTYPES = [np.float32, np.float16, bfloat16]
ML_DTYPES = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp6_e2m3": ml_dtypes.float6_e2m3fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
}


def codes_of(q):
    """For groups that fill whole bytes."""
    bits = 1 + sum(reference.FORMATS[q.format][:2])
    each = np.unpackbits(numpy(q.codes), bitorder="little").reshape(-1, bits)
    return (each @ (1 << np.arange(bits))).reshape(q.shape)


def brute_force_codes(values, format):
    table = reference.magnitudes(format)
    order = np.r_[0 : len(table) : 2, 1 : len(table) : 2]  # Even codes first, to win ties.
    sizes, inverse = np.unique(np.abs(values.astype(np.float64)).ravel(), return_inverse=True)
    parts = [
        np.abs(part[:, None] - table[order]).argmin(axis=1) for part in np.array_split(sizes, 64)
    ]
    sign = np.signbit(values) * 2 ** sum(reference.FORMATS[format][:2])
    return order[np.concatenate(parts)][inverse].reshape(values.shape) + sign


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("grouping", ["beside the largest", "with neighbours", "shuffled"])
def test_every_16_bit_number(device, rng, format, dtype, grouping):
    every = np.arange(65536, dtype=np.uint16).view(dtype)
    largest = np.float32(reference.FORMATS[format][2])
    with np.errstate(all="ignore"):
        every = every[np.isfinite(every.astype(np.float32))]
    if grouping == "beside the largest":
        # Scaled by a power of two, so that each number in range meets the encoder as it is.
        anchor = np.array(largest if largest < 65504 else largest / 2).astype(dtype)
        x = np.stack([every, *[np.full_like(every, anchor)] * 3], axis=1)
    else:
        x = (rng.permutation(every) if grouping == "shuffled" else every).reshape(-1, 32)
    amax = np.abs(x.astype(np.float32)).max(axis=1, keepdims=True)
    lift = np.where(amax < 1e-30, np.float32(2**40), np.float32(1))  # Or the quotient overflows.
    scaled = np.clip(x.astype(np.float32) * lift * (largest / (amax * lift)), -largest, largest)
    if format in ML_DTYPES:
        expected = scaled.astype(ML_DTYPES[format]).view(np.uint8)
    else:
        expected = brute_force_codes(scaled, format)
    q = pco.quantize(tensor(x), format, None)
    np.testing.assert_array_equal(codes_of(q), expected)
    assert_same_bits(q.scales, amax / largest)


@st.composite
def tensors(draw):
    widths = [0, 1, 2, 7, 16, 33, 48, 128, 130, 256, 1000, 1024, 4096, 20_000]
    shape = (
        *draw(st.lists(st.sampled_from([1, 2, 3, 5, 0]), max_size=2)),
        draw(st.sampled_from(widths)),
    )
    shape = draw(st.sampled_from([shape] * 20 + [()]))
    sizes = [None, 1, 3, 4, 8, 16, 24, 32, 100, 128, 512, 2048, 8192, 2**62]
    group_size = draw(
        st.sampled_from([n for n in sizes if not shape or shape[-1] < 300 * (n or 999)])
    )
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    x = np.asarray(rng.standard_normal(shape) * 4.0 ** rng.integers(-4, 4, shape))
    return x.astype(draw(st.sampled_from(DTYPES))), draw(st.sampled_from(FORMATS)), group_size


@given(tensors(), st.sampled_from(LAYOUTS), st.sampled_from([0, 0, 1, 4]), st.sampled_from(DTYPES))
def test_any_shape_group_and_offset(device, problem, layout, offset, out_dtype):
    x, format, group_size = problem
    stored, scales, values = reference.quantize(x, format, group_size)
    q = pco.quantize(tensor(x, offset=offset), format, group_size, layout=layout)
    assert_same_bits(q.codes, stored[layout])
    assert_same_bits(pco.get_scales(q), scales)
    assert q.nbytes == stored[layout].size + (scales.nbytes if layout == "planar" else 0)
    q = pco.QuantizedTensor.from_state_dict(
        {**q.state_dict(), "codes": tensor(stored[layout], offset=offset)}
    )
    assert_same_bits(pco.dequantize(q), values.astype(x.dtype))
    assert_same_bits(pco.dequantize(q, np.dtype(out_dtype).name), values.astype(out_dtype))


@given(
    tensors(), st.sampled_from(LAYOUTS), st.sampled_from([(), (0,), (7,), (2, 3)]), st.booleans()
)
def test_selective(device, problem, layout, index_shape, wide):
    x, format, group_size = problem
    x = np.atleast_1d(x)
    q = pco.quantize(tensor(x), format, group_size, layout=layout)
    indexes = np.random.default_rng(x.size).integers(-1, len(x) + 1, index_shape)
    padded = np.concatenate([numpy(pco.dequantize(q)), np.zeros((1, *x.shape[1:]), x.dtype)])
    picks = tensor(indexes, np.int64 if wide else np.int32)
    assert_same_bits(pco.selective_dequantize(q, picks, validate=False), padded[indexes])
    if ((indexes < 0) | (indexes >= len(x))).any():
        with pytest.raises(
            ValueError, match=f"indexes must be from 0 to {len(x) - 1}, but element"
        ):
            pco.selective_dequantize(q, picks)
    else:
        assert_same_bits(pco.selective_dequantize(q, picks), padded[indexes])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("group_size", [32, 128, 512, 1024, 2048, 8192, 16384, None])
def test_many_blocks(device, rng, format, group_size):
    x = rng.standard_normal((5, 40_960), np.float32).astype(bfloat16)
    stored, _, values = reference.quantize(x, format, group_size)
    for layout in LAYOUTS:
        q = pco.quantize(tensor(x), format, group_size, layout=layout)
        assert_same_bits(q.codes, stored[layout])
        assert_same_bits(pco.dequantize(q), values.astype(bfloat16))


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp12_e4m7", "fp6_e3m2", "fp4_e2m1"])
@pytest.mark.parametrize(
    ("shape", "group_size"),
    [
        ((67, 65), 7),
        ((67, 65), 8),
        ((35, 1001), 9),
        ((35, 1001), 10),
        ((35, 1001), 11),
        ((1001, 67), None),
        ((35, 1001), 32),
        ((35, 1002), 100),
        ((3, 33_001), 17_000),
        ((3, 70_001), None),
    ],
    ids=str,
)
def test_odd_widths(device, rng, format, shape, group_size):
    rows = np.array([shape[0] - 1, -1, 1, 0])
    for dtype in (bfloat16, np.float32):
        x = rng.standard_normal(shape).astype(dtype)
        stored, _, values = reference.quantize(x, format, group_size)
        expected = values.astype(dtype)
        picked = np.concatenate([expected, np.zeros_like(x[:1])])[rows]
        for layout in LAYOUTS:
            q = pco.quantize(tensor(x), format, group_size, layout=layout)
            assert_same_bits(q.codes, stored[layout])
            assert_same_bits(pco.dequantize(q), expected)
            assert_same_bits(pco.selective_dequantize(q, tensor(rows), validate=False), picked)


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp6_e3m2", "fp4_e2m1"])
@pytest.mark.parametrize("size", [96, 160, 416, 800, 896, 1056, 2080, 2880, 4128, 5120, 14_304])
def test_groups_of_no_power_of_two(device, rng, format, size):
    n_row = 3 + 4000 // size
    for width, group_size in [(size, size), (size - 1, None), (2 * size + 5, size)]:
        x = rng.standard_normal((n_row, width)).astype(bfloat16)
        stored, scales, _ = reference.quantize(x, format, group_size)
        for layout in LAYOUTS:
            q = pco.quantize(tensor(x), format, group_size, layout=layout)
            assert_same_bits(q.codes, stored[layout])
            assert_same_bits(pco.get_scales(q), scales)


def test_neighbouring_groups_saturate_each_by_itself(device):
    x = np.resize(np.repeat(np.float32([1e6, 1, np.nan, -1e6, np.nan, 2]), 11), (9, 77))
    back = pco.dequantize(pco.quantize(tensor(x), group_size=11, validate=False), "float16")
    np.testing.assert_array_equal(numpy(back), np.clip(x, -65504, 65504).astype(np.float16))


@pytest.mark.parametrize("width", [7, 65, 128])
def test_a_stored_scale_of_either_sign_saturates(device, width):
    q = pco.quantize(
        tensor(np.full((2, width), 448, np.float32)), group_size=11 if width % 2 else 8
    )
    scales = np.resize(np.float32([-1000, 1, 1000]), q.scales.shape)
    q.scales = tensor(scales)
    each = np.repeat(scales.reshape(2, -1), q.group_size, axis=1)[:, :width]
    expected = np.clip(448 * each, -65504, 65504).astype(np.float16)
    assert_same_bits(pco.dequantize(q, "float16"), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zero_and_no_tail_is_dropped(device, format):
    back = numpy(pco.dequantize(pco.quantize(tensor([[0, 0, 0], [3, 0, -1]], np.float32), format)))
    assert_same_bits(back[[0, 0, 0, 1], [0, 1, 2, 1]], np.zeros(4, np.float32))
    q = pco.quantize(tensor(np.ones(130, bfloat16)), format, 128)
    assert_same_bits(pco.dequantize(q), np.ones(130, bfloat16))
    assert list(q.scales.shape) == [2, 1]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_tiny_and_huge_groups_come_back_finite(device, format, dtype):
    limits = ml_dtypes.finfo(dtype)
    powers = 2.0 ** np.arange(np.log2(float(limits.smallest_subnormal)), limits.maxexp)
    tops = np.r_[powers, float(limits.max) * (1 - np.arange(50) * float(limits.epsneg))]
    x = (tops[:, None] * np.resize([1, -1, 0.5, 0], 16)).astype(dtype)
    q = pco.quantize(tensor(x), format)
    for out_dtype in ("float32", "float16", "bfloat16"):
        assert np.isfinite(numpy(pco.dequantize(q, out_dtype)).astype(np.float64)).all()
    back, exact = numpy(pco.dequantize(q)).astype(np.float64), x.astype(np.float64)
    # A scale that is subnormal is off by up to half its last place, times the largest code.
    np.testing.assert_allclose(back, exact, 1e-6, 2.0**-149 * reference.FORMATS[format][2])


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("format", "size"),
    [("fp8_e4m3", 128), ("fp4_e2m1", 5), ("fp6_e2m3", 67), ("fp12_e4m7", 20_000)],
)
def test_a_bad_value_spoils_only_its_group(device, rng, bad, dtype, format, size):
    x = rng.standard_normal((4, size)).astype(dtype)
    expected = reference.quantize(x, format, size)[2].astype(dtype)
    x[1, -1] = x[3, 0] = bad
    with pytest.raises(ValueError, match=f"x must be finite, .* at element {size} is not"):
        pco.quantize(tensor(x), format, size)
    q = pco.quantize(tensor(x), format, size, validate=False)
    back = numpy(pco.dequantize(q))
    assert np.isnan(back[1::2].astype(np.float32)).all()
    assert_same_bits(back[::2], expected[::2])
    assert not numpy(q.codes)[1::2].any()


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2"])
def test_ocp_bytes_decode_as_ml_dtypes_has_them(device, format):
    q = pco.quantize(tensor(np.full(256, reference.FORMATS[format][2], np.float32)), format, None)
    q.codes = tensor(np.arange(256, dtype=np.uint8))
    expected = np.arange(256, dtype=np.uint8).view(ML_DTYPES[format]).astype(np.float32)
    np.testing.assert_array_equal(
        numpy(pco.dequantize(q)), np.where(np.isinf(expected), np.nan, expected)
    )


def stochastic(values, format, seed):
    """Rounds each value beside the format's largest, which makes the scale 1."""
    x = np.float32([*values, reference.FORMATS[format][2]])
    q = pco.quantize(tensor(x), format, None, stochastic_rounding=True, seed=seed)
    return numpy(pco.dequantize(q))[:-1]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fraction", [0.5, 0.1, 0.75, 0])
def test_stochastic_rounding_is_unbiased(device, format, fraction):
    table = reference.magnitudes(format)
    for low, high in [table[:2], -table[3:5], table[-2:], table[len(table) // 2 - 1 :][:2]]:
        back = stochastic(np.full(100_000, low + fraction * (high - low)), format, seed=7)
        assert set(back) <= {low, high}
        assert abs((back == high).mean() - fraction) <= (0.008 if fraction else 0)


def test_stochastic_draws_are_independent(device):
    draws = (
        np.array([stochastic(np.full(2**17, 0.25), "fp4_e2m1", seed) for seed in range(4)]) * 4 - 1
    )
    four_sigma = 4 / np.sqrt(2**17)
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < four_sigma
    for lag in (1, 2, 3, 16, 128, 4096, 65535):
        assert abs((draws[0] * np.roll(draws[0], lag)).mean()) < four_sigma


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("width", "group_size"), [(4096, 128), (1001, 50), (1001, 67), (40_000, None)]
)
def test_stochastic_bytes_are_the_same_everywhere(device, rng, format, width, group_size):
    x = tensor(rng.standard_normal((20, width)).astype(bfloat16))
    options = {"stochastic_rounding": True, "seed": 2**64 - 3, "layout": "packed"}
    here = pco.quantize(x, format, group_size, **options).codes
    with support.threads(1):
        assert_same_bits(here, numpy(pco.quantize(x.cpu(), format, group_size, **options).codes))


def test_without_a_seed_it_follows_paddle_seed(device):
    x = np.float32([6, *[0.25] * 500])

    def draw_twice(x):
        return [pco.quantize(x, "fp4_e2m1", None, stochastic_rounding=True).codes for _ in range(2)]

    def four_draws(run):
        paddle.seed(5)
        return [np.asarray(codes).tobytes() for codes in run() + run()]

    eager = four_draws(lambda: draw_twice(tensor(x)))
    assert len(set(eager)) == 4
    assert four_draws(lambda: draw_twice(tensor(x))) == eager
    with programs.static_program():
        outputs = draw_twice(paddle.static.data("x", x.shape))
        executor = paddle.static.Executor(paddle.device.get_device())
        assert len(set(four_draws(lambda: executor.run(feed={"x": x}, fetch_list=outputs)))) == 4


@pytest.mark.parametrize("layout", ["planar", "packed"])
def test_changing_the_scales_that_were_returned_changes_nothing(device, layout):
    q = pco.quantize(tensor([6, 3], np.float32), "fp4_e2m1", layout=layout)
    pco.sampling_scaling_penalties_(pco.get_scales(q), 2)
    assert pco.dequantize(q).tolist() == [6, 3]


def test_it_has_no_gradient(device):
    q = pco.quantize(tensor([1.0, 2.0], np.float32, grad=True))
    assert q.scales.stop_gradient
    assert pco.dequantize(q).stop_gradient


def test_a_strided_view(builtins, rng):
    x = rng.standard_normal((40, 30), np.float32)
    q = pco.quantize(tensor(x).transpose([1, 0]), "fp6_e3m2", 16)
    assert_same_bits(pco.dequantize(q), reference.quantize(x.T, "fp6_e3m2", 16)[2])


def test_captured_graph_follows_changed_inputs(gpu, rng):
    x, indexes = tensor(np.zeros((9, 256), np.float32)), tensor([8, 0])

    def run():
        with pytest.raises(ValueError, match="pass a seed"):
            pco.quantize(x, stochastic_rounding=True, validate=False)
        return pco.selective_dequantize(pco.quantize(x, validate=False), indexes, validate=False)

    with support.captured(run) as replay:
        for fresh in rng.standard_normal((2, 9, 256), np.float32):
            x.copy_(tensor(fresh), True)
            assert_same_bits(replay(), reference.quantize(fresh, "fp8_e4m3", 128)[2][[8, 0]])


@pytest.mark.large
def test_odd_rows_past_two_to_the_31(device):
    x = np.resize(np.arange(1021, dtype=np.float16), (2**19 + 200, 4095))
    expected = reference.quantize(x[-3:], "fp12_e4m7", 128)[2].astype(np.float16)
    assert_same_bits(numpy(pco.dequantize(pco.quantize(tensor(x), "fp12_e4m7")))[-3:], expected)


@pytest.mark.large
@pytest.mark.parametrize("format", ["fp8_e4m3", "fp6_e3m2"])
def test_past_two_to_the_31(device, format):
    x = np.resize(np.arange(1021, dtype=np.float16), 2**31 + 128 * 9)
    q = pco.quantize(tensor(x), format)
    expected = reference.quantize(x[-256:], format, 128)[2].astype(np.float16)
    assert_same_bits(numpy(pco.dequantize(q))[-256:], expected)

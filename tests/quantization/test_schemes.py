"""The MX formats, nvfp4 and 2-D blocks."""

import dataclasses
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_custom_ops as pco
import support
from support import assert_same_bits, bfloat16, numpy, reference, schemes, tensor

TORCHAO = np.load(Path(__file__).parent / "fixtures/torchao.npz")
DTYPES = [np.float32, np.float16, bfloat16]
FIXED = {format: size for format, (_, size) in schemes.FIXED.items()}
SCHEMES = [*FIXED.items(), ("fp8_e4m3", (128, 128)), ("fp4_e2m1", (3, 7))]
each_scheme = pytest.mark.parametrize(("format", "group_size"), SCHEMES, ids=str)


def stored(format, shape, codes, scales, outer_scales=None, group_size=None):
    """A tensor of given bytes, as a checkpoint would hold them."""
    state = {
        "version": 2,
        "codes": np.array(codes, np.uint8).reshape(*shape[:-1], -1),
        "scales": np.array(scales, np.uint8 if format in FIXED else np.float32).reshape(-1, 1),
        "outer_scales": None if outer_scales is None else np.array(outer_scales, np.float32),
        "shape": shape,
        "dtype": "float32",
        "format": format,
        "group_size": group_size or FIXED[format],
        "layout": "planar",
    }
    return pco.QuantizedTensor.from_state_dict(state)


def assert_as_defined(x, format, group_size, offset=0):
    expected = schemes.quantize(x, format, group_size)
    q = pco.quantize(tensor(x, offset=offset), format, group_size)
    assert_same_bits(q.codes, expected.codes)
    assert_same_bits(q.scales, expected.scales)
    if format == "nvfp4":
        assert_same_bits(q.outer_scales, expected.outer_scales)
    else:
        assert q.outer_scales is None
    assert q.nbytes == sum(array.nbytes for array in expected[:3] if array is not None)
    moved = {name: tensor(getattr(expected, name), offset=offset) for name in ("codes", "scales")}
    q = pco.QuantizedTensor.from_state_dict({**q.state_dict(), **moved})
    assert_same_bits(pco.get_scales(q), expected.factors)
    limit = np.float32(ml_dtypes.finfo(x.dtype).max)
    values = np.clip(expected.values, -limit, limit).astype(x.dtype)
    assert_same_bits(pco.dequantize(q), values)
    if x.ndim:
        indexes = np.array([len(x) - 1, -1, 0, len(x) // 2, 0])
        padded = np.concatenate([values, np.zeros((1, *x.shape[1:]), x.dtype)])
        picked = pco.selective_dequantize(q, tensor(indexes), validate=False)
        assert_same_bits(picked, padded[indexes])


@pytest.mark.parametrize("format", FIXED)
def test_the_bytes_and_values_are_torchaos(device, format):
    x = TORCHAO["x"]
    q, defined = pco.quantize(tensor(x), format), schemes.quantize(x, format)
    ours = {"codes": q.codes, "scales": q.scales, "values": pco.dequantize(q)}
    for name, found in ours.items():
        expected = TORCHAO[f"{format}.{name}"].reshape(found.shape)
        assert_same_bits(found, expected)
        assert_same_bits(getattr(defined, name), expected)
    if format == "nvfp4":
        assert numpy(q.outer_scales).tolist() == [[s, 1] for s in TORCHAO["nvfp4.outer_scales"]]


@st.composite
def problems(draw):
    widths = [0, 1, 2, 7, 16, 17, 32, 33, 48, 64, 130, 256, 1000]
    leading = draw(st.lists(st.sampled_from([1, 2, 3, 5, 9, 0]), max_size=3))
    shape = draw(st.sampled_from([(*leading, draw(st.sampled_from(widths)))] * 20 + [()]))
    format = draw(st.sampled_from([*FIXED] * 3 + [*reference.FORMATS]))
    sizes = st.sampled_from([2, 3, 4, 16, 32, 128, 2**62])
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    x = np.asarray(rng.standard_normal(shape) * 4.0 ** rng.integers(-4, 4, shape))
    group_size = FIXED.get(format) or (draw(sizes), draw(sizes))
    return x.astype(draw(st.sampled_from(DTYPES))), format, group_size


@given(problems(), st.sampled_from([0, 0, 1, 4]))
def test_any_shape_and_offset(device, problem, offset):
    assert_as_defined(*problem, offset)


@each_scheme
@pytest.mark.parametrize("shape", [(), (5,), (0,), (2, 0, 16), (2, 3, 0), (0, 3, 32)], ids=str)
def test_few_axes_and_no_elements(device, rng, format, group_size, shape):
    assert_as_defined(np.asarray(rng.standard_normal(shape), np.float32), format, group_size)


@pytest.mark.parametrize("format", FIXED)
@pytest.mark.parametrize("width", [4, 8, 16, 24])
def test_rows_shorter_than_a_group(device, rng, format, width):
    x = rng.standard_normal((2, 9, width)) * 2.0 ** np.arange(9)[:, None]
    for dtype in (bfloat16, np.float32):
        assert_as_defined(x.astype(dtype), format, FIXED[format])


@pytest.mark.parametrize("format", FIXED)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 70, 1056), (2, 70, 1040), (2, 35, 1001), (70_016,)], ids=str)
def test_matrices_of_many_tiles(device, rng, format, dtype, shape):
    sizes = 2.0 ** rng.integers(-12, 4, (*shape[:-1], 1))
    assert_as_defined((rng.standard_normal(shape) * sizes).astype(dtype), format, FIXED[format])


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp12_e4m7", "fp6_e3m2", "fp4_e2m1"])
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((2, 200, 400), (128, 128)),
        ((130, 257), (128, 128)),
        ((2, 70, 208), (30, 48)),
        ((2, 70, 208), (4, 16)),
        ((2, 90, 400), (90, 400)),
        ((3, 20_000), (2, 17_000)),
    ],
    ids=str,
)
def test_large_and_ragged_blocks(device, rng, format, shape, block):
    for dtype in (bfloat16, np.float32):
        assert_as_defined(rng.standard_normal(shape).astype(dtype), format, block)


@pytest.mark.parametrize("format", FIXED)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_16_bit_number(device, rng, format, dtype):
    """In order, they also make matrices of only subnormal numbers and of only huge ones."""
    every = np.arange(65536, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        every = every[np.isfinite(every.astype(np.float32))]
    for x in (every, rng.permutation(every)):
        assert_as_defined(x.reshape(-1, 8, 32), format, FIXED[format])


@each_scheme
def test_a_matrix_of_zeros_comes_back(device, format, group_size):
    x = np.zeros((2, 3, 32), np.float32)
    x[1] = 1
    back = numpy(pco.dequantize(pco.quantize(tensor(x), format, group_size)))
    np.testing.assert_allclose(back, x, 1e-6)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [96, 99, 352])
@pytest.mark.parametrize(
    ("format", "group_size"),
    [*FIXED.items(), ("fp8_e4m3", (32, 32)), ("fp4_e2m1", (2, 16))],
    ids=str,
)
def test_a_bad_value_spoils_only_its_group(device, rng, bad, dtype, width, format, group_size):
    rows, columns = (1, group_size) if format in FIXED else group_size
    x = rng.standard_normal((2, 64, width)).astype(dtype)
    x[1, 33, 37] = 0
    expected = schemes.quantize(x, format, group_size).values.astype(dtype)
    x[1, 33, 37] = bad
    top = 33 // rows * rows
    with pytest.raises(ValueError, match=f"at element {(64 + top) * width + 32} is not"):
        pco.quantize(tensor(x), format, group_size)
    q = pco.quantize(tensor(x), format, group_size, validate=False)
    expected[1, top : top + rows, 32 : 32 + columns] = np.nan
    np.testing.assert_array_equal(
        numpy(pco.dequantize(q)).astype(np.float32), expected.astype(np.float32)
    )
    per_byte = 2 if "fp4" in format else 1
    assert not numpy(q.codes)[
        1, top : top + rows, 32 // per_byte : (32 + columns) // per_byte
    ].any()


def test_the_even_element_is_in_the_low_nibble(device):
    assert pco.dequantize(stored("mxfp4", [2], [0x72], [127])).tolist() == [1, 6]
    assert pco.quantize(tensor([1, 6], np.float32), "mxfp4").codes.tolist() == [0x72]


@pytest.mark.parametrize("width", [2, 32])
def test_every_scale_byte(device, width):
    every = np.arange(256, dtype=np.uint8)
    powers = np.float32([*2.0 ** np.arange(-127, 128), np.nan])
    np.testing.assert_array_equal(powers[[0, 134, 255]], [2.0**-127, 128, np.nan])
    e4m3 = every.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    for format, expected, outer in [("mxfp4", powers, None), ("nvfp4", e4m3, [[1, 1]])]:
        size = min(width, FIXED[format])
        q = stored(format, [256, size], np.full(128 * size, 0x22), every, outer)
        np.testing.assert_array_equal(numpy(pco.get_scales(q)), expected[:, None])
        np.testing.assert_array_equal(numpy(pco.dequantize(q)), expected[:, None].repeat(size, 1))


@pytest.mark.parametrize(("outer", "value"), [([4, 1], 0.046875), ([1, 4], 0.0029296875)])
def test_an_outer_scale_multiplies_or_divides(device, outer, value):
    """As those of ModelOpt and of compressed-tensors do."""
    q = stored("nvfp4", [1, 16], [0x77] * 8, [0x01], [outer])
    assert pco.dequantize(q).tolist() == [[value] * 16]


@pytest.mark.parametrize("parts", [1, 2, 3, 6])
@pytest.mark.parametrize("shape", [[4, 6, 48], [6, 48], [2, 2, 6, 18]], ids=str)
def test_each_part_of_a_matrix_has_its_own_outer_scale(device, rng, parts, shape):
    n_row, width = int(np.prod(shape[:-1])), shape[-1]
    codes = rng.integers(0, 16, (n_row, width), np.uint8)
    scales = rng.integers(0, 127, (n_row, -(-width // 16)), np.uint8)
    outer = rng.uniform(0.1, 10, (n_row // 6 * parts, 2)).astype(np.float32)
    q = stored("nvfp4", shape, codes[:, ::2] | codes[:, 1::2] << 4, scales, outer)
    multiplier, divisor = np.hsplit(outer.repeat(6 // parts, axis=0), 2)
    factors = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * multiplier / divisor
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    values = (values * factors.repeat(16, axis=1)[:, :width]).reshape(shape)
    assert q.nbytes == codes.size // 2 + scales.size + outer.nbytes
    assert_same_bits(pco.get_scales(q), factors.reshape(-1, 1))
    assert_same_bits(pco.dequantize(q), values)
    picks = [shape[0] - 1, 0, 1]
    assert_same_bits(pco.selective_dequantize(q, tensor(picks)), values[picks])


@pytest.mark.parametrize(
    ("format", "group_size", "low", "high"),
    [
        ("mxfp8", 32, 1, 1.125),
        ("mxfp4", 32, 2, 3),
        ("nvfp4", 16, 0, 0.5),
        ("fp4_e2m1", (8, 32), -4, -6),
    ],
)
def test_stochastic_rounding_is_unbiased(device, format, group_size, low, high):
    x = np.full((400, 256), 0.7 * low + 0.3 * high, np.float32)
    x[:, ::16] = 6
    q = pco.quantize(tensor(x), format, group_size, stochastic_rounding=True, seed=3)
    back = numpy(pco.dequantize(q))[x != 6].round(4)
    assert set(back) == {low, high}
    assert abs((back == high).mean() - 0.3) < 0.006


@pytest.mark.parametrize(("format", "top", "largest"), [("mxfp4", 7.9, 6), ("mxfp8", 511, 448)])
@pytest.mark.parametrize("stochastic", [False, True])
def test_mx_codes_saturate(device, format, top, largest, stochastic):
    signs = np.resize(np.float32([1, -1]), 4096)
    q = pco.quantize(tensor(signs * np.float32(top)), format, stochastic_rounding=stochastic)
    assert_same_bits(pco.dequantize(q), signs * np.float32(largest))


@each_scheme
@pytest.mark.parametrize("width", [1024, 1001])
def test_stochastic_bytes_are_the_same_everywhere(device, rng, format, group_size, width):
    x = tensor(rng.standard_normal((2, 130, width)).astype(bfloat16))
    options = {"stochastic_rounding": True, "seed": 2**64 - 3}
    here = pco.quantize(x, format, group_size, **options)
    with support.threads(1):
        there = pco.quantize(x.cpu(), format, group_size, **options)
    assert_same_bits(here.codes, numpy(there.codes))
    assert_same_bits(here.scales, schemes.quantize(numpy(x), format, group_size).scales)


@pytest.mark.parametrize("format", FIXED)
def test_a_fixed_group_size_refuses_any_other(format):
    x = tensor(np.ones((2, 64), np.float32))
    for same in [(), (FIXED[format],), ((1, FIXED[format]),)]:
        assert pco.quantize(x, format, *same).group_size == FIXED[format]
    for other in [128, None, 8, (2, FIXED[format])]:
        with pytest.raises(ValueError, match=f"group_size must be {FIXED[format]} for {format}"):
            pco.quantize(x, format, other)


def test_a_block_of_one_row_is_a_group():
    q = pco.quantize(tensor(np.ones((2, 8), np.float32)), "fp8_e4m3", (1, 4), layout="packed")
    assert (q.group_size, q.state_dict()["version"]) == (4, 1)


@each_scheme
def test_only_the_planar_layout_has_them(format, group_size):
    with pytest.raises(ValueError, match="quantize: layout must be 'planar'"):
        pco.quantize(tensor(np.ones((2, 64), np.float32)), format, group_size, layout="packed")


@each_scheme
@pytest.mark.parametrize("shape", [(2, 5, 40), (), (2, 0, 4)], ids=str)
def test_save_load_and_move(device, rng, tmp_path, format, group_size, shape):
    q = pco.quantize(tensor(rng.standard_normal(shape), np.float16), format, group_size)
    paddle.save(q.state_dict(), str(tmp_path / "q"))
    for return_numpy in (False, True):
        state = paddle.load(str(tmp_path / "q"), return_numpy=return_numpy)
        loaded = pco.QuantizedTensor.from_state_dict(state)
        assert (state["version"], loaded.group_size) == (2, group_size)
        assert_same_bits(pco.dequantize(loaded.to("cpu")), numpy(pco.dequantize(q)))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("outer_scales", None),
        *(
            ("outer_scales", np.ones(shape, np.float32))
            for shape in [(), (2,), (0, 2), (1, 2), (3, 2), (8, 2), (2, 1), (2, 2, 1)]
        ),
        ("outer_scales", np.ones((2, 2), np.float64)),
        ("scales", np.ones((12, 1), np.float32)),
        ("scales", np.ones((11, 1), np.uint8)),
        ("group_size", 32),
        ("group_size", (2, 16)),
        ("layout", "packed"),
    ],
    ids=lambda value: f"{value.dtype}{value.shape}" if hasattr(value, "shape") else str(value),
)
def test_a_field_that_does_not_fit_is_refused(device, field, value):
    q = pco.quantize(tensor(np.ones((2, 6, 16), np.float32)), "nvfp4")
    with pytest.raises(ValueError, match=f"from_state_dict: {field} must"):
        pco.QuantizedTensor.from_state_dict({**q.state_dict(), field: value})
    q = dataclasses.replace(q, **{field: tensor(value) if hasattr(value, "shape") else value})
    for function in (pco.dequantize, pco.get_scales):
        with pytest.raises((ValueError, TypeError), match=f"{function.__name__}: q.{field} must"):
            function(q)


def test_outer_scales_are_refused_where_the_format_has_none(device):
    q = pco.quantize(tensor(np.ones((2, 32), np.float32)), "mxfp4")
    q.outer_scales = tensor(np.ones((1, 2), np.float32))
    with pytest.raises(ValueError, match="outer_scales must be left out for mxfp4"):
        pco.QuantizedTensor.from_state_dict(q.state_dict())
    with pytest.raises(ValueError, match="outer_scales must be None for mxfp4"):
        pco.dequantize(q)


@each_scheme
def test_a_captured_graph_follows_changed_inputs(gpu, rng, format, group_size):
    x = tensor(np.zeros((2, 130, 256), np.float32))

    def run():
        return pco.dequantize(pco.quantize(x, format, group_size, validate=False))

    with support.captured(run) as replay:
        for size in np.float32([9, 1]):  # A maximum that is left over would show.
            fresh = size * rng.standard_normal(x.shape, np.float32)
            x.copy_(tensor(fresh), True)
            assert_same_bits(replay(), schemes.quantize(fresh, format, group_size).values)


@pytest.mark.large
@pytest.mark.parametrize(("format", "group_size"), SCHEMES[:4], ids=str)
def test_past_two_to_the_31(device, format, group_size):
    x = np.resize(np.arange(1021, dtype=np.float16), (2**13 + 1, 128, 2048))
    q = pco.quantize(tensor(x), format, group_size)
    expected = schemes.quantize(x[-1], format, group_size).values.astype(np.float16)
    assert_same_bits(numpy(pco.dequantize(q))[-1], expected)

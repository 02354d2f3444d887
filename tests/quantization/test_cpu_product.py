"""The CPU's product kernel, with each instruction set that this machine has."""

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
from paddle_custom_ops.formats.schemes import FORMATS, SCHEMES
from support import assert_same_bits, numpy, tensor, threads

INSTRUCTIONS = ("newest", "avx2", "portable")


@pytest.fixture(params=INSTRUCTIONS)
def instructions(request, monkeypatch):
    monkeypatch.setenv("PCO_PRODUCTS", request.param)


def operands(rng, format, n_row, n_out, depth):
    x, weight = (rng.standard_normal((n, depth), np.float32) for n in (n_row, n_out))
    return x, pco.quantize(tensor(weight), format)


@pytest.mark.parametrize("format", [name for name in FORMATS if not SCHEMES[name].is_integer])
def test_every_code_has_its_value_in_every_lane(rng, instructions, format):
    """Reserved codes give NaN, so a row has only one that is not zero."""
    bits = SCHEMES[format].bits
    state = operands(rng, format, 1, 16 << bits, 16)[1].state_dict()
    codes = np.arange(1 << bits)[:, None, None] * np.eye(16, dtype=int)
    fields = (codes[..., None] >> np.arange(bits) & 1).reshape(16 << bits, -1)
    state["codes"] = tensor(np.packbits(fields, axis=1, bitorder="little"))
    if "outer_scales" in state:  # The kernel applies it last, which would round differently.
        state["outer_scales"] = tensor(np.float32([[2, 8]]))
    q = pco.QuantizedTensor.from_state_dict(state)
    x = 2 ** np.arange(16, dtype=np.float32)[None]
    expected = (pco.dequantize(q).numpy() * x).sum(1)
    np.testing.assert_array_equal(pco.quantized_matmul(tensor(x), q).numpy()[0], expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("depth", [144, 160])
def test_short_tiles_and_groups(rng, instructions, format, depth):
    x, q = operands(rng, format, 13, 37, depth)
    expected = x.astype(np.float64) @ pco.dequantize(q).numpy().T
    for n_row in range(1, 14):
        found = pco.quantized_matmul(tensor(x[:n_row]), q).numpy()
        np.testing.assert_allclose(found, expected[:n_row], atol=3e-5)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("depth", [1056, 4160, 24])
def test_up_to_8_rows_depend_on_neither_each_other_nor_threads(rng, instructions, format, depth):
    x, q = operands(rng, format, 8, 70, depth)
    with threads(1):
        alone = np.concatenate([pco.quantized_matmul(tensor(row[None]), q).numpy() for row in x])
    np.testing.assert_allclose(alone, x @ pco.dequantize(q).numpy().T.astype(float), atol=2e-4)
    for n_row in range(2, 9):
        assert_same_bits(pco.quantized_matmul(tensor(x[:n_row]), q), alone[:n_row])


@pytest.mark.parametrize("format", ["fp12_e4m7", "fp8_e4m3", "nvfp4"])
@pytest.mark.parametrize("n_row", [17, 32, 40, 385, 410])
def test_many_rows_do_not_depend_on_threads(rng, format, n_row):
    x, weight = (rng.standard_normal((n, 592), np.float32) for n in (n_row, 150))
    q = pco.quantize(tensor(weight), format, 16 if format == "nvfp4" else (40, 96))
    with threads(1):
        found = pco.quantized_matmul(tensor(x), q).numpy()
    np.testing.assert_allclose(found, x @ pco.dequantize(q).numpy().T.astype(float), atol=1e-4)
    if n_row <= 128:  # With more, some CPUs use Paddle's BLAS.
        assert_same_bits(pco.quantized_matmul(tensor(x), q), found)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("depth", [64, 576])
def test_every_scale_and_4_bit_code_in_every_column(rng, instructions, format, depth):
    state = operands(rng, format, 1, 256, depth)[1].state_dict()
    n_group = state["scales"].shape[0] // 256
    scales = np.full((256, n_group), 0x38 if format == "nvfp4" else 127, np.uint8)
    scales[np.arange(256), np.arange(256) % n_group] = np.arange(256)
    scales[252:255] = scales[251]  # Their values would be past float32, where dequantize saturates.
    state["scales"] = tensor(scales.reshape(-1, 1))
    if "outer_scales" in state:
        state["outer_scales"] = tensor(np.float32([[2, 8]]))
    q = pco.QuantizedTensor.from_state_dict(state)
    weight = pco.dequantize(q).numpy()
    expected = np.where(np.isnan(weight).any(1), np.nan, weight.T)
    found = [pco.quantized_matmul(tensor(x), q).numpy() for x in np.eye(depth, dtype="f4")[:, None]]
    np.testing.assert_allclose(np.concatenate(found), expected, rtol=0, atol=2.0**-120)


@pytest.mark.parametrize("format", ["fp4_e2m1", "mxfp4", "nvfp4", "fp8_e4m3"])
@pytest.mark.parametrize("n_row", [1, 7, 9])
@pytest.mark.parametrize("sizes", [(1, 2.0**104), (2.0**104, 1), (2.0**-115, 2.0**115)])
def test_sizes_near_the_ends_of_float32(rng, instructions, format, n_row, sizes):
    x, weight = (s * rng.standard_normal((n, 64), np.float32) for n, s in zip((n_row, 40), sizes))
    q = pco.quantize(tensor(weight), format)
    expected = x.astype(np.float64) @ pco.dequantize(q).numpy().T
    found = pco.quantized_matmul(tensor(x), q).numpy()
    np.testing.assert_allclose(found, expected, atol=2.0**-14 * sizes[0] * sizes[1])


def test_huge_rows_meet_their_scales_before_they_overflow(instructions):
    q = pco.quantize(tensor(np.full((4, 128), 6 / 4096, np.float32)), "mxfp4")
    found = pco.quantized_matmul(tensor(np.full((1, 128), 2.0**125, np.float32)), q)
    assert found.tolist() == [[6 * 2.0**120] * 4]


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_few_rows_keep_float32_s_precision_beside_outliers(rng, instructions, format):
    x, q = operands(rng, format, 8, 256, 1024)
    x[:, ::100] *= 1000
    x[0, :16] = np.nextafter(np.float32([4096, -4096] * 8), 0)  # Every byte is at its limit.
    x[7, 3] = np.nan
    weight = pco.dequantize(q).numpy().astype(float)
    found = pco.quantized_matmul(tensor(x), q).numpy()
    error = np.abs(found - x @ weight.T) / (np.abs(x) @ np.abs(weight).T)
    assert error[:7].max() < 2**-21
    assert np.isnan(found[7]).all()


def gradient_of_x(q, grad):
    x = tensor(np.zeros((len(grad), q.shape[1]), grad.dtype), grad=True)
    return numpy(paddle.grad(pco.quantized_matmul(x, q), x, tensor(grad))[0])


@pytest.mark.parametrize("format", FORMATS)
def test_the_gradient_of_x_in_short_tiles_and_blocks(rng, instructions, format):
    weight, grad = (rng.standard_normal(shape, np.float32) for shape in [(150, 368), (15, 150)])
    q = pco.quantize(tensor(weight), format, SCHEMES[format].group_size or 96)
    expected = grad.astype(float) @ pco.dequantize(q).numpy()
    for n_row in range(1, 16):
        np.testing.assert_allclose(gradient_of_x(q, grad[:n_row]), expected[:n_row], atol=5e-5)


@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4"])
@pytest.mark.parametrize("n_row", [1, 4, 5, 100, 800])
def test_the_gradient_of_x_with_blocks_outer_scales_and_threads(rng, format, n_row):
    weight, grad = (rng.standard_normal(shape, np.float32) for shape in [(300, 592), (n_row, 300)])
    q = pco.quantize(tensor(weight), format, 16 if format == "nvfp4" else (40, 96))
    if format == "nvfp4":
        q.outer_scales = tensor(np.float32([[1, 300], [0.001, 1], [2, 900]]))
    with threads(1):
        found = gradient_of_x(q, grad)
    np.testing.assert_allclose(found, grad.astype(float) @ pco.dequantize(q).numpy(), atol=2e-4)
    if n_row <= 128:  # With more, some CPUs use Paddle's BLAS.
        assert_same_bits(gradient_of_x(q, grad), found)


@pytest.mark.parametrize("format", ["fp8_e4m3", "mxfp4", "nvfp4", "uint4"])
@pytest.mark.parametrize("n_row", [1, 4, 5])
def test_a_huge_gradient_meets_the_weights_before_it_overflows(instructions, format, n_row):
    """The second row has a large scale, and zeros in all but the last column."""
    weight = np.zeros((2, 128), np.float32)
    weight[0], weight[1, -1] = 1.5, 2688
    q, grad = pco.quantize(tensor(weight), format), np.full((n_row, 2), 2.0**126, np.float32)
    expected = grad.astype(float) @ pco.dequantize(q).numpy()
    found = gradient_of_x(q, grad)
    np.testing.assert_allclose(found[:, :-1], expected[:, :-1], 1e-6)
    assert np.isposinf(found[:, -1]).all()


@pytest.mark.parametrize("zero", [0, 16, 17, 40, 255])
def test_large_inputs_beside_any_zero_point(rng, instructions, zero):
    q = operands(rng, "uint4", 1, 5, 128)[1]
    q.zeros, x = tensor(np.full((5, 1), zero, np.uint8)), np.full((2, 128), 1.98, np.float32)
    expected = x.astype(float) @ pco.dequantize(q).numpy().T
    np.testing.assert_allclose(pco.quantized_matmul(tensor(x), q).numpy(), expected, 1e-5)

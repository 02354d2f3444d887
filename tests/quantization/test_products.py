"""quantized_matmul. Most weights here are held exactly, so every kernel is compared exactly."""

import dataclasses

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import support
from paddle_custom_ops.formats.schemes import SCHEMES
from support import assert_same_bits, bfloat16, experts, numpy, tensor
from support.schemes import exact_weight

DTYPES = [np.float32, np.float16, bfloat16]
FORMATS = [name for name, scheme in SCHEMES.items() if not scheme.is_integer]
TUNED = ["fp8_e4m3", "fp4_e2m1", "mxfp4", "nvfp4"]
# On a GPU, each of these has a kernel or a tile of its own.
ROWS = [1, 5, 16, 17, 50, 100, 300, 800]


def integers(rng, shape, dtype):
    return rng.integers(-2, 3, shape).astype(dtype)


def exact(rng, shape, format, group_size=None, **options):
    group_size = group_size or SCHEMES[format].group_size or 64
    weight = exact_weight(rng, shape, format, group_size)
    return weight.astype(np.float64), pco.quantize(tensor(weight), format, group_size, **options)


def check(rng, weight, q, dtype, rows=ROWS, offset=0):
    x = integers(rng, (max(rows), weight.shape[1]), dtype)
    expected = x.astype(np.float64) @ weight.T
    by_blas = paddle.device.get_device() != "cpu" and not support.has_tensor_cores()
    for n_row in rows:
        result = numpy(pco.quantized_matmul(tensor(x[:n_row], offset=offset), q))
        assert (result.shape, result.dtype) == (expected[:n_row].shape, dtype)
        experts.assert_product(result, expected[:n_row], by_blas, f"{n_row} rows")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_each_format(products, rng, format, dtype):
    check(rng, *exact(rng, (150, 352), format), dtype)


@pytest.mark.parametrize("format", TUNED)
@pytest.mark.parametrize("shape", [(1, 32), (40, 4128), (4100, 1056), (17000, 96)])
def test_deep_and_wide_weights(products, rng, format, shape):
    check(rng, *exact(rng, shape, format), bfloat16, ROWS if products != "cpu" else [1, 17])


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("format", TUNED[1:])
def test_a_dozen_rows_on_a_large_weight(gpu, rng, format, dtype):
    check(rng, *exact(rng, (12804, 1312), format), dtype, [9, 16])


@pytest.mark.parametrize("format", [*TUNED, "fp6_e3m2"])
@pytest.mark.parametrize("depth", [1, 33, 48, 130])
def test_a_depth_that_fits_no_tile_or_group(products, rng, format, depth):
    check(rng, *exact(rng, (37, depth), format), bfloat16, [1, 5, 50])


@pytest.mark.parametrize("format", TUNED[:2])
@pytest.mark.parametrize("group_size", [7, 16, 96, 999, (128, 128), (3, 32), (5, 7)])
def test_groups_and_blocks(products, rng, format, group_size):
    check(rng, *exact(rng, (150, 352), format, group_size), np.float16, [1, 16, 50])


def test_the_packed_layout(products, rng):
    check(rng, *exact(rng, (37, 128), "fp4_e2m1", layout="packed"), bfloat16, [1, 50])


@pytest.mark.parametrize("format", TUNED)
@pytest.mark.parametrize("view", ["x", "codes", "scales"])
def test_views_at_an_odd_offset(products, rng, format, view):
    weight, q = exact(rng, (37, 128), format)
    if view != "x":
        q = dataclasses.replace(q, **{view: tensor(numpy(getattr(q, view)), offset=1)})
    check(rng, weight, q, bfloat16, [1, 16, 50], offset=int(view == "x"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", [*TUNED, "mxfp8", "int4", "uint4", "int8", "uint8"])
@pytest.mark.parametrize("size", [1e-3, 0.02, 30])
def test_any_codes_and_scales_are_about_as_precise_as_the_dtype(products, rng, format, size, dtype):
    q = pco.quantize(tensor(rng.standard_normal((200, 512)) * size, np.float32), format)
    x, bias = (rng.standard_normal(shape).astype(dtype) for shape in [(50, 512), 200])
    bias *= dtype(size)
    expected = x.astype(np.float64) @ numpy(pco.dequantize(q)).T + bias
    allowed = {np.float32: 1e-6, np.float16: 2**-10, bfloat16: 2**-7}[dtype]
    for n_row in (1, 16, 50):
        result = numpy(pco.quantized_matmul(tensor(x[:n_row]), q, tensor(bias)))
        assert experts.error(result, expected[:n_row]) < allowed


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [(), (3,), (2, 20), (0,)])
@pytest.mark.parametrize("shape", [(24, 64), (0, 64), (24, 0)])
def test_bias_and_gradients(device, rng, shape, rows, dtype):
    weight, q = exact(rng, shape, "fp4_e2m1")
    x, bias, grad = (
        integers(rng, s, dtype) for s in [(*rows, shape[1]), shape[0], (*rows, shape[0])]
    )
    inputs = [tensor(x, grad=True), tensor(bias, grad=True)]
    out = pco.quantized_matmul(inputs[0], q, inputs[1])
    x, grad64 = x.astype(np.float64), grad.astype(np.float64)
    np.testing.assert_allclose(numpy(out).astype(np.float64), x @ weight.T + bias, 2**-7, 2**-6)
    expected = grad64 @ weight, grad64.sum(tuple(range(len(rows))))
    for result, right in zip(paddle.grad(out, inputs, tensor(grad)), expected):
        np.testing.assert_array_equal(numpy(result), right.astype(dtype), strict=True)


@pytest.mark.parametrize("of", ["x", "bias", "both"])
def test_second_derivatives(builtins, rng, of):
    weight, q = exact(rng, (3, 32), "mxfp4")
    x, bias = (tensor(integers(rng, shape, np.float32), grad=True) for shape in [(2, 32), 3])
    out = pco.quantized_matmul(x, q, bias)
    slopes = paddle.grad((out * out).sum(), [x, bias], create_graph=True)
    used = {"x": slopes[:1], "bias": slopes[1:], "both": slopes}[of]
    sum(slope.sum() for slope in used).backward()
    out_grad = np.tile(2 * (weight.sum(1) * (of != "bias") + (of != "x")), (2, 1))
    assert (x.grad.tolist(), bias.grad.tolist()) == (
        (out_grad @ weight).tolist(),
        out_grad.sum(0).tolist(),
    )


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("n_row", [1, 100, 1500])
def test_the_fallback_rounds_its_sums_only_once(products, rng, dtype, n_row):
    weight, q = exact(rng, (2050, 200), "fp4_e2m1")
    x, bias = np.zeros((n_row, 200), dtype), integers(rng, 2050, dtype)
    inputs = [tensor(x, grad=True), tensor(bias, grad=True)]
    out = pco.quantized_matmul(inputs[0], q, inputs[1])
    np.testing.assert_array_equal(numpy(out), np.tile(bias, (n_row, 1)))
    grad = integers(rng, (n_row, 2050), np.float64) + 1
    found = paddle.grad(out, inputs, tensor(grad, dtype))
    by_blas = products != "cpu" and not support.has_tensor_cores()
    for result, right in zip(found, [grad @ weight, grad.sum(0)]):
        experts.assert_product(numpy(result), right, by_blas, "")


def test_scales_that_ask_for_a_gradient_do_not_stall_that_of_x(rng):
    weight, q = exact(rng, (3, 32), "fp8_e4m3")
    q.scales.stop_gradient = False
    x = tensor(np.ones(32, np.float32), grad=True)
    pco.quantized_matmul(x, q).sum().backward()
    assert (x.grad.tolist(), q.scales.grad) == (weight.sum(0).tolist(), None)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_last_block_of_two_columns(device, dtype):
    codes, scales = tensor(np.full((1, 130), 0x38, np.uint8)), tensor([[1], [2]], np.float32)
    q = pco.QuantizedTensor(codes, scales, [1, 130], "float32", "fp8_e4m3", (128, 128), "planar")
    assert numpy(pco.quantized_matmul(tensor(np.ones(130, dtype)), q)).tolist() == [132]


@pytest.mark.parametrize("n_row", [1, 50])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("format", "nan"), [("mxfp4", 255), ("nvfp4", 0x7F)])
def test_a_scale_that_is_nan_spoils_only_its_column(products, rng, format, nan, dtype, n_row):
    weight, q = exact(rng, (3, 64), format)
    scales = numpy(q.scales).copy()
    scales[-1] = nan
    q.scales = tensor(scales)
    expected = np.tile([*weight.sum(1)[:2], np.nan], (n_row, 1)).astype(dtype)
    result = numpy(pco.quantized_matmul(tensor(np.ones((n_row, 64), dtype)), q))
    np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("n_row", [1, 16, 50])
def test_each_part_has_its_own_outer_scale(products, rng, n_row):
    weight, q = exact(rng, (40, 64), "nvfp4")
    q.outer_scales = tensor(numpy(q.outer_scales) * np.float32([[2, 1], [1, 4]]))
    check(rng, weight * np.repeat([2, 0.25], 20)[:, None], q, bfloat16, [n_row])


@pytest.mark.parametrize("format", ["fp8_e4m3", "mxfp4", "uint4"])
@pytest.mark.parametrize("n_row", [1, 16, 64])
def test_a_weight_that_the_previous_kernel_has_just_written(gpu, rng, format, n_row):
    """On Hopper, the product starts while that kernel still runs."""
    x = tensor(rng.standard_normal((n_row, 1024)), bfloat16)
    weight, *others = (tensor(rng.standard_normal((512, 1024)), bfloat16) for _ in range(4))

    def product():
        return pco.quantized_matmul(x, pco.quantize(weight, format, validate=False))

    with support.captured(product) as replay:
        for other in others:
            weight.copy_(other, True)
            expected = pco.quantized_matmul(x, pco.quantize(other, format))
            assert_same_bits(replay(), numpy(expected))


@pytest.mark.parametrize("format", [*TUNED, "uint4", "int8"])
@pytest.mark.parametrize("n_row", [1, 16, 64, 256, 1000])
def test_a_replayed_graph_gives_the_same_bits(gpu, rng, format, n_row):
    q = pco.quantize(tensor(rng.standard_normal((1024, 2048), np.float32)), format)
    first, second = (tensor(rng.standard_normal((n_row, 2048)), bfloat16) for _ in range(2))
    expected = numpy(pco.quantized_matmul(second, q))
    with support.captured(lambda: pco.quantized_matmul(first, q)) as replay:
        first.copy_(second, True)
        for _ in range(5):
            assert_same_bits(replay(), expected)

"""Prompts and training steps. On Hopper, these products and their gradients have tall tiles."""

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import support
from paddle_custom_ops import moe
from support import bfloat16, experts, numpy, tensor
from support.schemes import exact_weight

# Each decoder, with each type of scale that it has.
KINDS = [
    ("fp8_e4m3", (128, 128)),
    ("fp8_e4m3", 96),
    ("mxfp8", 32),
    ("fp4_e2m1", 64),
    ("mxfp4", 32),
    ("nvfp4", 16),
    ("int4", 32),
    ("uint4", 128),
    ("int8", 64),
    ("uint8", 128),
]
HEIGHTS = [1, 0, 64, 65, 96, 128, 130, 190, 224, 256, 257, 700]  # Each height of tile.


def exact(rng, shape, format, group_size, dtype):
    """Weights that the 16-bit types hold, and whose products sum exactly."""
    if "int" not in format:
        weight = exact_weight(rng, shape, format, group_size)
        return weight, pco.quantize(tensor(weight), format, group_size)
    q = pco.quantize(tensor(rng.standard_normal(shape), dtype), format, group_size)
    q.scales = tensor(2.0 ** rng.integers(-6, -3, q.scales.shape), dtype)
    return numpy(pco.dequantize(q, "float32")), q


def check(rng, function, weight, counts, dtype, bias=0):
    n, k = weight.shape[1:]
    x, grad = (rng.integers(-2, 3, (sum(counts), size)).astype(dtype) for size in (k, n))
    leaf = tensor(x, grad=True)
    out = function(leaf)
    expected, x_grad, _ = experts.grouped_matmul(x, weight.swapaxes(1, 2), counts, grad)
    by_blas = out.place.is_gpu_place() and not support.has_tensor_cores()
    experts.assert_product(numpy(out), expected + bias, by_blas, "the result")
    (found,) = paddle.grad(out, leaf, tensor(grad))
    experts.assert_product(numpy(found), x_grad, by_blas, "the gradient")


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(("format", "group_size"), KINDS, ids=str)
def test_experts_of_each_height(device, rng, format, group_size, dtype):
    weight, q = exact(rng, (len(HEIGHTS), 200, 352), format, group_size, dtype)
    check(rng, lambda x: moe.grouped_matmul(x, q, tensor(HEIGHTS)), weight, HEIGHTS, dtype)


@pytest.mark.parametrize(("n", "k"), [(8, 32), (1400, 64), (136, 1056)])
@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4"])
def test_blocks_that_take_many_tiles(gpu, rng, format, n, k):
    counts = rng.integers(0, 330, 150).tolist()
    weight, q = exact(rng, (len(counts), n, k), format, 16 if format == "nvfp4" else 32, bfloat16)
    check(rng, lambda x: moe.grouped_matmul(x, q, tensor(counts)), weight, counts, bfloat16)


@pytest.mark.parametrize(
    ("n_row", "n"), [(1, 200), (100, 17000), (333, 6200), (3000, 776), (17100, 8)]
)
@pytest.mark.parametrize(("format", "group_size"), [KINDS[0], KINDS[5], KINDS[7]], ids=str)
def test_a_linear_layer(gpu, rng, format, group_size, n_row, n):
    weight, q = exact(rng, (n, 160), format, group_size, bfloat16)
    check(rng, lambda x: pco.quantized_matmul(x, q), weight[None], [n_row], bfloat16)
    x, bias = (rng.integers(-2, 3, shape).astype(bfloat16) for shape in [(n_row, 160), n])
    found = numpy(pco.quantized_matmul(tensor(x), q, tensor(bias)))
    assert experts.error(found, x.astype(float) @ weight.T + bias) < 2**-8


@pytest.mark.parametrize(
    ("n_row", "n", "k"), [(40, 392, 2208), (50, 4000, 1312), (120, 4000, 1312), (250, 4000, 1312)]
)
@pytest.mark.parametrize(("format", "group_size"), [KINDS[0], KINDS[5], KINDS[7]], ids=str)
def test_blocks_that_share_k_unevenly(gpu, rng, format, group_size, n_row, n, k):
    """Hopper splits these among four blocks or two, with each height of tile."""
    weight, q = exact(rng, (n, k), format, group_size, bfloat16)
    x, bias = (rng.integers(-2, 3, shape).astype(bfloat16) for shape in [(n_row, k), n])
    found = [numpy(pco.quantized_matmul(tensor(x), q, tensor(bias))) for _ in range(10)]
    assert experts.error(found[0], x.astype(float) @ weight.T + bias) < 2**-8
    for again in found[1:]:
        support.assert_same_bits(again, found[0])


@pytest.mark.parametrize("rows_of_part", [4, 40, 200])
def test_outer_scales_that_change_along_the_gradients_sum(device, rng, rows_of_part):
    weight, q = exact(rng, (2, 200, 96), "nvfp4", 16, bfloat16)
    factors = 2.0 ** rng.integers(-2, 3, 400 // rows_of_part)
    outer = numpy(q.outer_scales).repeat(200 // rows_of_part, 0)
    q.outer_scales = tensor(outer * np.stack([2 * factors, np.full_like(factors, 2)], 1), "f4")
    weight = weight * factors.repeat(rows_of_part).reshape(2, 200, 1)
    check(rng, lambda x: moe.grouped_matmul(x, q, tensor([90, 140])), weight, [90, 140], bfloat16)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("size", [1e-3, 0.02, 30])
@pytest.mark.parametrize(("format", "group_size"), KINDS, ids=str)
def test_any_codes_and_scales_in_the_gradient(device, rng, format, group_size, size, dtype):
    q = pco.quantize(tensor(rng.standard_normal((200, 384)) * size, "f4"), format, group_size)
    x, grad = (
        tensor(np.zeros((70, 384), dtype), grad=True),
        rng.standard_normal((70, 200)).astype(dtype),
    )
    (found,) = paddle.grad(pco.quantized_matmul(x, q), x, tensor(grad))
    expected = grad.astype(float) @ numpy(pco.dequantize(q))
    assert experts.error(numpy(found), expected) < (2**-7 if dtype == bfloat16 else 2**-10)

"""grouped_matmul. Small integers make its sums exact, so every dtype is compared exactly."""

import numpy as np
import paddle
import pytest

import support
from paddle_custom_ops import moe
from support import FLOATS, bfloat16, experts, numpy, tensor


def integers(rng, shape, dtype):
    return rng.integers(-2, 3, shape).astype(dtype)


def run(x, weight, counts, grad, as_list=False, offset=0, validate=True):
    x = tensor(x, grad=True, offset=offset)
    weights = [tensor(w, grad=True, offset=offset) for w in (weight if as_list else [weight])]
    out = moe.grouped_matmul(
        x, weights if as_list else weights[0], tensor(counts), validate=validate
    )
    x_grad, *grads = paddle.grad(out, [x, *weights], tensor(grad))
    return numpy(out), numpy(x_grad), np.stack([*map(numpy, grads)]).reshape(weight.shape)


def check(rng, counts, depth, width, dtype, spare=0, **options):
    n_row = sum(counts) + spare
    x, grad = integers(rng, (n_row, depth), dtype), integers(rng, (n_row, width), dtype)
    weight = integers(rng, (len(counts), depth, width), dtype)
    x[sum(counts) :] = grad[sum(counts) :] = np.nan
    expected = experts.grouped_matmul(x, weight, counts, grad)
    for result, right in zip(run(x, weight, np.array(counts), grad, **options), expected):
        np.testing.assert_array_equal(result, right.astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "counts",
    [[127, 0, 128, 129], [0, 0, 700], [1] * 9, [0, 0], [17, 0, 0, 2, 0]],
    ids=["around a tile", "one takes all", "one each", "none", "few"],
)
def test_results_and_gradients(products, rng, counts, dtype):
    check(rng, counts, 328, 264, dtype, spare=5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_few_rows_of_odd_sizes_on_several_threads(products, rng, dtype):
    check(rng, [1, 2, 0, 3, 8, 9], 331, 709, dtype)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(("depth", "width"), [(1, 1), (8, 8), (67, 131), (64, 3), (0, 8), (8, 0)])
def test_any_size(products, rng, depth, width, dtype):
    check(rng, [3, 0, 140], depth, width, dtype)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("counts", [[130, 0, 70], [200], [1, 2, 0] * 200], ids=["3", "1", "600"])
def test_a_list_of_matrices(products, rng, counts, offset, dtype):
    check(rng, counts, 72, 40, dtype, as_list=True, offset=offset)


def test_more_tiles_than_the_gpu_runs_at_once(products, rng):
    check(rng, rng.integers(0, 400, 70).tolist(), 264, 776, bfloat16)


def test_no_rows(products, rng):
    check(rng, [0, 0], 8, 8, bfloat16)


def test_one_matrix_may_serve_several_experts(products):
    x, weight = tensor(np.ones((40, 8)), bfloat16), tensor(np.ones((8, 8)), bfloat16)
    assert (numpy(moe.grouped_matmul(x, [weight] * 2, tensor([30, 10], np.int32))) == 8).all()


def test_an_idle_experts_gradient_is_written_as_zero(products):
    x, weight = np.float32([[1], [2], [3]]), np.float32([2, 5, 3]).reshape(3, 1, 1)
    out, _, weight_grad = run(x, weight, np.array([2, 0, 1]), np.ones_like(x))
    assert (out.ravel().tolist(), weight_grad.ravel().tolist()) == ([2, 4, 9], [3, 0, 3])


def test_a_parameter_list():
    weights = paddle.nn.ParameterList([paddle.create_parameter([1, 1], "float32") for _ in "ab"])
    out = moe.grouped_matmul(paddle.ones([3, 1]), weights, tensor([1, 2]))
    out.sum().backward()
    assert [weight.grad.item() for weight in weights] == [1, 2]


@pytest.mark.parametrize(
    ("counts", "cut", "message"),
    [
        ([30, -1, 5], [30, 0, 5], "not be negative, but element 1 is -1"),
        ([30, 11, 5], [30, 10, 0], "at most the 40 rows of x, but element 1"),
        ([2**62, 2**62, 2**62], [40, 0, 0], "at most the 40 rows of x, but element 0"),
    ],
)
def test_wrong_counts(products, rng, counts, cut, message):
    x, grad, weight = (integers(rng, shape, bfloat16) for shape in [(40, 8), (40, 8), (3, 8, 8)])
    with pytest.raises(ValueError, match=message):
        run(x, weight, np.array(counts), grad)
    results = run(x, weight, np.array(counts), grad, validate=False)
    for result, right in zip(results, experts.grouped_matmul(x, weight, cut, grad)):
        np.testing.assert_array_equal(result, right.astype(bfloat16))


def test_a_list_with_an_odd_matrix_is_refused():
    x, counts, square = paddle.ones([2, 2]), tensor([1, 1]), paddle.ones([2, 2])
    with pytest.raises(ValueError, match=r"list of 2, whose element 1 has shape \[2, 3\]"):
        moe.grouped_matmul(x, [square, paddle.ones([2, 3])], counts)
    with pytest.raises(ValueError, match=r"each of 2 experts .* list of 3"):
        moe.grouped_matmul(x, [square] * 3, counts)


def test_a_second_derivative_is_refused():
    x, weight = (tensor(np.ones(shape, np.float32), grad=True) for shape in [(2, 2), (1, 2, 2)])
    out = moe.grouped_matmul(x, weight, tensor([2]))
    (slope,) = paddle.grad(out, x, create_graph=True)
    with pytest.raises(ValueError, match="second derivatives"):
        slope.sum().backward()


def test_captured_graph_follows_changed_counts(gpu, rng):
    support.require_tensor_cores()
    x, weight = integers(rng, (300, 64), bfloat16), integers(rng, (3, 64, 64), bfloat16)
    given = tensor(x), [tensor(matrix) for matrix in weight], tensor([300, 0, 0])
    with support.captured(lambda: moe.grouped_matmul(*given, validate=False)) as replay:
        for counts in ([1, 0, 200], [0, 129, 171]):
            given[2].copy_(tensor(counts), True)
            expected = experts.grouped_matmul(x, weight, counts, x)[0]
            np.testing.assert_array_equal(replay(), expected.astype(bfloat16))


@pytest.mark.parametrize("kernel", ["default", "avx2", "blas"])
@pytest.mark.parametrize(("depth", "width"), [(1, 1), (67, 17), (257, 48), (400, 1100), (1100, 97)])
def test_each_float32_kernel_of_the_cpu(monkeypatch, rng, kernel, depth, width):
    """With sizes around its tiles, panels and blocks."""
    monkeypatch.setenv("PCO_PRODUCTS", kernel)
    check(rng, [1, 9, 12, 33, 0, 530], depth, width, np.float32)


def test_the_threads_do_not_change_the_cpu_kernels_bits(monkeypatch, rng):
    monkeypatch.setenv("PCO_PRODUCTS", "avx2")
    shapes = [(70, 600), (2, 600, 700), (70, 700)]
    x, weight, grad = (rng.standard_normal(shape, np.float32) for shape in shapes)
    results = []
    for count in (1, 3):
        with support.threads(count):
            results.append(run(x, weight, np.array([30, 40]), grad))
    for one, several in zip(*results):
        support.assert_same_bits(one, several)

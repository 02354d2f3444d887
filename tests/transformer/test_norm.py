"""rms_norm, against float64."""

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import support
from support import assert_same_bits, bfloat16, numpy, reference, tensor

# Half a unit in the last place, and for float32 the error of its own sums.
ROUNDING = {np.float32: 1e-6, np.float16: 2**-11 + 1e-6, bfloat16: 2**-8 + 1e-6}
# On a GPU: teams of 1 to 32 lanes, of 2 warps and of 32, with and without whole runs.
SHAPES = [(1,), (3, 7), (2, 70, 128), (5, 512), (4200, 520), (37, 2048), (3, 7171), (2, 16384)]


def assert_rounded(actual, expected, size=None):
    """`size` is that of the terms, where they may cancel."""
    actual = numpy(actual)
    size = np.abs(expected).max() if size is None else size
    rounding = ROUNDING[actual.dtype.type]
    np.testing.assert_allclose(actual.astype(np.float64), expected, rounding, 1e-6 * size + 2**-25)


def arrays(rng, shape, dtype, weight_dtype=None):
    weight = rng.standard_normal(shape[-1]).astype(weight_dtype or dtype)
    return weight, *(rng.standard_normal(shape).astype(dtype) for _ in range(4))


def rounded_sum(x, residual):
    return (x.astype(np.float32) + residual.astype(np.float32)).astype(x.dtype)


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_results_and_gradients(device, rng, shape, dtype):
    weight, x, grad, *_ = arrays(rng, shape, dtype)
    inputs = [tensor(x, grad=True), tensor(weight, grad=True)]
    out = pco.rms_norm(*inputs, 0.25)
    assert numpy(out).dtype == dtype
    assert_rounded(out, reference.rms_norm(x, weight, 0.25))
    expected = reference.rms_norm_grad(x, weight, 0.25, grad)
    for found, right in zip(paddle.grad(out, inputs, tensor(grad)), expected):
        assert_rounded(found, right, size=10 + np.abs(right).max())


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("weight_dtype", ROUNDING)
@pytest.mark.parametrize("dtype", ROUNDING)
def test_with_a_residual(device, rng, dtype, weight_dtype, offset):
    weight, x, residual, *grads = arrays(rng, (40, 1040), dtype, weight_dtype)
    inputs = [tensor(a, grad=True, offset=offset) for a in (x, residual, weight)]
    out, total = pco.rms_norm(inputs[0], inputs[2], residual=inputs[1])
    assert_same_bits(total, rounded_sum(x, residual))
    assert_same_bits(out, numpy(pco.rms_norm(total, inputs[2])))
    x_grad, weight_grad = reference.rms_norm_grad(numpy(total), weight, 1e-6, grads[0])
    paddle.autograd.backward([out, total], list(map(tensor, grads)))
    for given, right in zip(inputs, [x_grad + grads[1], x_grad + grads[1], weight_grad]):
        assert_rounded(given.grad, right)


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_of_two_is_used(device, rng, used):
    weight, x, residual, grad, _ = arrays(rng, (3, 16), np.float32)
    inputs = [tensor(a, grad=True) for a in (x, residual, weight)]
    pco.rms_norm(inputs[0], inputs[2], residual=inputs[1])[used].backward(tensor(grad))
    expected = reference.rms_norm_grad(x + residual, weight, 1e-6, grad)
    x_grad, weight_grad = (grad, 0 * weight) if used else expected
    for given, right in zip(inputs, [x_grad, x_grad, weight_grad]):
        assert_rounded(given.grad, right)


def test_a_gradient_can_stop_at_either_result(builtins):
    x = tensor([[3, 4]], np.float32, grad=True)
    results = pco.rms_norm(x, paddle.ones([2]), residual=x)
    grads = paddle.grad((2 * results[0] + 3 * results[1]).sum(), list(results))
    assert [grad.tolist() for grad in grads] == [[[2, 2]], [[3, 3]]]


def test_a_frozen_weight_leaves_the_other_gradient_as_it_is(device, rng):
    weight, x, grad, *_ = arrays(rng, (50, 96), bfloat16)
    found = []
    for trains in (False, True):
        given = tensor(x, grad=True)
        out = pco.rms_norm(given, tensor(weight, grad=trains))
        found.append(numpy(paddle.grad(out, given, tensor(grad))[0]))
    assert_same_bits(*found)


def test_squares_do_not_overflow_in_float16(device):
    out = pco.rms_norm(tensor([300, 300], np.float16), tensor([1, 1], np.float16))
    assert numpy(out).tolist() == [1, 1]


def test_nan_stays_in_its_row(device):
    out = pco.rms_norm(tensor([[np.nan, 1], [2, 2]], np.float32), tensor([1, 1], np.float32), 0)
    np.testing.assert_array_equal(numpy(out), [[np.nan] * 2, [1, 1]])


def test_no_rows(device):
    x, weight = (
        tensor(np.zeros((0, 4), np.float32), grad=True),
        tensor([1] * 4, np.float32, grad=True),
    )
    out, total = pco.rms_norm(x, weight, residual=x)
    assert list(out.shape) == list(total.shape) == [0, 4]
    pco.rms_norm(x, weight).backward(tensor(np.zeros((0, 4), np.float32)))
    assert weight.grad.tolist() == [0] * 4


def test_bits_depend_on_neither_threads_nor_other_rows(device, rng):
    weight, x, grad, *_ = arrays(rng, (1500, 200), np.float32)
    results = []
    for count in (1, 3):
        inputs = [tensor(x, grad=True), tensor(weight, grad=True)]
        with support.threads(count):
            out = pco.rms_norm(*inputs)
            results.append([numpy(t) for t in (out, *paddle.grad(out, inputs, tensor(grad)))])
    for first, second in zip(*results):
        assert_same_bits(first, second)
    assert_same_bits(pco.rms_norm(tensor(x[7]), tensor(weight)), results[0][0][7])


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("of", [0, 1])
def test_a_second_derivative_raises(builtins, has_residual, of):
    inputs = [tensor([3, 4], np.float32, grad=True) for _ in range(2)]
    out = pco.rms_norm(*inputs, residual=inputs[0])[0] if has_residual else pco.rms_norm(*inputs)
    slopes = paddle.grad((out * out).sum(), inputs, create_graph=True)
    with pytest.raises(ValueError, match="rms_norm: second derivatives are not implemented"):
        slopes[of].sum().backward()

"""rope, against float64 with the same float32 angles."""

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
from support import assert_same_bits, bfloat16, numpy, reference, tensor
from test_norm import ROUNDING, assert_rounded

# The heads, their size, and the pairs that turn.
HEADS = [(32, 128, 64), (5, 64, 16), (3, 80, 10), (1, 7, 3), (2, 40, 8), (1, 4096, 2048)]


def operands(rng, n_head, size, n_pair, dtype):
    x = rng.standard_normal((2, 9, n_head, size)).astype(dtype)
    frequencies = (1e6 ** -(np.arange(n_pair) / n_pair)).astype(np.float32)
    return x, rng.integers(-5, 2**20, (2, 9)), frequencies


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_results_and_gradients(device, rng, heads, dtype, interleaved):
    x, positions, frequencies = operands(rng, *heads, dtype)
    given = tensor(x, grad=True)
    out = pco.rope(
        given, tensor(positions), tensor(frequencies), interleaved=interleaved, scale=1.25
    )
    assert_rounded(out, reference.rope(x, positions, frequencies, interleaved, 1.25))
    assert_same_bits(numpy(out)[..., 2 * heads[2] :], x[..., 2 * heads[2] :])
    # The transpose of a rotation is the opposite one.
    (grad,) = paddle.grad(out, given, tensor(x))
    assert_rounded(grad, reference.rope(x, -positions, frequencies, interleaved, 1.25))


def test_the_sine_and_cosine_are_precise_at_any_position(device):
    positions = np.int32([[*range(-3000, 3000), *range(2**24 - 3000, 2**24), 2**31 - 1]])
    x = np.broadcast_to(np.float32([1, 1, 0, 0]), (*positions.shape, 1, 4))
    frequencies = np.float32([1, 0.013])
    out = numpy(pco.rope(tensor(x), tensor(positions), tensor(frequencies)))
    assert np.abs(out[:, :-1] - reference.rope(x, positions, frequencies)[:, :-1]).max() < 1e-7
    np.testing.assert_allclose(out, reference.rope(x, positions, frequencies), atol=1e-6)


def test_neighbouring_positions_differ_in_bfloat16(device):
    x = tensor(np.ones((1, 2, 1, 2), bfloat16))
    first, second = numpy(pco.rope(x, tensor([[256, 257]]), tensor([1], np.float32)))[0]
    assert (first != second).all()


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_same_bits_as_on_the_cpu_from_any_offset(device, rng, interleaved):
    given = operands(rng, 6, 64, 32, bfloat16)
    expected = pco.rope(*(tensor(a).cpu() for a in given), interleaved=interleaved)
    found = pco.rope(*(tensor(a, offset=1) for a in given), interleaved=interleaved)
    assert_same_bits(found, numpy(expected))


def test_no_tokens(device):
    x, positions = tensor(np.zeros((2, 0, 3, 4), np.float32)), tensor(np.zeros((2, 0), np.int64))
    assert list(pco.rope(x, positions, tensor([1], np.float32)).shape) == [2, 0, 3, 4]


def test_frequencies_have_no_gradient():
    with pytest.raises(ValueError, match="frequencies has no gradient"):
        pco.rope(paddle.ones([1, 1, 1, 2]), tensor([[1]]), tensor([1], np.float32, grad=True))

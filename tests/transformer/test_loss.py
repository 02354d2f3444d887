"""linear_cross_entropy, against the plain formula in float64."""

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import support
from support import assert_same_bits, bfloat16, experts, numpy, tensor

DTYPES = [np.float32, np.float16, bfloat16]
ALLOWED = {np.float32: 2e-6, np.float16: 2**-9, bfloat16: 2**-6}


def plain(x, weight, labels, reduction, grad):
    """The loss, and the gradients of `x` and `weight` if that of the loss is `grad`."""
    x, weight, counts = x.astype(float), weight.astype(float), labels != -100
    logits = x @ weight.T
    logits -= logits.max(1, keepdims=True)
    shares = np.exp(logits)
    totals, at_labels = shares.sum(1), (np.arange(len(x)), labels * counts)
    losses = (np.log(totals) - logits[at_labels]) * counts
    divisor = max(counts.sum(), 1) if reduction == "mean" else 1
    shares /= totals[:, None]
    shares[at_labels] -= 1
    shares *= (counts * grad / divisor)[:, None]
    return losses if reduction == "none" else losses.sum() / divisor, shares @ weight, shares.T @ x


def inputs(rng, n_token, hidden, n_word, dtype):
    x = rng.standard_normal((n_token, hidden)).astype(dtype)
    weight = (rng.standard_normal((n_word, hidden)) / hidden**0.5).astype(dtype)
    return x, weight, np.where(rng.random(n_token) < 0.2, -100, rng.integers(0, n_word, n_token))


def run(x, weight, labels, grad, **options):
    given = [tensor(x, grad=True), tensor(weight, grad=True)]
    loss = pco.linear_cross_entropy(*given, tensor(labels), **options)
    return [numpy(own) for own in (loss, *paddle.grad(loss, given, tensor(grad, np.float32)))]


def check(rng, sizes, dtype, reduction="mean", transposed=False, **options):
    x, weight, labels = inputs(rng, *sizes, dtype)
    grad = rng.standard_normal(len(x)) * 8 if reduction == "none" else np.array(24.0)
    options |= {"reduction": reduction, "transposed": transposed}
    found = run(x, weight.T.copy() if transposed else weight, labels, grad, **options)
    assert [own.dtype for own in found] == [np.float32, dtype, dtype]
    found[2] = found[2].T if transposed else found[2]
    for own, right in zip(found, plain(x, weight, labels, reduction, grad)):
        assert experts.error(own, np.asarray(right)) < ALLOWED[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(3, 5, 7), (200, 64, 1024), (150, 40, 1003)], ids=str)
def test_the_loss_and_its_gradients(products, rng, sizes, transposed, reduction, dtype):
    check(rng, sizes, dtype, reduction, transposed)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("transposed", [False, True])
def test_several_chunks_of_tokens(products, rng, transposed, validate, dtype):
    check(rng, (23000, 24, 136), dtype, "sum", transposed, validate=validate)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("n_word", [49155, 151936])
def test_a_real_vocabulary_in_several_blocks(device, rng, n_word, dtype):
    check(rng, (12, 200, n_word), dtype, "none")


def test_chunks_are_added_up_in_float32(products):
    """Each chunk adds 1 to the first one's 4096, which bfloat16 would lose."""
    x, labels = np.zeros((33 * 8192, 8), bfloat16), np.zeros(33 * 8192, np.int64)
    x[::8192], x[0] = 2, 8192
    found = run(x, np.zeros((2, 8), bfloat16), labels, np.array(1.0), reduction="sum")
    assert found[2][:, 0].tolist() == [-4128, 4128]


@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4", "uint4"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_quantized_head(device, rng, format, dtype):
    x, weight, labels = inputs(rng, 60, 128, 70003, dtype)
    q, given = pco.quantize(tensor(weight), format), tensor(x, grad=True)
    loss = pco.linear_cross_entropy(given, q, tensor(labels))
    expected = plain(x, numpy(pco.dequantize(q)), labels, "mean", 64)
    found = loss, *paddle.grad(loss, given, tensor(64, np.float32))
    for own, right in zip(found, expected):
        assert experts.error(numpy(own), np.asarray(right)) < ALLOWED[dtype]


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_16_bit_head_beside_float32_on_the_cpu(rng, is_trained):
    x, weight, labels = inputs(rng, 20, 32, 100, np.float32)
    weight = weight.astype(bfloat16)
    given = tensor(x, grad=True), tensor(weight, grad=is_trained)
    pco.linear_cross_entropy(*given, tensor(labels)).backward()
    expected = plain(x, weight, labels, "mean", 1)
    assert experts.error(numpy(given[0].grad), expected[1]) < 2e-6
    assert not is_trained or experts.error(numpy(given[1].grad), expected[2]) < 2**-8


def test_equal_logits_and_an_ignored_label(device):
    x, weight = np.zeros((2, 3), np.float32), np.eye(4, 3, dtype=np.float32)
    loss, x_grad, _ = run(x, weight, np.array([2, -100]), np.array(1.0))
    assert loss == pytest.approx(np.log(4))
    assert x_grad.tolist() == [[0.25, 0.25, -0.75], [0, 0, 0]]


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n_token", [0, 5])
def test_without_a_label_that_counts_all_is_zero(device, n_token, dtype, validate):
    x, weight = np.full((n_token, 8), np.nan, dtype), np.ones((16, 8), dtype)
    found = run(x, weight, np.full(n_token, 3), np.array(1.0), ignore_index=3, validate=validate)
    assert not any(own.astype(float).any() for own in found)


@pytest.mark.parametrize("label", [-1, 4, 2**40])
def test_a_label_outside_the_vocabulary(device, label):
    given = tensor(np.zeros((3, 8), "f4")), tensor(np.ones((4, 8), "f4")), tensor([0, label, 1])
    with pytest.raises(ValueError, match=f"labels must be from 0 to 3 .* element 1 is {label}"):
        pco.linear_cross_entropy(*given)
    losses = pco.linear_cross_entropy(*given, reduction="none", validate=False)
    np.testing.assert_allclose(numpy(losses), np.log([4, 1, 4]), 1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_logit_that_is_not_finite_spoils_only_its_token(device, value):
    x = np.float32([[1], [value], [3e4]])
    weight = np.float32([[1], [-1], [0]])
    losses = pco.linear_cross_entropy(
        tensor(x), tensor(weight), tensor([0, 2, 1]), reduction="none"
    )
    np.testing.assert_allclose(numpy(losses), [0.407606, np.nan, 6e4], 1e-5)


def test_a_scaled_loss_with_a_head_that_is_the_embedding(builtins, rng):
    _, table, labels = inputs(rng, 9, 16, 12, np.float32)
    ids, weight = rng.integers(0, 12, 9), tensor(table, grad=True)
    x = paddle.nn.functional.embedding(tensor(ids).reshape([3, 3]), weight)
    loss = pco.linear_cross_entropy(x, weight, tensor(labels).reshape([3, 3]))
    for _ in range(2):
        (loss * 512).backward(retain_graph=True)
    _, x_grad, expected = plain(table[ids], table, labels, "mean", 1024)
    np.add.at(expected, ids, x_grad)
    assert experts.error(numpy(weight.grad), expected) < 2e-6


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_the_same_bits_in_every_run(device, rng, dtype):
    given = *inputs(rng, 9000, 64, 520, dtype), np.array(1.0)
    first = run(*given)
    for _ in range(3):
        for own, right in zip(run(*given), first):
            assert_same_bits(own, right)


def test_a_graph_follows_the_labels(gpu, rng):
    support.require_tensor_cores()
    x, weight, labels = map(tensor, inputs(rng, 9000, 64, 520, bfloat16))
    with support.captured(
        lambda: pco.linear_cross_entropy(x, weight, labels, validate=False)
    ) as replay:
        labels.copy_(tensor(np.where(np.arange(9000) % 3, -100, 7)), True)
        assert_same_bits(replay(), numpy(pco.linear_cross_entropy(x, weight, labels)))


def test_it_follows_auto_cast(gpu, rng):
    support.require_builtins("gpu")
    x, weight, labels = inputs(rng, 50, 64, 300, np.float32)
    expected = run(x.astype(bfloat16), weight.astype(bfloat16), labels, np.array(1.0))
    with paddle.amp.auto_cast(dtype="bfloat16"):
        found = run(x, weight, labels, np.array(1.0))
    for own, right in zip(found, expected):
        assert_same_bits(own, right.astype(np.float32))

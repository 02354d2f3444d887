"""dispatch and combine."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import support
from paddle_custom_ops import moe
from support import FLOATS, assert_same_bits, numpy, reference, tensor


def make_routing(rng, n_token, k, capacity, dtype=np.float32):
    experts = rng.integers(-1, 6, (n_token, k))
    weights = tensor(rng.standard_normal((n_token, k)).astype(dtype), grad=True)
    return moe.assign(tensor(experts), weights, 6, capacity)


@given(
    st.sampled_from([0, 1, 7, 50]),
    st.sampled_from([1, 2, 3, 8, 32]),
    st.sampled_from([0, 1, 7, 8, 64, 250, 896, 2880, 4096, 4099, 7168]),
    st.sampled_from([None, 0, 1, 5, 60]),
    st.sampled_from(FLOATS),
    st.sampled_from([np.float32, None]),
    st.sampled_from([0, 0, 1]),
)
def test_both_and_their_gradients(device, n_token, k, hidden, capacity, dtype, weight_type, offset):
    rng = np.random.default_rng([n_token, k, hidden])
    n_token = min(n_token, 7) if k * hidden > 10_000 else n_token
    routing = make_routing(rng, n_token, k, capacity, weight_type or dtype)
    rows, weights, shape = numpy(routing.rows), numpy(routing.weights), tuple(routing.sources.shape)
    tokens = rng.standard_normal((n_token, hidden), np.float32).astype(dtype)
    by_row = rng.standard_normal((*shape, hidden), np.float32).astype(dtype)
    x, y = tensor(tokens, grad=True, offset=offset), tensor(by_row, grad=True, offset=offset)

    sent = moe.dispatch(x, routing)
    assert_same_bits(sent, reference.dispatch(tokens, rows, shape))
    (x_grad,) = paddle.grad(sent, x, tensor(by_row))
    assert_same_bits(x_grad, reference.combine(by_row, rows, np.ones(rows.shape)))

    returned = moe.combine(y, routing)
    assert_same_bits(returned, reference.combine(by_row, rows, weights))
    y_grad, weights_grad = paddle.grad(returned, [y, routing.weights], tensor(tokens))
    assert_same_bits(y_grad, reference.dispatch(tokens, rows, shape, weights))
    padded = np.vstack([by_row.reshape(np.prod(shape), hidden), np.zeros((1, hidden), dtype)])
    dots = np.einsum("th,tkh->tk", tokens.astype(np.float64), padded[rows].astype(np.float64))
    weights_grad = numpy(weights_grad)
    assert weights_grad.dtype == weights.dtype
    rounding = 2**-8 if weights.itemsize == 2 else 0
    np.testing.assert_allclose(weights_grad.astype(np.float64), dots, rounding, 3e-4)


def test_a_token_over_capacity_combines_to_zeros(device):
    routing = moe.route(tensor([[1.0, 0.0]] * 5), 1, 4)
    x = tensor([[1.0], [2.0], [3.0], [4.0], [5.0]])
    assert moe.combine(moe.dispatch(x, routing), routing).tolist() == [[1], [2], [3], [4], [0]]


def test_nan_in_an_unused_slot_reaches_no_token(device, rng):
    routing = make_routing(rng, 20, 2, 30)
    used = numpy(routing.sources)[..., None] >= 0
    y = tensor(np.where(used, np.ones(40), np.nan), np.float32, grad=True)
    out = moe.combine(y, routing)
    grads = paddle.grad(out, [y, routing.weights], tensor(np.ones((20, 40), np.float32)))
    assert all(np.isfinite(numpy(t)).all() for t in [out, *grads])


def test_rows_that_do_not_exist_count_as_dropped(device):
    routing = moe.route(tensor([[1.0, 0.0]] * 3), 1)._replace(rows=tensor([[3], [-(2**62)], [2]]))
    x = tensor([[1.0], [2.0], [3.0]], grad=True)
    for _ in range(3):  # Later results lie where these sevens did.
        sevens = [tensor([[7.0]] * 3) for _ in range(20)]
        del sevens
        assert moe.dispatch(x, routing).tolist() == [[0], [0], [3]]
        out = moe.combine(x, routing)
        assert out.tolist() == [[0], [0], [3]]
        assert paddle.grad(out, x, tensor([[5.0]] * 3))[0].tolist() == [[0], [0], [5]]


def test_same_bits_for_every_run_and_thread_count(device, rng):
    routing = make_routing(rng, 2000, 4, 1000)
    y = tensor(rng.standard_normal((6, 1000, 300), np.float32), grad=True)
    seed = tensor(rng.standard_normal((2000, 300), np.float32))
    results = set()
    for n_thread in (1, 2, 7):
        with support.threads(n_thread):
            out = moe.combine(y, routing)
            grads = paddle.grad(out, [y, routing.weights], seed, retain_graph=True)
        results.add(b"".join(numpy(t).tobytes() for t in [out, *grads]))
    assert len(results) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: moe.route(x, 2).weights,
        lambda x, _: moe.assign(tensor([[0, 1], [1, 0]]), x, 2).weights,
        moe.dispatch,
        moe.combine,
        lambda x, routing: moe.combine(tensor(np.ones((4, 2))), routing._replace(weights=x)),
    ],
    ids=["route", "assign", "dispatch", "combine", "weights"],
)
def test_a_second_derivative_raises(device, request, function):
    k = 2 if request.node.callspec.id.endswith("weights") else 1
    x = tensor(np.eye(2), grad=True)
    out = function(x, moe.route(tensor(np.eye(2)), k))
    seed = tensor(np.ones(out.shape), grad=True)
    (first,) = paddle.grad(out, x, seed, create_graph=True)
    with pytest.raises(ValueError, match="second derivatives are not implemented"):
        first.backward(tensor(np.eye(2)))


@pytest.mark.large
def test_past_two_to_the_31(device):
    n_token, hidden = 2**17 + 4, 8192
    x = np.resize(np.arange(1021, dtype=np.float16), (n_token, hidden))
    routing = moe.route(tensor(np.zeros((n_token, 2), np.float32)), 2)
    assert np.array_equal(
        numpy(moe.combine(moe.dispatch(tensor(x), routing), routing))[-9:], x[-9:]
    )

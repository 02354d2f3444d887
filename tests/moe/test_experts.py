"""fused_experts and GatedExperts."""

import gc

import numpy as np
import paddle
import pytest

import support
from paddle_custom_ops import moe
from support import FLOATS, assert_same_bits, bfloat16, experts, numpy, programs, tensor

N_EXPERT, K = 5, 2


def make(rng, n_token=300, hidden=72, width=40, dtype=np.float32, bias=False, n_expert=N_EXPERT):
    """The experts' ids, of which one is idle, the differentiable arrays, and an output gradient."""
    shapes = {
        "x": (n_token, hidden),
        "gate_up": (n_expert, hidden, 2 * width),
        "down": (n_expert, width, hidden),
    }
    if bias:
        shapes |= {"gate_up_bias": (n_expert, 2 * width), "down_bias": (n_expert, hidden)}
    scales = {"gate_up": 2 / np.sqrt(hidden or 1), "down": 1 / np.sqrt(width or 1)}
    arrays = {
        name: (rng.standard_normal(shape) * scales.get(name, 1)).astype(dtype)
        for name, shape in shapes.items()
    }
    arrays["weights"] = rng.random((n_token, K)).astype(
        np.float64 if dtype == np.float64 else np.float32
    )
    ids = rng.choice([-1, 0, *range(2, n_expert)], (n_token, K))
    return ids, arrays, rng.standard_normal((n_token, hidden)).astype(dtype)


def in_turns(array):
    return np.stack(np.split(array, 2, axis=-1), axis=-1).reshape(array.shape)


# How a layout holds an array with gate and up columns, and how that gives the stacked array back.
LAYOUTS = {
    "stacked": (lambda a: a, lambda a: a),
    "list": (list, np.stack),
    "interleaved": (in_turns, lambda a: np.concatenate([a[..., ::2], a[..., 1::2]], axis=-1)),
    "pairs": (
        lambda a: [np.split(own, 2, axis=-1) for own in a],
        lambda a: np.stack([np.concatenate(pair, axis=-1) for pair in a]),
    ),
}


def nested(function, value):
    return (
        [nested(function, item) for item in value] if isinstance(value, list) else function(value)
    )


def run(ids, arrays, grad, capacity=None, layout="stacked", frozen=(), offset=0, **options):
    """The kept ids, and the result and gradients as `experts.fused_experts` gives them."""
    of_down = "list" if layout in ("list", "pairs") else "stacked"
    layouts = {name: {"g": layout, "d": of_down}.get(name[0], "stacked") for name in arrays}
    given = {
        name: nested(
            lambda a, name=name: tensor(a, grad=name not in frozen, offset=offset),
            LAYOUTS[layouts[name]][0](array),
        )
        for name, array in arrays.items()
    }
    inputs = dict(given)
    routing = moe.assign(tensor(ids), inputs.pop("weights"), len(arrays["down"]), capacity)
    out = moe.fused_experts(
        routing=routing, interleaved=layout == "interleaved", **inputs, **options
    )
    names = [name for name in given if name not in frozen]
    flat = iter(paddle.grad(out, paddle.utils.flatten([given[n] for n in names]), tensor(grad)))
    grads = {
        n: LAYOUTS[layouts[n]][1](nested(lambda _: numpy(next(flat)), given[n])) for n in names
    }
    return numpy(routing.experts), {"out": numpy(out), **grads}


def check(ids, arrays, grad, activation="swiglu", **options):
    """The errors are those of a loop of matmuls in the same dtype, up to their own noise."""
    kept, results = run(ids, arrays, grad, activation=activation, **options)
    dtype = grad.dtype
    exact = experts.fused_experts(kept, arrays, grad, activation)
    loop = experts.fused_experts(kept, arrays, grad, activation, dtype)
    for name, result in results.items():
        assert result.dtype == arrays.get(name, grad).dtype
        # The loop's sums are exact, which those of float32 are not.
        allowed = {8: 1e-8, 4: 1e-6, 2: 0}[dtype.itemsize] + experts.error(
            loop[name], exact[name]
        ) * (1.1 if result.size > 5000 else 2)
        assert experts.error(result, exact[name]) <= allowed, name


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", experts.ACTIVATIONS)
def test_each_activation(products, rng, activation, dtype):
    ids, arrays, grad = make(rng, dtype=dtype, bias=True)
    if activation == "clamped_swiglu":  # Far from the limits, where the slopes jump.
        arrays["gate_up"] /= 4
        arrays["gate_up_bias"][:, ::3] += np.resize([14, -14], 27).astype(dtype)
    check(ids, arrays, grad, activation)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("n_token", [9, 300])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(products, rng, layout, n_token, dtype):
    check(*make(rng, n_token, 264, 328, dtype, bias=True), layout=layout)


@pytest.mark.parametrize("layout", ["stacked", "interleaved", "pairs"])
@pytest.mark.parametrize(("hidden", "width", "offset"), [(67, 131, 0), (64, 20, 0), (64, 32, 1)])
def test_unaligned_sizes_and_views(products, rng, hidden, width, offset, layout):
    check(*make(rng, 150, hidden, width, bfloat16, bias=True), layout=layout, offset=offset)


@pytest.mark.parametrize("shape", [(0, 8, 8), (5, 0, 8), (5, 8, 0), (1, 1, 1)])
def test_empty_and_tiny_sizes(products, rng, shape):
    check(*make(rng, *shape, bias=True))


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("capacity", [0, 3, 129, 200])
def test_with_a_capacity(products, rng, capacity, dtype):
    check(*make(rng, dtype=dtype), capacity=capacity)


@pytest.mark.parametrize("counts", [[127, 128, 129, 0], [0, 600, 0, 0], [1] * 64])
def test_uneven_counts(products, rng, counts):
    _, arrays, grad = make(rng, sum(counts) // K, dtype=bfloat16, n_expert=len(counts))
    check(rng.permutation(np.arange(len(counts)).repeat(counts)).reshape(-1, K), arrays, grad)


@pytest.mark.parametrize("n_expert", [9, 128, 129])
@pytest.mark.parametrize("n_row", [62, 64, 66])
def test_around_the_sizes_that_need_no_plan(products, rng, n_expert, n_row):
    _, arrays, grad = make(rng, n_row // K, dtype=bfloat16, n_expert=n_expert)
    ids = np.repeat([0, 3, 4, -1, n_expert - 1], [1, 33, 16, 2, n_row - 52])
    check(rng.permutation(ids).reshape(-1, K), arrays, grad)


def test_more_tiles_than_the_gpu_runs_at_once(products, rng):
    check(*make(rng, 5000, 328, 520, bfloat16, n_expert=12))


@pytest.mark.parametrize("frozen", [("x", "weights"), ("gate_up", "down"), ("x", "gate_up_bias")])
def test_frozen_inputs(products, rng, frozen):
    check(*make(rng, 20, bias=True), frozen=frozen)


def test_the_slope_of_swiglu_at_zero(products):
    """The gate is 0 and up is 2."""
    ones = np.ones((1, 1), np.float32)
    arrays = {"x": ones, "weights": ones, "gate_up": np.float32([[[0, 2]]]), "down": ones[None]}
    assert run(np.zeros((1, 1), int), arrays, ones)[1]["gate_up"].tolist() == [[[1, 0]]]


@pytest.mark.parametrize("capacity", [None, 100])
@pytest.mark.parametrize("by_rows", [False, True])
def test_a_dropped_token_reaches_nothing(products, rng, capacity, by_rows):
    """Even if it is NaN, and also if it was dropped from `routing.rows` alone."""
    ids, arrays, grad = make(rng, 150, dtype=bfloat16, bias=True)
    dropped = np.arange(150)[:, None] % 7 == 0

    def results(filler):
        x, seed = (np.where(dropped, bfloat16(filler), a) for a in (arrays["x"], grad))
        given = {name: tensor(array, grad=True) for name, array in (arrays | {"x": x}).items()}
        leaves = list(given.values())
        chosen = ids if by_rows else np.where(dropped, -1, ids)
        routing = moe.assign(tensor(chosen), given.pop("weights"), N_EXPERT, capacity)
        routing = routing._replace(rows=tensor(np.where(dropped, -1, numpy(routing.rows))))
        out = moe.fused_experts(routing=routing, **given)
        return [numpy(t) for t in (out, *paddle.grad(out, leaves, tensor(seed)))]

    clean = results(0)
    assert not clean[0][::7].any()
    for result, right in zip(results(np.nan), clean):
        np.testing.assert_array_equal(result.astype(np.float32), right.astype(np.float32))
        assert np.isfinite(result).all()


@pytest.mark.parametrize("n_token", [9, 100])
def test_a_wrong_routing_is_memory_safe(products, rng, n_token):
    ids, arrays, grad = make(rng, n_token, dtype=bfloat16)
    given = {name: tensor(array, grad=True) for name, array in arrays.items()}
    routing = moe.assign(tensor(ids), given.pop("weights"), N_EXPERT)
    wild = [-(2**62), -1, 0, 150, 200, 2**31, 2**62]
    fields = {
        n: tensor(rng.choice(wild, getattr(routing, n).shape))
        for n in ("counts", "rows", "sources")
    }
    out = moe.fused_experts(routing=routing._replace(**fields), **given)
    (x_grad,) = paddle.grad(out, given["x"], tensor(grad))
    assert numpy(out).shape == numpy(x_grad).shape == grad.shape


def test_every_run_gives_the_same_bits(device, rng):
    case = make(rng, 2000 if device == "gpu" else 100, 264, 136, bfloat16, bias=True)
    _, first = run(*case)
    for _ in range(100):
        for name, result in run(*case)[1].items():
            assert result.tobytes() == first[name].tobytes()


def test_pairs_need_their_own_biases_and_order():
    routing, x = moe.route(paddle.zeros([1, 1]), 1), paddle.ones([1, 1])
    pairs, down = [(x, x)], paddle.ones([1, 1, 1])
    with pytest.raises(ValueError, match=r"gate_up_bias must hold \(gate, up\) pairs"):
        moe.fused_experts(x, routing, pairs, down, gate_up_bias=paddle.ones([1, 2]))
    with pytest.raises(ValueError, match="interleaved must be False"):
        moe.fused_experts(x, routing, pairs, down, interleaved=True)
    with pytest.raises(ValueError, match="must hold only pairs"):
        moe.fused_experts(x, routing, [(x, x), x], down)


def test_a_second_derivative_is_refused():
    x = tensor(np.ones((1, 2), np.float32), grad=True)
    out = moe.GatedExperts(2, 2, 2)(x, moe.route(x.detach(), 1))
    (slope,) = paddle.grad(out, x, create_graph=True)
    with pytest.raises(ValueError, match="second derivatives"):
        slope.sum().backward()


def test_a_program_traced_without_gradients_can_give_them(rng):
    """It has not kept the projections, so the backward pass computes them again."""
    ids, arrays, grad = make(rng, 20)
    feed = {"ids": ids, "grad": grad, **arrays}
    with programs.static_program():
        given = {name: paddle.static.data(name, a.shape, a.dtype.name) for name, a in feed.items()}
        routing = moe.assign(given["ids"], given["weights"], N_EXPERT)
        for name in ("x", "gate_up", "down"):
            given[name].stop_gradient = False
        with paddle.no_grad():
            out = moe.fused_experts(given["x"], routing, given["gate_up"], given["down"])
        out.stop_gradient = False
        x_grad = paddle.static.gradients(out, given["x"], given["grad"])
        (result,) = paddle.static.Executor("cpu").run(feed=feed, fetch_list=x_grad)
    assert experts.error(result, experts.fused_experts(ids, arrays, grad)["x"]) < 1e-6


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"dtype": "bfloat16"}, bfloat16),
        ({"dtype": "float16", "level": "O2"}, np.float16),
        ({"custom_black_list": ["matmul_v2"]}, np.float32),
    ],
)
def test_auto_cast_is_followed_as_by_matmul(gpu, rng, options, dtype):
    ids, arrays, _ = make(rng, 20)
    routing = moe.assign(tensor(ids), tensor(arrays.pop("weights")), N_EXPERT)

    def both(x, gate_up, down):
        return moe.fused_experts(x, routing, gate_up, down), moe.grouped_matmul(
            x, gate_up, tensor([4] * 5)
        )

    leaves = [tensor(array, grad=True) for array in arrays.values()]
    with paddle.amp.auto_cast(**options):
        results = both(*leaves)
        assert results[0].dtype == paddle.matmul(leaves[0], leaves[1][0]).dtype
    for result, right in zip(results, both(*(tensor(a.astype(dtype)) for a in arrays.values()))):
        assert_same_bits(result, numpy(right))
    results[0].backward(results[0].detach())
    assert [numpy(leaf.grad).dtype for leaf in leaves] == [np.float32] * 3


@pytest.mark.parametrize("layout", ["stacked", "list"])
def test_captured_graph_follows_a_changed_routing_in_both_passes(gpu, rng, layout):
    support.require_tensor_cores()
    ids, arrays, grad = make(rng, dtype=bfloat16)
    x, weights, down = (tensor(arrays[name], grad=True) for name in ("x", "weights", "down"))
    gate_up = nested(lambda a: tensor(a, grad=True), LAYOUTS[layout][0](arrays["gate_up"]))
    chosen, seed, outputs = tensor(ids), tensor(grad), []

    def step():
        routing = moe.assign(chosen, weights, N_EXPERT, validate=False)
        out = moe.fused_experts(x, routing, gate_up, down)
        outputs[:] = paddle.grad(out, [x, weights, down], seed)
        return out

    step()
    with support.captured(step) as replay:
        for _ in range(2):
            ids = rng.integers(0, N_EXPERT, ids.shape)
            chosen.copy_(tensor(ids), True)
            results = [replay(), *map(numpy, outputs)]
            expected = run(ids, arrays, grad)[1]
            for result, name in zip(results, ("out", "x", "weights", "down")):
                assert_same_bits(result, expected[name])
        outputs.clear()


def test_only_the_projections_are_kept_for_the_backward_pass(rng):
    support.require_memory_pool()
    ids, arrays, _ = make(rng, 1000, 256, 64)
    given = {name: tensor(array, grad=True) for name, array in arrays.items()}
    routing = moe.assign(tensor(ids), given.pop("weights"), N_EXPERT)

    def growth():
        gc.collect()
        before = paddle.base.core.host_memory_stat_current_value("Allocated", 0)
        out = moe.fused_experts(routing=routing, **given)
        return (
            paddle.base.core.host_memory_stat_current_value("Allocated", 0)
            - before
            - out.numpy().nbytes
        )

    assert growth() == ids.size * 2 * 64 * 4
    with paddle.no_grad():
        assert growth() == 0


@pytest.mark.parametrize("bias", [False, True])
def test_gated_experts(device, rng, bias):
    ids, arrays, grad = make(rng, 20, bias=bias)
    layer = moe.GatedExperts(N_EXPERT, 72, 40, activation="geglu", bias=bias)
    limit = np.sqrt(6 / (72 + 40))
    assert 0.99 * limit < np.abs(numpy(layer.gate_up_proj)).max() <= limit
    names = {"gate_up_proj": "gate_up", "down_proj": "down"}
    assert len(layer.state_dict()) == len(arrays) - 2
    layer.set_state_dict({key: arrays[names.get(key, key)] for key in layer.state_dict()})
    out = layer(tensor(arrays["x"]), moe.assign(tensor(ids), tensor(arrays["weights"]), N_EXPERT))
    out.backward(tensor(grad))
    exact = experts.fused_experts(ids, arrays, grad, "geglu")
    assert experts.error(numpy(out), exact["out"]) < 1e-6
    for key, parameter in layer.named_parameters():
        assert experts.error(numpy(parameter.grad), exact[names.get(key, key)]) < 1e-6


@pytest.mark.large
def test_past_two_to_the_31(device):
    """Only the last token is not zero: its gate is 1 and up is 2. `down` picks the last column."""
    n_token, width = 131073, 8192
    x, down = np.zeros((n_token, 8), np.float16), np.zeros((1, width, 8), np.float16)
    x[-1, 0] = down[0, -1] = 1
    gate_up = np.broadcast_to(np.float16([1, 2]).repeat(width), (1, 8, 2 * width))
    n_expert = 1 if device == "gpu" else 32  # On the CPU an expert's products take float32.
    ids = tensor(np.arange(n_token)[:, None] * n_expert // n_token)
    routing = moe.assign(ids, tensor(np.ones((n_token, 1), np.float32)), n_expert)
    x = tensor(x, grad=True)
    out = moe.fused_experts(x, routing, *(tensor(a.repeat(n_expert, 0)) for a in (gate_up, down)))
    assert (numpy(out)[-1] == np.float16(1.462117)).all()
    assert not numpy(out)[:-1].any()
    x_grad = numpy(paddle.grad(out, x, tensor(np.full(out.shape, 1 / 8, np.float16)))[0])
    np.testing.assert_allclose(x_grad[-1], 2 * 0.927671 + 2 * 0.731059, 2e-3)


@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_a_list_of_several_dtypes_is_refused(device, dtype):
    x, routing = tensor(np.ones((1, 8), np.float32)), moe.route(tensor(np.float32([[1, 0]])), 1)
    down = [tensor(np.ones((4, 8), own)) for own in ("float32", dtype)]
    with pytest.raises(ValueError, match=f"down must be float32, but is {dtype}"):
        moe.fused_experts(x, routing, tensor(np.ones((2, 8, 8), np.float32)), down)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("n_token", [3, 90])
@pytest.mark.parametrize("instructions", ["newest", "avx2", "portable", "blas"])
@pytest.mark.parametrize("trains_up", [False, True])
def test_16_bit_weights_beside_float32_tokens_on_a_cpu(
    rng, monkeypatch, dtype, n_token, instructions, trains_up
):
    monkeypatch.setenv("PCO_PRODUCTS", instructions)
    x, logits = (rng.standard_normal((n_token, n), np.float32) for n in (70, 3))
    routing = moe.route(tensor(logits), 2)
    shapes = [(70, 37)] * 6 + [(3, 37, 70), (3, 70)]
    narrow = [tensor(rng.standard_normal(shape, np.float32) / 4).astype(dtype) for shape in shapes]
    results = []
    for arrays in narrow, [array.astype("float32").detach() for array in narrow]:
        tokens, (*matrices, down, bias) = tensor(x), arrays
        tokens.stop_gradient = False
        for up in matrices[3:]:
            up.stop_gradient = not trains_up
        pairs = list(zip(matrices[:3], matrices[3:]))
        y = moe.fused_experts(tokens, routing, pairs, down, down_bias=bias)
        y.square().sum().backward()
        results.append([y, tokens.grad, matrices[3].grad.astype("float32") if trains_up else y])
    for found, expected, tolerance in zip(*results, [1e-5, 1e-5, 2**-7]):
        expected = expected.numpy()
        np.testing.assert_allclose(found.numpy(), expected, atol=tolerance * np.abs(expected).max())

import gc

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_custom_ops as pco
import support
from support import (
    DTYPES,
    FLOATS,
    assert_same_bits,
    bfloat16,
    numpy,
    random_bits,
    reference,
    tensor,
)

T, F = True, False
SIZED = [np.uint8, np.float16, np.float32, np.float64]


def count(x_shape, mask):
    return int(np.broadcast_to(mask, np.broadcast_shapes(x_shape, mask.shape)).sum())


def check_forward(rng, x_shape, mask, dtype, surplus=0, offsets=(0, 0, 0)):
    """Both forms against the reference. A negative surplus leaves `value` short."""
    x = random_bits(rng, x_shape, dtype)
    value = random_bits(rng, (max(count(x_shape, mask) + surplus, 0),), dtype)
    expected = reference.masked_scatter(x, mask, value)
    inputs = [tensor(array, offset=n) for array, n in zip((x, mask, value), offsets)]
    assert_same_bits(pco.masked_scatter(*inputs, validate=surplus >= 0), expected)
    assert_same_bits(inputs[0], x)
    if expected.shape == x.shape:
        assert pco.masked_scatter_(*inputs, validate=surplus >= 0) is inputs[0]
        assert_same_bits(inputs[0], expected)
    assert_same_bits(inputs[1], mask)
    assert_same_bits(inputs[2], value)


def gradients(x_shape, mask, value_shape, grad, offset=0):
    x = tensor(np.ones(x_shape, grad.dtype), grad=True)
    value = tensor(np.ones(value_shape, grad.dtype), grad=True)
    out = pco.masked_scatter(x, tensor(mask), value, validate=False)
    if offset:  # paddle.grad would hand on an aligned copy.
        out.register_hook(lambda _: tensor(grad, offset=offset))
    return paddle.grad(out, [x, value], tensor(grad))


def check_backward(rng, x_shape, mask, dtype, surplus=0, offset=0):
    """Small integers sum exactly in any order, so the comparison is exact."""
    shape = np.broadcast_shapes(x_shape, mask.shape)
    grad = np.asarray(rng.integers(-8, 9, shape)).astype(dtype)
    value_shape = (max(count(x_shape, mask) + surplus, 0),)
    expected = reference.masked_scatter_grad(x_shape, mask, value_shape, grad)
    for actual, right in zip(gradients(x_shape, mask, value_shape, grad, offset), expected):
        assert_same_bits(actual, right)


@st.composite
def problems(draw):
    sizes = st.sampled_from([1, 1, 2, 3, 4, 5, 8, 16, 31, 32, 33, 64, 100, 1024, 1030] * 4 + [0])
    shape = draw(st.lists(sizes, max_size=5).filter(lambda s: np.prod(s) <= 200_000))

    def broadcastable():
        if draw(st.booleans()):
            return tuple(shape)
        kept = shape[draw(st.integers(0, len(shape))) :]
        return tuple(size if draw(st.booleans()) else 1 for size in kept)

    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    density = draw(st.sampled_from([0.5, 0.5, 0.0, 0.02, 0.98, 1.0]))
    mask = np.asarray(rng.random(broadcastable()) < density)
    return rng, broadcastable(), mask, draw(st.sampled_from([0, 0, 1, 5000, -1, -8, -37, -3000]))


@given(problems(), st.sampled_from(DTYPES), st.tuples(*[st.sampled_from([0, 0, 1, 3, 8])] * 3))
def test_any_shape_broadcast_and_offset(device, problem, dtype, offsets):
    rng, x_shape, mask, surplus = problem
    check_forward(rng, x_shape, mask, dtype, surplus, offsets)


@given(problems(), st.sampled_from(FLOATS))
def test_gradient_for_any_shape_and_broadcast(device, problem, dtype):
    rng, x_shape, mask, surplus = problem
    check_backward(rng, x_shape, mask, dtype, surplus)


SHAPES = [
    ((300, 1024), (300, 1024)),
    ((301, 1021), (301, 1021)),
    ((3, 100, 1024), (3, 100, 1)),
    ((3, 100, 1021), (3, 100, 1)),
    ((3, 100, 1024), (100, 1)),
    ((300, 1024), (1024,)),
    ((100_000, 3), (100_000, 1)),
    ((20_000, 16), (20_000, 1)),
    ((3000, 131), (3000, 1)),
    ((2, 200_000), (2, 1)),
    ((1024,), (700, 1024)),
    ((1021,), (700, 1)),
    ((1024,), (700, 1)),
    ((1000,), (300, 1000)),
    ((1021,), (300, 1021)),
    ((9, 1, 1, 512), (9, 70, 3, 1)),
    ((7, 1), (7, 50_000)),
    ((301, 1), (301, 1021)),
    ((3,), (50_000, 3)),
    ((), (700, 1024)),
    ((5, 1, 64), (5, 999, 1)),
    ((1, 40, 1), (30, 40, 256)),
]


@pytest.mark.parametrize("surplus", [0, 777, -1003, -4096])
@pytest.mark.parametrize(("x_shape", "mask_shape"), SHAPES, ids=str)
def test_many_tiles(device, rng, x_shape, mask_shape, surplus):
    mask = rng.random(mask_shape) < 0.4
    for dtype in SIZED:
        check_forward(rng, x_shape, mask, dtype, surplus)
        check_forward(rng, x_shape, mask, dtype, surplus, offsets=(1, 3, 5))
    for dtype in FLOATS:
        check_backward(rng, x_shape, mask, dtype, surplus, offset=surplus % 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("density", [0, 0.01, 0.5, 0.99, 1])
def test_each_dtype_and_density(device, rng, dtype, density):
    check_forward(rng, (64, 640), rng.random((64, 640)) < density, dtype)


@given(st.permutations(range(3)), st.tuples(*[st.integers(1, 3)] * 3), st.booleans())
def test_strided_views(builtins, order, steps, in_place):
    rng = np.random.default_rng(0)
    x, value = rng.standard_normal((2, 6, 7, 40), np.float32)
    mask = rng.random(x.shape) < 0.5
    index = tuple(slice(None, None, step) for step in steps)
    bases = [tensor(array) for array in (x, mask, value)]
    views = [base[index].transpose(order) for base in bases]
    expected = reference.masked_scatter(*(a[index].transpose(order) for a in (x, mask, value)))
    scatter = pco.masked_scatter_ if in_place else pco.masked_scatter
    assert_same_bits(scatter(*views), expected)
    if in_place:
        x[index].transpose(order)[...] = expected
    assert_same_bits(bases[0], x)


@pytest.mark.parametrize("scatter", [pco.masked_scatter, pco.masked_scatter_])
@pytest.mark.parametrize("value_dtype", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_float_value_is_cast_to_xs_dtype(builtins, rng, scatter, dtype, value_dtype):
    x, grad = rng.standard_normal((2, 4, 8), np.float32).astype(dtype)
    value, mask = (
        (rng.integers(-99, 99, (3, 8)) / 8).astype(value_dtype),
        np.array([[T], [F], [T], [F]]),
    )
    given = tensor(value, grad=True)
    out = scatter(tensor(x), tensor(mask), given)
    assert_same_bits(out, reference.masked_scatter(x, mask, value.astype(np.float32).astype(dtype)))
    grad = np.round(grad.astype(np.float32) * 8).astype(dtype)  # Exact in every dtype.
    out.backward(tensor(grad))
    expected = reference.masked_scatter_grad(x.shape, mask, value.shape, grad)[1]
    assert_same_bits(given.grad, expected.astype(np.float32).astype(value_dtype))


def test_an_empty_value_of_another_float_dtype(builtins):
    x = tensor([4, 5], np.float32)
    assert pco.masked_scatter(x, tensor([F, F]), tensor([], np.float16)).tolist() == [4, 5]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_image_features_under_amp(gpu, level):
    support.require_builtins("gpu")
    text, tower = tensor(np.zeros((3, 8), np.float32)), paddle.nn.Linear(8, 8)
    with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
        features = paddle.matmul(tensor(np.ones((1, 8), np.float32)), tower.weight)
        out = pco.masked_scatter(text, tensor([[F], [T], [F]]), features)
    assert (features.dtype, out.dtype) == (paddle.bfloat16, paddle.float32)
    assert_same_bits(out[1], numpy(features)[0].astype(np.float32))
    out.backward(paddle.ones_like(out))
    assert tower.weight.grad.tolist() == [[1] * 8] * 8


def test_too_short_a_value(device):
    x, mask, value = tensor([0, 0, 0]), tensor([T, T, T]), tensor([1, 2])
    for scatter in (pco.masked_scatter, pco.masked_scatter_):
        message = f"{scatter.__name__}: mask selects 3 elements, but value has only 2"
        with pytest.raises(ValueError, match=message):
            scatter(x, mask, value)
        assert x.tolist() == [0, 0, 0]
    assert pco.masked_scatter(x, mask, value, validate=False).tolist() == [1, 2, 0]


def test_too_short_a_value_for_rows(device):
    x, mask = tensor(np.zeros((3, 64))), tensor([[T], [F], [T]])
    with pytest.raises(ValueError, match="selects 128 elements, but value has only 127"):
        pco.masked_scatter(x, mask, tensor(np.zeros(127)))


def test_empty_value(device):
    x, empty = tensor([4, 5]), tensor([], np.int64)
    with pytest.raises(ValueError, match="selects 1 element, but value has only 0"):
        pco.masked_scatter(x, tensor([T, F]), empty)
    assert pco.masked_scatter(x, tensor([F, F]), empty).tolist() == [4, 5]


def test_gradient_by_hand(device):
    x_grad, value_grad = gradients(
        (4,), np.array([T, T, F, T]), (2, 2), np.float32([10, 20, 30, 40])
    )
    assert x_grad.tolist() == [0, 0, 30, 0]
    assert value_grad.tolist() == [[10, 20], [40, 0]]


@pytest.mark.parametrize("x_shape", [(2, 40), (40,)])
def test_nan_at_a_taken_position_stays_out_of_xs_gradient(device, x_shape):
    mask = np.arange(80).reshape(2, 40) % 3 == 0
    x_grad, _ = gradients(x_shape, mask, (80,), np.where(mask, np.nan, 1).astype(np.float32))
    assert np.isfinite(numpy(x_grad)).all()


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_sums_of_16_bit_floats_are_taken_in_float32(device, dtype):
    x_grad, _ = gradients((1,), np.zeros(4096, bool), (1,), np.ones(4096, dtype))
    assert numpy(x_grad)[0] == 4096


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_sums_of_16_bit_floats_round_to_nearest_even(device, rng, dtype):
    every = np.arange(65536, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        every = every[np.isfinite(every.astype(np.float32))]
        partners = [rng.permutation(every), np.roll(every, 1), np.roll(every, 3000)]
        grad = np.stack([np.tile(every, 3), np.concatenate(partners)])
        expected = (np.float32(0) + grad[0].astype(np.float32) + grad[1].astype(np.float32)).astype(
            dtype
        )
    x_grad, _ = gradients(grad.shape[1:], np.zeros((2, 1), bool), (1,), grad)
    assert_same_bits(x_grad, expected)


@pytest.mark.parametrize("x_shape", [(1024,), (900, 1), ()])
def test_same_bits_for_every_run_and_thread_count(device, rng, x_shape):
    mask, grad = rng.random((900, 1024)) < 0.5, rng.standard_normal((900, 1024), np.float32)
    results = set()
    for n_thread in (1, 2, 3, 7):
        with support.threads(n_thread):
            grads = gradients(x_shape, mask, (500_000,), grad)
        results.add(b"".join(numpy(g).tobytes() for g in grads))
    assert len(results) == 1


@pytest.mark.parametrize("scatter", [pco.masked_scatter, pco.masked_scatter_])
@pytest.mark.parametrize("through", [(0, 1), (0,), (1,)], ids=["both", "x", "value"])
def test_double_gradient(device, rng, scatter, through):
    x, grad, x_seed = rng.standard_normal((3, 5, 40), np.float32)
    value, value_seed = rng.standard_normal((2, 150), np.float32)
    mask = rng.random((5, 40)) < 0.5
    inputs, grad = [tensor(x, grad=True), tensor(value, grad=True)], tensor(grad, grad=True)
    out = scatter(inputs[0].clone(), tensor(mask), inputs[1])
    first = paddle.grad(out, inputs, grad, create_graph=True)
    seeds = [
        seed if i in through else np.zeros_like(seed) for i, seed in enumerate([x_seed, value_seed])
    ]
    (second,) = paddle.grad([first[i] for i in through], grad, [tensor(seeds[i]) for i in through])
    assert_same_bits(second, reference.masked_scatter(seeds[0], mask, seeds[1]))


def test_gradient_penalty_reaches_the_inputs(builtins):
    x, value = tensor([1.0, 2.0, 3.0], grad=True), tensor([4.0, 5.0, 6.0], grad=True)
    out = pco.masked_scatter(x, tensor([T, F, T]), value)
    first = paddle.grad((out * out * out).sum(), [x, value], create_graph=True)
    (first[0] + first[1]).sum().backward()
    assert x.grad.tolist() == [0, 12, 0]
    assert value.grad.tolist() == [24, 30, 0]


@pytest.mark.parametrize("x_needs_grad", [True, False])
def test_in_place_gradient_flows_through_x_itself(device, x_needs_grad):
    leaf, value = tensor([1.0, 2.0, 3.0], grad=x_needs_grad), tensor([4.0, 5.0, 6.0], grad=True)
    x = leaf.clone()
    pco.masked_scatter_(x, tensor([T, F, T]), value)
    x.backward(tensor([10.0, 20.0, 30.0]))
    assert value.grad.tolist() == [10, 30, 0]
    if x_needs_grad:
        assert leaf.grad.tolist() == [0, 20, 0]


def test_in_place_refuses_a_leaf_before_changing_it(device):
    x, mask, value = tensor([1.0, 2.0], grad=True), tensor([T, F]), tensor([9.0])
    with pytest.raises(ValueError, match="leaf"):
        pco.masked_scatter_(x, mask, value)
    assert x.tolist() == [1, 2]
    with paddle.no_grad():
        pco.masked_scatter_(x, mask, value)
    assert x.tolist() == [9, 2]
    assert x.is_leaf
    assert not x.stop_gradient


def test_in_place_on_a_tensor_that_backward_needs_is_reported(builtins):
    x = tensor([1.0, 2.0], grad=True).clone()
    square = x * x
    pco.masked_scatter_(x, tensor([T, F]), tensor([9.0]))
    with pytest.raises(RuntimeError, match="inplace"):
        square.backward()


@pytest.mark.parametrize("mask_shape", [(200, 512), (200, 1)])
def test_in_place_with_x_as_its_own_value(device, rng, mask_shape):
    x, mask = rng.standard_normal((200, 512), np.float32), rng.random(mask_shape) < 0.5
    both = tensor(x)
    pco.masked_scatter_(both, tensor(mask), both)
    assert_same_bits(both, reference.masked_scatter(x, mask, x))


def test_in_place_with_x_as_its_own_mask(device, rng):
    x, value = rng.random((2, 50_000)) < 0.5
    both = tensor(x)
    pco.masked_scatter_(both, both, tensor(value))
    assert_same_bits(both, reference.masked_scatter(x, x, value))


def test_in_place_on_a_view_changes_only_that_part(device):
    base = tensor(np.arange(100, dtype=np.int16))
    pco.masked_scatter_(base[3:70], tensor(True), tensor(np.zeros(67, np.int16)))
    assert base.tolist() == [0, 1, 2] + [0] * 67 + list(range(70, 100))


def test_backward_keeps_neither_x_nor_value(device):
    def resident():
        gc.collect()
        if device == "gpu":
            return paddle.device.cuda.memory_allocated()
        return paddle.base.core.host_memory_stat_current_value("Allocated", 0)

    support.require_memory_pool()
    size = 64 << 20
    seed = tensor([[1.0]], np.float32, grad=True)
    rows = tensor(np.zeros((size // 4096, 1), bool))
    columns = tensor(np.zeros(1024, bool))
    x, value = (
        pco.masked_scatter(pco.masked_scatter(seed, columns, seed), rows, seed) for _ in range(2)
    )
    out = pco.masked_scatter(x, rows, value)
    before = resident()
    del x, value
    assert before - resident() > 1.9 * size
    assert not out.stop_gradient


@pytest.mark.parametrize("mask_shape", [(2048, 4096), (2048, 1), (4096,)])
def test_scratch_is_at_most_a_quarter_byte_an_element(gpu, rng, mask_shape):
    x, mask = tensor(np.ones((2048, 4096), np.float16)), tensor(rng.random(mask_shape) < 0.5)
    value = x.clone()
    peak = support.peak_gpu_bytes(lambda: pco.masked_scatter_(x, mask, value))
    assert 0 < peak <= 0.25 * 2048 * 4096


def test_captured_graph_follows_a_changed_mask(gpu):
    x, mask, value = tensor([0, 0, 0]), tensor([F, F, F]), tensor([7, 8])
    with support.captured(lambda: pco.masked_scatter(x, mask, value, validate=False)) as replay:
        for selected, expected in [([T, F, T], [7, 0, 8]), ([F, T, F], [0, 7, 0])]:
            mask.copy_(tensor(selected), True)
            assert replay().tolist() == expected


@pytest.mark.skipif(paddle.is_compiled_with_rocm(), reason="ROCm has rocPRIM's scan")
@pytest.mark.parametrize("mask_shape", [(64, 64), (64, 1)])
@pytest.mark.parametrize("backward", [False, True])
def test_the_scan_is_cubs(gpu, tmp_path, mask_shape, backward):
    x, mask = tensor(np.ones((64, 64), np.float32), grad=True), tensor(np.ones(mask_shape, bool))
    value = x.detach()
    out = pco.masked_scatter(x, mask, value)

    def run():
        if backward:
            return paddle.grad(out, x, value)[0]
        return pco.masked_scatter(value, mask, value)

    with support.captured(run) as replay:
        replay.graph.print_to_dot_files(str(tmp_path), flags=1)
    assert "DeviceScanKernel" in "".join(path.read_text() for path in tmp_path.glob("*.dot"))


def test_validating_during_a_capture_is_refused(gpu):
    x, mask, value = tensor([0, 0, 0]), tensor([F, F, F]), tensor([7, 8])

    def capture():
        with pytest.raises(ValueError, match="pass validate=False"):
            pco.masked_scatter(x, mask, value)
        return pco.masked_scatter(x, mask, value, validate=False)

    with support.captured(capture) as replay:
        assert replay().tolist() == [0, 0, 0]


@pytest.mark.large
@pytest.mark.parametrize("by_rows", [False, True])
def test_past_two_to_the_31(device, by_rows):
    n_row, width = 2**21 + 8, 1024
    mask = np.ones((n_row, 1 if by_rows else width), bool)
    mask[1] = mask[-2] = False
    value = np.resize(np.arange(251, dtype=np.uint8), (n_row - 2, width))
    out = pco.masked_scatter(tensor(np.full(width, 255, np.uint8)), tensor(mask), tensor(value))
    out = numpy(out)
    assert (out[[1, -2]] == 255).all()
    assert np.array_equal(out[2:-2], value[1:-1])
    assert np.array_equal(out[[0, -1]], value[[0, -1]])

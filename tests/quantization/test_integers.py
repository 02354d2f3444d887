"""int4, int8, uint4 and uint8, in every op and layer that takes a format."""

import copy
import dataclasses

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_custom_ops as pco
import support
from paddle_custom_ops.quantization import QuantizedLinear
from support import assert_same_bits, bfloat16, experts, integers, numpy, programs, tensor

DTYPES = [np.float32, np.float16, bfloat16]
each_format = pytest.mark.parametrize("format", integers.FORMATS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_dtype_of_scales = pytest.mark.parametrize("scale_dtype", DTYPES)
either_order = pytest.mark.parametrize("reorders", [False, True], ids=["in order", "reordered"])


@each_format
@each_dtype
@pytest.mark.parametrize(
    ("width", "group_size"), [(256, 128), (70, 32), (23, 7), (601, 601), (40000, 33000)]
)
def test_the_bytes_and_values_of_the_definition(device, rng, format, dtype, width, group_size):
    x = (rng.standard_normal((2, 5, width)) * 10.0 ** rng.integers(-7, 4, (2, 5, 1))).astype(dtype)
    codes, scales, zeros = integers.quantize(x, format, group_size)
    q = pco.quantize(tensor(x), format, group_size)
    assert_same_bits(q.codes, integers.pack(codes, int(format[-1]), group_size))
    assert_same_bits(q.scales, scales.reshape(-1, 1))
    assert_same_bits(pco.get_scales(q), scales.astype(np.float32).reshape(-1, 1))
    if format[0] == "u":
        assert_same_bits(q.zeros, zeros.astype(np.uint8).reshape(-1, 1))
    assert q.nbytes == numpy(q.codes).size + scales.nbytes + zeros.size * (format[0] == "u")
    expected = integers.values(codes, scales, zeros, group_size)
    assert_same_bits(pco.dequantize(q), expected.astype(dtype))
    assert_same_bits(pco.selective_dequantize(q, tensor([1, 1]), "float32"), expected[[1, 1]])


@each_format
@each_dtype
def test_groups_that_are_constant_positive_zero_or_extreme(device, format, dtype):
    limits = ml_dtypes.finfo(dtype)
    rows = [[3] * 4, [-3] * 4, [1, 2, 5, 9], [0] * 4, [limits.max, limits.min, 0, 1]]
    x = np.array([*rows, [limits.smallest_subnormal, 0, 0, 0]], dtype)
    q = pco.quantize(tensor(x), format)
    error = np.abs(numpy(pco.dequantize(q, "float32")) - x.astype(float))
    assert (error <= numpy(pco.get_scales(q)).astype(float) * 0.5001).all()
    assert not error[3].any()


@each_format
def test_a_group_that_is_not_finite(device, format):
    x = tensor(np.float32([1, 2, np.nan, 1, -np.inf, 0]))
    with pytest.raises(ValueError, match="starts at element 2"):
        pco.quantize(x, format, 2)
    found = numpy(pco.dequantize(pco.quantize(x, format, 2, validate=False)))
    assert np.isnan(found).tolist() == [False] * 2 + [True] * 4


@each_format
@pytest.mark.parametrize("group_size", [7, 128])
def test_stochastic_rounding_gives_the_cpus_codes(gpu, rng, format, group_size):
    x = tensor(rng.standard_normal((9, 300)), bfloat16)
    options = {"stochastic_rounding": True, "seed": 5}
    codes = [pco.quantize(own, format, group_size, **options).codes for own in (x, x.cpu())]
    assert_same_bits(codes[0], numpy(codes[1]))


def test_stochastic_rounding_has_no_bias(device):
    x = np.tile(np.float32([0, 15, 3.25, 9.9]), (20000, 1))
    q = pco.quantize(tensor(x), "uint4", stochastic_rounding=True, seed=1)
    found = numpy(pco.dequantize(q)).astype(float)
    assert np.abs(found - x).max() < 1
    np.testing.assert_allclose(found.mean(0), x[0], atol=0.015)


@pytest.mark.parametrize("options", [{"group_size": (2, 2)}, {"layout": "packed"}], ids=str)
def test_blocks_and_the_packed_layout_are_refused(options):
    with pytest.raises(ValueError, match=r"quantize: .* for uint4"):
        pco.quantize(paddle.ones([4, 4]), "uint4", **options)


@each_format
def test_in_a_static_program(rng, format):
    x = rng.standard_normal((3, 64)).astype(np.float32)
    with programs.static_program():
        q = pco.quantize(paddle.static.data("x", [-1, 64]), format, 32)
        (found,) = paddle.static.Executor().run(feed={"x": x}, fetch_list=[pco.dequantize(q)])
    assert_same_bits(found, integers.values(*integers.quantize(x, format, 32), 32))


@each_format
def test_reordered_columns_are_put_back(device, rng, format):
    weight, q = integers.exact(rng, (3, 5, 40), format, 16, reorders=True)
    assert np.array_equal(numpy(pco.dequantize(q)), weight)
    found = pco.selective_dequantize(q, tensor([2, 7]), validate=False)
    assert np.array_equal(numpy(found), [weight[2], 0 * weight[2]])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("zeros", None),
        ("zeros", np.zeros((3, 1), np.uint8)),
        ("zeros", np.zeros((4, 1), np.int8)),
        ("scales", np.ones((4, 1))),
        ("order", np.zeros((1, 32), np.int32)),
        ("order", np.arange(32, dtype=np.int32)),
        ("order", np.arange(32)[None]),
        ("outer_scales", np.ones((1, 2), np.float32)),
    ],
)
def test_an_inconsistent_state_is_refused(rng, name, value):
    state = integers.exact(rng, (2, 32), "uint4", 16)[1].state_dict()
    with pytest.raises(ValueError, match=f"from_state_dict: .*{name}"):
        pco.QuantizedTensor.from_state_dict(state | {name: value})


def test_an_order_out_of_range_reaches_no_memory(device, rng):
    q = integers.exact(rng, (2, 32), "uint4", 16)[1]
    q = dataclasses.replace(q, order=tensor(np.int32([[-1, 2**31 - 1] * 16])))
    assert not numpy(pco.dequantize(q)).any()
    assert not numpy(pco.quantized_matmul(tensor(np.ones((1, 32), "f4")), q)).any()


def check_products(rng, weight, q, dtype, rows):
    x = rng.integers(-2, 3, (max(rows), weight.shape[1])).astype(dtype)
    by_blas = paddle.device.get_device() != "cpu" and not support.has_tensor_cores()
    for n_row in rows:
        found = numpy(pco.quantized_matmul(tensor(x[:n_row]), q))
        experts.assert_product(found, x[:n_row].astype(float) @ weight.T, by_blas, f"{n_row} rows")


@each_format
@each_dtype
@either_order
@pytest.mark.parametrize("group_size", [7, 32, 128, 384])
def test_products(products, rng, format, dtype, reorders, group_size):
    weight, q = integers.exact(rng, (70, 384), format, group_size, dtype, reorders)
    check_products(rng, weight, q, dtype, [1, 5, 12, 20, 50, 100, 200])


@each_format
@pytest.mark.parametrize("group_size", [64, 96, 128, 1056])
@pytest.mark.parametrize("dtype", DTYPES[1:])
@each_dtype_of_scales
def test_each_kernel_of_the_gpu(gpu, rng, format, group_size, dtype, scale_dtype):
    weight, q = integers.exact(rng, (330, 1056), format, group_size, scale_dtype)
    check_products(rng, weight, q, dtype, [1, 9, 33, 100, 256])


@each_dtype
def test_a_zero_point_beyond_the_codes(products, rng, dtype):
    """GPTQ's first convention has 16."""
    zeros = np.uint8([0, 15, 16, 17, 100, 255])
    weight, q = integers.exact(rng, (6, 64), "uint4", 64)
    weight += (numpy(q.zeros) - zeros[:, None].astype(float)) * numpy(q.scales)
    check_products(
        rng, weight, dataclasses.replace(q, zeros=tensor(zeros[:, None])), dtype, [1, 40]
    )


@each_format
@pytest.mark.parametrize("n_token", [1, 30, 300])
@pytest.mark.parametrize("form", ["stacked", "pairs"])
def test_fused_experts_in_16_bits(products, rng, format, n_token, form):
    halves = [[integers.exact(rng, (64, 256), format, 128) for _ in range(2)] for _ in range(4)]
    down, q_down = integers.exact(rng, (4, 256, 64), format, 32)
    q = [[half[1] for half in pair] for pair in halves]
    x = (rng.standard_normal((n_token, 256)) / 8).astype(bfloat16)
    routing = pco.moe.route(tensor(rng.standard_normal((n_token, 4), np.float32)), k=2)
    if form == "stacked":
        found = pco.moe.GatedExperts.from_quantized(q, q_down)(tensor(x), routing)
    else:
        found = pco.moe.fused_experts(tensor(x), routing, q, q_down)
    expected = 0
    for expert, pair in enumerate(halves):
        gate, up = (x.astype(float) @ half[0].T for half in pair)
        weight = (numpy(routing.weights) * (numpy(routing.experts) == expert)).sum(1, keepdims=True)
        expected += weight * (gate / (1 + np.exp(-gate)) * up) @ down[expert].T
    assert experts.error(numpy(found), expected) < 2**-6


@each_format
@pytest.mark.parametrize("instructions", ["newest", "avx2", "portable"])
@pytest.mark.parametrize(
    ("depth", "group_size"),
    [(448, 16), (448, 32), (448, 64), (448, 96), (448, 128), (448, 192), (80, 80), (32784, 16)],
)
def test_each_kernel_of_the_cpu(rng, monkeypatch, format, instructions, depth, group_size):
    monkeypatch.setenv("PCO_PRODUCTS", instructions)
    for dtype in DTYPES:
        weight, q = integers.exact(rng, (19, depth), format, group_size, dtype)
        check_products(rng, weight, q, np.float32, [1, 2, 3, 4, 8, 13])


@each_format
@either_order
@pytest.mark.parametrize("as_list", [False, True])
def test_grouped_products_and_their_gradients(products, rng, format, reorders, as_list):
    counts = [3, 0, 17]
    if as_list:  # Their scales differ in dtype.
        weight, q = zip(*(integers.exact(rng, (24, 128), format, 32, d, reorders) for d in DTYPES))
    else:
        weight, q = integers.exact(rng, (3, 24, 128), format, 32, bfloat16, reorders)
    x, grad = (rng.integers(-2, 3, (20, n)).astype(np.float32) for n in (128, 24))
    given = tensor(x, grad=True)
    out = pco.moe.grouped_matmul(given, list(q) if as_list else q, tensor(counts))
    expected = experts.grouped_matmul(x, np.swapaxes(weight, 1, 2), counts, grad)
    for found, right in zip([out, *paddle.grad(out, given, tensor(grad))], expected):
        assert np.array_equal(numpy(found), right)


def test_gate_and_up_with_different_orders(device, rng):
    """The first gate has none, and the second up has wider scales."""
    options = [(np.float16, False), (np.float16, True), (np.float16, True), (np.float32, True)]
    options += [(np.float16, True)] * 2
    w, q = zip(*(integers.exact(rng, (32, 32), "uint4", 16, *each) for each in options))
    layer = pco.moe.GatedExperts.from_quantized([q[0:2], q[2:4]], list(q[4:]))
    x, expected = rng.standard_normal((3, 32), np.float32), 0
    for expert in range(2):
        gate, up = x @ w[2 * expert].T, x @ w[2 * expert + 1].T
        expected += (gate / (1 + np.exp(-gate)) * up) @ w[4 + expert].T / 2
    found = layer(tensor(x), pco.moe.route(tensor(np.ones((3, 2), "f4")), k=2))
    np.testing.assert_allclose(numpy(found), expected, rtol=1e-4, atol=1e-3)


@each_dtype
def test_saving_keeps_the_scales_zero_points_and_order(device, rng, tmp_path, dtype):
    weight, q = integers.exact(rng, (5, 32), "uint4", 16, dtype, reorders=True)
    paddle.save(q.state_dict(), str(tmp_path / "tensor"))
    pco.quantization.save(nn.Sequential(QuantizedLinear.from_quantized(q)), tmp_path)
    model = nn.Sequential(nn.Linear(32, 5, bias_attr=False))
    pco.quantization.quantize_model(model, "uint4", 16)
    pco.quantization.load(model, tmp_path)
    state = paddle.load(str(tmp_path / "tensor"))
    assert state["version"] == 3
    for found in (pco.QuantizedTensor.from_state_dict(state), model[0].quantized_weight()):
        assert found.scales.dtype == q.scales.dtype
        assert np.array_equal(numpy(pco.dequantize(found)), weight)


@either_order
def test_a_state_does_not_load_into_a_layer_of_the_other_kind(rng, reorders):
    saved, layer = (
        QuantizedLinear.from_quantized(integers.exact(rng, (5, 32), "int4", 16, reorders=r)[1])
        for r in (reorders, not reorders)
    )
    with pytest.raises(ValueError, match=r"set_state_dict: .*_reordered"):
        layer.set_state_dict(saved.state_dict())


@each_format
def test_a_whole_model_also_under_to_static(rng, format):
    model = nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 5, bias_attr=False))
    table, weight = (
        integers.values(*integers.quantize(w, format, 32), 32)
        for w in (model[0].weight.numpy(), model[1].weight.numpy().T.copy())
    )
    pco.quantization.quantize_model(model, format, 32)
    for call in (model, paddle.jit.to_static(copy.deepcopy(model), full_graph=True)):
        np.testing.assert_allclose(call(tensor([8, 0])), table[[8, 0]] @ weight.T, atol=1e-5)

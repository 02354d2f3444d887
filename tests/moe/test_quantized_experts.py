"""grouped_matmul and fused_experts with quantized matrices."""

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import support
from paddle_custom_ops import moe
from paddle_custom_ops.formats.schemes import SCHEMES
from support import assert_same_bits, bfloat16, experts, numpy, tensor
from support.schemes import exact_weight
from test_experts import LAYOUTS, make, nested

FORMATS = [name for name, scheme in SCHEMES.items() if not scheme.is_integer]
TUNED = ["fp8_e4m3", "fp4_e2m1", "mxfp4", "nvfp4"]
# On a GPU, each of these has a kernel or a tile of its own.
COUNTS = [[1, 0, 0, 1], [9, 0, 2, 1], [17, 0, 16, 3], [33, 0, 40, 1], [129, 0, 127, 3], [0, 1700]]


def check_grouped(rng, counts, depth, width, format, dtype, as_list=False):
    group_size = SCHEMES[format].group_size or 64
    weight = exact_weight(rng, (len(counts), width, depth), format, group_size)
    weight[0] /= 2  # So it has another outer scale.
    x, grad = (rng.integers(-2, 3, (sum(counts) + 1, n)).astype(dtype) for n in (depth, width))
    x[-1] = grad[-1] = np.nan
    q = nested(
        lambda w: pco.quantize(tensor(w), format, group_size), [*weight] if as_list else weight
    )
    given = tensor(x, grad=True)
    out = moe.grouped_matmul(given, q, tensor(counts))
    expected = experts.grouped_matmul(x, weight.swapaxes(1, 2), counts, grad)
    by_blas = out.place.is_gpu_place() and not support.has_tensor_cores()
    for result, right in zip(map(numpy, [out, *paddle.grad(out, given, tensor(grad))]), expected):
        assert (result.shape, result.dtype) == (right.shape, dtype)
        experts.assert_product(result, right, by_blas, str(counts))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("format", FORMATS)
def test_grouped_matmul_in_each_format(products, rng, format, dtype):
    for counts in COUNTS:
        check_grouped(rng, counts, 160, 150, format, dtype)


@pytest.mark.parametrize("format", TUNED)
def test_grouped_matmul_with_a_list(products, rng, format):
    for counts in [*COUNTS, [3]]:
        check_grouped(rng, counts, 1056, 24, format, bfloat16, as_list=True)


@pytest.mark.parametrize("format", TUNED)
@pytest.mark.parametrize(("depth", "width"), [(1, 1), (67, 131), (48, 3), (0, 8), (32, 0)])
def test_grouped_matmul_of_any_size(products, rng, format, depth, width):
    for counts in ([3, 0, 1], [3, 0, 140], [0, 0]):
        check_grouped(rng, counts, depth, width, format, bfloat16)


def test_wrong_counts_are_refused(products):
    q = pco.quantize(tensor(np.ones((2, 8, 32), np.float32)))
    x, counts = tensor(np.ones((4, 32)), bfloat16), tensor([3, 9])
    with pytest.raises(ValueError, match="at most the 4 rows of x"):
        moe.grouped_matmul(x, q, counts)
    assert (numpy(moe.grouped_matmul(x, q, counts, validate=False)) == 32).all()


def check_block(ids, arrays, grad, formats, layout="stacked", capacity=None, activation="swiglu"):
    """Against a loop over the dequantized matrices. A format of None leaves floats."""
    given, arrays = {}, dict(arrays)
    for name, array in arrays.items():
        of_down = "list" if layout in ("list", "pairs") else "stacked"
        split, join = LAYOUTS[{"g": layout, "d": of_down}.get(name[0], "stacked")]
        format = dict(zip(["gate_up", "down"], formats)).get(name)
        if format is None:
            given[name] = nested(lambda a: tensor(a, grad=True), split(array))
            continue
        given[name] = nested(
            lambda a, format=format: pco.quantize(tensor(a.swapaxes(-1, -2)), format), split(array)
        )
        arrays[name] = join(
            nested(lambda q: numpy(pco.dequantize(q, "float32")).swapaxes(-1, -2), given[name])
        )
    inputs = dict(given)
    routing = moe.assign(tensor(ids), inputs.pop("weights"), len(arrays["down"]), capacity)
    out = moe.fused_experts(
        routing=routing, interleaved=layout == "interleaved", activation=activation, **inputs
    )
    names = [
        "x",
        "weights",
        *(["down_bias", "down"][: 1 + (formats[1] is None)] * (layout == "stacked")),
    ]
    results = dict(zip(names, paddle.grad(out, [given[name] for name in names], tensor(grad))))
    exact = experts.fused_experts(numpy(routing.experts), arrays, grad, activation)
    allowed = {"float32": 2e-6, "float16": 2**-9, "bfloat16": 2**-6}[grad.dtype.name]
    for name, result in {"out": out, **results}.items():
        assert experts.error(numpy(result), exact[name]) < allowed, name


@pytest.mark.parametrize("n_token", [3, 20, 60, 300, 2500])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4"])
def test_each_layout(products, rng, format, layout, n_token):
    check_block(*make(rng, n_token, 96, 160, bfloat16, bias=True), [format] * 2, layout)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("n_token", [3, 60])
@pytest.mark.parametrize(
    "formats", [("mxfp4", "fp6_e2m3"), ("fp12_e4m7", "mxfp8"), ("fp4_e2m1", None), (None, "mxfp4")]
)
def test_each_matrix_has_its_own_format(products, rng, formats, n_token, dtype):
    check_block(*make(rng, n_token, 64, 32, dtype, bias=True), formats)


@pytest.mark.parametrize("quantized", ["gate_up", "down"])
@pytest.mark.parametrize("capacity", [None, 3], ids=["unwritten plans", "written plans"])
def test_float_product_waits_for_its_own_plan(gpu, rng, quantized, capacity):
    """In a graph the kernels overlap most. The two products need tiles of different heights."""
    support.require_tensor_cores()
    _, arrays, _ = make(rng, 3, 64, 32, bfloat16)
    weights = {name: tensor(arrays[name]) for name in ("gate_up", "down")}
    weights[quantized] = pco.quantize(tensor(arrays[quantized].swapaxes(1, 2)), "mxfp4")
    x, logits = tensor(arrays["x"]), tensor(np.zeros((3, 5), np.float32))

    def block():
        return moe.fused_experts(x, moe.route(logits, 2, capacity), **weights)

    block()
    with support.captured(block) as replay:
        for _ in range(200):
            logits.copy_(tensor(rng.standard_normal((3, 5), np.float32)), True)
            assert_same_bits(replay(), numpy(block()))


@pytest.mark.parametrize("n_token", [9, 100])
@pytest.mark.parametrize("activation", ["geglu", "geglu_tanh"])
@pytest.mark.parametrize(
    ("hidden", "width", "capacity"), [(67, 21, None), (64, 20, 3), (64, 32, 40)]
)
def test_other_sizes_and_a_capacity(products, rng, hidden, width, capacity, activation, n_token):
    block = make(rng, n_token, hidden, width, bfloat16, bias=True)
    check_block(*block, ["mxfp4"] * 2, capacity=capacity, activation=activation)


def test_matrices_of_several_kinds_are_refused():
    square, counts = paddle.ones([32, 32]), tensor([16, 16])
    fp8, fp4 = pco.quantize(square), pco.quantize(square, "mxfp4")
    with pytest.raises(
        ValueError, match=r"weight must hold matrices of one kind.* fp8_e4m3.* mxfp4"
    ):
        moe.grouped_matmul(square, [fp8, fp4], counts)
    for mixed in ([fp8, square], [square, fp8]):
        with pytest.raises(TypeError, match="grouped_matmul: weight must be"):
            moe.grouped_matmul(square, mixed, counts)
    with pytest.raises(ValueError, match=r"each of 2 experts .* list of 3"):
        moe.grouped_matmul(square, [fp8] * 3, counts)
    with pytest.raises(TypeError, match=r"x must be .*float64"):
        moe.grouped_matmul(square.astype("float64"), [fp8] * 2, counts)
    routing = moe.route(paddle.ones([32, 2]), 1)
    for up in (fp4, square):
        with pytest.raises(ValueError, match="gate_up must hold matrices of one kind"):
            moe.fused_experts(square, routing, [(fp8, up)] * 2, [fp8] * 2)
    with pytest.raises(ValueError, match=r"down must .*\[out, width\]"):
        moe.fused_experts(square, routing, [fp8] * 2, [fp8] * 2)


@pytest.mark.parametrize("n_token", [4, 100, 2500])
def test_captured_graph_follows_a_changed_routing(gpu, rng, n_token):
    support.require_tensor_cores()
    _, arrays, _ = make(rng, n_token, 256, 128, bfloat16)
    weights = [pco.quantize(tensor(arrays[n].swapaxes(1, 2)), "nvfp4") for n in ("gate_up", "down")]
    x, logits = tensor(arrays["x"]), tensor(np.zeros((n_token, 5), np.float32))

    def block():
        return moe.fused_experts(x, moe.route(logits, 2), *weights)

    block()
    with support.captured(block) as replay:
        for _ in range(3):
            logits.copy_(tensor(rng.standard_normal((n_token, 5), np.float32)), True)
            assert_same_bits(replay(), numpy(block()))

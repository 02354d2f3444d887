"""activations="fp8", against NumPy on inputs that ml_dtypes has rounded."""

import copy

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_custom_ops as pco
import support
from paddle_custom_ops import moe
from paddle_custom_ops._paddle import memory, ops
from paddle_custom_ops.quantization import QuantizedLinear, add_lora, load, merge_lora, save
from support import assert_same_bits, bfloat16, experts, numpy, tensor
from support.schemes import exact_weight

BLOCKS = (128, 128)
# The rounding itself costs 2.6%, so a product that left it out would be far beyond these.
ALLOWED = {np.float32: 1e-6, np.float16: 2**-10, bfloat16: 2**-7.5}
COUNTS = [[1, 0, 0, 2], [70, 0, 1, 64], [129, 0, 700, 3]]  # Hopper has FP8 tiles for the last two.


def rounded(x):
    """In float64."""
    width = x.shape[-1]
    padded = np.pad(x.astype(np.float32).reshape(-1, width), [(0, 0), (0, -width % 128)])
    groups = padded.reshape(len(padded), -1, 128)
    amax = abs(groups).max(2, keepdims=True)
    codes = (groups * (448 / np.where(amax > 0, amax, 1))).astype(ml_dtypes.float8_e4m3fn)
    values = codes.astype(np.float32) * (amax / 448)
    return values.reshape(padded.shape)[:, :width].reshape(x.shape).astype(np.float64)


def uneven(rng, shape, dtype):
    """Its groups need scales of their own."""
    sizes = rng.uniform(0.2, 2, (*shape[:-1], -(-shape[-1] // 128))).repeat(128, -1)
    return (rng.standard_normal(shape) * sizes[..., : shape[-1]]).astype(dtype)


def weight_of(rng, shape, group_size=BLOCKS):
    """Its values, and the quantized tensor."""
    weight = (
        uneven(rng, shape, np.float32) * rng.uniform(0.5, 2, (*shape[:-1], 1)) / shape[-1] ** 0.5
    )
    q = pco.quantize(tensor(weight, np.float32), "fp8_e4m3", group_size)
    return numpy(pco.dequantize(q)).astype(np.float64), q


def matmul(x, q, bias=None):
    return pco.quantized_matmul(x, q, bias, activations="fp8")


@pytest.mark.parametrize("dtype", list(ALLOWED))
@pytest.mark.parametrize("width", [1, 37, 128, 200, 400])
@pytest.mark.parametrize("offset", [0, 1])
def test_an_identity_gives_the_rounded_input(device, rng, width, offset, dtype):
    codes = tensor(np.eye(width, dtype=np.uint8) * 0x38)
    q = pco.QuantizedTensor(
        codes, paddle.ones([width, 1]), [width] * 2, "float32", "fp8_e4m3", width, "planar"
    )
    x = uneven(rng, (2, 3, width), dtype)
    x[0, 0] = 0
    found = numpy(matmul(tensor(x, offset=offset), q))
    np.testing.assert_array_equal(found, rounded(x).astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", list(ALLOWED))
@pytest.mark.parametrize("group_size", [BLOCKS, None, 128, (256, 256), (64, 128), 32], ids=str)
def test_a_linear_layer(products, rng, group_size, dtype):
    weight, q = weight_of(rng, (3080, 416), group_size)
    x, bias = uneven(rng, (530, 416), dtype), rng.standard_normal(3080).astype(dtype)
    expected = rounded(x) @ weight.T + bias
    for n_row in 1, 40, 530:
        found = numpy(matmul(tensor(x[:n_row]), q, tensor(bias)))
        assert experts.error(found, expected[:n_row]) < ALLOWED[dtype], n_row


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("group_size", [BLOCKS, (1, 400), (1, 128)], ids=str)
def test_sums_that_the_tensor_cores_hold_are_exact(device, rng, group_size, as_list):
    """All scales are powers of two. The inputs are a little off the codes."""
    weight = exact_weight(rng, (4, 328, 400), "fp8_e4m3", group_size)
    parts = [pco.quantize(tensor(own), "fp8_e4m3", group_size) for own in weight]
    q = parts if as_list else pco.quantize(tensor(weight), "fp8_e4m3", group_size)
    for counts in COUNTS:
        exact = rng.integers(-3, 4, (sum(counts), 400))
        exact[:, ::128] = 7
        x = exact * np.where(exact == 7, 1, 1 + 2**-6)
        sizes = 2 ** rng.integers(0, 3, (len(x), 4)).repeat(128, 1)[:, :400]
        found = moe.grouped_matmul(
            tensor(x * sizes, bfloat16), q, tensor(counts), activations="fp8"
        )
        grad = np.zeros(found.shape)
        expected = experts.grouped_matmul(exact * sizes, weight.swapaxes(1, 2), counts, grad)[0]
        np.testing.assert_array_equal(numpy(found), expected.astype(bfloat16))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("n_row", [3, 300])
def test_a_value_that_is_not_finite_spoils_only_its_token(device, rng, n_row, value):
    layer = moe.GatedExperts.from_quantized(
        weight_of(rng, (2, 256, 256))[1], weight_of(rng, (2, 256, 128))[1], activations="fp8"
    )
    x, routing = uneven(rng, (n_row, 256), bfloat16), moe.route(paddle.ones([n_row, 2]), 2)
    clean = numpy(layer(tensor(x), routing))
    x[1, 200] = value
    found = numpy(layer(tensor(x), routing))
    assert np.isnan(found[1].astype(float)).all()
    assert_same_bits(np.delete(found, 1, 0), np.delete(clean, 1, 0))


@pytest.mark.parametrize(("n_row", "n", "k"), [(0, 8, 32), (3, 0, 32), (3, 8, 0)])
def test_empty_operands(device, n_row, n, k):
    q = pco.quantize(tensor(np.ones((n, k), np.float32)))
    found = matmul(tensor(np.ones((n_row, k), np.float32)), q)
    np.testing.assert_array_equal(numpy(found), np.zeros((n_row, n)))


def block_reference(
    x, ids, weights, gate_up, down, dtype, activation="swiglu", biases=(0, 0), terms=None
):
    """`terms` are the adapters' matrices, which meet the inputs before their rounding."""
    out = np.zeros(x.shape)
    for e in range(len(down)):
        tokens, j = np.nonzero(ids == e)

        def product(i, rows, matrices, e=e):
            result = rounded(rows) @ matrices[e].T + (biases[i][e] if np.ndim(biases[i]) else 0)
            return result + (rows.astype(float) @ terms[i][e] if terms else 0)

        if len(tokens):
            activated = experts.ACTIVATIONS[activation](
                *np.split(product(0, x[tokens], gate_up), 2, 1)
            )
            np.add.at(
                out, tokens, weights[tokens, j, None] * product(1, activated.astype(dtype), down)
            )
    return out


def block_inputs(rng, n_token, hidden, dtype):
    ids = rng.choice([-1, 0, 2, 3], (n_token, 2))
    return uneven(rng, (n_token, hidden), dtype), ids, rng.random(ids.shape, np.float32)


def small_integers(rng, shape, share):
    """Each 128 start with a 7, which makes their scale a power of two."""
    array = rng.choice([0, 1, -1], shape, p=[1 - share, share / 2, share / 2]).astype(np.float32)
    array[..., ::128] = 7
    return array


@pytest.mark.parametrize("n_token", [3, 500])
@pytest.mark.parametrize("capacity", [None, 600])
@pytest.mark.parametrize("layout", ["stacked", "interleaved", "pairs"])
@pytest.mark.parametrize(
    ("width", "group_size"), [(256, BLOCKS), (144, BLOCKS), (144, None)], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "activation"), [(np.float32, "swiglu"), (np.float16, "geglu"), (bfloat16, "swiglu")]
)
def test_fused_experts(
    device, rng, dtype, activation, width, group_size, layout, capacity, n_token
):
    """The first product is exact, and its gates are open. Or a last bit could decide a code."""
    _, ids, weights = block_inputs(rng, n_token, 272, dtype)
    x = small_integers(rng, (n_token, 272), 0.8)
    x = np.where(x == 7, x, x * (1 + 2**-6)).astype(dtype)
    gate_up = small_integers(rng, (4, 2 * width, 272), 0.3) / 2
    gate_up[..., 128] *= rng.choice([1, -1], (4, 2 * width))
    down, down_q = weight_of(rng, (4, 272, width), group_size)
    down, down_q.scales = down / 256, tensor(numpy(down_q.scales) / 256)
    biases = [rng.integers(-4, 5, (4, n)).astype(dtype) for n in (2 * width, 272)]
    biases[0][:, slice(0, None, 2) if layout == "interleaved" else slice(width)] += dtype(24)

    def quantized(matrix):
        return pco.quantize(tensor(matrix), "fp8_e4m3", group_size)

    q, bias = quantized(gate_up), tensor(biases[0])
    if layout == "pairs":
        q = [tuple(map(quantized, np.split(own, 2))) for own in gate_up]
        bias = [tuple(map(tensor, np.split(own, 2))) for own in biases[0]]
    if layout == "interleaved":
        gate_up, biases[0] = (np.hstack([a[:, ::2], a[:, 1::2]]) for a in (gate_up, biases[0]))
    found = moe.fused_experts(
        tensor(x),
        moe.assign(tensor(ids), tensor(weights), 4, capacity),
        q,
        down_q,
        activation=activation,
        gate_up_bias=bias,
        down_bias=tensor(biases[1]),
        interleaved=layout == "interleaved",
        activations="fp8",
    )
    expected = block_reference(x, ids, weights, gate_up, down, dtype, activation, biases)
    assert experts.error(numpy(found), expected) < ALLOWED[dtype]


def experts_model(rng, width=144):
    (gate_up, first), (down, second) = (
        weight_of(rng, (4, 2 * width, 272)),
        weight_of(rng, (4, 272, width)),
    )
    return (
        nn.Sequential(moe.GatedExperts.from_quantized(first, second, activations="fp8")),
        gate_up,
        down,
    )


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_rounding_within_the_first_product_gives_the_bits_of_a_pass_of_its_own(gpu, rng, dtype):
    """An adapter on `down` needs the activation itself, and changes nothing while B is zero."""
    support.require_tensor_cores()
    model, *_ = experts_model(rng)
    x, ids, weights = block_inputs(rng, 900, 272, dtype)
    given = tensor(x), moe.assign(tensor(ids), tensor(weights), 4)
    fused = numpy(model[0](*given))
    add_lora(model, ["0.down_proj"])
    np.testing.assert_array_equal(numpy(model[0](*given)), fused)


@pytest.mark.parametrize(("n_token", "rank"), [(12, 4), (500, 16), (500, 70)])
@pytest.mark.parametrize("dtype", list(ALLOWED))
def test_adapters_and_gradients(device, rng, dtype, n_token, rank):
    model, gate_up, down = experts_model(rng)
    adapters = add_lora(model, ["0"], rank, rank)
    for own in adapters.values():
        memory.assign(own, tensor(rng.standard_normal(own.shape) / 6 / rank**0.25, np.float32))
    terms = [
        numpy(adapters[f"0.{n}_lora.lora_A"]) @ numpy(adapters[f"0.{n}_lora.lora_B"])
        for n in ("gate_up", "down")
    ]
    x, ids, weights = given = block_inputs(rng, n_token, 272, dtype)
    leaf, grad = tensor(x, grad=True), uneven(rng, x.shape, dtype)
    out = model[0](leaf, moe.assign(tensor(ids), tensor(weights), 4))
    # The first product's last bits decide some of the activation's codes.
    allowed = {np.float32: 1e-3, np.float16: 0.015, bfloat16: 0.025}[dtype]
    assert (
        experts.error(numpy(out), block_reference(*given, gate_up, down, dtype, terms=terms))
        < allowed
    )
    # They are those of float experts, at the projections of the rounded input.
    arrays = {
        "x": x,
        "weights": weights,
        "gate_up": gate_up.swapaxes(1, 2) + terms[0],
        "down": down.swapaxes(1, 2) + terms[1],
    }
    expected = experts.fused_experts(ids, arrays, grad)["x"]
    assert experts.error(numpy(paddle.grad(out, leaf, tensor(grad))[0]), expected) < 0.04


@pytest.mark.parametrize("has_bias", [False, True])
def test_derivatives_do_not_round(builtins, rng, has_bias):
    weight, q = weight_of(rng, (24, 200))
    x, grad, outer = (tensor(uneven(rng, (5, n), np.float32), grad=True) for n in (200, 24, 200))
    out = matmul(x, q, tensor(np.ones(24, np.float32), grad=True) if has_bias else None)
    (first,) = paddle.grad(out, x, grad * 1, create_graph=True)
    assert experts.error(numpy(first), numpy(grad) @ weight) < 1e-3
    (second,) = paddle.grad(first, grad, outer.detach())
    assert experts.error(numpy(second), numpy(outer) @ weight.T) < 1e-3


@pytest.mark.parametrize("n_token", [4, 3000])
def test_a_graph_follows_its_routing_and_repeats_its_bits(gpu, rng, n_token):
    support.require_tensor_cores()
    model, *_ = experts_model(rng, 256)
    x, logits = tensor(uneven(rng, (n_token, 272), bfloat16)), tensor(np.zeros((n_token, 4), "f4"))

    def block():
        return model[0](x, moe.route(logits, 2))

    block()
    with support.captured(block) as replay:
        for _ in range(3):
            logits.copy_(tensor(rng.standard_normal((n_token, 4), np.float32)), True)
            expected = numpy(block())
            for _ in range(30):
                assert_same_bits(replay(), expected)


def linear_model(activations):
    return nn.Sequential(
        QuantizedLinear(nn.Linear(200, 24), group_size=BLOCKS, activations=activations)
    )


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_layer_under_to_static(rng, full_graph):
    model, x = linear_model("fp8"), uneven(rng, (5, 200), np.float32)
    expected = rounded(x) @ numpy(pco.dequantize(model[0].quantized_weight())).T
    for own in model, paddle.jit.to_static(copy.deepcopy(model), full_graph=full_graph):
        assert experts.error(numpy(own(tensor(x))), expected) < 1e-6
    assert repr(model[0]).endswith("activations=fp8)")


def test_a_layer_keeps_the_option_when_it_is_saved_or_merged(rng, tmp_path):
    model, x = linear_model("fp8"), tensor(uneven(rng, (5, 200), np.float32))
    save(model, tmp_path)
    with paddle.LazyGuard():
        lazy = nn.Sequential(nn.Linear(200, 24))
    for other in lazy, linear_model(None):
        load(other, tmp_path)
        assert_same_bits(other(x), numpy(model(x)))
    add_lora(model, ["0"])
    merge_lora(model)
    assert model[0].activations == "fp8"


@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4"])
def test_load_takes_the_option_away_if_the_saved_layer_had_none(rng, tmp_path, format):
    group_size = BLOCKS if format == "fp8_e4m3" else 16
    saved = nn.Sequential(QuantizedLinear(nn.Linear(200, 24), format, group_size))
    model, x = linear_model("fp8"), tensor(uneven(rng, (5, 200), np.float32))
    save(saved, tmp_path)
    load(model, tmp_path)
    assert_same_bits(model(x), numpy(saved(x)))


@pytest.mark.parametrize("full_graph", [False, True])
@pytest.mark.parametrize("how", ["set", "set on an adapter", "loaded"])
def test_a_change_of_the_option_reaches_a_traced_model(rng, tmp_path, full_graph, how):
    model, x = linear_model(None), tensor(uneven(rng, (5, 200), np.float32))
    expected = numpy(matmul(x, model[0].quantized_weight()))
    other = copy.deepcopy(model)
    other[0].activations = "fp8"
    save(other, tmp_path)
    if "adapter" in how:
        add_lora(model, ["0"])
    traced = paddle.jit.to_static(model, full_graph=full_graph)
    assert experts.error(numpy(traced(x)), expected) > 0.01
    if how == "loaded":
        load(model, tmp_path)
    else:
        model[0].activations = "fp8"
    np.testing.assert_array_equal(numpy(traced(x)), expected)


def test_a_wrong_attribute_is_refused_when_it_is_set_or_loaded(tmp_path):
    model, table = linear_model("fp8"), pco.quantization.QuantizedEmbedding(nn.Embedding(2, 8))
    with pytest.raises(ValueError, match="activations must be"):
        model[0].activations = "FP8"
    with pytest.raises(ValueError, match="embedding has no activations"):
        table.activations = "fp8"
    save(model, tmp_path)
    manifest = tmp_path / "quantized_model.json"
    manifest.write_text(manifest.read_text().replace('"fp8"', '"fp4"'))
    with pytest.raises(ValueError, match=r"quantized_model\.json: activations must be"):
        load(model, tmp_path)
    assert model[0].activations == "fp8"


def test_other_weights_and_values_are_refused():
    square, counts = paddle.ones([2, 32, 32]), tensor([16, 16])
    fp8, fp4, x = pco.quantize(square), pco.quantize(square, "mxfp4"), square[0]
    gate_up, routing = pco.quantize(paddle.ones([2, 64, 32])), moe.route(paddle.ones([32, 2]), 1)
    fp8_only = {"activations": "fp8"}
    for call, message in [
        (lambda: matmul(x, pco.quantize(x, "mxfp8")), "q in fp8_e4m3, but it is in mxfp8"),
        (lambda: moe.grouped_matmul(x, square, counts, **fp8_only), "weight in .* is in floats"),
        (lambda: moe.fused_experts(x, routing, gate_up, fp4, **fp8_only), "down in .* in mxfp4"),
        (lambda: moe.GatedExperts.from_quantized(gate_up, fp4, **fp8_only), "down_proj .* mxfp4"),
        (lambda: QuantizedLinear(nn.Linear(32, 2), "int8", **fp8_only), "weight in .* in int8"),
        (lambda: moe.grouped_matmul(x, fp8, counts, activations="int8"), "activations must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    q = pco.quantize(x)
    with pytest.raises(ValueError, match="does not describe a quantized tensor"):
        ops.call("pco_quantized_matmul", x, [q.codes, q.scales], "fp8_e4m3 planar 1 32 32 32 other")

"""QuantizedLinear, against NumPy and ml_dtypes."""

import copy
import gc

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_custom_ops as pco
import support
from paddle_custom_ops.quantization import QuantizedLinear
from support import assert_same_bits, bfloat16, numpy, programs, tensor

NUMBER_TYPES = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp6_e2m3": ml_dtypes.float6_e2m3fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
}


def rounded(weight, format, group_size):
    """A weight of shape [in, out] after a round trip, with groups along its first axis."""
    kind = NUMBER_TYPES[format]
    largest = np.float32(ml_dtypes.finfo(kind).max)
    step = group_size or len(weight)
    groups = []
    for group in np.split(weight.astype(np.float32), range(step, len(weight), step)):
        amax = np.abs(group).max(0)
        groups.append((group * (largest / amax)).astype(kind).astype(np.float32) * (amax / largest))
    return np.concatenate(groups)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def linear_of(weight, bias=None):
    linear = nn.Linear(*weight.shape, bias_attr=False if bias is None else None)
    linear.weight.set_value(weight)
    if bias is not None:
        linear.bias.set_value(bias)
    return linear


def assert_close(actual, expected):
    actual = numpy(actual) if isinstance(actual, paddle.Tensor) else actual
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("format", NUMBER_TYPES)
@pytest.mark.parametrize(("group_size", "rows"), [(8, ()), (5, (3,)), (None, (2, 3)), (128, (1,))])
def test_result_and_gradients(builtins, rng, format, group_size, rows):
    weight, bias = normal(rng, 21, 6), normal(rng, 6)
    x, seed = normal(rng, *rows, 21), normal(rng, *rows, 6)
    linear = linear_of(weight, bias)
    layer = QuantizedLinear(linear, format, group_size)
    given = tensor(x, grad=True)
    y = layer(given)
    y.backward(tensor(seed))
    expected = rounded(weight, format, group_size)
    assert_close(y, x @ expected + bias)
    assert_close(given.grad, seed @ expected.T)
    assert_close(layer.bias.grad, seed.reshape(-1, 6).sum(0))
    assert_same_bits(linear.weight, weight)
    assert linear.weight.grad is None


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_weight_of_16_bits(builtins, rng, dtype):
    weight = normal(rng, 21, 6).astype(dtype)
    linear = linear_of(weight.astype(np.float32))
    linear.to(dtype=np.dtype(dtype).name)
    q = QuantizedLinear(linear, "fp6_e2m3", 8).quantized_weight()
    assert_same_bits(pco.dequantize(q), rounded(weight, "fp6_e2m3", 8).T.astype(dtype))


def test_second_derivative(builtins, rng):
    weight, x = normal(rng, 5, 3), normal(rng, 2, 5)
    given = tensor(x, grad=True)
    y = QuantizedLinear(linear_of(weight))(given)
    (slope,) = paddle.grad((y * y).sum(), given, create_graph=True)
    slope.sum().backward()
    expected = rounded(weight, "fp8_e4m3", None)
    assert_close(given.grad, 2 * np.ones_like(x) @ expected @ expected.T)


def allocated():
    gc.collect()
    return paddle.base.core.host_memory_stat_current_value("Allocated", 0)


def test_neither_the_layer_nor_the_graph_keeps_a_float_weight():
    whole = 512 * 512 * 4
    x = tensor(np.ones((1, 512), np.float32), grad=True)
    start = allocated()
    layer = QuantizedLinear(nn.Linear(512, 512), "fp4_e2m1")
    made = allocated()
    assert whole / 8 <= made - start < whole / 6
    y = layer(x)
    assert allocated() - made < whole / 20
    # The control: the plain expression keeps it, and the measurement sees that.
    plain = paddle.matmul(x, pco.dequantize(layer.quantized_weight()), transpose_y=True)
    assert allocated() - made >= whole
    assert_close(paddle.grad(y, x)[0], numpy(paddle.grad(plain, x)[0]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp(gpu, rng, level, dtype):
    support.require_builtins("gpu")
    weight, bias, x = normal(rng, 24, 8), normal(rng, 8), normal(rng, 3, 24)
    layer, given = QuantizedLinear(linear_of(weight, bias)), tensor(x, grad=True)
    with paddle.amp.auto_cast(level=level, dtype=dtype):
        y = layer(given)
    y.sum().backward()
    expected = rounded(weight, "fp8_e4m3", None)
    assert (numpy(y).dtype.name, given.grad.dtype) == (dtype, paddle.float32)
    np.testing.assert_allclose(numpy(y).astype(np.float32), x @ expected + bias, atol=0.15)
    np.testing.assert_allclose(numpy(given.grad), np.ones((3, 8)) @ expected.T, atol=0.1)


@pytest.mark.parametrize("mode", [programs.amp, programs.sot, programs.full_graph])
def test_modes(builtins, rng, mode):
    if (builtins, mode) == ("gpu", programs.amp):
        pytest.skip("there AMP rounds the product: see test_amp")
    if mode is programs.sot:
        support.require_sot()
    weight, bias, x, seed = (
        normal(rng, 21, 6),
        normal(rng, 6),
        normal(rng, 3, 21),
        normal(rng, 3, 6),
    )
    layer = QuantizedLinear(linear_of(weight, bias), "fp6_e3m2", 8)
    y, x_grad = mode(layer, [x], (0,), seed, None)
    expected = rounded(weight, "fp6_e3m2", 8)
    assert_close(y, x @ expected + bias)
    assert_close(x_grad, seed @ expected.T)
    assert_close(layer.bias.grad, seed.sum(0))


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_traced_model_sees_a_state_loaded_later(builtins, rng, full_graph):
    weights, x = normal(rng, 2, 21, 6), normal(rng, 3, 21)
    model, other = (nn.Sequential(QuantizedLinear(linear_of(weight))) for weight in weights)
    model = paddle.jit.to_static(model, full_graph=full_graph)
    assert_close(model(tensor(x)), x @ rounded(weights[0], "fp8_e4m3", None))
    model.set_state_dict(other.state_dict())
    assert_close(model(tensor(x)), x @ rounded(weights[1], "fp8_e4m3", None))


def test_a_saved_program_holds_only_the_quantized_weight(builtins, rng, tmp_path):
    weight, bias, x = normal(rng, 128, 64) / 8, normal(rng, 64), normal(rng, 3, 128)
    layer = QuantizedLinear(linear_of(weight, bias), "fp4_e2m1")
    paddle.jit.save(layer, str(tmp_path / "model"), [paddle.static.InputSpec([None, 128])])
    y = paddle.jit.load(str(tmp_path / "model"))(tensor(x))
    assert_close(y, x @ rounded(weight, "fp4_e2m1", 128) + bias)
    assert (tmp_path / "model.pdiparams").stat().st_size < weight.nbytes / 6


@pytest.mark.parametrize("as_numpy", [False, True])
def test_state_survives_a_file(builtins, rng, tmp_path, as_numpy):
    weight, bias, x = normal(rng, 21, 6), normal(rng, 6), normal(rng, 3, 21)
    source, target = (
        nn.Sequential(QuantizedLinear(linear, "fp6_e3m2", 8))
        for linear in (linear_of(weight, bias), nn.Linear(21, 6))
    )
    path = str(tmp_path / "model.pdparams")
    paddle.save(source.state_dict(), path)
    assert target.set_state_dict(paddle.load(path, return_numpy=as_numpy)) == ([], [])
    assert_close(target(tensor(x)), x @ rounded(weight, "fp6_e3m2", 8) + bias)


def test_version_1_state_opens():
    """Users' files hold these names and bytes: this test must never change."""
    state = {
        "bias": np.float32([100, 200]),
        "weight_v1_fp4_e2m1_g2_codes": np.uint8([[0x71, 0x0F], [0x7A, 0x07]]),
        "weight_v1_fp4_e2m1_g2_scales": np.float32([[1], [2], [4], [0.5]]),
    }
    layer = QuantizedLinear(nn.Linear(3, 2), "fp4_e2m1", 2)
    assert layer.set_state_dict(state) == ([], [])
    assert layer(paddle.eye(3)).tolist() == [[100.5, 196], [106, 224], [88, 203]]


@pytest.mark.parametrize("other", [("fp8_e5m2", 8), ("fp8_e4m3_full", 8), ("fp8_e4m3", 9)])
def test_state_of_the_same_shapes_and_another_meaning_is_refused(rng, other):
    weight = normal(rng, 16, 4)
    model = nn.Sequential(QuantizedLinear(linear_of(weight), "fp8_e4m3", 8))
    state = nn.Sequential(QuantizedLinear(linear_of(weight + 1), *other)).state_dict()
    assert [t.shape for t in state.values()] == [t.shape for t in model.state_dict().values()]
    with pytest.raises(ValueError, match=r"layer '0' has .*weight_v1_fp8_e4m3_g8_codes"):
        model.set_state_dict(state)
    assert_close(model(paddle.eye(16)), rounded(weight, "fp8_e4m3", 8))


def test_group_sizes_that_mean_a_whole_row_have_one_name():
    for group_size in (None, 16, np.int64(128)):
        layer = QuantizedLinear(nn.Linear(16, 4), group_size=group_size)
        assert "weight_v1_fp8_e4m3_g16_codes" in layer.state_dict()


CASTS = {
    "to": lambda model: model.to(dtype="float16"),
    "to with a device": lambda model: model.to("cpu", "bfloat16"),
    "decorate": lambda model: paddle.amp.decorate(model, level="O2", dtype="bfloat16"),
    # What `decorate` does to each layer, on a device where it does anything.
    "decorate on a GPU": lambda model: model[0]._to_impl(
        dtype="float16", include_sublayers=False, floating_only=True
    ),
}


@pytest.mark.parametrize("cast", CASTS)
def test_a_cast_reaches_only_the_bias(rng, cast):
    weight = normal(rng, 21, 6)
    model = nn.Sequential(QuantizedLinear(linear_of(weight, normal(rng, 6)), "fp8_e4m3", 8))
    plain = nn.Sequential(nn.Linear(21, 6))
    CASTS[cast](model)
    CASTS[cast](plain)
    assert model[0].bias.dtype == plain[0].bias.dtype
    assert_same_bits(pco.dequantize(model[0].quantized_weight()), rounded(weight, "fp8_e4m3", 8).T)


def test_astype_never_gives_a_wrong_result(rng):
    """Paddle 2.6 casts every buffer there, without a call to the layer that holds it."""
    weight = normal(rng, 21, 6)
    model = nn.Sequential(QuantizedLinear(linear_of(weight))).astype("float16")
    if model[0].quantized_weight().codes.dtype == paddle.uint8:
        assert_close(model(paddle.eye(21)), rounded(weight, "fp8_e4m3", None))
    else:
        with pytest.raises(TypeError, match="codes must be uint8"):
            model(paddle.eye(21))


def test_a_deep_copy_is_independent(builtins, rng):
    weight = normal(rng, 5, 3)
    layer = QuantizedLinear(linear_of(weight))
    twin = copy.deepcopy(layer)
    layer.set_state_dict(QuantizedLinear(linear_of(weight + 1)).state_dict())
    assert_close(twin(paddle.eye(5)), rounded(weight, "fp8_e4m3", None))


def test_bad_arguments():
    linear, double = nn.Linear(4, 2), nn.Linear(4, 2)
    double.to(dtype="float64")
    layer = QuantizedLinear(linear)
    for error, name, call in [
        (TypeError, "linear", lambda: QuantizedLinear(nn.Embedding(4, 2))),
        (TypeError, "linear.weight", lambda: QuantizedLinear(double)),
        (ValueError, "linear.weight", lambda: QuantizedLinear(linear_of(np.float32([[np.nan]])))),
        (ValueError, "format", lambda: QuantizedLinear(linear, "int3")),
        (ValueError, "group_size", lambda: QuantizedLinear(linear, group_size=0)),
        (TypeError, "group_size", lambda: QuantizedLinear(linear, group_size=2.0)),
        (TypeError, "x", lambda: layer(np.ones(4, np.float32))),
        (TypeError, "x", lambda: layer(paddle.ones([4], "int64"))),
        (ValueError, "x", lambda: layer(paddle.ones([4, 3]))),
        (ValueError, "x", lambda: layer(paddle.ones([]))),
    ]:
        with pytest.raises(error, match=f"QuantizedLinear: {name} "):
            call()
    with programs.static_program(), pytest.raises(ValueError, match="only in dygraph"):
        QuantizedLinear(linear)


def test_a_graph_too_small_for_sot_to_compile(rng, monkeypatch):
    monkeypatch.setenv("MIN_GRAPH_SIZE", "10")
    monkeypatch.setenv("STRICT_MODE", "0")
    weight, x = normal(rng, 21, 6), normal(rng, 3, 21)
    layer = paddle.jit.to_static(QuantizedLinear(linear_of(weight)), full_graph=False)
    assert_close(layer(tensor(x)), x @ rounded(weight, "fp8_e4m3", None))


SCHEMES = {
    "mxfp4_g32": ("mxfp4", 32),
    "mxfp8_g32": ("mxfp8", 32),
    "nvfp4_g16": ("nvfp4", 16),
    "fp8_e4m3_g4x16": ("fp8_e4m3", (4, 16)),
    "fp4_e2m1_g6x40": ("fp4_e2m1", (128, 128)),
}


@pytest.mark.parametrize("mode", [programs.dygraph, programs.sot, programs.full_graph])
@pytest.mark.parametrize("name", SCHEMES)
def test_schemes_of_version_2(builtins, rng, name, mode):
    if mode is programs.sot:
        support.require_sot()
    weight, bias, x, seed = (normal(rng, *shape) for shape in ((40, 6), (6,), (3, 40), (3, 6)))
    layer = QuantizedLinear(nn.Linear(40, 6), *SCHEMES[name])
    state = QuantizedLinear(linear_of(weight, bias), *SCHEMES[name]).state_dict()
    parts = ["codes", "scales", *["outer_scales"] * name.startswith("nvfp4")]
    assert list(state) == ["bias", *(f"weight_v2_{name}_{part}" for part in parts)]
    assert layer.set_state_dict(state) == ([], [])
    expected = numpy(pco.dequantize(pco.quantize(tensor(weight.T), *SCHEMES[name])))
    y, x_grad = mode(layer, [x], (0,), seed, None)
    assert_close(y, x @ expected.T + bias)
    assert_close(x_grad, seed @ expected)


def test_a_format_that_fixes_its_group_needs_none_and_takes_no_other():
    assert QuantizedLinear(nn.Linear(8, 2), "mxfp4").group_size == 32
    with pytest.raises(ValueError, match="QuantizedLinear: group_size must be 32 for mxfp4"):
        QuantizedLinear(nn.Linear(8, 2), "mxfp4", 128)


@pytest.mark.parametrize("layout", ["planar", "packed"])
@pytest.mark.parametrize("group_size", [8, 128])
def test_from_quantized_equals_the_constructor(builtins, rng, layout, group_size):
    weight, bias = normal(rng, 21, 6), normal(rng, 6)
    q = pco.quantize(tensor(weight.T), "fp6_e2m3", group_size, layout=layout)
    layer = QuantizedLinear.from_quantized(q, tensor(bias))
    expected = QuantizedLinear(linear_of(weight, bias), "fp6_e2m3", group_size).state_dict()
    assert list(layer.state_dict()) == list(expected)
    for name, value in layer.state_dict().items():
        assert_same_bits(value, numpy(expected[name]))
    assert (layer.quantized_weight().codes is q.codes) == (layout == "planar")
    layer(paddle.ones([2, 21])).sum().backward()
    assert [parameter.grad.tolist() for parameter in layer.parameters()] == [[2] * 6]


def test_the_layer_has_no_float_weight():
    with pytest.raises(AttributeError, match="QuantizedLinear has no weight"):
        _ = QuantizedLinear(nn.Linear(2, 2)).weight

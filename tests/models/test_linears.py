"""The decoder's linear layers, one by one and together, against NumPy."""

import ml_dtypes
import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
from paddle_custom_ops._paddle import memory
from paddle_custom_ops.formats.layers import QuantizedLinear
from paddle_custom_ops.models import ops
from paddle_custom_ops.models.layers import Linear, Precision, together
from support import assert_same_bits, numpy, schemes, tensor

TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
TOLERANCES = {"float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}


def make(rng, n_in, n_out, dtype, format, has_bias, offset=0):
    """A layer, and the same in float64."""
    weight = (rng.standard_normal((n_out, n_in)) * rng.uniform(0.5, 2) / n_in**0.5).astype(
        TYPES[dtype]
    )
    bias = rng.standard_normal(n_out).astype(TYPES[dtype]) if has_bias else None
    if format:
        q = pco.quantize(tensor(weight), format)
        layer = QuantizedLinear.from_quantized(q, tensor(bias) if has_bias else None)
        weight = numpy(pco.dequantize(q, "float32"))
    else:
        layer = Linear(n_in, n_out, has_bias, Precision(dtype, dtype))
        for name, values in ("weight", weight), ("bias", bias):
            if values is not None:
                memory.assign(getattr(layer, name), tensor(values, offset=offset))
    return layer, lambda x: x @ weight.astype(float).T + (bias.astype(float) if has_bias else 0)


def run(x, layers):
    with paddle.no_grad():
        return layers[0](x) if len(layers) == 1 else together(x, *layers)


def check(rng, dtype, n_in, made, row_counts, offset=0):
    layers, references = zip(*made)
    for n_row in row_counts:
        x = rng.standard_normal((n_row, n_in)).astype(TYPES[dtype])
        y = [reference(x.astype(float)) for reference in references]
        expected = y[0] / (1 + np.exp(-y[0])) * y[1] if len(y) == 2 else np.concatenate(y, 1)
        found = numpy(run(tensor(x, offset=offset), layers)).astype(float)
        bound = TOLERANCES[dtype] * abs(expected).max()
        np.testing.assert_allclose(found, expected, rtol=0, atol=bound, err_msg=f"{n_row} rows")


def skip_16_bits_on_a_cpu(products, dtype):
    if products == "cpu" and dtype != "float32":
        pytest.skip("a CPU computes in float32")


@pytest.mark.parametrize("widths", [[72], [2100], [136, 136], [256, 64, 64], [48, 12, 12]])
@pytest.mark.parametrize("format", [None, "nvfp4", "fp8_e4m3", "fp6_e3m2"])
@pytest.mark.parametrize("dtype", TYPES)
def test_against_numpy(products, rng, widths, format, dtype):
    """The rows and widths reach each kernel and each shape of its tiles."""
    skip_16_bits_on_a_cpu(products, dtype)
    made = [make(rng, 1056, n, dtype, format, dtype != "float16") for n in widths]
    check(rng, dtype, 1056, made, [1, 3, 8, 11, 20, 32, 70])


@pytest.mark.parametrize("widths", [[1544, 1544], [2112, 448, 448]])
@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3"])
def test_a_prompt(gpu, rng, widths, format):
    made = [make(rng, 160, n, "bfloat16", format, True) for n in widths]
    check(rng, "bfloat16", 160, made, [800, 3100])


@pytest.mark.parametrize("widths", [[1544, 1544], [2048, 512, 512], [2112, 448, 448]])
@pytest.mark.parametrize("group_size", [(128, 128), None], ids=str)
def test_fp8_activations(device, rng, widths, group_size):
    dtype = "float32" if device == "cpu" else "bfloat16"
    made = []
    for n in widths:
        q = pco.quantize(tensor(rng.standard_normal((n, 160)) / 13, "f4"), group_size=group_size)
        weight, bias = numpy(pco.dequantize(q)), rng.standard_normal(n).astype(TYPES[dtype])
        layer = QuantizedLinear.from_quantized(q, tensor(bias), activations="fp8")

        def reference(x, weight=weight, bias=bias):
            return schemes.quantize(x, "fp8_e4m3", (1, 128)).values @ weight.T + bias.astype(float)

        made.append((layer, reference))
    check(rng, dtype, 160, made, [2, 600])


@pytest.mark.parametrize("n_in", [1, 8, 37, 4104])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_odd_sizes_and_addresses(products, rng, n_in, offset, dtype):
    skip_16_bits_on_a_cpu(products, dtype)
    for widths in [5], [9, 9], [64, 64, 64]:
        made = [make(rng, n_in, n, dtype, None, True, offset) for n in widths]
        check(rng, dtype, n_in, made, [1, 7, 12], 1 - offset)


@pytest.mark.parametrize("formats", [("nvfp4", "mxfp4", "nvfp4"), (None, "fp8_e4m3", None)])
@pytest.mark.parametrize("biases", [(True, True, True), (False, True, False)])
def test_layers_that_differ(device, rng, formats, biases):
    dtype = "float32" if device == "cpu" else "bfloat16"
    made = [make(rng, 128, 64, dtype, *kind) for kind in zip(formats, biases)]
    check(rng, dtype, 128, made, [2])
    check(rng, dtype, 128, made[:2], [2])


@pytest.mark.parametrize("format", [None, "nvfp4", "fp8_e4m3", "fp12_e4m7"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_has_the_same_bits_alone_and_among_eight(products, rng, format, dtype):
    skip_16_bits_on_a_cpu(products, dtype)
    x = rng.standard_normal((8, 2048)).astype(TYPES[dtype])
    for widths in [128], [64, 64], [128, 64, 64]:
        layers = [make(rng, 2048, n, dtype, format, True)[0] for n in widths]
        alone = np.concatenate([numpy(run(tensor(row[None]), layers)) for row in x])
        for count in 2, 5, 8:
            assert_same_bits(run(tensor(x[:count]), layers), alone[:count])


@pytest.mark.parametrize("format", [None, "fp8_e4m3", "mxfp4"])
@pytest.mark.parametrize("n_in", [160, 288, 2080, 2880])
def test_an_infinity_stays_one_where_the_last_step_is_short(gpu, rng, format, n_in):
    """Each of its rows has the infinity in another place."""
    spiked = np.ones((n_in // 8, n_in), ml_dtypes.bfloat16)
    spiked[np.arange(len(spiked)), np.arange(0, n_in, 8)] = np.inf
    ones = tensor(np.ones_like(spiked[:8]))
    if format:
        q = pco.quantize(ones, format)
        found = [
            pco.quantized_matmul(tensor(spiked[i : i + 4]), q) for i in range(0, len(spiked), 4)
        ]
    else:
        found = [ops.linear(ones, tensor(spiked), None)]
    assert np.isposinf(np.concatenate([numpy(y) for y in found]).astype(float)).all()


def test_wrong_shapes(device, rng):
    narrow, wide = [make(rng, 32, n, "float32", None, False)[0] for n in (8, 16)]
    quantized, _ = make(rng, 64, 8, "float32", "nvfp4", False)
    x = tensor(np.ones((2, 32), np.float32))
    for layers, name in (
        ([narrow, wide], "up"),
        ([wide, narrow, wide], "v"),
        ([narrow, quantized], "x"),
    ):
        with pytest.raises(ValueError, match=f"model: {name} must have shape"):
            run(x, layers)
    with pytest.raises(ValueError, match="1 to 3 weights"), paddle.no_grad():
        ops.linears(x, [pco.formats.arguments.Weight([narrow.weight])] * 4, [])

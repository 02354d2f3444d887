"""The CPU's product kernel, with each instruction set that this machine has."""

import numpy as np
import pytest

import paddle_custom_ops as pco
from paddle_custom_ops.formats.schemes import FORMATS, SCHEMES
from support import assert_same_bits, tensor, threads

INSTRUCTIONS = ("newest", "avx2", "portable")


@pytest.fixture(params=INSTRUCTIONS)
def instructions(request, monkeypatch):
    monkeypatch.setenv("PCO_PRODUCTS", request.param)


def operands(rng, format, n_row, n_out, depth):
    x, weight = (rng.standard_normal((n, depth), np.float32) for n in (n_row, n_out))
    return x, pco.quantize(tensor(weight), format)


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_has_its_value_in_every_lane(rng, instructions, format):
    """Reserved codes give NaN, so a row has only one that is not zero."""
    bits = SCHEMES[format].bits
    state = operands(rng, format, 1, 16 << bits, 16)[1].state_dict()
    codes = np.arange(1 << bits)[:, None, None] * np.eye(16, dtype=int)
    fields = (codes[..., None] >> np.arange(bits) & 1).reshape(16 << bits, -1)
    state["codes"] = tensor(np.packbits(fields, axis=1, bitorder="little"))
    if "outer_scales" in state:  # The kernel applies it last, which would round differently.
        state["outer_scales"] = tensor(np.float32([[2, 8]]))
    q = pco.QuantizedTensor.from_state_dict(state)
    x = 2 ** np.arange(16, dtype=np.float32)[None]
    expected = (pco.dequantize(q).numpy() * x).sum(1)
    np.testing.assert_array_equal(pco.quantized_matmul(tensor(x), q).numpy()[0], expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("depth", [144, 160])
def test_short_tiles_and_groups(rng, instructions, format, depth):
    x, q = operands(rng, format, 13, 37, depth)
    expected = x.astype(np.float64) @ pco.dequantize(q).numpy().T
    for n_row in range(1, 14):
        found = pco.quantized_matmul(tensor(x[:n_row]), q).numpy()
        np.testing.assert_allclose(found, expected[:n_row], atol=3e-5)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("parts", [[1], [2, 5]])
def test_bits_depend_on_neither_instructions_nor_threads(rng, monkeypatch, format, parts):
    """From two rows on, they do not depend on the other rows either."""
    x, q = operands(rng, format, sum(parts), 301, 1056)
    monkeypatch.setenv("PCO_PRODUCTS", "portable")
    with threads(1):
        rows = [pco.quantized_matmul(tensor(part), q).numpy() for part in np.split(x, parts[:-1])]
    for name in INSTRUCTIONS:
        monkeypatch.setenv("PCO_PRODUCTS", name)
        for count in (1, 3):
            with threads(count):
                assert_same_bits(pco.quantized_matmul(tensor(x), q), np.concatenate(rows))


@pytest.mark.parametrize("format", ["fp4_e2m1", "mxfp4", "nvfp4", "fp8_e4m3"])
@pytest.mark.parametrize("n_row", [1, 7])
@pytest.mark.parametrize("sizes", [(1, 2.0**104), (2.0**104, 1)])
def test_results_near_the_top_of_float32(rng, instructions, format, n_row, sizes):
    x, weight = (s * rng.standard_normal((n, 64), np.float32) for n, s in zip((n_row, 40), sizes))
    q = pco.quantize(tensor(weight), format)
    expected = x.astype(np.float64) @ pco.dequantize(q).numpy().T
    np.testing.assert_allclose(pco.quantized_matmul(tensor(x), q).numpy(), expected, atol=2.0**90)

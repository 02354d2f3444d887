"""GatedExperts.from_quantized, against a NumPy loop over the dequantized matrices."""

import copy
import dataclasses

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_custom_ops as pco
import support
from paddle_custom_ops.moe import GatedExperts, MoELayer
from support import assert_same_bits, experts, numpy, programs, tensor

N_EXPERT, HIDDEN, WIDTH, TOKENS = 3, 32, 48, 5
SCHEMES = [
    ("fp8_e4m3", 16),
    ("fp6_e2m3", 20),
    ("fp8_e4m3", (16, 16)),
    ("fp8_e4m3", (32, 16)),  # A block would straddle the gate and up.
    ("fp8_e4m3", (128, 128)),
    ("mxfp4", 32),
    ("nvfp4", 16),
]


def matrices(rng, scheme, *shape):
    """One for each expert. They differ in size, so that no scale could serve two."""
    values = [rng.normal(0, rng.uniform(0.05, 0.3), shape) for _ in range(N_EXPERT)]
    return [pco.quantize(tensor(matrix, np.float32), *scheme) for matrix in values]


def values_of(matrices):
    return np.stack([numpy(pco.dequantize(q)) for q in matrices])


def assert_computes(layer, rng, gate_up, down, activation="swiglu", **biases):
    x, grad = rng.standard_normal((2, TOKENS, HIDDEN), np.float32)
    routing = pco.moe.route(tensor(rng.standard_normal((TOKENS, N_EXPERT), np.float32)), k=2)
    arrays = {"x": x, "weights": numpy(routing.weights), **biases}
    arrays |= {"gate_up": gate_up.swapaxes(1, 2), "down": down.swapaxes(1, 2)}
    expected = experts.fused_experts(numpy(routing.experts), arrays, grad, activation)
    given = tensor(x, grad=True)
    y = layer(given, routing)
    y.backward(tensor(grad))
    assert experts.error(numpy(y), expected["out"]) < 1e-5
    assert experts.error(numpy(given.grad), expected["x"]) < 1e-5
    return expected


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_stacking_changes_no_value(device, rng, scheme, pairs):
    down = matrices(rng, scheme, HIDDEN, WIDTH)
    if pairs:
        gate, up = (matrices(rng, scheme, WIDTH, HIDDEN) for _ in range(2))
        gate_up, expected = list(zip(gate, up)), np.hstack([values_of(gate), values_of(up)])
    else:
        gate_up = matrices(rng, scheme, 2 * WIDTH, HIDDEN)
        expected = values_of(gate_up)
    layer = GatedExperts.from_quantized(gate_up, down)
    assert_same_bits(pco.dequantize(layer._weights()["gate_up_proj"]), expected)
    assert_same_bits(pco.dequantize(layer._weights()["down_proj"]), values_of(down))
    assert layer.parameters() == []
    assert_computes(layer, rng, expected, values_of(down))


def test_matrices_with_different_numbers_of_outer_scales(device, rng):
    gate_up, down = (matrices(rng, ["nvfp4"], *s) for s in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)))
    for i, parts in enumerate((2, 3)):
        outer_scales = tensor(rng.uniform(0.5, 2, (parts, 2)), np.float32)
        gate_up[i] = dataclasses.replace(gate_up[i], outer_scales=outer_scales)
    stacked = GatedExperts.from_quantized(gate_up, down)._weights()["gate_up_proj"]
    assert_same_bits(pco.dequantize(stacked), values_of(gate_up))


def test_interleaved_rows_and_biases(device, rng):
    """As in gpt-oss."""
    shapes = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH), (2 * WIDTH,), (HIDDEN,)
    gate_up, down, first, last = (rng.standard_normal((N_EXPERT, *s), np.float32) for s in shapes)
    weights = [pco.quantize(tensor(weight / 4), "mxfp4") for weight in (gate_up, down)]
    options = {"gate_up_bias": tensor(first), "down_bias": tensor(last), "interleaved": True}
    layer = GatedExperts.from_quantized(*weights, activation="clamped_swiglu", **options)
    assert list(layer.state_dict())[:3] == [
        "gate_up_bias",
        "down_bias",
        "gate_up_interleaved_v2_mxfp4_g32_codes",
    ]
    assert layer.state_dict()["down_proj_v2_mxfp4_g32_codes"] is weights[1].codes
    order = np.r_[0 : 2 * WIDTH : 2, 1 : 2 * WIDTH : 2]
    gate_up, down = (numpy(pco.dequantize(q)) for q in weights)
    biases = {"gate_up_bias": first[:, order], "down_bias": last}
    expected = assert_computes(layer, rng, gate_up[:, order], down, "clamped_swiglu", **biases)
    assert experts.error(numpy(layer.down_bias.grad), expected["down_bias"]) < 1e-5


def quantized_and_rounded():
    """An MoELayer after quantize_model, and a float one with the same values."""
    paddle.seed(0)
    stacked = GatedExperts(N_EXPERT, HIDDEN, WIDTH, activation="geglu", bias=True)
    layer = MoELayer(nn.Linear(HIDDEN, N_EXPERT), stacked, k=2)
    reference = copy.deepcopy(layer)
    for weight in (reference.experts.gate_up_proj, reference.experts.down_proj):
        q = pco.quantize(tensor(numpy(weight).swapaxes(1, 2)), "nvfp4")
        weight.set_value(np.ascontiguousarray(numpy(pco.dequantize(q)).swapaxes(1, 2)))
    saved = pco.quantization.quantize_model(layer, "nvfp4", layers="auto")
    n_weight = 3 * N_EXPERT * HIDDEN * WIDTH
    assert saved == n_weight * (4 - 1 / 2 - 1 / 16) - 2 * N_EXPERT * 8
    assert list(saved.left) == ["gate"]
    return layer, reference


@pytest.mark.parametrize("mode", [programs.dygraph, programs.sot, programs.full_graph])
def test_in_a_layer(builtins, rng, mode):
    if mode is programs.sot:
        support.require_sot()
    layer, reference = quantized_and_rounded()
    x, seed = rng.standard_normal((2, TOKENS, HIDDEN), np.float32)
    expected = programs.dygraph(reference, [x], (0,), seed, None)
    for actual, right in zip(mode(layer, [x], (0,), seed, None), expected):
        np.testing.assert_allclose(actual, right, rtol=1e-5, atol=1e-5)
    assert experts.error(numpy(layer.gate.weight.grad), numpy(reference.gate.weight.grad)) < 1e-4


def test_a_saved_program(builtins, rng, tmp_path):
    layer, reference = quantized_and_rounded()
    paddle.jit.save(layer, str(tmp_path / "model"), [paddle.static.InputSpec([None, HIDDEN])])
    x = tensor(rng.standard_normal((TOKENS, HIDDEN), np.float32))
    y = paddle.jit.load(str(tmp_path / "model"))(x)[0]
    assert experts.error(numpy(y), numpy(reference(x)[0])) < 1e-5


def test_lists_that_cannot_be_stacked(rng):
    gate, down = (matrices(rng, ["fp8_e4m3", 16], *s) for s in ((WIDTH, HIDDEN), (HIDDEN, WIDTH)))
    for message, up, options in [
        ("of one shape", down, {}),
        ("of one format", matrices(rng, ["fp8_e5m2", 16], WIDTH, HIDDEN), {}),
        ("of one group_size", matrices(rng, ["fp8_e4m3", 8], WIDTH, HIDDEN), {}),
        ("interleaved must be False", gate, {"interleaved": True}),
        (r"gate_up must have shape \[3, 96, 32\]", gate[:2], {}),
    ]:
        with pytest.raises(ValueError, match=f"from_quantized: .*{message}"):
            GatedExperts.from_quantized(list(zip(gate, up)), down, **options)
    with pytest.raises(ValueError, match="only pairs"):
        GatedExperts.from_quantized([gate[0], gate[:2], gate[:2]], down)

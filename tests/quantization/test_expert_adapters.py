"""Adapters on stacked experts, against NumPy's experts with the weights `W + A B`."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_custom_ops as pco
import support
from paddle_custom_ops import moe
from paddle_custom_ops._paddle import memory
from paddle_custom_ops.quantization import add_lora, load, merge_lora, quantize_model, save
from support import assert_same_bits, bfloat16, experts, numpy, tensor

N_EXPERT, HIDDEN, WIDTH, SCALE = 5, 160, 96, 1.5
ALLOWED = {np.float32: 2e-5, np.float16: 2**-8, bfloat16: 2**-5.5}


def model_of(rng, dtype=np.float32, format=None, rank=4, targets=("0",), **options):
    """Its parameters are random, and so are those of its adapters."""
    model = nn.Sequential(moe.GatedExperts(N_EXPERT, HIDDEN, WIDTH, bias=True))
    for name, old in model[0].named_parameters():
        values = tensor(rng.standard_normal(old.shape) / 12, dtype)
        setattr(model[0], name, type(old).from_tensor(values))
    if format:
        quantize_model(model, format)
    adapters = add_lora(model, targets, rank, SCALE * rank, **options)
    for parameter in adapters.values():
        memory.assign(
            parameter, tensor(rng.standard_normal(parameter.shape) / 5 / rank**0.25, "f4")
        )
    return model, adapters


def inputs(rng, n_token, dtype=np.float32):
    """The last expert gets no token."""
    ids = np.argsort(rng.random((n_token, N_EXPERT - 1)))[:, :2]
    x, grad = rng.standard_normal((2, n_token, HIDDEN)).astype(dtype)
    return ids, x, rng.random(ids.shape, np.float32), grad


def run(model, adapters, ids, x, weights, grad, capacity=None):
    given = {"x": tensor(x, grad=True), "weights": tensor(weights, grad=True), **adapters}
    out = model[0](given["x"], moe.assign(tensor(ids), given["weights"], N_EXPERT, capacity))
    grads = paddle.grad(out, list(given.values()), tensor(grad))
    return {"out": numpy(out), **dict(zip(given, map(numpy, grads)))}


def reference(layer, adapters, ids, x, weights, grad):
    arrays = {"x": x, "weights": weights}
    arrays |= {name: numpy(getattr(layer, name)) for name in ("gate_up_bias", "down_bias")}
    pairs = {}
    for role in ("gate_up", "down"):
        if hasattr(layer, "_weights"):
            stored = next(q for name, q in layer._weights().items() if name.startswith(role))
            arrays[role] = numpy(pco.dequantize(stored, "float32")).swapaxes(1, 2)
        else:
            arrays[role] = numpy(getattr(layer, f"{role}_proj")).astype(float)
        if f"0.{role}_lora.lora_A" in adapters:
            a, b = pairs[role] = [numpy(adapters[f"0.{role}_lora.lora_{own}"]) for own in "AB"]
            arrays[role] = arrays[role] + SCALE * a @ b
    found = experts.fused_experts(ids, arrays, grad)
    for role, (a, b) in pairs.items():
        found[f"0.{role}_lora.lora_A"] = SCALE * found[role] @ b.swapaxes(1, 2)
        found[f"0.{role}_lora.lora_B"] = SCALE * a.swapaxes(1, 2) @ found[role]
    return found


def check(model, adapters, given, dtype, capacity=None):
    expected = reference(model[0], adapters, *given)
    for name, found in run(model, adapters, *given, capacity).items():
        assert experts.error(found, expected[name]) < ALLOWED[dtype], name
        assert name not in adapters or (found.dtype == np.float32 and not found[-1].any())


@pytest.mark.parametrize("dtype", list(ALLOWED))
@pytest.mark.parametrize("format", [None, "nvfp4", "fp6_e2m3"])
@pytest.mark.parametrize("n_token", [1, 40, 700])
def test_the_result_and_all_gradients(products, rng, n_token, format, dtype):
    check(*model_of(rng, dtype, format), inputs(rng, n_token, dtype), dtype)


@pytest.mark.parametrize("rank", [1, 16, 70])
@pytest.mark.parametrize("targets", [["0"], ["0.gate_up_proj"], ["0.down_proj"]], ids=str)
def test_any_rank_on_either_weight_with_a_capacity(products, rng, targets, rank):
    model = model_of(rng, bfloat16, None, rank, targets)
    check(*model, inputs(rng, 300, bfloat16), bfloat16, capacity=300)


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_no_tokens(device, rng, format):
    found = run(*model_of(rng, format=format), *inputs(rng, 0))
    assert not any(own.any() for own in found.values())


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_the_same_bits_in_every_run(device, rng, format):
    given = *model_of(rng, bfloat16, format, 16), *inputs(rng, 500, bfloat16)
    first = run(*given)
    for _ in range(100 if device == "gpu" else 2):
        for name, found in run(*given).items():
            assert_same_bits(found, first[name])


def test_the_gradients_fit_the_elements_that_dropout_kept(products, rng):
    model, adapters = model_of(rng, dropout=0.3)
    given = inputs(rng, 200)

    def seeded(*arrays):
        paddle.seed(1)
        return run(model, adapters, *arrays)

    found = seeded(*given)
    assert not np.allclose(run(model, adapters, *given)["out"], found["out"], atol=0.01)
    for name in ("x", *adapters):
        step, sums = rng.standard_normal(found[name].shape).astype("f4") * 3e-4, []
        start = numpy(adapters[name]) if name in adapters else given[1]
        for moved in (start + step, start - step, start):
            if name in adapters:
                memory.assign(adapters[name], tensor(moved))
            out = seeded(given[0], given[1] if name in adapters else moved, *given[2:])["out"]
            sums.append((out.astype(float) * given[3]).sum())
        expected = (found[name].astype(float) * step).sum()
        assert (sums[0] - sums[1]) / 2 == pytest.approx(expected, rel=0.02, abs=2e-3), name


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_dropout_keeps_the_mean_and_is_off_in_evaluation(device, rng, dtype):
    model, adapters = model_of(rng, dtype, targets=["0.down_proj"], dropout=0.25)
    ids, x, weights, grad = (np.repeat(own, 4000, 0) for own in inputs(rng, 1, dtype))
    expected = reference(model[0], adapters, ids[:1], x[:1], weights[:1], grad[:1])["out"]
    out = run(model, adapters, ids, x, weights, grad)["out"].astype(float)
    assert experts.error(out.mean(0)[None], expected) < 0.03 < experts.error(out[:1], expected)
    model.eval()
    check(model, adapters, inputs(rng, 30, dtype), dtype)


def test_interleaved_weights_have_the_same_adapters(device, rng):
    model, adapters = model_of(rng, format="mxfp4")
    gate_up, down = model[0]._weights().values()
    turns = np.arange(2 * WIDTH).reshape(2, -1).T.ravel()
    other = nn.Sequential(
        moe.GatedExperts.from_quantized(
            pco.quantize(tensor(numpy(pco.dequantize(gate_up))[:, turns]), "mxfp4"),
            down,
            gate_up_bias=tensor(numpy(model[0].gate_up_bias)[:, turns]),
            down_bias=model[0].down_bias,
            interleaved=True,
        )
    )
    others = add_lora(other, ["0"], 4, SCALE * 4)
    for name, parameter in others.items():
        memory.assign(parameter, adapters[name])
    given = inputs(rng, 50)
    expected = run(model, adapters, *given)
    for name, found in run(other, others, *given).items():
        assert experts.error(found, expected[name]) < 1e-5, name


def output(model, given):
    ids, x, weights, _ = given
    return numpy(model[0](tensor(x), moe.assign(tensor(ids), tensor(weights), N_EXPERT)))


class Routed(nn.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, ids, weights):
        return self.layer(x, moe.assign(ids, weights, N_EXPERT))


@pytest.mark.parametrize("full_graph", [False, True])
@pytest.mark.parametrize("format", [None, "uint4"])
def test_under_to_static(rng, format, full_graph):
    support.require_sot()
    model, adapters = model_of(rng, format=format)
    given = inputs(rng, 9)
    expected = run(model, adapters, *given)

    out = paddle.jit.to_static(Routed(model[0]), full_graph=full_graph)(
        *map(tensor, (given[1], given[0], given[2]))
    )
    out.backward(tensor(given[3]))
    assert_same_bits(out, expected["out"])
    for name, parameter in adapters.items():
        assert_same_bits(parameter.grad, expected[name])


def test_quantizing_copying_saving_and_loading_keep_them(rng, tmp_path):
    model, adapters = model_of(rng, dropout=0.5)
    model.eval()
    quantize_model(model, "nvfp4")
    given = inputs(rng, 9)
    check(model, adapters, given, np.float32)
    save(model, tmp_path)
    with paddle.LazyGuard():
        lazy = nn.Sequential(moe.GatedExperts(N_EXPERT, HIDDEN, WIDTH, bias=True))
    lazy.eval()
    load(lazy, tmp_path)
    assert lazy[0].down_lora._options() == (4, 6, 0.5)
    for other in (lazy, copy.deepcopy(model)):
        assert_same_bits(output(other, given), output(model, given))


def test_a_state_with_other_adapters_is_refused(rng):
    state = model_of(rng)[0].state_dict()
    for other in (model_of(rng, rank=2)[0], model_of(rng, targets=["0.down_proj"])[0]):
        with pytest.raises(ValueError, match="first call add_lora"):
            other.set_state_dict(state)


@pytest.mark.parametrize(
    ("format", "allowed"), [(None, 1e-5), ("fp12_e4m7", 0.01), ("int8", 0.03), ("nvfp4", 0.3)]
)
def test_merging(builtins, rng, format, allowed):
    model, _ = model_of(rng, format=format)
    given = inputs(rng, 20)
    before = output(model, given)
    merge_lora(model)
    assert not [name for name in model.state_dict() if "lora" in name]
    assert all(format in name for name, _ in model.named_buffers())
    assert experts.error(output(model, given), before) < allowed


def test_a_second_adapter_is_refused(rng):
    with pytest.raises(ValueError, match=r"'0\.down_proj' cannot get an adapter: it has one"):
        add_lora(model_of(rng, targets=["0.down_proj"])[0], ["0"])


@pytest.mark.parametrize("as_pairs", [False, True])
def test_large_experts_are_dequantized_a_few_at_a_time(gpu, rng, as_pairs):
    """As floats, gate_up takes 2.7 GB."""
    support.require_tensor_cores()
    n_expert, hidden, width = 81, 8192, 1024
    kinds = [rng.standard_normal((rows, hidden), np.float32) / 64 for rows in [width] * 4]
    q = [pco.quantize(tensor(kind), "mxfp4") for kind in kinds]
    down = pco.quantize(tensor(rng.standard_normal((64, width), np.float32) / 32), "mxfp4")
    pairs = [(q[e % 3], q[3]) for e in range(n_expert)]
    gate_up = pairs if as_pairs else pco.formats.stacking.stack("test", "gate_up", pairs)
    ids, weights = np.arange(n_expert)[:, None], tensor(np.ones((n_expert, 1), np.float32))
    x = np.repeat(rng.standard_normal((1, hidden)), n_expert, 0).astype(bfloat16)
    given, found = tensor(x, grad=True), []
    out = moe.fused_experts(
        given, moe.assign(tensor(ids), weights, n_expert), gate_up, [down] * n_expert
    )
    grad = tensor(np.ones((n_expert, 64), bfloat16))
    assert support.peak_gpu_bytes(lambda: found.extend(paddle.grad(out, given, grad))) < 1.02e9
    values = [numpy(pco.dequantize(own)).T for own in (*q, down)]
    arrays = {"x": x[:3], "weights": np.ones((3, 1)), "down": np.stack([values[4]] * 3)}
    arrays["gate_up"] = np.stack([np.hstack([gate, values[3]]) for gate in values[:3]])
    expected = experts.fused_experts(ids[:3], arrays, np.ones((3, 64)))["x"]
    assert experts.error(numpy(found[0]), np.tile(expected, (n_expert // 3, 1))) < 2**-6

"""add_lora, on quantized and float layers."""

import dataclasses

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp.auto_cast import amp_initialize
from paddle.distributed.fleet.utils import recompute

import paddle_custom_ops as pco
from paddle_custom_ops.moe import GatedExperts
from paddle_custom_ops.quantization import QuantizedLinear, add_lora, merge_lora, quantize_model
from support import assert_same_bits, bfloat16, numpy, tensor
from test_quantized_linear import assert_close, linear_of, normal, rounded


@pytest.mark.parametrize("adapters_first", [False, True])
def test_an_adapter_starts_at_zero_and_adds_its_scaled_product(builtins, rng, adapters_first):
    weight, bias, b, x = (normal(rng, *shape) for shape in ((21, 6), (6,), (2, 6), (3, 21)))
    model = nn.Sequential(linear_of(weight, bias))
    if not adapters_first:
        quantize_model(model)
    adapters = add_lora(model, ["0"], rank=2, alpha=3)
    if adapters_first:
        quantize_model(model)
    expected = x @ rounded(weight, "fp8_e4m3", None) + bias
    assert_close(model(tensor(x)), expected)
    adapters["0.lora_B"].set_value(b)
    assert_close(model(tensor(x)), expected + 1.5 * x @ numpy(adapters["0.lora_A"]) @ b)


def test_training_lowers_the_loss_and_changes_only_the_adapters(builtins, rng):
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 4))
    quantize_model(model, "nvfp4")
    adapters = add_lora(model, ["0", "2"], rank=4)
    before = {name: numpy(value) for name, value in model.state_dict().items()}
    optimizer = paddle.optimizer.Adam(0.02, parameters=model.parameters())
    x, target, losses = tensor(normal(rng, 8, 32)), tensor(normal(rng, 8, 4)), []
    for _ in range(40):
        loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 10
    changed = [n for n, value in model.state_dict().items() if (numpy(value) != before[n]).any()]
    assert changed == list(adapters) == ["0.lora_A", "0.lora_B", "2.lora_A", "2.lora_B"]


def test_a_shared_layer_gets_one_adapter_and_earlier_adapters_still_train():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, shared, nn.Linear(4, 4))
    first = add_lora(model, ["1"])
    assert model[0] is model[1]
    assert list(add_lora(model, ["2"])) == [*first, "2.lora_A", "2.lora_B"]
    assert not any(parameter.stop_gradient for parameter in first.values())


@pytest.mark.parametrize("target", ["1", "1.base", "2"])
def test_only_linear_layers_without_an_adapter_get_one(target):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Embedding(4, 4))
    add_lora(model, ["1"])
    x = tensor(np.ones((1, 4), np.float32))
    before, names = numpy(model[0](x)), list(model.state_dict())
    with pytest.raises(ValueError, match=f"add_lora: targets must name linear .* '{target}'"):
        add_lora(model, ["0", target])
    assert list(model.state_dict()) == names
    assert_same_bits(model[0](x), before)


@pytest.mark.parametrize("holds_embedding", [False, True])
def test_adapters_under_recompute_get_their_gradients(builtins, rng, holds_embedding):
    model = nn.Sequential(nn.Embedding(5, 32), nn.Linear(32, 32), nn.Linear(32, 4))
    quantize_model(model)
    adapters, ids = add_lora(model, ["1", "2"]), tensor([3, 0])
    for parameter in adapters.values():
        parameter.set_value(normal(rng, *parameter.shape))
    expected = paddle.grad(model(ids).sum(), list(adapters.values()))
    first = (
        (lambda ids: model[1](model[0](ids)), ids) if holds_embedding else (model[1], model[0](ids))
    )
    options = {"preserve_rng_state": False}  # Paddle cannot do that on a CPU.
    recompute(model[2], recompute(*first, **options), **options).sum().backward()
    for parameter, right in zip(adapters.values(), expected):
        assert_same_bits(parameter.grad, numpy(right))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("cast_after", [False, True])
def test_a_16_bit_model_trains(builtins, dtype, cast_after):
    model = nn.Sequential(*(linear_of(np.ones((1, 1), np.float32)) for _ in "ab"))
    quantize_model(model)
    adapters = add_lora(model, ["*"], rank=1, alpha=2)
    for parameter in adapters.values():
        parameter.set_value(np.ones((1, 1), np.float32))
    if cast_after:
        model.to(dtype=np.dtype(dtype).name)
    y = model(tensor([[1]], dtype))
    assert_same_bits(y, np.full((1, 1), 9, dtype))
    y.backward()
    assert [numpy(parameter.grad).item() for parameter in adapters.values()] == [6] * 4


@pytest.mark.parametrize("cast", ["to", "decorate"])
def test_adapters_stay_float32(cast):
    model = nn.Sequential(nn.Linear(8, 8), GatedExperts(2, 8, 4))
    adapters = add_lora(model, ["0", "1"])
    before = {name: numpy(parameter) for name, parameter in adapters.items()}
    if cast == "to":
        model.to(dtype="float16")
    else:
        amp_initialize([model], "float16", None)  # All that `decorate` does, but only on a GPU.
    for name, parameter in model.named_parameters():
        assert parameter.dtype == (paddle.float32 if name in adapters else paddle.float16)
    for name, parameter in adapters.items():
        assert_same_bits(parameter, before[name])


def test_a_state_whose_adapters_an_earlier_release_had_cast():
    model = nn.Sequential(nn.Linear(8, 8))
    adapters = add_lora(model, ["0"])
    state = {name: tensor(np.full(own.shape, 1.5), bfloat16) for name, own in adapters.items()}
    model.set_state_dict(state)
    assert_same_bits(adapters["0.lora_B"], np.full((8, 8), 1.5, np.float32))


def test_an_adapted_layer_shows_the_attributes_of_its_base():
    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2))
    quantize_model(model, skip=["1"])
    weight = model[1].weight
    add_lora(model, ["*"])
    assert (model[0].in_features, model[0].format) == (8, "fp8_e4m3")
    assert model[1].weight is weight
    model[1].bias = None
    assert model[1].base.bias is None
    assert not hasattr(model[1], "missing")


def test_dropout_reaches_only_the_adapter_and_only_in_training(builtins):
    model = nn.Sequential(linear_of(np.ones((1, 1), np.float32)))
    for parameter in add_lora(model, ["0"], rank=1, alpha=3, dropout=0.25).values():
        parameter.set_value(np.ones((1, 1), np.float32))
    x = tensor(np.ones((4000, 1), np.float32))
    values, counts = np.unique(numpy(model(x)).round(4), return_counts=True)
    assert values.tolist() == [1, 5]
    assert 850 < counts[0] < 1150
    model.eval()
    assert (numpy(model(x)) == 4).all()


def test_a_frozen_adapter_stays_frozen():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    add_lora(model, ["0"])["0.lora_A"].stop_gradient = True
    assert [own.stop_gradient for own in add_lora(model, ["1"]).values()] == [True] + [False] * 3


def test_a_name_as_peft_spells_it_gets_a_hint():
    with pytest.raises(ValueError, match=r"Try '\*\.q_proj'"):
        add_lora(nn.Sequential(nn.Sequential(("q_proj", nn.Linear(4, 4)))), ["q_proj"])


def merged_with(q, update):
    """The values after merging, in a layer whose adapter is of full rank."""
    model = nn.Sequential(QuantizedLinear.from_quantized(q))
    a, b = add_lora(model, ["0"], len(update), len(update)).values()
    a.set_value(np.ascontiguousarray(update.T))
    b.set_value(np.eye(len(update), dtype=np.float32))
    merge_lora(model)
    return numpy(pco.dequantize(model[0].quantized_weight(), "float32"))


@pytest.mark.parametrize("format", ["int4", "int8", "uint4", "uint8"])
@pytest.mark.parametrize(("width", "size"), [(64, 32), (37, 7), (37, None)])
@pytest.mark.parametrize("is_reordered", [False, True])
def test_merging_moves_only_the_integers_that_it_must(
    builtins, rng, is_reordered, width, size, format
):
    q = pco.quantize(tensor(normal(rng, 6, width), bfloat16), format, size)
    if is_reordered:
        q = dataclasses.replace(q, order=tensor(np.argsort(rng.random((2, width))), np.int32))
    before = numpy(pco.dequantize(q, "float32"))
    update = np.zeros_like(before)
    assert_same_bits(merged_with(q, update) + 0, before + 0)
    update[3], update[4, 0] = normal(rng, width) * 20, 40
    found = merged_with(q, update)
    assert_same_bits(found[[0, 1, 2, 5]] + 0, before[[0, 1, 2, 5]] + 0)
    reach = np.abs(before + update).max(1, keepdims=True)
    assert (np.abs(found - before - update) < reach * (0.15 if "4" in format else 0.012)).all()


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp4_e2m1", "mxfp4", "nvfp4"])
def test_merging_nothing_into_small_floats(builtins, rng, format):
    q = pco.quantize(tensor(normal(rng, 6, 64)), format)
    found = merged_with(q, np.zeros((6, 64), np.float32))
    np.testing.assert_allclose(found, numpy(pco.dequantize(q)), 1e-6)


@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4", "int8", "uint4"])
def test_merging_keeps_an_update_far_below_a_step_on_average(builtins, rng, format):
    weight = normal(rng, 128, 1024)
    q = pco.quantize(tensor(weight), format)
    before = numpy(pco.dequantize(q))
    update = np.sign(normal(rng, 128, 1024)) * (before - weight).std() / 10
    found = merged_with(q, update)
    kept = ((found - before) * update).sum() / (update**2).sum()
    assert 0.85 < kept < 1.05  # The largest codes cannot grow.
    assert (found - before - update).std() < (before - weight).std()
    assert_same_bits(merged_with(q, update), found)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_layer_with_a_hook_is_not_merged(is_inside):
    model = nn.Sequential(nn.Linear(4, 4))
    add_lora(model, ["0"])
    (model[0].base if is_inside else model[0]).register_forward_post_hook(lambda *_: None)
    with pytest.raises(ValueError, match="'0' has a hook"):
        merge_lora(model)

"""After layers are replaced, all that refers to the model sees the new ones, or raises."""

import numpy as np
import paddle
import pytest
from paddle import nn

import support
from paddle_custom_ops.quantization import add_lora, load, quantize_model, save
from support import numpy, tensor

X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)


class Model(nn.Layer):
    def __init__(self, hold=lambda layer: [layer]):
        super().__init__()
        self.a, self.norm = nn.Linear(32, 32), nn.LayerNorm(32)
        self.norm.weight.set_value(paddle.rand([32]))
        self.steps = hold(self.a)

    def forward(self, x):
        return self.norm(self.steps[0](x))


def saved_output(folder, adapted=False):
    model = Model()
    quantize_model(model, "mxfp4")
    if adapted:
        add_lora(model, ["a"])["a.lora_B"].set_value(paddle.rand([8, 32]))
    save(model, folder)
    return numpy(model.norm(model.a(tensor(X))))


def assert_gives(function, expected):
    np.testing.assert_allclose(numpy(function(tensor(X))), expected, atol=1e-5)


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("format", [None, "mxfp4", "fp8_e4m3"])
@pytest.mark.parametrize("adapted", [False, True])
def test_a_traced_model_gives_the_saved_output(builtins, tmp_path, full_graph, format, adapted):
    if not full_graph:
        support.require_sot()
    expected, model = saved_output(tmp_path, adapted), Model()
    if format:
        quantize_model(model, format)
    if adapted:
        add_lora(model, ["a"])
    traced = paddle.jit.to_static(nn.Sequential(model), full_graph=full_graph)
    traced(tensor(X))
    load(model, tmp_path)
    assert_gives(traced, expected)


def test_a_traced_model_follows_quantize_model_and_add_lora(builtins):
    model = paddle.jit.to_static(Model(), full_graph=True)
    model(tensor(X))
    quantize_model(model, "mxfp4")
    assert_gives(model, numpy(model.norm(model.a(tensor(X)))))
    add_lora(model, ["a"])["a.lora_B"].set_value(paddle.rand([8, 32]))
    assert_gives(model, numpy(model.norm(model.a(tensor(X)))))


HOLDERS = {
    "a list": lambda layer: [layer],
    "a tuple": lambda layer: (layer,),
    "a dict": lambda layer: {0: layer},
    "its forward": lambda layer: [layer.forward],
    "its weight": lambda layer: [lambda x, weight=layer.weight: x @ weight],
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_layer_that_is_also_held_otherwise(tmp_path, holder):
    expected, model = saved_output(tmp_path), Model(HOLDERS[holder])
    load(model, tmp_path)
    assert_gives(model, expected)


@pytest.mark.parametrize("op", ["quantize_model", "load"])
def test_a_replaced_layer_raises(tmp_path, op):
    saved_output(tmp_path)
    model = Model(lambda layer: [lambda x: layer(x)])
    quantize_model(model) if op == "quantize_model" else load(model, tmp_path)
    with pytest.raises(ValueError, match=f"{op} has replaced this layer, which was 'a'"):
        model(tensor(X))


def test_a_model_that_is_quantized_alike_keeps_its_layers_and_its_memory(device, tmp_path):
    saved_output(tmp_path)
    quantize_model(model := Model(), "mxfp4")
    layer, addresses = model.a, [t.data_ptr() for t in model.state_dict().values()]
    load(model, tmp_path)
    assert model.a is layer
    assert [t.data_ptr() for t in model.state_dict().values()] == addresses


@pytest.mark.parametrize("saved_is_tied", [False, True])
def test_quantized_layers_get_the_saved_ties(tmp_path, saved_is_tied):
    models = []
    for is_tied in (saved_is_tied, not saved_is_tied):
        models.append(model := nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)))
        if is_tied:
            model[1].weight = model[0].weight
        quantize_model(model)
    save(models[0], tmp_path)
    load(model, tmp_path)
    assert_gives(model, numpy(models[0](tensor(X))))
    first, second = (layer.quantized_weight().codes for layer in model)
    assert (first is second) == saved_is_tied


def test_a_tie_between_a_float_layer_and_a_quantized_one_is_refused(tmp_path):
    saved, model = (nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)) for _ in "ab")
    quantize_model(saved, skip=["0"])
    save(saved, tmp_path)
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=r"ties '0\.weight' to its layer '1'"):
        load(model, tmp_path)


def test_only_a_lazy_model_gets_new_adapters(tmp_path):
    add_lora(saved := nn.Sequential(nn.Linear(32, 32)), ["0"])
    save(saved, tmp_path)
    with pytest.raises(ValueError, match="LazyGuard, or first call add_lora"):
        load(nn.Sequential(nn.Linear(32, 32)), tmp_path)
    with paddle.LazyGuard():
        model = nn.Sequential(old := nn.Linear(32, 32))
    load(model, tmp_path)
    assert_gives(model, numpy(saved(tensor(X))))
    with pytest.raises(ValueError, match="load has replaced this layer"):
        old(tensor(X))

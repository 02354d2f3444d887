"""quantize_model: which layers it swaps, and what it reports."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_custom_ops.quantization import QuantizedLinear, quantize_model
from test_quantized_linear import assert_close, normal, rounded

SAVED = 16 * 16 * 4 - (16 * 16 + 16 * 4)  # By one `square()`, in the default format.


def square():
    return nn.Linear(16, 16)


def swapped(model):
    return [name for name, layer in model.named_sublayers() if isinstance(layer, QuantizedLinear)]


def state_bytes(model):
    return sum(t.numpy().nbytes for t in model.state_dict().values())


def test_a_transformer_equals_one_with_rounded_weights(builtins, rng):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24), 2)
    model.eval()
    reference = copy.deepcopy(model)
    for layer in reference.sublayers():
        if isinstance(layer, nn.Linear):
            layer.weight.set_value(rounded(layer.weight.numpy(), "fp4_e2m1", 10))
    assert quantize_model(model, "fp4_e2m1", 10) == state_bytes(reference) - state_bytes(model)
    assert len(swapped(model)) == 12
    assert not any(layer.training for layer in model.sublayers())
    x = paddle.to_tensor(normal(rng, 2, 3, 16))
    assert_close(model(x), reference(x).numpy())
    assert quantize_model(model) == 0


def test_a_shared_layer_stays_shared_and_counts_once():
    shared = square()
    model = nn.Sequential(shared, shared, nn.LayerDict({"again": shared}))
    assert quantize_model(model) == SAVED
    assert isinstance(model[0], QuantizedLinear)
    assert model[0] is model[1] is model[2]["again"]


def test_linears_with_one_weight_share_codes_and_keep_their_biases():
    first, second = square(), square()
    second.weight = first.weight
    model = nn.Sequential(first, second)
    assert quantize_model(model) == SAVED
    assert model[0].quantized_weight().codes is model[1].quantized_weight().codes
    assert model[0].quantized_weight().scales is model[1].quantized_weight().scales
    assert model[0].bias is first.bias and model[1].bias is second.bias


@pytest.mark.parametrize(("owner", "skip"), [(lambda: nn.Embedding(16, 16), []), (square, ["0"])])
def test_a_weight_tied_to_a_layer_that_stays_is_left(owner, skip):
    model = nn.Sequential(owner(), square(), square())
    model[1].weight = model[0].weight
    assert quantize_model(model, skip=skip) == SAVED
    assert swapped(model) == ["2"]


def test_linears_that_may_compute_something_else_are_left():
    class Subclass(nn.Linear):
        pass

    hooked, patched = square(), square()
    hooked.register_forward_post_hook(lambda layer, x, y: 2 * y)
    patched.forward = lambda x: x
    model = nn.Sequential(
        Subclass(16, 16), hooked, patched, nn.utils.weight_norm(square()), square()
    )
    assert quantize_model(model) == SAVED
    assert swapped(model) == ["4"]


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        (["a"], ["ab.up", "ab.gate", "head"]),
        (["*.gate", "head"], ["a.up", "ab.up"]),
        (iter(["a.up"]), ["a.gate", "ab.up", "ab.gate", "head"]),
        (["same_head"], ["a.up", "a.gate", "ab.up", "ab.gate"]),
    ],
)
def test_skip(skip, expected):
    model = nn.LayerDict({n: nn.LayerDict({"up": square(), "gate": square()}) for n in ("a", "ab")})
    model["head"] = model["same_head"] = square()
    assert quantize_model(model, skip=skip) == SAVED * len(expected)
    assert swapped(model) == expected


def test_an_error_names_the_layer_and_changes_nothing():
    model = nn.Sequential(("good", square()), ("bad", square()))
    model.bad.weight.set_value(np.full((16, 16), np.inf, np.float32))
    with pytest.raises(ValueError, match="quantize_model: in model's layer 'bad'"):
        quantize_model(model)
    assert swapped(model) == []


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (TypeError, "model", []),
        (ValueError, "model", square()),
        (ValueError, "format", "int8"),
        (ValueError, "group_size", 0),
        (TypeError, "skip", "0"),
        (TypeError, "skip", None),
        (TypeError, "skip", [0]),
        (ValueError, "skip", ["typo"]),
    ],
)
def test_bad_arguments(error, name, value):
    with pytest.raises(error, match=f"quantize_model: {name} "):
        quantize_model(**{"model": nn.Sequential(nn.ReLU()), name: value})

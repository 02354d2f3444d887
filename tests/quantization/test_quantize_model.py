"""quantize_model: which layers it swaps, and what it reports."""

import copy
import fnmatch
import warnings

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_custom_ops.moe import GatedExperts, MoELayer
from paddle_custom_ops.quantization import QuantizedLinear, quantize_model, sublayers
from support import PADDLE_3, programs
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
    with pytest.raises(ValueError, match=r"'layers\.0\.self_attn\.q_proj' is quantized already"):
        quantize_model(model)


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
    with pytest.warns(UserWarning, match="left 0, of a subclass"):
        assert quantize_model(model, layers="linear") == SAVED
    assert swapped(model) == ["4"]


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        (["a"], ["ab.up", "ab.gate", "head"]),
        (["*.gate", "head"], ["a.up", "ab.up"]),
        (iter(["a.up"]), ["a.gate", "ab.up", "ab.gate", "head"]),
        (["?.[ug]*", "h*d"], ["ab.up", "ab.gate"]),
        (["*b.*"], ["a.up", "a.gate", "head"]),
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
        (ValueError, "format", "int3"),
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


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.block_size = 128

    def extra_repr(self):
        return "plain"


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class WithMethod(nn.Linear):
    def merge(self):
        return self.weight


def test_auto_takes_only_subclasses_that_compute_a_plain_product(builtins, rng):
    scaled, split, double, hooked = Plain(), Plain(), Plain(), Plain()
    scaled.scale = scaled.create_parameter([1])
    split.weight.is_distributed = True
    double.to(dtype="float64")
    hooked.register_forward_pre_hook(lambda layer, x: x)
    layers = Plain(), Doubling(16, 16), WithMethod(16, 16), scaled, split, double, hooked
    model = nn.Sequential(*layers, nn.Conv1D(2, 2, 2), nn.LayerNorm(16))
    saved = quantize_model(model)
    assert (saved, swapped(model), model[0].block_size) == (SAVED, ["0"], 128)
    assert saved.left == {
        "1": "its class Doubling has its own forward",
        "2": "its class WithMethod has its own merge",
        "3": "it has other parameters, buffers or sublayers than usual",
        "4": "its weight is split over several processes",
        "5": "its weight is float64",
        "6": "it has forward hooks",
        "7": "it is not a linear layer, an embedding or stacked experts",
    }
    expected = rounded(layers[0].weight.numpy(), "fp8_e4m3", None)
    assert_close(model[0](paddle.eye(16)), expected)


def test_linear_leaves_what_only_auto_takes():
    model = nn.Sequential(nn.Embedding(4, 4), GatedExperts(2, 4, 4), Plain(), Plain(), square())
    with pytest.warns(UserWarning, match="left 2 and 1 more, of a subclass of nn.Linear"):
        saved = quantize_model(model, layers="linear")
    assert (saved, list(saved.left)) == (SAVED, ["0", "1", "2", "3"])
    assert not hasattr(model[4], "weight")


def with_routers():
    def expert():
        return nn.LayerDict({"gate": square(), "up": square()})

    return nn.LayerDict(
        {
            "ours": MoELayer(
                nn.Sequential(square(), nn.Linear(16, 1)), [expert()], k=1, normalize=False
            ),
            "mixtral": nn.LayerDict({"gate": square(), "experts": nn.LayerList([square()])}),
            "jamba": nn.LayerDict({"router": square()}),
            "glu": expert(),
        }
    )


def test_auto_leaves_routers_and_takes_the_gates_of_mlps():
    model = with_routers()
    saved = quantize_model(model)
    assert list(saved.left) == ["ours.gate.0", "ours.gate.1", "mixtral.gate", "jamba.router"]
    assert set(saved.left.values()) == {"it is a router, or part of one"}
    assert {"ours.experts.0.gate", "glu.gate"} < set(swapped(model))
    assert saved == 5 * SAVED


def test_linear_warns_of_routers_before_it_changes_anything():
    model = with_routers()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match=r"quantizes the router ours\.gate\.0 and 3 more"):
            quantize_model(model, layers="linear")
        assert swapped(model) == []
        quantize_model(model, skip=["ours.gate", "mixtral.gate", "*.router"], layers="linear")
    with pytest.warns(UserWarning, match="router"):
        quantize_model(model, layers="linear")
    assert len(swapped(model)) == 9


def test_tied_embeddings_share_their_codes():
    model = nn.Sequential(nn.Embedding(16, 16), nn.Embedding(16, 16, padding_idx=1))
    model[1].weight = model[0].weight
    assert quantize_model(model) == SAVED
    assert model[0].quantized_weight().codes is model[1].quantized_weight().codes
    assert [bool(layer(paddle.to_tensor([1])).abs().sum() > 0) for layer in model] == [True, False]


@pytest.mark.parametrize("other", [square, nn.Identity])
def test_auto_leaves_both_where_a_tie_cannot_be_kept(other):
    model = nn.Sequential(nn.Embedding(16, 16), other())
    model[1].weight = model[0].weight
    saved = quantize_model(model)
    assert (saved, list(saved.left)) == (0, ["0", "1"])
    assert saved.left["0"] == "it shares its weight with 1, which stays"
    assert model[1].weight is model[0].weight


class ReadsWeights(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(7, 16), nn.Linear(16, 16)

    def forward(self, ids):
        x = nn.functional.linear(self.embedding(ids), self.linear.weight, self.linear.bias)
        return paddle.matmul(x, self.embedding.weight, transpose_y=True)


@pytest.mark.parametrize("mode", [programs.dygraph, programs.full_graph])
def test_after_auto_a_model_can_still_read_weights(builtins, mode):
    model, ids = ReadsWeights(), np.int64([3, 0])
    table = rounded(model.embedding.weight.numpy().T, "fp8_e4m3", None).T
    expected = table[ids] @ rounded(model.linear.weight.numpy(), "fp8_e4m3", None) @ table.T
    assert quantize_model(model).left == {}
    with pytest.warns(UserWarning, match="reads the weight of a quantized layer"):
        assert_close(mode(model, [ids], (), None, None)[0], expected)


def test_a_model_without_values_is_refused():
    with paddle.LazyGuard():
        model = nn.Sequential(square())
    with pytest.raises(ValueError, match="layer '0': weight must have values"):
        quantize_model(model)


@pytest.mark.skipif(not PADDLE_3, reason="a buffer takes no mark in Paddle 2.6")
def test_a_weight_that_data_parallel_leaves_alone_stays_marked():
    model = nn.Sequential(square(), square())
    model[0].weight.no_sync = True
    quantize_model(model)
    marks = [getattr(buffer, "no_sync", False) for buffer in model.buffers()]
    assert marks == [True, True, False, False]


def test_the_default_takes_stacked_experts_and_leaves_their_router():
    model = nn.Sequential(MoELayer(nn.Linear(16, 2), GatedExperts(2, 16, 16), k=2))
    assert list(quantize_model(model).left) == ["0.gate"]


def test_a_second_format_goes_to_the_layers_that_are_left():
    model = nn.Sequential(square(), square())
    quantize_model(model, "fp4_e2m1", skip=["1"])
    assert quantize_model(model) == SAVED
    assert [layer.format for layer in model] == ["fp4_e2m1", "fp8_e4m3"]


@pytest.mark.parametrize("pattern", ["{}", "*.{}", "{}.*"])
def test_each_name_is_compared_with_few_layers(monkeypatch, pattern):
    """Comparing every name with every layer took 26 s for a model of this size."""
    model = nn.LayerDict({f"e{i}": nn.LayerDict({f"e{i}": nn.Identity()}) for i in range(1800)})
    compared, stock = [], fnmatch.filter
    monkeypatch.setattr(fnmatch, "filter", lambda n, p: compared.extend(n) or stock(n, p))
    names = [pattern.format(name) for name in model]
    assert len(sublayers.matching("", "", list(sublayers.slots(model)), names)) == 1800
    assert len(compared) <= 1800


WRITES = {
    "set_value": lambda layer: layer.weight.set_value(np.ones((16, 16), np.float32)),
    "an index": lambda layer: layer.weight.__setitem__(0, 1),
    "a method": lambda layer: layer.weight.zero_(),
    "a view": lambda layer: layer.weight.T[0].zero_(),
    "detached": lambda layer: layer.weight.detach().copy_(paddle.ones([16, 16]), True),
    "an initializer": lambda layer: nn.initializer.Constant(0)(layer.weight),
    "data": lambda layer: layer.weight.data.copy_(paddle.ones([16, 16]), True),
    "a new parameter": lambda layer: setattr(layer, "weight", square().weight),
}
UNSTOPPABLE_WRITES = {
    "assign": lambda layer: paddle.assign(paddle.ones([16, 16]), layer.weight) is None,
    "a function": lambda layer: paddle.tensor.scale_(layer.weight, 2) is None,
}


@pytest.mark.filterwarnings("ignore:this reads the weight")
@pytest.mark.parametrize("write", [*WRITES, *UNSTOPPABLE_WRITES])
def test_a_write_to_the_weight_raises_at_once_or_at_the_next_call(write):
    model, x = nn.Sequential(square()), paddle.eye(16)
    quantize_model(model)
    before = model(x).tolist()
    if write in UNSTOPPABLE_WRITES:
        UNSTOPPABLE_WRITES[write](model[0])
    with pytest.raises(ValueError, match="cannot be written to"):
        WRITES[write](model[0]) if write in WRITES else model(x)
    assert model(x).tolist() == before


@pytest.mark.filterwarnings("ignore:this reads the weight")
def test_a_copy_of_the_weight_can_be_changed_and_saved(tmp_path):
    quantize_model(model := nn.Sequential(square()))
    assert not model[0].weight.clone().zero_().numpy().any()
    paddle.save(model[0].weight.clone(), str(tmp_path / "weight"))
    assert paddle.load(str(tmp_path / "weight")).tolist() == model[0].weight.tolist()

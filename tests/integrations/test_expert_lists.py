"""An accelerated block must notice every change to its experts between two calls.

The experts are plain layers here, so these tests need no PaddleNLP and also run on a GPU.
"""

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_custom_ops import moe
from paddle_custom_ops.integrations.paddlenlp import _experts, _fingerprints, accelerate
from paddle_custom_ops.quantization import add_lora, quantize_model
from support import tensor

HIDDEN, WIDTH, N_EXPERT, N_TOKEN = 32, 16, 3, 6


class Expert(nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(HIDDEN, WIDTH, bias_attr=False) for _ in "12")
        self.down_proj, self.act_fn = nn.Linear(WIDTH, HIDDEN, bias_attr=False), nn.Silu()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.fixture
def experts(builtins, monkeypatch):
    code = _fingerprints.fingerprint(Expert.forward)
    monkeypatch.setitem(_fingerprints.DESIGNS, code, "gated mlp")
    paddle.seed(0)
    return nn.LayerList(Expert() for _ in range(N_EXPERT))


def check(experts, is_fused=True, dtype="float32"):
    """Every token goes to every expert, so the result is the mean of theirs."""
    x = tensor(np.random.default_rng(0).standard_normal((N_TOKEN, HIDDEN)), dtype)
    routing = moe.route(paddle.zeros([N_TOKEN, N_EXPERT]), N_EXPERT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_experts, "run_experts" if is_fused else "call_experts", None)
        found = _experts.run(experts, x, routing, True)
    expected = np.mean([expert(x).numpy() for expert in experts], axis=0)
    np.testing.assert_allclose(found.numpy(), expected, atol=1e-5)
    return found


def ones(*shape):
    return paddle.create_parameter(shape, "float32", default_initializer=nn.initializer.Constant(1))


def add_biases(experts):
    for expert in experts:
        expert.down_proj.bias = ones(HIDDEN)


def use_gelu(experts):
    for expert in experts:
        expert.act_fn = nn.GELU()


def approximate_one_gelu(experts):
    use_gelu(experts)
    experts[1].act_fn = nn.GELU(approximate=True)


def adapt(experts, *targets, **options):
    for parameter in add_lora(experts, targets, **options).values():
        parameter.set_value(paddle.randn(parameter.shape) / 8)


def round_activations(experts, chosen):
    """Only those of gate and up, whose inputs have the same bits in the loop."""
    quantize_model(experts, "fp8_e4m3")
    for i in chosen:
        experts[i].gate_proj.activations = experts[i].up_proj.activations = "fp8"


def down(experts):
    return experts[1].down_proj


STILL_FUSED = {
    "new values": lambda e: down(e).weight.set_value(ones(WIDTH, HIDDEN)),
    "a new parameter": lambda e: setattr(down(e), "weight", ones(WIDTH, HIDDEN)),
    "a new linear": lambda e: setattr(e[1], "down_proj", Expert().down_proj),
    "a new expert": lambda e: e.__setitem__(1, Expert()),
    "one out and one in": lambda e: (e.__delitem__(0), e.append(Expert())),
    "biases": add_biases,
    "another activation": use_gelu,
    "quantization": lambda e: quantize_model(e, "fp8_e4m3"),
    "FP8 activations": lambda e: round_activations(e, range(N_EXPERT)),
    "integers": lambda e: quantize_model(e, "uint4", 16),
    "adapters": lambda e: adapt(e, "*_proj"),
    "adapters of up alone": lambda e: adapt(e, "*.up_proj", rank=3),
    "quantization and adapters": lambda e: (quantize_model(e, "mxfp4"), adapt(e, "*_proj")),
}
NO_LONGER_FUSED = {
    "a hook": lambda e: down(e).register_forward_post_hook(lambda _, __, y: 2 * y),
    "a hook before": lambda e: e[1].register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "a forward of its own": lambda e: setattr(e[1], "forward", paddle.tanh),
    "another class": lambda e: setattr(down(e), "__class__", Doubling),
    "one approximate GELU": approximate_one_gelu,
    "one bias": lambda e: setattr(down(e), "bias", ones(HIDDEN)),
    "one adapter": lambda e: adapt(e, "1.down_proj"),
    "two alphas": lambda e: (adapt(e, "0.up_proj", alpha=2), adapt(e, "[12].up_proj")),
    "FP8 activations of one": lambda e: round_activations(e, [1]),
    "weight_norm": lambda e: nn.utils.weight_norm(down(e)),
}


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("change", [*STILL_FUSED, *NO_LONGER_FUSED])
def test_a_change_between_calls(experts, change, learns):
    with paddle.set_grad_enabled(learns):
        check(experts)
        (STILL_FUSED | NO_LONGER_FUSED)[change](experts)
        check(experts, change in STILL_FUSED)


def test_a_hook_that_is_removed(experts):
    hook = NO_LONGER_FUSED["a hook"](experts)
    check(experts, is_fused=False)
    hook.remove()
    check(experts)


def test_a_cast(experts):
    with paddle.no_grad():
        check(experts)
        experts.to(dtype="float64")
        check(experts, dtype="float64")


def test_gradients_follow_the_mode_and_each_flag(experts):
    with paddle.no_grad():
        assert check(experts).stop_gradient
    experts[0].up_proj.weight.stop_gradient = True
    check(experts).sum().backward()
    assert [p.grad is None for p in experts.parameters()] == [False, True] + [False] * 7


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_the_gradients_of_adapters(experts, format):
    if format:
        quantize_model(experts, format)
    adapt(experts, "*.gate_proj", rank=5, alpha=3)
    adapt(experts, "*.up_proj", "*.down_proj", rank=2)
    trained = [parameter for parameter in experts.parameters() if not parameter.stop_gradient]
    x = tensor(np.random.default_rng(0).standard_normal((N_TOKEN, HIDDEN)), "float32")
    plain = sum(expert(x) for expert in experts) / N_EXPERT
    found, expected = (paddle.grad(y.square().sum(), trained) for y in (check(experts), plain))
    assert len(found) == 6 * N_EXPERT
    for own, right in zip(found, expected):
        np.testing.assert_allclose(own.numpy(), right.numpy(), atol=2e-5, rtol=1e-5)


def test_only_experts_that_differ_take_the_loop(experts, monkeypatch):
    def fails(*_):
        raise ValueError("a fault of the op")

    x, routing = paddle.ones([1, HIDDEN]), moe.route(paddle.zeros([1, N_EXPERT]), N_EXPERT)
    monkeypatch.setattr(_experts, "call_experts", fails)
    with pytest.raises(ValueError, match="a fault of the op"):
        _experts.run(experts, x, routing, True)
    for name, shape in (("gate", (HIDDEN, 8)), ("up", (HIDDEN, 8)), ("down", (8, HIDDEN))):
        setattr(experts[1], f"{name}_proj", nn.Linear(*shape, bias_attr=False))
    expected = np.mean([expert(x).numpy() for expert in experts], axis=0)
    np.testing.assert_allclose(_experts.run(experts, x, routing, True).numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["experts", "grouped_gemm_experts"])
def test_a_model_of_paddlefleet_is_refused_by_that_name(name):
    block = type("MoELayer", (nn.Layer,), {"__module__": "paddlefleet.transformer.moe"})()
    block.add_sublayer(name, nn.LayerList([Expert()]))
    with pytest.raises(ValueError, match=r"layers of PaddleFleet.* ends in Deprecated"):
        accelerate(nn.Sequential(block))

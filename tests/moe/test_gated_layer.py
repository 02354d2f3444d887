"""MoELayer with GatedExperts and the options of today's models, against NumPy."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp.auto_cast import amp_initialize
from paddle.distributed.fleet.utils import recompute

import paddle_custom_ops as pco
import published
import support
from layer_cases import HIDDEN, N_EXPERT, assert_close, gated_layer, masked_step, padded_data
from paddle_custom_ops._paddle import ops
from paddle_custom_ops.moe import GatedExperts, MoELayer
from support import assert_same_bits, manual, numpy, predictor, programs, reference, tensor
from support.programs import counting_sot_graphs


def state_of(layer):
    return {name: numpy(value).astype(np.float64) for name, value in layer.state_dict().items()}


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def weighted_experts(x, table, state):
    """Every expert on every token, summed by a `[tokens, n_expert]` table of weights."""
    projected = np.einsum("th,ehw->tew", x, state["experts.gate_up_proj"])
    inner = swiglu(*np.split(projected + state.get("experts.gate_up_bias", 0), 2, axis=2))
    outputs = np.einsum("tew,ewh->teh", inner, state["experts.down_proj"])
    return np.einsum("te,teh->th", table, outputs + state.get("experts.down_bias", 0))


def in_numpy(state, mask, factor):
    """What `gated_layer` gives for the input `state["x"]`."""
    x = state["x"][mask]
    logits = x @ state["gate.weight"] + state["gate.bias"]
    scores = reference.gate_scores(logits, "sigmoid")
    chosen = reference.choose(scores + state["selection_bias"], 2, 3, 2)
    load = np.bincount(chosen.ravel(), minlength=N_EXPERT)
    capacity = int(np.ceil(len(x) * 2 * factor / N_EXPERT)) if factor else len(x)
    kept = reference.prune_gate_by_capacity(chosen, np.full(N_EXPERT, capacity)) >= 0
    assert kept.all() == (factor is None)
    table = np.zeros(scores.shape)
    np.put_along_axis(table, chosen, reference.gate_weights(scores, chosen, True, 2.5) * kept, 1)
    y = np.zeros_like(state["x"])
    y[mask] = x @ state["shared_expert.weight"] + state["shared_expert.bias"]
    y[mask] += weighted_experts(x, table, state)
    return y, reference.gate_loss(logits, load, 2, "sigmoid", z_weight=0.25), load


@pytest.mark.parametrize("factor", [None, 0.75])
def test_results_and_gradients(builtins, rng, factor):
    layer, (x, seed, mask) = gated_layer(capacity_factor=factor), padded_data(3, 11)
    results, state = masked_step(layer, x, seed, mask), {**state_of(layer), "x": x.astype(float)}
    for name, expected in zip(["y", "loss", "load"], in_numpy(state, mask, factor)):
        np.testing.assert_allclose(results.pop(name), expected, 1e-5, 1e-5, err_msg=name)
    assert results.keys() == state.keys() - {"selection_bias"}
    assert not results["x"][~mask].any()

    def objective(name, change):
        y, loss, _ = in_numpy({**state, name: state[name] + change}, mask, factor)
        return (y * seed).sum() + loss / 2

    for name, gradient in results.items():
        direction = rng.standard_normal(gradient.shape)
        slope = (objective(name, 1e-6 * direction) - objective(name, -1e-6 * direction)) / 2e-6
        np.testing.assert_allclose((gradient * direction).sum(), slope, 1e-4, 1e-4, err_msg=name)


def test_inference_gives_the_same_results(builtins):
    layer, (x, _, mask) = gated_layer(capacity_factor=0.75), map(tensor, padded_data(20))
    expected = [numpy(result) for result in layer(x, mask)]
    with paddle.no_grad():
        for result, right in zip(layer(x, mask), expected):
            np.testing.assert_allclose(numpy(result), right, 1e-6, 1e-6, equal_nan=False)


@pytest.mark.parametrize("n_token", [0, 4])
def test_no_real_tokens(builtins, n_token):
    x, seed, mask = padded_data(2, n_token)
    results = masked_step(gated_layer(capacity_factor=1.0), x, seed, mask & False)
    assert results["y"].shape == x.shape
    assert [name for name, value in results.items() if value.any()] == []


class SwiGLU(nn.Layer):
    def __init__(self, hidden, width):
        super().__init__()
        self.gate, self.up = (nn.Linear(hidden, width, bias_attr=False) for _ in range(2))
        self.down = nn.Linear(width, hidden, bias_attr=False)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def test_a_block_of_deepseek_v3(builtins, rng):
    names = {"paddle": paddle, "pco": pco, "hidden": 16, "width": 8, "mlp": SwiGLU(16, 8)}
    layer = manual.run("moe.md", "topk_group=4", **names)["layer"]
    for name, value in layer.state_dict().items():
        spread = 0.05 if name == "selection_bias" else 0.3
        value.set_value(rng.normal(0, spread, value.shape).astype(np.float32))
    x, state = rng.standard_normal((40, 16), np.float32), state_of(layer)
    table = published.deepseek_v3(x @ state["gate.weight"], state["selection_bias"])
    gate, up, down = (state[f"shared_expert.{name}.weight"] for name in ("gate", "up", "down"))
    expected = weighted_experts(x, table, state) + swiglu(x @ gate, x @ up) @ down
    y, _, load = layer(tensor(x))
    np.testing.assert_allclose(numpy(y), expected, 1e-4, 1e-5)
    assert_same_bits(load, (table > 0).sum(0))


def bare_layer(dtype="float32", **options):
    """One that needs no kernel of Paddle's but `matmul`. Its weights are set without any, too."""
    layer = MoELayer(nn.Linear(32, 8, bias_attr=False), GatedExperts(8, 32, 16), 2, **options)
    rng = np.random.default_rng(0)
    for value in layer.state_dict().values():
        values = rng.normal(0, 0.2, value.shape).astype(dtype if value.ndim > 1 else "float32")
        tensor(values)._share_underline_tensor_to(value)
    return layer


OPTIONS = {"capacity_factor": 0.75, "selection_bias": True, "n_group": 4, "topk_group": 2}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "every option"])
def test_a_captured_graph_follows_new_routing(gpu, rng, options, training):
    support.require_tensor_cores()
    layer = bare_layer("bfloat16", **options)
    x = tensor(np.zeros((3, 50, 32), support.bfloat16))
    mask, results = tensor(np.ones((3, 50), bool)), []

    def run():
        with paddle.set_grad_enabled(training):
            return layer(x, mask if options else None)

    run()  # The first product makes cuBLAS's handle, which a capture does not allow.
    with support.captured(lambda: results.extend(run()) or results[0]) as replay:
        try:
            loads = set()
            for fresh in rng.standard_normal((2, *x.shape)):
                x.copy_(tensor(fresh.astype(support.bfloat16)), True)
                mask.copy_(tensor(rng.random(mask.shape) < 0.7), True)
                replay()
                loads.add(numpy(results[2]).tobytes())
                for i, expected in enumerate(run()):
                    assert_same_bits(results[i], numpy(expected))
                if options:
                    layer.update_bias(results[2], 0.05)
            assert len(loads) == 2
        finally:
            results.clear()


def test_a_subclass_may_have_its_own_shared_expert_and_bias():
    class Own(MoELayer):
        def __init__(self, *arguments):
            super().__init__(*arguments, normalize=True)
            self.shared_expert = nn.Linear(4, 4)
            self.register_buffer("selection_bias", paddle.to_tensor([0.0, 9.0]))

    parts, x = (nn.Linear(4, 2), [nn.Linear(4, 4), nn.Linear(4, 4)], 1), paddle.randn([20, 4])
    for result, right in zip(Own(*parts)(x), MoELayer(*parts, normalize=True)(x)):
        assert_same_bits(result, numpy(right))


@pytest.mark.parametrize("training", [False, True])
def test_the_gate_sees_zeros_for_padding(training):
    """It may mix the tokens, as a batch norm does."""
    layer, seen = MoELayer(nn.Linear(1, 2), GatedExperts(2, 1, 1), 1, normalize=True), []
    layer.gate.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
    with paddle.set_grad_enabled(training):
        layer(paddle.to_tensor([[np.nan], [3.0]]), tensor([False, True]))
    assert seen == [[[0], [3]]]


def test_a_forward_pass_ranks_once_in_few_calls(monkeypatch):
    called, run = [], ops.call
    monkeypatch.setattr(ops, "call", lambda op, *rest: called.append(op) or run(op, *rest))
    bare_layer(**OPTIONS)(paddle.randn([2, 3, 32]))
    assert called == [f"pco_moe_{op}" for op in ("route", "compact", "fused_experts", "gate_loss")]


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static(builtins, full_graph):
    if not full_graph:
        support.require_sot()
    layer, compiled = (gated_layer(capacity_factor=0.75) for _ in range(2))
    with counting_sot_graphs() as count:
        compiled = paddle.jit.to_static(compiled, full_graph=full_graph)
        for i, n_token in enumerate((7, 7, 8, 9)):
            inputs = padded_data(3, n_token)
            expected = masked_step(layer, *inputs)
            assert_close(masked_step(compiled, *inputs), expected, 1e-5)
            assert i > 1 or count() == (0 if full_graph else 1)
            for model in (layer, compiled):  # The program must see the new bias.
                model.update_bias(tensor(expected["load"]), 0.25)


def test_a_saved_layer_is_served(builtins, tmp_path):
    layer, path = gated_layer(capacity_factor=0.75), tmp_path / "model"
    layer.eval()
    batches = [dict(zip(["x", "mask"], padded_data(*shape)[::2])) for shape in [(3, 7), (1, 2)]]
    expected = [[numpy(t) for t in layer(*map(tensor, batch.values()))] for batch in batches]
    specs = [
        paddle.static.InputSpec([-1, -1, HIDDEN], "float32", "x"),
        paddle.static.InputSpec([-1, -1], "bool", "mask"),
    ]
    paddle.jit.save(paddle.jit.to_static(layer, specs, full_graph=True), str(path))
    served = predictor.predict({path: batches}, builtins, tmp_path)[path]
    for results, rights in zip(served, expected):
        assert_close(dict(enumerate(results)), dict(enumerate(rights)), 1e-5)


def test_a_layer_that_is_made_in_a_static_program():
    with programs.static_program():
        layer = MoELayer(
            nn.Linear(4, 2), GatedExperts(2, 4, 4), 1, normalize=True, selection_bias=True
        )
        load = layer(paddle.static.data("x", [-1, 4]))[2]
        executor = paddle.static.Executor("cpu")
        executor.run(paddle.static.default_startup_program())
        (result,) = executor.run(feed={"x": np.zeros((3, 4), np.float32)}, fetch_list=[load])
        assert result.tolist() == [3, 0]
        with pytest.raises(ValueError, match="update_bias: it runs only in dygraph"):
            layer.update_bias(load)


def test_updating_the_bias_evens_out_the_load(device, rng):
    layer = bare_layer(selection_bias=True, score="sigmoid")
    x = tensor(rng.normal(1, 1, (512, 32)), np.float32)
    loads = []
    with paddle.no_grad():
        for _ in range(60):
            load = layer(x)[2]
            layer.update_bias(load, 0.01)
            loads.append(numpy(load))
    assert loads[0].max() > 2 * 128
    assert loads[-1].max() < 1.3 * 128


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_routes_alike_and_updates_the_bias_once(builtins, reentrant):
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    plain, layer = gated_layer(), gated_layer()
    before, inputs = numpy(layer.selection_bias), padded_data(20)
    results = masked_step(layer, *inputs, lambda *given: recompute(layer, *given, **options))
    assert_close(results, masked_step(plain, *inputs), 1e-6)
    layer.update_bias(tensor(results["load"]))
    steps = np.sign(results["load"].mean() - results["load"]).astype(np.float32)
    assert_same_bits(layer.selection_bias, before + np.float32(0.001) * steps)


def test_the_manuals_training_step_updates_the_bias():
    layer, (x, _, mask) = gated_layer(), map(tensor, padded_data(20))
    before, optimizer = numpy(layer.selection_bias), paddle.optimizer.SGD(0.1, layer.parameters())
    names = {"layer": layer, "x": x, "mask": mask, "optimizer": optimizer, "objective": paddle.mean}
    manual.run("moe.md", "update_bias", **names)
    np.testing.assert_allclose(abs(numpy(layer.selection_bias) - before).max(), 0.001, 1e-3)


CASTS = {
    "to": lambda model: model.to(dtype="bfloat16"),
    # What `paddle.amp.decorate` does on a GPU. On the CPU it does nothing.
    "decorate": lambda model: amp_initialize([model], "bfloat16", None),
}


@pytest.mark.parametrize("cast", CASTS)
def test_the_bias_stays_float32(cast):
    layer = MoELayer(
        nn.Identity(), [nn.Identity()] * 2, 1, normalize=True, score="sigmoid", selection_bias=True
    )
    model, bias = nn.Sequential(nn.Linear(2, 2), layer), np.array([8, 8.01], np.float32)
    assert model.set_state_dict({**model.state_dict(), "1.selection_bias": bias}) == ([], [])
    CASTS[cast](model)
    assert model[0].weight.dtype == paddle.bfloat16
    assert_same_bits(model.state_dict()["1.selection_bias"], bias)
    assert layer(tensor(np.zeros((1, 2), support.bfloat16)))[2].tolist() == [0, 1]


def test_a_layer_without_a_bias_has_none_to_save_or_update():
    layer = bare_layer()
    assert list(layer.state_dict()) == ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]
    with pytest.raises(ValueError, match="Make it with selection_bias=True"):
        layer.update_bias(tensor([0] * 8))


@pytest.mark.parametrize("dtype", [np.float16, support.bfloat16])
def test_a_quantized_16_bit_layer_with_a_shared_expert(builtins, rng, dtype):
    layer = MoELayer(nn.Linear(32, 4), GatedExperts(4, 32, 32), 4, shared_expert=nn.Linear(32, 32))
    pco.quantization.quantize_model(layer)
    results = []
    for each in (np.float32, dtype):
        layer.to(dtype=np.dtype(each).name)
        x = tensor(np.linspace(-1, 1, 96).reshape(3, 32), each, grad=True)
        y = layer(x)[0]
        (grad,) = paddle.grad(y, x, tensor(np.ones((3, 32), each)))
        assert y.dtype == x.dtype
        results.append(np.float32([numpy(y), numpy(grad)]))
    np.testing.assert_allclose(*results, atol=0.05)

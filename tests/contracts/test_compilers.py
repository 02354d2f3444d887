"""Every op and layer under Paddle's graph passes: SOT's open sizes, CINN's shape inference, and the
predictor's fusions, layouts and constant folding."""

import gc
import inspect
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_custom_ops as pco
import support
from paddle_custom_ops._samples import SAMPLES
from sample_functions import call_of
from support import assert_same_bits, numpy, predictor, programs, tensor


def moe_layer(width, n_expert=4, k=2, factor=1.0):
    experts = [nn.Linear(width, width) for _ in range(n_expert)]
    return pco.moe.MoELayer(
        nn.Linear(width, n_expert), experts, k, capacity_factor=factor, normalize=True
    )


def quantized(width, n_out=3, bias=True):
    linear = nn.Linear(width, n_out, bias_attr=nn.initializer.Normal() if bias else False)
    return pco.quantization.QuantizedLinear(linear, group_size=None)


def first(results):
    return numpy(results[0] if isinstance(results, (tuple, list)) else results)


@pytest.mark.parametrize("make", [moe_layer, quantized])
def test_sot_runs_layers_of_other_sizes(device, rng, make):
    support.require_sot()
    support.require_builtins(device)
    sizes = [(8,), (16,), (16, 5), (12, 6), (12, 3, 1, 0.7), (4, 7, 3, 1.3)]
    for width, *rest in sizes:
        layer, x = (
            make(width, *rest[: 3 if make is moe_layer else 1]),
            rng.standard_normal((9, width), np.float32),
        )
        expected = first(layer(tensor(x)))
        result = first(paddle.jit.to_static(layer, full_graph=False)(tensor(x)))
        np.testing.assert_allclose(result, expected, 1e-5, 1e-6)


@pytest.mark.parametrize("kind", ["embedding", "experts"])
def test_sot_runs_other_quantized_layers_of_other_sizes(rng, kind):
    support.require_sot()
    for width in (8, 16, 24):
        if kind == "embedding":
            layer = pco.quantization.QuantizedEmbedding(nn.Embedding(9, width))
            x = tensor([[8, 0]])
        else:
            layer = pco.moe.MoELayer(nn.Linear(width, 4), pco.moe.GatedExperts(4, width, width), 2)
            pco.quantization.quantize_model(layer, layers="auto")
            x = tensor(rng.standard_normal((9, width), np.float32))
        expected = first(layer(x))
        np.testing.assert_allclose(
            first(paddle.jit.to_static(layer, full_graph=False)(x)), expected, 1e-5, 1e-6
        )


def round_trip(x):
    routing = pco.moe.route(x, 2, 3)
    return pco.moe.combine(pco.moe.dispatch(x, routing), routing)


def computed_logits(x):
    return pco.moe.route(x + x, 2)[0]


def row_wise(x):
    y = pco.dequantize(pco.quantize(x, group_size=None))
    return pco.masked_scatter(pco.sampling_scaling_penalties(y, 2), x > 0, x)


@pytest.mark.parametrize("function", [round_trip, computed_logits, row_wise])
def test_sot_follows_a_last_axis_that_changes(rng, function):
    support.require_sot()
    compiled = paddle.jit.to_static(function, full_graph=False)
    for shape in [(5, 4), (5, 8), (6, 16), (7, 3)]:
        x = rng.standard_normal(shape, np.float32)
        assert_same_bits(compiled(tensor(x)), numpy(function(tensor(x))))


def open_specs(function, arrays, wrt=()):
    return [
        paddle.static.InputSpec([-1, *a.shape[1:]], a.dtype.name, name, stop_gradient=i not in wrt)
        for i, (name, a) in enumerate(zip(inspect.signature(function).parameters, arrays))
    ]


@pytest.mark.skipif(not support.PADDLE_3, reason="Paddle 2.6 has no such pass")
@pytest.mark.parametrize("name", [*SAMPLES, "MoELayer", "QuantizedLinear"])
def test_symbolic_shape_inference(name):
    """A GPU build of Paddle 3 runs it in every `to_static`."""
    if name in SAMPLES:
        model, arrays, wrt = call_of(name)
        specs = open_specs(model, arrays, wrt)
    else:
        model = moe_layer(8) if name == "MoELayer" else quantized(8)
        specs = [paddle.static.InputSpec([-1, -1, 8], stop_gradient=False)]
    compiled = paddle.jit.to_static(model, specs, full_graph=True)
    program = getattr(compiled, "forward", compiled).concrete_program.main_program
    manager = paddle.pir.PassManager()
    paddle.base.libpaddle.pir.infer_symbolic_shape_pass(manager, program)
    manager.run(program)  # It raises at an op whose shapes it cannot infer.
    assert any(op.name().startswith("custom_op.pco_") for op in program.global_block().ops)


class Between(nn.Layer):
    """One of our ops or layers between two of Paddle's, which the predictor runs with oneDNN."""

    def __init__(self, before, ours):
        super().__init__()
        self.before, self.ours, self.after = (
            before,
            ours,
            nn.Sequential(nn.ReLU(), nn.Linear(16, 4)),
        )

    def forward(self, x):
        y = self.ours(self.before(x))
        return y, self.after(y)


class Applying(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def rows(x):
    return x.reshape([-1, 16])


def history(x):
    return paddle.ones_like(rows(x)[:, :1], "int64")


OURS = {
    "masked_scatter": lambda: Applying(
        lambda x: pco.masked_scatter(x, paddle.arange(16) % 3 == 0, x)
    ),
    "masked_scatter_": lambda: Applying(
        lambda x: pco.masked_scatter_(x, paddle.arange(16) % 3 == 0, x)
    ),
    "scaling": lambda: Applying(lambda x: pco.sampling_scaling_penalties(x, 2)),
    "scaling_": lambda: Applying(lambda x: pco.sampling_scaling_penalties_(x, 2)),
    "token": lambda: Applying(lambda x: pco.apply_token_penalties(rows(x), history(x), presence=1)),
    "quantize": lambda: Applying(lambda x: pco.dequantize(pco.quantize(x, "fp12_e4m7", 1))),
    "routing": lambda: Applying(lambda x: round_trip(rows(x))),
    "QuantizedLinear": lambda: quantized(16, 16),
    "QuantizedLinear without a bias": lambda: quantized(16, 16, bias=False),
    "MoELayer": lambda: nn.Sequential(moe_layer(16), Applying(lambda results: results[0])),
}
BEFORE = {
    "Conv2D": lambda: nn.Conv2D(8, 16, 1),
    "Conv2D, BatchNorm and pooling": lambda: nn.Sequential(
        nn.Conv2D(8, 16, 1), nn.BatchNorm2D(16), nn.AvgPool2D((2, 1))
    ),
    "Linear and LayerNorm": lambda: nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)),
    "transpose and scale": lambda: Applying(lambda x: x.transpose([0, 2, 1, 3]) * 2),
}


def save(model, x, path):
    model.eval()
    paddle.jit.save(
        paddle.jit.to_static(model, open_specs(model.forward, [x]), full_graph=True), str(path)
    )


@pytest.mark.parametrize("before", BEFORE)
def test_between_built_in_ops_in_the_predictor(rng, tmp_path, before):
    paddle.seed(0)
    batches, expected = {}, {}
    for name, make in OURS.items():
        model, path = Between(BEFORE[before](), make()), tmp_path / name
        model.eval()
        batches[path] = [{"x": rng.standard_normal((n, 8, 4, 16), np.float32)} for n in (2, 3)]
        with paddle.no_grad():
            expected[path] = [[numpy(t) for t in model(tensor(b["x"]))] for b in batches[path]]
        save(model, batches[path][0]["x"], path)
    for path, served in predictor.predict(batches, "cpu", tmp_path).items():
        for results, rights in zip(served, expected[path]):
            for result, right in zip(results, rights):
                np.testing.assert_allclose(result, right, 1e-4, 1e-4, err_msg=path.name)


class Rounding(nn.Linear):
    def forward(self, x):
        fresh = pco.quantize(self.weight, "fp4_e2m1", stochastic_rounding=True)
        return x + pco.dequantize(fresh)


def test_the_predictor_rounds_a_weight_anew_on_each_run(builtins, tmp_path):
    model, x, path = Rounding(4, 64), np.zeros((4, 64), np.float32), tmp_path / "model"
    save(model, x, path)
    runs = np.concatenate(predictor.predict({path: [{"x": x}] * 200}, builtins, tmp_path)[path])
    assert not np.array_equal(runs[0], runs[1])
    np.testing.assert_allclose(runs.mean(0), numpy(model.weight), atol=0.02)


def halve_twice(x):
    pco.sampling_scaling_penalties_(x, 2.0)
    pco.sampling_scaling_penalties_(x, 2.0)
    return x + 0


def read_between_updates(x):
    first = x + 1
    second = pco.sampling_scaling_penalties_(x, 2.0) + 1
    pco.sampling_scaling_penalties_(x, 2.0)
    return paddle.concat([first, second, x + 1])


def mix_three_updates(x, weight):
    pco.sampling_scaling_penalties_(x, 2.0)
    pco.masked_scatter_(x, x < 0, weight)
    pco.sampling_scaling_penalties_(x, 2.0)
    return x + 0


class Halving(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", tensor([8], np.float32))

    def forward(self, x):
        return x + halve_twice(self.level)


@pytest.mark.parametrize("full_graph", [True, False])
def test_several_updates_of_one_tensor(builtins, full_graph):
    if not full_graph:
        support.require_sot()
    x = tensor([8], np.float32)
    assert paddle.jit.to_static(halve_twice, full_graph=full_graph)(x).tolist() == [2]
    assert x.tolist() == [2]

    compiled = paddle.jit.to_static(read_between_updates, full_graph=full_graph)
    assert compiled(x).tolist() == [3, 2, 1.5]

    x, weight = tensor([8, -1], np.float32), tensor([6], np.float32, grad=True)
    with paddle.no_grad():
        result = paddle.jit.to_static(mix_three_updates, full_graph=full_graph)(x, weight)
    assert x.tolist() == result.tolist() == [2, 3]

    layer = paddle.jit.to_static(Halving(), full_graph=full_graph)
    for level in (2, 0.5):
        assert layer(tensor([0], np.float32)).tolist() == layer.level.tolist() == [level]


def add_after_update(x):
    pco.sampling_scaling_penalties_(x, 2.0)
    return x + 1


def return_the_updated(x):
    return pco.sampling_scaling_penalties_(x, 2.0)


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize(("function", "added"), [(add_after_update, 1), (return_the_updated, 0)])
def test_an_updated_argument_is_not_reused_as_a_temporary(builtins, function, added, full_graph):
    if not full_graph:
        support.require_sot()
    compiled = paddle.jit.to_static(function, full_graph=full_graph)
    for value in (8, 16, 4):
        x = tensor([value], np.float32)
        assert (compiled(x).tolist(), x.tolist()) == ([value / 2 + added], [value / 2])


def test_a_program_with_an_update_is_freed():
    def build():
        with programs.static_program():
            pco.sampling_scaling_penalties_(paddle.static.data("x", [2]), 2)
            return weakref.ref(paddle.static.default_main_program())

    program = build()
    gc.collect()
    assert program() is None


def test_several_updates_of_a_persistable_variable():
    with programs.static_program():
        level = paddle.create_parameter(
            [1], "float32", default_initializer=nn.initializer.Constant(8)
        )
        level.stop_gradient = True
        result = pco.sampling_scaling_penalties_(pco.sampling_scaling_penalties_(level, 2), 2)
        executor = paddle.static.Executor("cpu")
        executor.run(paddle.static.default_startup_program())
        assert [executor.run(fetch_list=[result])[0].tolist() for _ in range(2)] == [[2], [0.5]]


VIEWS = [lambda x: x[:1], lambda x: x.reshape([-1]), lambda x: x.t(), lambda x: x.unbind()[0]]


@pytest.mark.parametrize("updated", ["the view", "its base"])
@pytest.mark.parametrize("make_view", VIEWS)
def test_an_update_that_would_miss_a_view_is_refused(make_view, updated):
    with programs.static_program(), pytest.raises(ValueError, match="share this one's memory"):
        x = paddle.static.data("x", [2, 2])
        view = make_view(x)
        pco.sampling_scaling_penalties_(view if updated == "the view" else x, 2)


@pytest.mark.parametrize("traced_before", [False, True])
def test_saving_an_update_of_a_buffer_is_refused(tmp_path, traced_before):
    layer = paddle.jit.to_static(Halving(), [paddle.static.InputSpec([1])], full_graph=True)
    if traced_before:
        layer(tensor([0], np.float32))
    with pytest.raises(ValueError, match="a saved program cannot update a buffer"):
        paddle.jit.save(layer, str(tmp_path / "model"))


def test_saving_an_update_of_a_parameter_is_refused(tmp_path):
    with programs.static_program(), pytest.raises(ValueError, match="cannot update a buffer"):
        x, level = paddle.static.data("x", [1]), paddle.create_parameter([1], "float32")
        level.stop_gradient = True
        y = x + pco.sampling_scaling_penalties_(level, 2)
        executor = paddle.static.Executor("cpu")
        executor.run(paddle.static.default_startup_program())
        paddle.static.save_inference_model(str(tmp_path / "model"), [x], [y], executor)

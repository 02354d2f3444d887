"""Each op in dygraph, AMP, both kinds of to_static, paddle.static, and after jit.save."""

import numpy as np
import paddle
import pytest
from paddle.jit.sot.utils import InnerError

import paddle_custom_ops as pco
import support
from paddle_custom_ops._samples import SAMPLES
from sample_functions import call_of
from support import assert_same_bits, programs, reference, tensor

RNG = np.random.default_rng(0)
X, SEED = RNG.standard_normal((2, 6, 40), np.float32)
VALUE = RNG.standard_normal((5, 40), np.float32)
# SOT wraps whatever is raised while it traces, also by Paddle's own functions.
ERRORS = (ValueError, InnerError)
MASK = RNG.random((6, 40)) < 0.5


@pytest.fixture
def run(mode, device, tmp_path):
    if mode is programs.sot:
        support.require_sot()
    if mode is programs.saved:
        support.require_builtins(device)  # jit.save adds one.

    def run(function, arrays, wrt=(), seed=None):
        return mode(function, arrays, wrt, seed, tmp_path)

    run.casts_products = mode is programs.amp and device == "gpu"
    return run


def scatter(x, mask, value):
    return pco.masked_scatter(x, mask, value)


def scatter_and_read_again(x, mask, value):
    copy = x.clone()
    pco.masked_scatter_(copy, mask, value)
    return copy.clone()


def scatter_and_use_the_result(x, mask, value):
    return pco.masked_scatter_(x.clone(), mask, value).clone()


def capacity(asked, capacity, ids):
    granted = pco.limit_by_capacity(asked, capacity, 2)
    return granted, pco.prune_gate_by_capacity(ids, granted, 3, 2)


LOGITS = X[:, :4].copy()
PRODUCTS = ("grouped_matmul", "fused_experts", "quantized_matmul", "linear_cross_entropy")


def gradient_cases():
    """Each sample that has gradients: with all of them, and with each alone."""
    for name in SAMPLES:
        positions = call_of(name).differentiable
        for wrt in sorted({positions, *((i,) for i in positions)} - {()}):
            yield pytest.param(name, wrt, id=f"{name}-{wrt}")


def assert_as_in_dygraph(run, name, wrt=()):
    function, arrays, _ = call_of(name)
    if run.casts_products and name.startswith(PRODUCTS):
        pytest.skip("it follows auto_cast, which its family's tests check")
    seed = None
    if wrt:
        (out, *_) = programs.dygraph(function, arrays, (), None, None)
        seed = np.random.default_rng(0).standard_normal(out.shape).astype(out.dtype)
    expected = programs.dygraph(function, arrays, wrt, seed, None)
    results = run(function, arrays, wrt, seed)
    assert len(results) == len(expected)
    for result, right in zip(results, expected):
        np.testing.assert_array_equal(result, right, strict=True)  # jit.save turns -0 into 0.


@pytest.mark.parametrize("mode", programs.INFERENCE_MODES[1:])
@pytest.mark.parametrize("name", SAMPLES)
def test_same_results_as_in_dygraph(run, name):
    assert_as_in_dygraph(run, name)


@pytest.mark.parametrize("mode", programs.TRAINING_MODES[1:])
@pytest.mark.parametrize(("name", "wrt"), list(gradient_cases()))
def test_same_gradients_as_in_dygraph(run, name, wrt):
    assert_as_in_dygraph(run, name, wrt)


@pytest.mark.parametrize("mode", programs.INFERENCE_MODES)
class TestInference:
    @pytest.mark.parametrize("function", [scatter, scatter_and_read_again])
    def test_scatter(self, run, function):
        (out,) = run(function, [X, MASK, VALUE])
        assert_same_bits(out, reference.masked_scatter(X, MASK, VALUE))

    def test_capacity(self, run):
        asked, limit, ids = np.array([[1, 2, 2], [8, 3, 6]]), np.full(3, 5), RNG.integers(-1, 6, 50)
        granted, kept = run(capacity, [asked, limit, ids])
        assert granted.tolist() == [[1, 2, 2], [4, 3, 3]]
        assert_same_bits(kept, reference.prune_gate_by_capacity(ids, granted))

    def test_a_bad_value_is_a_value_error(self, run):
        with pytest.raises(ValueError, match="but value has only 40"):
            run(scatter, [X, MASK, VALUE[:1]])

    def test_a_bad_shape_is_a_value_error(self, run, mode):
        error = ERRORS if mode is programs.sot else ValueError
        with pytest.raises(error, match="must broadcast"):
            run(scatter, [X, MASK[:4], VALUE])


@pytest.mark.parametrize("mode", programs.TRAINING_MODES)
@pytest.mark.parametrize("wrt", [(0, 2), (0,), (2,)], ids=["both", "x", "value"])
class TestTraining:
    def check(self, run, function, x, wrt):
        out, *grads = run(function, [x, MASK, VALUE], wrt, SEED)
        assert_same_bits(out, reference.masked_scatter(x, MASK, VALUE))
        expected = reference.masked_scatter_grad(x.shape, MASK, VALUE.shape, SEED)
        for grad, i in zip(grads, wrt):
            np.testing.assert_allclose(grad, expected[i // 2], atol=0 if x is X else 1e-6, rtol=0)

    @pytest.mark.parametrize("x", [X, X[:1]], ids=["whole", "broadcast"])
    def test_scatter(self, run, x, wrt):
        self.check(run, scatter, x, wrt)

    @pytest.mark.parametrize("function", [scatter_and_read_again, scatter_and_use_the_result])
    def test_scatter_in_place(self, run, builtins, mode, function, wrt):
        if mode in (programs.dygraph, programs.amp):
            self.check(run, function, X, wrt)
        else:
            with pytest.raises(ERRORS, match="cannot differentiate an in-place update"):
                self.check(run, function, X, wrt)


@pytest.mark.parametrize("full_graph", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_to_static_updates_the_callers_tensor(device, full_graph, grad):
    def update(x, mask, value):
        pco.masked_scatter_(x, mask, value)
        return mask.clone()

    x = tensor(X)
    with paddle.no_grad():
        paddle.jit.to_static(update, full_graph=full_graph)(
            x, tensor(MASK), tensor(VALUE, grad=grad)
        )
    assert_same_bits(x, reference.masked_scatter(X, MASK, VALUE))


def test_an_update_in_a_static_branch_is_refused():
    def update(x, mask, value):
        if x.sum() > 0:
            pco.masked_scatter_(x, mask, value)
        return x * x

    with pytest.raises(ValueError, match="inside a branch or loop"):
        paddle.jit.to_static(update, full_graph=True)(tensor(X), tensor(MASK), tensor(VALUE))


def test_a_saved_layer_keeps_its_update_of_a_computed_tensor(tmp_path):
    class Embed(paddle.nn.Linear):
        def forward(self, x, mask):
            hidden = paddle.nn.functional.linear(x, self.weight)
            pco.masked_scatter_(hidden, mask, x)
            return hidden * 2

    layer, inputs = Embed(40, 40), [tensor(X), tensor(MASK)]
    expected = layer(*inputs).numpy()
    specs = [paddle.static.InputSpec(array.shape, array.dtype.name) for array in (X, MASK)]
    paddle.jit.save(paddle.jit.to_static(layer, specs, full_graph=True), str(tmp_path / "model"))
    with paddle.no_grad():
        np.testing.assert_allclose(
            paddle.jit.load(str(tmp_path / "model"))(*inputs), expected, 1e-5
        )


def test_an_integer_input_asks_for_no_gradient(builtins, tmp_path):
    """Although its `InputSpec` does by default."""

    class Step(paddle.nn.Layer):
        def forward(self, lengths):
            k, v, logits = (paddle.full(shape, 2.0) for shape in ([1, 2, 1, 1],) * 2 + ([1, 3],))
            q = pco.append_kv_(k, v, paddle.full([1, 1, 3], 5.0), lengths)
            pco.apply_token_penalties_(logits, lengths.unsqueeze(1), repetition=2)
            return pco.attention(q, k, v, lengths=lengths), logits + 0

    specs, path = [paddle.static.InputSpec([1], "int64")], str(tmp_path / "step")
    paddle.jit.save(paddle.jit.to_static(Step(), specs, full_graph=True), path)
    attended, logits = paddle.jit.load(path)(tensor([1]))
    assert (attended.item(), logits.tolist()) == (5, [[2, 1, 2]])


def test_no_grad_records_nothing(device):
    with paddle.no_grad():
        assert scatter(tensor(X, grad=True), tensor(MASK), tensor(VALUE)).stop_gradient


def test_sot_follows_changing_sizes_and_integers(device):
    support.require_sot()

    def limit(asked, capacity, n_worker):
        return pco.limit_by_capacity(asked, capacity, n_worker)

    compiled = paddle.jit.to_static(limit, full_graph=False)
    for n_worker in range(2, 7):
        asked, room = np.full((n_worker, 3), 2), np.array([3, 5, 9])
        expected = reference.limit_by_capacity(asked, room, n_worker)
        assert_same_bits(compiled(tensor(asked), tensor(room), n_worker), expected)


@pytest.mark.parametrize("layout", ["planar", "packed"])
@pytest.mark.skipif(not support.SOT_TRACES_OBJECTS, reason="SOT traces quantization from 3.1 on")
def test_sot_follows_changing_sizes_through_quantization(layout):
    def round_trip(x):
        return pco.dequantize(pco.quantize(x, layout=layout))

    compiled = paddle.jit.to_static(round_trip, full_graph=False)
    for shape in [(2, 3, 4), (3, 3, 4), (4, 5, 4), (5, 4, 4), (3, 6, 8), (2, 7, 6)]:
        x = np.resize(X, shape)
        assert_same_bits(compiled(tensor(x)), reference.quantize(x, "fp8_e4m3", 128)[2])


def test_a_routing_can_leave_and_enter_a_full_graph_function():
    def choose(logits):
        return pco.moe.route(logits, 2, pco.moe.expert_capacity(logits.shape[0], 4, 2))

    def move(x, routing):
        return pco.moe.combine(pco.moe.dispatch(x, routing), routing)

    expected = move(tensor(X), choose(tensor(LOGITS))).numpy()
    routing = paddle.jit.to_static(choose, full_graph=True)(tensor(LOGITS))
    for function in (move, paddle.jit.to_static(move, full_graph=True)):
        assert_same_bits(function(tensor(X), routing), expected)


def test_a_value_left_over_from_a_program_is_refused():
    def quantize(x):
        return pco.quantize(x)

    q = paddle.jit.to_static(quantize, full_graph=True)(tensor(X))
    with pytest.raises(TypeError, match="left over from a static program"):
        pco.dequantize(q)

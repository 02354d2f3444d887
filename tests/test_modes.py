"""Each op in dygraph, AMP, both kinds of to_static, paddle.static, and after jit.save."""

import sys

import numpy as np
import paddle
import pytest
from paddle.jit.sot.utils import InnerError

import paddle_custom_ops as pco
import programs
import reference
import support
from support import assert_same_bits, tensor

RNG = np.random.default_rng(0)
X, SEED = RNG.standard_normal((2, 6, 40), np.float32)
VALUE = RNG.standard_normal((5, 40), np.float32)
# SOT wraps whatever is raised while it traces, also by Paddle's own functions.
ERRORS = (ValueError, InnerError)
HAS_SOT = support.PADDLE_3 or sys.version_info < (3, 12)
needs_sot = pytest.mark.skipif(not HAS_SOT, reason="Paddle 2.6 has no SOT on Python 3.12")
MASK = RNG.random((6, 40)) < 0.5


@pytest.fixture
def run(mode, device, tmp_path):
    if mode is programs.sot and not HAS_SOT:
        pytest.skip("Paddle 2.6 has no SOT on Python 3.12")
    if mode is programs.saved and not support.builtins_work(device):
        pytest.skip("jit.save adds a built-in op, and this Paddle has none for this GPU")
    return lambda function, arrays, wrt=(), seed=None: mode(function, arrays, wrt, seed, tmp_path)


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


def route_and_move(x, logits):
    routing = pco.moe.route(logits, 2, 3, priority="score")
    return pco.moe.combine(pco.moe.dispatch(x, routing), routing), routing.counts


def assign_and_move(x, weights, experts):
    routing = pco.moe.assign(experts, weights, 4)
    return pco.moe.combine(pco.moe.dispatch(x, routing), routing), routing.slots


def indices(ids, weights, draws, cum_count):
    kept = pco.random_routing(ids, weights, draws)
    return pco.number_count(kept, 4), pco.assign_pos(kept, cum_count)


def planar(x, indexes):
    q = pco.quantize(x, "fp6_e3m2", 16)
    return pco.dequantize(q), pco.selective_dequantize(q, indexes, "float16")


def packed(x):
    q = pco.quantize(x, "fp4_e2m1", None, stochastic_rounding=True, seed=2**40, layout="packed")
    return pco.dequantize(q), pco.get_scales(q)


def penalize(logits, penalties):
    return pco.sampling_scaling_penalties(pco.sampling_scaling_penalties(logits, 1.5), penalties)


def penalize_in_place(logits, ids, presence):
    copy = logits.clone()
    pco.sampling_scaling_penalties_(copy, 2)
    pco.apply_token_penalties_(copy, ids, repetition=1.3, presence=presence)
    return copy.clone()


# At which SOT breaks the graph on Paddle 2.6.
for function in (route_and_move, assign_and_move, planar, packed):
    function.makes_an_object = True

LOGITS, WEIGHTS, EXPERTS = X[:, :4].copy(), X[:, 4:6].copy(), RNG.integers(0, 4, (6, 2))
MOE_CALLS = [(route_and_move, [X, LOGITS]), (assign_and_move, [X, WEIGHTS, EXPERTS])]
CALLS = [
    *MOE_CALLS,
    (indices, [EXPERTS, WEIGHTS, X[:, 6].copy(), np.arange(1, 9, 2)]),
    (planar, [X, np.array([5, 0])]),
    (packed, [X]),
    (penalize, [X, np.abs(SEED)]),
    (penalize_in_place, [X, EXPERTS, X[:, 7].copy()]),
]


def assert_as_in_dygraph(run, function, arrays, wrt=()):
    expected = programs.dygraph(function, arrays, wrt, SEED, None)
    results = run(function, arrays, wrt, SEED)
    assert len(results) == len(expected)
    for result, right in zip(results, expected):
        np.testing.assert_array_equal(result, right, strict=True)  # jit.save turns -0 into 0.


@pytest.mark.parametrize("mode", programs.TRAINING_MODES[1:])
@pytest.mark.parametrize("wrt", [(0, 1), (0,), (1,)], ids=["both", "x", "gate"])
@pytest.mark.parametrize(("function", "arrays"), MOE_CALLS)
def test_training_a_moe(run, function, arrays, wrt):
    assert_as_in_dygraph(run, function, arrays, wrt)


@pytest.mark.parametrize("mode", programs.TRAINING_MODES[1:])
def test_training_through_penalties(run):
    assert_as_in_dygraph(run, penalize, [X, np.abs(SEED)], (0,))


@pytest.mark.parametrize("mode", programs.INFERENCE_MODES[1:])
@pytest.mark.parametrize(("function", "arrays"), CALLS)
def test_same_results_as_in_dygraph(run, function, arrays):
    assert_as_in_dygraph(run, function, arrays)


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


def test_no_grad_records_nothing(device):
    with paddle.no_grad():
        assert scatter(tensor(X, grad=True), tensor(MASK), tensor(VALUE)).stop_gradient


@needs_sot
def test_sot_follows_changing_sizes_and_integers(device):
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

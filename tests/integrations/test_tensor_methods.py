"""Paddle's own `masked_scatter` functions and methods, running on our op.

Paddle 2.6 has none of them. There the results are compared with NumPy's only.
"""

import contextlib

import numpy as np
import paddle
import pytest
from paddle import distributed
from paddle.base import framework

from paddle_custom_ops._paddle import ops
from paddle_custom_ops.integrations import tensor_methods
from support import DTYPES, PADDLE_3, assert_same_bits, numpy, programs, require_sot, tensor

needs_paddles = pytest.mark.skipif(not PADDLE_3, reason="Paddle 2.6 has no masked_scatter")
pytestmark = pytest.mark.filterwarnings("ignore:In static graph mode")


def function(x, mask, value):
    return paddle.masked_scatter(x=x, mask=mask, value=value, name="placed")


def method(x, mask, value):
    return x.masked_scatter(mask, value)


def function_in_place(x, mask, value):
    return paddle.masked_scatter_(x.clone(), mask, value, "placed")


def method_in_place(x, mask, value):
    return x.clone().masked_scatter_(value=value, mask=mask, name="placed")


FORMS = [function, method, function_in_place, method_in_place]
each_method = pytest.mark.parametrize("form", [method, method_in_place])


@contextlib.contextmanager
def patched():
    """Yields a list, which gains the name of each of our ops that runs or enters a program."""
    names = []

    def spy(original):
        def call(name, *arguments):
            results = original(name, *arguments)
            names.append(name)
            return results

        return call

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ("run_in_paddle", "_append_to_legacy_program"):
            monkeypatch.setattr(ops, name, spy(getattr(ops, name)))
        monkeypatch.setattr(ops, "run_directly", lambda *_: None)
        tensor_methods.patch()
        try:
            yield names
        finally:
            tensor_methods.unpatch()


def arrays(x=(2, 3), mask=(2, 3), value=(7,), dtype=np.float32):
    def counting(shape):
        return np.arange(int(np.prod(shape))).reshape(shape)

    return [
        np.asarray(counting(x), dtype),
        np.asarray(counting(mask) % 3 != 1),
        np.asarray(counting(value) + 20, dtype),
    ]


def expected(x, mask, value, seed):
    """The result, and the gradients of x and value."""
    mask = np.broadcast_to(mask, x.shape)
    result, value_grad = x.copy(), np.zeros_like(value)
    result[mask] = value.ravel()[: mask.sum()]
    value_grad.flat[: mask.sum()] = seed[mask]
    return [result, np.where(mask, np.float32(0), seed), value_grad]


def outcome(call):
    try:
        return [(str(t.dtype), list(t.shape), numpy(t).tolist()) for t in call()]
    except Exception as error:
        return type(error)


def compare(call):
    """Checks that the patch keeps the tensors or the exception. Returns whether our op ran."""
    before = outcome(call)
    with patched() as names:
        assert outcome(call) == before
    return bool(names)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", [*programs.TRAINING_MODES, programs.saved])
def test_results_and_gradients_in_every_mode(mode, form, builtins, tmp_path):
    if mode is programs.sot:
        require_sot()
    inputs, seed = arrays(), arrays()[0] + 1
    is_static = mode not in (programs.dygraph, programs.amp)
    only_forward = mode is programs.saved or (
        is_static and not PADDLE_3 and form in (function_in_place, method_in_place)
    )
    wrt = () if only_forward else (0, 2)
    with patched() as names:
        results = mode(form, inputs, wrt, seed, tmp_path)
    assert any(name.startswith("pco_masked_scatter") for name in names)
    wanted = expected(*inputs, seed)[: 1 + len(wrt)]
    np.testing.assert_equal(results, wanted)
    if mode is programs.saved:
        assert any(b"pco_masked_scatter" in path.read_bytes() for path in tmp_path.iterdir())
    if PADDLE_3:
        np.testing.assert_equal(results, mode(form, inputs, wrt, seed, tmp_path))


@each_method
@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 4), (2, 3, 1), (6, 4)],
        [(2, 3), (3,), (2, 2)],
        [(2, 3), (), (6,)],
        [(), (), ()],
        [(1,) * 7 + (3,), (3,), (2,)],
    ],
    ids=str,
)
def test_shapes_that_ours_serves(shapes, form, builtins):
    inputs = arrays(*shapes)
    seed = np.asarray(inputs[0] + 1)
    with patched() as names:
        results = programs.dygraph(form, inputs, (0, 2), seed, None)
    assert names
    np.testing.assert_equal(results, expected(*inputs, seed))
    if PADDLE_3:
        assert compare(lambda: [form(*map(tensor, inputs))])


@pytest.mark.parametrize("wrt", [(0,), (2,)], ids=["x", "value"])
@pytest.mark.parametrize("mode", [programs.dygraph, programs.full_graph, programs.static])
def test_one_gradient_under_an_expanded_mask(mode, wrt, builtins):
    def place(x, mask, value):
        return x.masked_scatter(mask.expand_as(x), value)

    inputs = arrays((2, 3, 4), (2, 3, 1), (4, 4))
    seed = inputs[0] + 1
    with patched() as names:
        results = mode(place, inputs, wrt, seed, None)
    assert names
    result, x_grad, value_grad = expected(*inputs, seed)
    np.testing.assert_equal(results, [result, x_grad if wrt == (0,) else value_grad])


def test_the_in_place_form_writes_into_x(builtins):
    x, mask, value = map(tensor, arrays())
    with patched() as names:
        assert x.masked_scatter_(mask, value) is x
    assert names == ["pco_masked_scatter_inplace"]
    assert_same_bits(x, np.float32([[20, 1, 21], [22, 4, 23]]))


@needs_paddles
@each_method
@pytest.mark.parametrize("dtype", [*DTYPES, np.complex64], ids=lambda d: np.dtype(d).name)
def test_dtypes(dtype, form, builtins):
    served = ["float32", "float64", "int64", "int32", "bool"]
    served += ["float16", "bfloat16"] if builtins == "gpu" else []
    ran = compare(lambda: [form(*map(tensor, arrays(dtype=dtype)))])
    assert ran == (np.dtype(dtype).name in served)


LEFT_TO_PADDLE = {
    "a mask that widens x": lambda x, m, v: (x[:1], m, v),
    "a mask with more axes": lambda x, m, v: (x[0], m, v),
    "a mask that does not fit": lambda x, m, v: (x, m[:, :2], v),
    "nine axes in x": lambda x, m, v: (x.reshape([1] * 7 + [2, 3]), m, v),
    "nine axes in value": lambda x, m, v: (x, m, v.reshape([1] * 8 + [7])),
    "an empty x": lambda x, m, v: map(tensor, arrays((0, 3), (0, 3))),
    "a value of another float": lambda x, m, v: (x, m, v.astype("float64")),
    "an integer mask": lambda x, m, v: (x, m.astype("int32"), v),
    "a number": lambda x, m, v: (x, m, 1.0),
    "an array": lambda x, m, v: (x, m.numpy(), v),
    "an integer with a gradient": lambda x, m, v: (
        x.astype("int64"),
        m,
        tensor(v.numpy(), np.int64, grad=True),
    ),
}


@needs_paddles
@each_method
@pytest.mark.parametrize("case", LEFT_TO_PADDLE)
def test_calls_that_go_to_paddles(case, form):
    assert not compare(lambda: [form(*LEFT_TO_PADDLE[case](*map(tensor, arrays())))])


@needs_paddles
@each_method
def test_the_third_derivative_in_x(form, builtins):
    def call():
        x, mask, value = arrays()
        x = tensor(x / 4, grad=True)
        y = form(x, tensor(mask), tensor(value / 32))
        for create_graph in (True, True, False):
            (y,) = paddle.grad((y * y * y).sum(), x, create_graph=create_graph)
        return [y]

    assert isinstance(outcome(call), list)
    assert compare(call)


@needs_paddles
@each_method
def test_amp_without_promotion_goes_to_paddles(form, builtins):
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16", use_promote=False):
        ran = compare(lambda: [form(*map(tensor, arrays()))])
    assert not ran or builtins == "cpu"  # Paddle turns AMP off on some CPUs.


@needs_paddles
@pytest.mark.parametrize("name", ["masked_scatter", "masked_scatter_"])
class TestBothNames:
    def test_a_distributed_tensor_goes_to_paddles(self, name):
        mesh = distributed.ProcessMesh([0], ["rank"])

        def call():
            x, mask, value = map(tensor, arrays())
            x = distributed.shard_tensor(x, mesh, [distributed.Shard(0)])
            result = getattr(x, name)(mask, value)
            return [result, tensor(result.placements[0].is_shard())]

        assert not compare(call)

    @pytest.mark.parametrize("index", [np.s_[1], np.s_[:, 1]], ids=["contiguous", "strided"])
    def test_a_view_and_its_base(self, name, index, builtins):
        def call():
            base, mask, value = map(tensor, arrays((3, 3), (3,)))
            return [getattr(base[index], name)(mask, value), base]

        assert compare(call) == (name == "masked_scatter" or index == 1)

    def test_a_leaf_that_needs_a_gradient(self, name, builtins):
        x, mask, value = arrays()
        compare(lambda: [getattr(tensor(x, grad=True), name)(tensor(mask), tensor(value))])

    def test_the_mask_may_change_before_the_backward_pass(self, name, builtins):
        def call():
            x, mask, value = map(tensor, arrays())
            value.stop_gradient = False
            result = getattr(x, name)(mask, value)
            mask[0] = False
            result.sum().backward()
            return [value.grad]

        assert isinstance(outcome(call), list)
        assert compare(call)

    def test_an_update_of_a_tensor_that_the_backward_pass_needs(self, name, builtins):
        def call():
            x, mask, value = map(tensor, arrays())
            weight = tensor(arrays()[0], grad=True)
            product = weight * x
            getattr(x, name)(mask, value)
            product.sum().backward()
            return [weight.grad]

        assert compare(call)


@needs_paddles
@pytest.mark.parametrize("mode", [programs.sot, programs.full_graph, programs.static])
def test_the_in_place_form_keeps_paddles_meaning_in_a_program(mode, builtins):
    def update(x, mask, value):
        y = x + 1
        return y.masked_scatter_(mask, value), y * 2

    before = mode(update, arrays(), (), None, None)
    with patched() as names:
        np.testing.assert_equal(mode(update, arrays(), (), None, None), before)
    assert names


@needs_paddles
@pytest.mark.parametrize(
    "shape, dtype", [([-1, -1], "float32"), ([2, 3], "int8"), ([1] * 9, "float32")], ids=str
)
def test_static_calls_that_go_to_paddles(shape, dtype):
    def build():
        with programs.static_program():
            x, mask = paddle.static.data("x", shape, dtype), paddle.static.data("m", shape, "bool")
            x.masked_scatter(mask, paddle.static.data("v", [6], dtype))
        return []

    assert not compare(build)


@pytest.mark.parametrize("name", ["masked_scatter", "masked_scatter_"])
@pytest.mark.parametrize(("dtype", "length"), [("float32", 2), ("int8", 2), ("float32", 0)])
def test_a_short_value_raises(builtins, name, dtype, length):
    x, value = tensor(np.zeros(3, dtype)), tensor(np.ones(length, dtype))
    with patched(), pytest.raises(ValueError, match=f"3 elements, but value has only {length}"):
        getattr(x, name)(tensor([True]), value)


def test_a_short_value_raises_in_a_program(builtins):
    with patched(), pytest.raises(ValueError, match="value has only 2"):
        programs.full_graph(method, arrays(value=(2,)), (), None, None)


def installed():
    owners = [paddle, paddle.tensor, paddle.tensor.manipulation]
    owners += [paddle.Tensor, framework.Variable, paddle.pir.Value]
    return [{k: v for k, v in vars(owner).items() if "masked_scatter" in k} for owner in owners]


def switch_modes():
    paddle.enable_static()
    paddle.disable_static()
    paddle.base.layers.math_op_patch.monkey_patch_variable()
    if PADDLE_3:
        paddle.pir.monkey_patch_value()
        with paddle.pir_utils.OldIrGuard():
            pass


def test_unpatch_restores_everything_even_after_two_patches_and_a_switch_of_modes():
    before = installed()
    tensor_methods.unpatch()
    assert installed() == before
    with patched() as names:
        during = installed()
        assert all(old != new for old, new in zip(before, during))
        tensor_methods.patch()
        switch_modes()
        assert installed() == during
        tensor_methods.unpatch()
        switch_modes()
        assert installed() == before
        result = outcome(lambda: [method(*map(tensor, arrays()))])
    assert isinstance(result, list) if PADDLE_3 else result is AttributeError
    assert not names
    assert installed() == before

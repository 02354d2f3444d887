"""A dygraph call without gradients skips Paddle's dispatcher, and nothing else about it changes."""

import sys
import threading
import weakref

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
from paddle_custom_ops._paddle import ops
from paddle_custom_ops._samples import SAMPLES
from sample_functions import call_of
from support import assert_same_bits, tensor


@pytest.fixture
def through_paddle(monkeypatch):
    """The names of the ops that Paddle's dispatcher is given."""
    names, run = [], ops.run_in_paddle
    monkeypatch.setattr(ops, "run_in_paddle", lambda op, *rest: names.append(op) or run(op, *rest))
    return names


@pytest.mark.parametrize("name", SAMPLES)
def test_both_ways_give_the_same_tensors(device, monkeypatch, through_paddle, name):
    function, arrays, wrt = call_of(name)
    with paddle.no_grad():
        direct = function(*(tensor(a, grad=i in wrt) for i, a in enumerate(arrays)))
    assert through_paddle == []
    monkeypatch.setattr(ops, "run_directly", lambda *_: None)
    for ours, theirs in zip(direct, function(*map(tensor, arrays))):
        assert_same_bits(ours, theirs)
        assert (str(ours.place), ours.is_leaf) == (str(theirs.place), True)
        assert name.endswith("_") or (ours.stop_gradient and ours.name)


def test_only_a_gradient_or_an_unusual_tensor_needs_paddle(through_paddle):
    x = tensor(np.float32([[1, -2], [3, 4]]))
    for given, needs_paddle in [
        (x, False),
        (tensor(x.numpy(), grad=True), True),
        (x.transpose([1, 0]), not x.transpose([1, 0]).is_contiguous()),
        (tensor(np.zeros((0, 2), np.float32)), True),
    ]:
        through_paddle.clear()
        values = given.numpy()
        result = pco.sampling_scaling_penalties(given, 2)
        assert_same_bits(result, np.where(values > 0, values / 2, values * 2))
        assert bool(through_paddle) == needs_paddle


def test_a_list_with_one_trained_matrix_gets_its_gradient():
    weights = [tensor(np.ones((1, 1), np.float32), grad=i == 2) for i in range(3)]
    x = tensor(np.float32([[2], [3], [5]]))
    pco.moe.grouped_matmul(x, weights, tensor([1, 1, 1])).sum().backward()
    assert weights[2].grad.tolist() == [[5]]


def test_an_update_is_noticed_by_a_backward_pass_that_saved_the_tensor(either_way):
    x, weight = tensor(np.float32([[1, 2]])), tensor(np.float32([[3, 4]]), grad=True)
    product, before = (x * weight).sum(), x.inplace_version
    pco.sampling_scaling_penalties_(x, 2)
    assert x.inplace_version == before + 1
    with pytest.raises(RuntimeError, match="inplace"):
        product.backward()


def test_a_result_can_join_a_graph():
    y = pco.sampling_scaling_penalties(tensor(np.float32([[2, -1]])), 2)
    y.stop_gradient = False
    (y * y).sum().backward()
    assert y.grad.tolist() == [[2, -4]]


def test_a_call_keeps_no_reference():
    x = tensor(np.float32([[2, -1]]))
    before = sys.getrefcount(x)
    result = weakref.ref(pco.sampling_scaling_penalties(x, 2))
    with pytest.raises(ValueError, match="logits"):
        pco.sample(x[0])
    assert (result(), sys.getrefcount(x)) == (None, before)


def test_other_threads_run_during_a_call():
    """With this interval, Python switches threads only where one of them releases the GIL."""
    x, go, seen = tensor(np.ones((256, 4096), np.float32)), threading.Lock(), []
    go.acquire()
    other = threading.Thread(target=lambda: go.acquire() and seen.append(True))
    call, interval = (
        ("pco_quantize_v2", x, None, "fp8_e4m3", 1, 8, "planar"),
        sys.getswitchinterval(),
    )
    other.start()
    sys.setswitchinterval(1000)
    try:
        go.release()
        for _ in range(10_000):
            assert ops.run_directly((*call, "nearest", 0, False), False)
            if seen:
                break
        assert seen
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize(
    "call",
    [
        (),
        ("no_such_op",),
        ("pco_get_scales",),
        ("pco_get_scales", None),
        ("pco_get_scales", "x", "x"),
        ("pco_decode_scales_v2", [], "nvfp4 planar 1 16 16"),
        ("pco_decode_scales_v2", ["x", None], "nvfp4 planar 1 16 16"),
        ("pco_decode_scales_v2", ["x"], b"nvfp4"),
        ("pco_moe_grouped_matmul", ["x", "x"], "x", [2**40, 0], True),
        ("pco_moe_grouped_matmul", ["x", "x"], "x", [0, 0], 1),
    ],
    ids=str,
)
def test_a_call_that_does_not_fit_the_op_is_declined(call):
    def filled(value):
        if type(value) is list:
            return list(map(filled, value))
        return tensor([1]) if value == "x" else value

    assert ops.run_directly(tuple(map(filled, call)), True) is None

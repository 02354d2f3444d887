"""Each family runs on Paddle's current stream."""

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
from paddle_custom_ops import moe
from support import assert_same_bits, numpy, tensor

RNG = np.random.default_rng(0)
X, LOGITS = (RNG.standard_normal((3000, n), np.float32) for n in (256, 16))
IDS = RNG.integers(0, 16, (3000, 20))


def scatter(x, mask, validate):
    return pco.masked_scatter(x, mask, x[:2000], validate=validate)


def capacity(ids, asked, validate):
    granted = pco.limit_by_capacity(asked, asked[0], 2)
    return pco.prune_gate_by_capacity(ids, granted, 8, 2, validate=validate)


def routing(x, logits, validate):
    chosen = moe.route(logits, 2)
    kept = moe.assign(chosen.experts, chosen.weights, 16, 99, priority="score", validate=validate)
    return moe.combine(moe.dispatch(x, kept), kept)


def quantization(x, rows, validate):
    return pco.selective_dequantize(pco.quantize(x, validate=validate), rows, validate=validate)


def penalties(x, ids, validate):
    scaled = pco.sampling_scaling_penalties(x, 2)
    return pco.apply_token_penalties(scaled, ids, frequency=0.5, validate=validate)


CALLS = [
    (scatter, [X, X > 0]),
    (capacity, [IDS, np.full((2, 8), 1000)]),
    (routing, [X, LOGITS]),
    (quantization, [X, IDS[0]]),
    (penalties, [X, IDS]),
]


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize(("function", "arrays"), CALLS)
def test_an_op_waits_for_its_inputs_on_another_stream(gpu, function, arrays, validate):
    expected = numpy(function(*(tensor(a).cpu() for a in arrays), validate))
    inputs, values = [tensor(np.zeros_like(a)) for a in arrays], [tensor(a) for a in arrays]
    function(*inputs, False)  # The first call of a kernel may wait for the whole device.
    busy, sink = paddle.empty([2**28], "uint8"), paddle.empty([2**28], "uint8")
    busy.copy_(tensor(np.zeros(2**28, np.uint8)), True)
    paddle.device.synchronize()
    with paddle.device.stream_guard(paddle.device.Stream()):
        function(*inputs, False).clone()  # Fills this stream's pool, since cudaMalloc may wait too.
        # On any other stream, an op would run during these copies and see the zeros.
        for _ in range(100):
            sink.copy_(busy, False)
        for target, value in zip(inputs, values):
            target.copy_(value, False)
        out = function(*inputs, validate).clone()
        paddle.device.synchronize()
    assert_same_bits(out, expected)

"""Each op runs on Paddle's current stream."""

import numpy as np
import paddle
import pytest

from paddle_custom_ops._samples import SAMPLES
from sample_functions import call_of
from support import assert_same_bits, numpy, require_tensor_cores, tensor


@pytest.fixture(scope="module")
def large_buffers():
    return [paddle.to_tensor(np.zeros(2**28, np.uint8), place="gpu") for _ in range(2)]


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("name", SAMPLES)
def test_an_op_waits_for_its_inputs_on_another_stream(
    gpu, either_way, large_buffers, name, validate
):
    if name.startswith(("grouped_matmul", "fused_experts")):
        require_tensor_cores()
    function, arrays, _ = call_of(name, validate)
    unvalidated = call_of(name, False).function
    expected = [numpy(t) for t in function(*(tensor(a).cpu() for a in arrays))]
    inputs, values = [tensor(np.zeros_like(a)) for a in arrays], [tensor(a) for a in arrays]
    unvalidated(*inputs)  # The first call of a kernel may wait for the whole device.
    busy, sink = large_buffers
    paddle.device.synchronize()
    with paddle.device.stream_guard(paddle.device.Stream()):
        unvalidated(*inputs)  # Fills this stream's pool, since cudaMalloc may wait too.
        # On any other stream, an op would run during these copies and see the zeros.
        for _ in range(100):
            sink.copy_(busy, False)
        for target, value in zip(inputs, values):
            target.copy_(value, False)
        results = [t.clone() for t in function(*inputs)]
        paddle.device.synchronize()
    for result, right in zip(results, expected):
        assert_same_bits(result, right)

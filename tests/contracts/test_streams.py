"""Each op runs on Paddle's current stream."""

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
from paddle_custom_ops._samples import SAMPLES
from sample_functions import call_of
from support import assert_same_bits, bfloat16, numpy, tensor


@pytest.fixture(scope="module")
def large_buffers():
    one = paddle.to_tensor([[1.0]], place="gpu")
    paddle.matmul(one, one)  # Or Paddle's BLAS would stay on a stream that a test has destroyed.
    return [paddle.to_tensor(np.zeros(2**28, np.uint8), place="gpu") for _ in range(2)]


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("name", SAMPLES)
def test_an_op_waits_for_its_inputs_on_another_stream(
    gpu, either_way, large_buffers, name, validate
):
    function, arrays, _ = call_of(name, validate)
    on_cpu = [numpy(t) for t in function(*(tensor(a).cpu() for a in arrays))]
    has_own_bits = name.startswith(("grouped_matmul", "fused_experts", "attention", "append_kv_"))
    expected = [numpy(t) for t in function(*map(tensor, arrays))] if has_own_bits else on_cpu
    check_on_another_stream(
        large_buffers, function, call_of(name, False).function, arrays, expected
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("kernels", ["gpu", "blas"])
@pytest.mark.parametrize("op", ["quantized_matmul", "its gradients", "grouped_matmul"])
def test_large_products_do_too(gpu, large_buffers, monkeypatch, rng, op, kernels, dtype):
    """Paddle's BLAS stays on the stream of its first product, which is the default one here."""
    monkeypatch.setenv("PCO_PRODUCTS", kernels)
    q, counts = pco.quantize(tensor(rng.standard_normal((256, 256), np.float32))), tensor([1000])
    weight, bias = pco.dequantize(q, np.dtype(dtype).name).unsqueeze(0), tensor(np.ones(256, dtype))

    def gradients(x):
        inputs = [x.detach(), bias.detach()]
        for each in inputs:
            each.stop_gradient = False
        return paddle.grad(pco.quantized_matmul(inputs[0], q, inputs[1]), inputs, x)

    function = {
        "quantized_matmul": lambda x: [pco.quantized_matmul(x, q)],
        "its gradients": gradients,
        "grouped_matmul": lambda x: [pco.moe.grouped_matmul(x, weight, counts, validate=False)],
    }[op]
    x = rng.standard_normal((1000, 256)).astype(dtype)
    expected = [numpy(t) for t in function(tensor(x))]
    check_on_another_stream(large_buffers, function, function, [x], expected)


def check_on_another_stream(large_buffers, function, unvalidated, arrays, expected):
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

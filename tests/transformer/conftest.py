import paddle
import pytest

KERNELS = {
    "cpu": "cpu",
    "avx2": "cpu",
    "portable": "cpu",
    "gpu": "gpu",
    "ampere": "gpu",
    "blas": "gpu",
}


@pytest.fixture(
    params=[pytest.param(n, marks=[pytest.mark.gpu] * (d == "gpu")) for n, d in KERNELS.items()]
)
def kernels(request, monkeypatch, _cpu_by_default):
    """Runs the test on each device, also with the kernels that older ones get."""
    paddle.set_device(KERNELS[request.param])
    monkeypatch.setenv("PCO_PRODUCTS", request.param)
    return request.param

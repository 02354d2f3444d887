import gc
import os

# Make SOT compile even the smallest graph, and fail where it would fall back to dygraph.
os.environ.update(MIN_GRAPH_SIZE="0", STRICT_MODE="1", COST_MODEL="False")
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Compare float32 products at float32's precision.
os.environ.setdefault("OMP_NUM_THREADS", "3")
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's threads spin, which is slow on a busy machine.
os.environ.update(OMP_WAIT_POLICY="passive", KMP_BLOCKTIME="0")  # There may be fewer cores.

import hypothesis
import numpy as np
import paddle
import pytest

pytest.register_assert_rewrite("support")
import support  # noqa: E402
from paddle_custom_ops._paddle import ops  # noqa: E402

if support.HAS_GPU:
    paddle.base.core.set_cublas_switch(False)  # TF32 has been seen despite NVIDIA_TF32_OVERRIDE.

paddle.set_device("cpu")  # Also for the layers that test modules make as they are imported.

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _cpu_by_default():
    paddle.set_device("cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not support.HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU and a build for it"))


def pytest_collection_finish():
    gc.freeze()  # Many tests collect garbage, and need not go through all that was imported.


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, _cpu_by_default):
    """Runs the test once for each kind of device, as the current one."""
    paddle.set_device(request.param)
    return request.param


GPU_PRODUCTS = ("gpu", "ampere", "two_stages", "blas")


@pytest.fixture(params=["cpu", *(pytest.param(n, marks=pytest.mark.gpu) for n in GPU_PRODUCTS)])
def products(request, monkeypatch, _cpu_by_default):
    """The same, and on a GPU also with the grouped products that older GPUs get."""
    paddle.set_device("cpu" if request.param == "cpu" else "gpu")
    monkeypatch.setenv("PCO_PRODUCTS", request.param)
    return request.param


@pytest.fixture(params=["direct", "through Paddle"])
def either_way(request, monkeypatch):
    """Runs the test once for each way in which dygraph calls an op without gradients."""
    if request.param != "direct":
        monkeypatch.setattr(ops, "run_directly", lambda *_: None)


@pytest.fixture
def gpu(_cpu_by_default):
    paddle.set_device("gpu")


@pytest.fixture
def builtins(device):
    """The same as `device`, for a test that also needs Paddle's own kernels."""
    support.require_builtins(device)
    return device


@pytest.fixture
def rng():
    return np.random.default_rng(0)

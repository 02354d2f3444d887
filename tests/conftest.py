import os

# Make SOT compile even the smallest graph, and fail where it would fall back to dygraph.
os.environ.update(MIN_GRAPH_SIZE="0", STRICT_MODE="1", COST_MODEL="False")
os.environ.setdefault("OMP_NUM_THREADS", "3")
os.environ.update(OMP_WAIT_POLICY="passive", KMP_BLOCKTIME="0")  # There may be fewer cores.

import hypothesis
import numpy as np
import paddle
import pytest

import support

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


@pytest.fixture(params=support.DEVICES)
def device(request, _cpu_by_default):
    """Runs the test once for each kind of device present, as the current one."""
    paddle.set_device(request.param)
    return request.param


@pytest.fixture
def gpu(_cpu_by_default):
    if "gpu" not in support.DEVICES:
        pytest.skip("needs a GPU and a CUDA build")
    paddle.set_device("gpu")


@pytest.fixture
def builtins(device):
    """The same as `device`, for a test that also needs Paddle's own kernels."""
    if not support.builtins_work(device):
        pytest.skip("this Paddle has no built-in kernels for this GPU")
    return device


@pytest.fixture
def rng():
    return np.random.default_rng(0)

"""Moves test data between NumPy and Paddle without any of Paddle's compute kernels."""

import contextlib
import functools
import gc
import os
import sys
import weakref

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_custom_ops._paddle import autograd, library

HAS_GPU = library.BUILD["backend"] != "cpu" and paddle.device.cuda.device_count() > 0
PADDLE_VERSION = tuple(map(int, paddle.__version__.split(".")[:2]))
PADDLE_3 = PADDLE_VERSION >= (3, 0)
SOT_TRACES_OBJECTS = PADDLE_VERSION >= (3, 1)

bfloat16 = ml_dtypes.bfloat16
FLOATS = [np.float32, np.float64, np.float16, bfloat16]
DTYPES = [*FLOATS, np.int64, np.int32, np.int16, np.int8, np.uint8, np.bool_]


def tensor(array, dtype=None, *, grad=False, offset=0):
    """A tensor on the current device. With an offset, a view that many elements into a buffer."""
    array = np.asarray(array, dtype)
    raw = array.view(np.uint16) if array.dtype == bfloat16 else array
    if offset and array.size and array.ndim:
        padded = np.concatenate([np.ones(offset, raw.dtype), raw.ravel()])
        result = paddle.to_tensor(padded)[offset:].reshape(array.shape)
    else:
        result = paddle.to_tensor(raw.copy())
    result.stop_gradient = not grad
    return result


def numpy(value):
    if 0 in value.shape:
        name = str(value.dtype).rpartition(".")[2].lower()
        return np.empty(value.shape, bfloat16 if name == "bfloat16" else name)
    array = value.numpy()
    return array.view(bfloat16) if array.dtype == np.uint16 else array


def random_bits(rng, shape, dtype):
    """Every bit pattern, NaNs included: a copy must keep them all."""
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    count = int(np.prod(shape, dtype=np.int64))
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype).reshape(shape)


def assert_same_bits(actual, expected):
    actual = numpy(actual) if isinstance(actual, paddle.Tensor) else np.asarray(actual)
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    unsigned = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned))


@functools.cache
def builtins_work(device):
    """A Paddle without code for the GPU at hand returns garbage from its kernels, with no error."""
    numbers = np.arange(1000, dtype=np.float32) + 0.5
    copy = paddle.to_tensor(numbers, place=device)
    return np.array_equal((copy + copy).numpy(), 2 * numbers)


def require_builtins(device):
    if not builtins_work(device):
        pytest.skip("this Paddle has no built-in kernels for this GPU")


def require_sot():
    if not PADDLE_3 and sys.version_info >= (3, 12):
        pytest.skip("Paddle 2.6 has no SOT on Python 3.12")


def require_memory_pool():
    if all(paddle.get_flags("FLAGS_use_system_allocator").values()):  # As under a sanitizer.
        pytest.skip("Paddle counts memory and captures graphs only with its pool")


def has_tensor_cores():
    """Whether our own products run on the GPU's."""
    if library.BUILD.get("portable", True) or os.environ.get("PCO_PRODUCTS") == "blas":
        return False
    major, minor = paddle.device.cuda.get_device_capability()
    return max(arch for arch in library.BUILD["archs"] if arch <= 10 * major + minor) >= 80


def require_tensor_cores():
    if not has_tensor_cores():
        pytest.skip("the products use Paddle's BLAS here, so they wait for the device")


@contextlib.contextmanager
def threads(count):
    if paddle.device.get_device() != "cpu":
        yield
        return
    previous = int(os.environ["OMP_NUM_THREADS"])
    paddle.base.core.set_num_threads(count)
    try:
        yield
    finally:
        paddle.base.core.set_num_threads(previous)


@contextlib.contextmanager
def captured(function):
    """Captures `function` in a CUDA graph. Yields one that replays it and returns its result."""
    from paddle.device.cuda.graphs import CUDAGraph

    require_memory_pool()
    gc.collect()  # Freeing an earlier graph's tensor during a capture aborts the process.
    graph = CUDAGraph()
    graph.capture_begin()
    try:
        results = [function()]
    finally:
        graph.capture_end()

    def replay():
        graph.replay()
        return numpy(results[0])

    replay.graph = graph
    try:
        yield replay
    finally:
        results.clear()
        graph.reset()


def peak_gpu_bytes(function):
    """The most memory that a call adds. Paddle cannot reset its peak, so this rises to it."""
    require_memory_pool()
    cuda = paddle.device.cuda
    gc.collect()
    ballast = paddle.empty([cuda.max_memory_allocated() - cuda.memory_allocated() + 1], "uint8")
    before = cuda.memory_allocated()
    function()
    del ballast
    return cuda.max_memory_allocated() - before


def keeps_graph(function, leaf):
    """Whether the backward graph before `function` outlives its input and its result."""

    def hook(gradient):
        return gradient

    x, watcher = autograd.add_node(leaf), weakref.ref(hook)
    x.register_hook(hook)
    function(x)
    del x, hook
    gc.collect()
    return watcher() is not None

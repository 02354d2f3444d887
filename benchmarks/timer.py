"""The one timer of all benchmarks. docs/benchmarks.md gives the method."""

from __future__ import annotations

import ctypes
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

Call = Callable[[], Any]

_ROUNDS = 7
_GPU_ROUND_SECONDS = 0.02
_CPU_ROUND_SECONDS = 0.1  # The cost of fresh pages varies from call to call.
_CALLS_IN_A_GRAPH = 10


def on_gpu() -> bool:
    return bool(paddle.device.get_device() != "cpu")


def _synchronize() -> None:
    if on_gpu():
        paddle.device.cuda.synchronize()


def queued(call: Call) -> float:
    """Microseconds a call: the median of several rounds of calls between two synchronizations."""
    return queued_in_turn([call])[0]


def queued_in_turn(calls: Sequence[Call]) -> list[float]:
    """The same for several calls, whose rounds alternate.

    Under matrix products a GPU reaches its power limit and slows down, by a tenth within a second.
    If each call were timed by itself, the first would have an advantage.
    """

    def seconds_each(call: Call, count: int) -> float:
        _synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        _synchronize()
        return (time.perf_counter() - start) / count

    for call in calls:
        seconds_each(call, 1)
    length = _GPU_ROUND_SECONDS if on_gpu() else _CPU_ROUND_SECONDS
    counts = [max(1, round(length / seconds_each(call, 2))) for call in calls]
    rounds = [list(map(seconds_each, calls, counts)) for _ in range(_ROUNDS)]
    return [statistics.median(times) * 1e6 for times in zip(*rounds)]


class Timing(NamedTuple):
    us: float
    launches: int | None = None  # Kernels, copies and fills, if a graph was there to count them.


def timed(calls: Sequence[Call], waits: bool = False) -> Timing:
    """Calls that wait for the device cannot be captured."""
    return _replayed(calls) if on_gpu() and not waits else Timing(queued(calls[0]))


def _captured_nodes() -> int | None:
    """The size of the graph that is being captured, from NVIDIA's driver."""
    if paddle.is_compiled_with_rocm():
        return None
    driver = ctypes.CDLL("libcuda.so.1")
    stream = ctypes.c_void_p(paddle.device.cuda.current_stream().cuda_stream)
    status, graph, count = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    failed = driver.cuStreamGetCaptureInfo_v2(
        stream, ctypes.byref(status), None, ctypes.byref(graph), None, None
    ) or driver.cuGraphGetNodes(graph, None, ctypes.byref(count))
    return None if failed else count.value


def _replayed(calls: Sequence[Call]) -> Timing:
    """Device time, from a CUDA graph that takes the calls in turn."""
    from paddle.device.cuda.graphs import CUDAGraph

    for call in calls:
        call()
    gc.collect()  # Freeing an earlier graph's tensor during a capture aborts the process.
    count = max(_CALLS_IN_A_GRAPH, len(calls))
    graph = CUDAGraph()
    graph.capture_begin()
    # Each call keeps its result until its next turn, so that outputs rotate as the inputs do.
    results = [None] * len(calls)
    for turn in range(count):
        results[turn % len(calls)] = calls[turn % len(calls)]()
    nodes = _captured_nodes()
    graph.capture_end()
    microseconds = queued(graph.replay) / count
    results.clear()
    graph.reset()
    return Timing(microseconds, nodes and nodes // count)


def timed_in_torch(calls: Sequence[Call]) -> float:
    """What `timed` measures, for calls of torch."""
    import torch

    if not on_gpu():
        return queued(calls[0])
    for call in calls:
        call()
    count, graph = max(_CALLS_IN_A_GRAPH, len(calls)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for turn in range(count):
            calls[turn % len(calls)]()
    return queued(graph.replay) / count


def copy_bandwidth() -> float:
    """Bytes read and written a microsecond, by a large copy between buffers that exist."""
    source = np.random.default_rng(0).integers(0, 255, 2**30 if on_gpu() else 2**28, np.uint8)
    if on_gpu():
        return 2 * source.size / queued(paddle.to_tensor(source).clone)
    target = source.copy()
    return 2 * source.size / queued(lambda: np.copyto(target, source))

"""Runs the same ops again and again, without the Python code that called them."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any

import paddle

from .library import BUILD, NATIVE


class Repeated:
    """Each call does what `function` does. The first runs it, and later ones replay its ops.

    The function must keep its state in tensors that it updates in place, and may call only this
    package's ops and take views. A CUDA GPU replays a graph, and a CPU the ops' direct calls.
    Where neither can be recorded, the function itself runs each time.

    Args:
        may_replay: Whether the function keeps those rules.
        tensors: Those that it reads. A graph holds only their addresses, so this keeps them alive.
    """

    def __init__(
        self, function: Callable[[], None], place: Any, may_replay: bool, tensors: list[Any]
    ) -> None:
        self._function, self._place, self._tensors = function, place, tensors
        self._replay = None if may_replay else function
        self._graph: Any = None

    def __call__(self) -> None:
        if self._replay:
            self._replay()
        elif self._place.is_cpu_place():
            calls = NATIVE.record_calls(self._function)
            self._replay = (
                functools.partial(NATIVE.replay_calls, calls) if calls else self._function
            )
        else:
            self._function()  # A capture runs nothing, and must not be a kernel's first launch.
            self._replay = self._capture() if _has_cuda_graphs() else self._function

    def _capture(self) -> Callable[[], None]:
        from paddle.device.cuda.graphs import CUDAGraph

        self._graph = CUDAGraph(paddle.CUDAPlace(self._place.gpu_device_id()))
        collects = gc.isenabled()
        gc.disable()  # Freeing an earlier graph's tensor during a capture aborts the process.
        self._graph.capture_begin()
        try:
            self._function()
        except ValueError:  # The same call has just worked, so an op must wait for the device.
            return self._function
        finally:
            self._graph.capture_end()
            if collects:
                gc.enable()
        return self._graph.replay

    def close(self) -> None:
        if self._graph:
            paddle.device.cuda.synchronize(self._place.gpu_device_id())
            self._graph.reset()
        self._replay = self._graph = None


def _has_cuda_graphs() -> bool:
    """Paddle captures only with its own memory pool."""
    (bypasses_pool,) = paddle.get_flags("FLAGS_use_system_allocator").values()
    return BUILD["backend"] == "cuda" and not bypasses_pool

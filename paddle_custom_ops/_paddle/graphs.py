"""Runs the same ops again and again, without the Python code that called them."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable
from typing import Any

import paddle

from .library import BUILD, NATIVE

_GPU_LOCK = threading.RLock()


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

    def replays(self) -> bool:
        """Whether it is known by now that calls run no Python."""
        return self._replay not in (None, self._function)

    def _capture(self) -> Callable[[], None]:
        from paddle.device.cuda.graphs import CUDAGraph

        graph = CUDAGraph(paddle.CUDAPlace(self._place.gpu_device_id()))
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # Freeing an earlier graph during a capture aborts the process.
                gc.disable()
                stack.callback(gc.enable)
            graph.capture_begin()
            try:
                self._function()
                replay = graph.replay
            except ValueError:  # The same call has just worked, so an op must wait for the device.
                replay = self._function
            finally:
                graph.capture_end()
                self._graph = graph
        return replay

    def close(self) -> None:
        """Waits for the steps that are queued."""
        if not self._place.is_cpu_place():
            with device_lock(self._place):
                paddle.device.synchronize(f"gpu:{self._place.gpu_device_id()}")
                if self._graph:
                    self._graph.reset()
        self._replay = self._graph = None


def device_lock(place: Any) -> contextlib.AbstractContextManager[Any]:
    """Hold it around a `Repeated` and the work beside it. Threads share Paddle's stream, so one
    thread's capture would take in another's kernels."""
    return contextlib.nullcontext() if place.is_cpu_place() else _GPU_LOCK


def _has_cuda_graphs() -> bool:
    """Paddle captures only with its usual memory pool."""
    usual = {"FLAGS_use_system_allocator": False, "FLAGS_allocator_strategy": "auto_growth"}
    return BUILD["backend"] == "cuda" and paddle.get_flags(list(usual)) == usual

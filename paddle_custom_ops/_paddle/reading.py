"""Reads results from a GPU while it goes on with later work."""

from __future__ import annotations

from collections import deque
from typing import Any

import paddle
from paddle import Tensor


class Reader:
    """A queue of a tensor's values at several moments. On a GPU its shape must stay the same."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Any, Any]] = deque()  # Values, and the event of their arrival.
        self._spare: list[Tensor] = []

    def __len__(self) -> int:
        return len(self._queue)

    def put(self, tensor: Tensor) -> None:
        """Queues the values that it will have after the work that has been launched so far."""
        place = tensor.place
        # Paddle copies to pinned memory only from the current GPU.
        if place.is_cpu_place() or paddle.get_device() != f"gpu:{place.gpu_device_id()}":
            self._queue.append((tensor.tolist(), None))
            return
        if self._spare:
            # `_copy_to` would add a callback to the stream, which halts it for about 300 µs.
            pinned = self._spare.pop()
            pinned.copy_(tensor, False)
        else:
            pinned = tensor._copy_to(paddle.CUDAPinnedPlace(), True)
        self._queue.append((pinned, paddle.device.current_stream().record_event()))

    def get(self) -> Any:
        """The oldest values, as a list. It waits for no later work."""
        values, arrived = self._queue.popleft()
        if arrived is None:
            return values
        arrived.synchronize()
        self._spare.append(values)
        return values.tolist()

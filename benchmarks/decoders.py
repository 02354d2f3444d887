"""Times several models' decoding, each in a process of its own.

The processes take turns, because a virtual machine's speed drifts within seconds.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROUNDS, PROMPT_TOKENS, NEW_TOKENS = 10, 32, 8

Decode = Callable[[], list[float]]  # Decodes after a prompt, and returns when each token came.

_loaded: list[Decode] = []


class Cost(NamedTuple):
    tokens_a_second: float
    peak_bytes: int  # Of resident memory, over loading and decoding.


def of_model(models: Any, model: Any, ids: list[int]) -> Decode:
    """`models` is `pco.models`, which a peer's process must not import."""
    options = {"max_new_tokens": NEW_TOKENS + 1, "temperature": 0, "eos_token_id": []}
    prompt = ids[:PROMPT_TOKENS]
    return lambda: [time.perf_counter() for _ in models.stream(model, prompt, **options)]


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(loaders: Sequence[Callable[[], Decode]]) -> list[Cost]:
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(new_process()) for _ in loaders]
        for process, load in zip(processes, loaders):
            process.submit(_load, load).result()
        rounds = [[p.submit(_steps).result() for p in processes] for _ in range(ROUNDS)]
        seconds = [statistics.median(s for steps in own for s in steps) for own in zip(*rounds)]
        return [Cost(1 / s, p.submit(_peak).result()) for s, p in zip(seconds, processes)]


def _load(load: Callable[[], Decode]) -> None:
    _loaded.append(load())


def _steps() -> list[float]:
    ends = _loaded[0]()
    return [end - start for start, end in zip(ends, ends[1:])]


def _peak() -> int:
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(peak) * 1024

"""Prints how fast Granite reads a prompt and decodes in 4 bits on the CPU, beside llama.cpp.

    python benchmarks/generation.py [--threads 1 2] [--prompts 256 2048]

It needs the extra [models], and what llama_cpp_peer.py needs. docs/models.md gives the method.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import decoders
from granite import MODEL

ROUNDS, TURNS, STEPS = 3, 8, 4
NEW_TOKENS = 1 + TURNS * STEPS

_process: dict[str, Any] = {}  # A worker's way to start a stream, and the stream that it is in.


def load_ours(n_thread: int) -> tuple[Path, list[int], float]:
    """Returns the folder, the text's tokens, and the seconds that loading took."""
    import paddle

    from paddle_custom_ops import models

    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(n_thread)
    folder, start = models.load(MODEL).folder, time.perf_counter()
    model = models.load(folder, "nvfp4", dense_format="nvfp4")
    seconds = time.perf_counter() - start
    _process["start"] = partial(models.stream, model, max_new_tokens=NEW_TOKENS, eos_token_id=[])
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    return folder, model.tokenizer.encode(2 * text).ids, seconds


def load_peer(folder: Path, path: Path, capacity: int, n_thread: int) -> None:
    import llama_cpp_peer

    if not path.exists():
        llama_cpp_peer.convert(folder, path)
    _process["start"] = llama_cpp_peer.Model(path, capacity, n_thread).stream


def _seconds(tokens: Iterator[int]) -> float:
    start = time.perf_counter()
    next(tokens)
    return time.perf_counter() - start


def read(prompt: list[int]) -> float:
    _process["tokens"] = _process["start"](prompt)
    return _seconds(_process["tokens"])


def decode() -> list[float]:
    time.sleep(0.3)  # The other program's threads may still be spinning.
    return [_seconds(_process["tokens"]) for _ in range(STEPS)]


def row(workers: list[Any], prompt: list[int]) -> str:
    reads: list[list[float]] = [[], []]
    steps: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for worker, own in zip(workers, reads):
            own.append(worker.submit(read, prompt).result() / len(prompt))
        for worker, own in list(zip(workers, steps)) * TURNS:
            own += worker.submit(decode).result()
    speeds = [[1 / statistics.median(own) for own in times] for times in (reads, steps)]
    return " | ".join(f"{ours:.1f} | {peer:.1f} | {ours / peer:.2f}" for ours, peer in speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--prompts", type=int, nargs="+", default=[256, 2048])
    options = parser.parse_args()

    print(
        "| threads | prompt | reading | llama.cpp | ratio | decoding | llama.cpp | ratio | load s |"
    )
    print("|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as work:
        path, capacity = Path(work, "granite.gguf"), max(options.prompts) + NEW_TOKENS
        for n_thread in options.threads:
            with decoders.new_process() as ours, decoders.new_process() as peer:
                folder, ids, seconds = ours.submit(load_ours, n_thread).result()
                peer.submit(load_peer, folder, path, capacity, n_thread).result()
                for n in options.prompts:
                    cells = row([ours, peer], ids[:n])
                    print(f"| {n_thread} | {n:,} | {cells} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()

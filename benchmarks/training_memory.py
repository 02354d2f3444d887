"""Prints the memory of the loss, and on a GPU that of a tuning step of Qwen3-30B-A3B.

    python benchmarks/training_memory.py [--ranks 4 8 16] [--layers 48]

Given two numbers of layers, it extrapolates to all. Each figure has a process of its own, since
Paddle cannot forget its peak. docs/tuning.md gives the method.
"""

from __future__ import annotations

import argparse
import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

import decoders
import random_models

CONFIG = random_models.CONFIGS["Qwen3-30B-A3B"]
TOKENS = 2048


def has_gpu() -> bool:
    import paddle

    return bool(paddle.get_device() != "cpu")


def _resident(key: str) -> int:
    return int(re.findall(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def loss_on_cpu() -> int:
    import paddle_custom_ops as pco
    import training
    from harness import to_paddle

    tokens, head, labels = training.loss_inputs(4096)
    inputs = to_paddle(tokens, True), pco.quantize(to_paddle(head), "nvfp4"), to_paddle(labels)
    Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak.
    before = _resident("VmRSS")
    training.loss_step(*inputs)
    return _resident("VmHWM") - before


def loss_on_gpu() -> int:
    import paddle

    import training
    from harness import to_paddle

    inputs = [to_paddle(array, array.ndim == 2) for array in training.loss_inputs(16384)]
    before = paddle.device.cuda.memory_allocated()
    training.loss_step(*inputs)
    return int(paddle.device.cuda.max_memory_allocated() - before)


def step_peak(rank: int, n_layer: int) -> int:
    import paddle

    import paddle_custom_ops as pco

    model = random_models.load(CONFIG | {"num_hidden_layers": n_layer}, "nvfp4")
    adapters = pco.quantization.add_lora(model, ["*_proj", "*.experts"], rank)
    optimizer = paddle.optimizer.AdamW(parameters=list(adapters.values()))
    for n_token in (8, TOKENS):  # The first step makes the optimizer's state.
        ids = paddle.to_tensor(np.random.default_rng(0).integers(9999, size=(1, n_token)))
        loss = model(ids, labels=ids, recompute=True)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if not np.isfinite(float(loss)):
            raise SystemExit("the loss is not finite, so its memory would mean nothing")
    return int(paddle.device.cuda.max_memory_allocated())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--layers", type=int, nargs="+", default=[CONFIG["num_hidden_layers"]])
    options = parser.parse_args()
    with contextlib.ExitStack() as processes:

        def start(*call: Any) -> Any:
            return processes.enter_context(decoders.new_process()).submit(*call)

        on_gpu = start(has_gpu).result()
        loss = start(loss_on_gpu if on_gpu else loss_on_cpu)
        print(f"The loss adds {loss.result() / 1e6:,.0f} MB.", flush=True)
        for rank in options.ranks if on_gpu else []:
            peaks = [own.result() for own in [start(step_peak, rank, n) for n in options.layers]]
            for n_layer, peak in zip(options.layers, peaks):
                print(f"Rank {rank}, {n_layer} layers: {peak / 1e9:.2f} GB", flush=True)
            if len(peaks) > 1:
                line = np.polyfit(options.layers, peaks, 1)
                whole = np.polyval(line, CONFIG["num_hidden_layers"])
                print(f"Rank {rank}, extrapolated to all layers: {whole / 1e9:.2f} GB", flush=True)
            processes.close()


if __name__ == "__main__":
    main()

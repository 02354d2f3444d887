"""Times Qwen2-MoE's block in PaddleNLP, forward and backward, before and after `accelerate`.

Each case runs on one CPU thread in a process of its own, so that each has its own peak memory.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

EXPERTS, K, WIDTH = 64, 2, 256
GROWTH = 10


def _megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def _measure(accelerated: bool, tokens: int, repeats: int) -> dict[str, Any]:
    import numpy as np
    import paddle
    from paddlenlp.transformers.qwen2_moe import modeling

    from paddle_custom_ops.integrations.paddlenlp import accelerate

    paddle.set_device("cpu")
    paddle.seed(0)
    config = modeling.Qwen2MoeConfig(
        hidden_size=WIDTH,
        moe_intermediate_size=WIDTH,
        shared_expert_intermediate_size=WIDTH,
        num_experts=EXPERTS,
        num_experts_per_tok=K,
    )
    block = modeling.Qwen2MoeSparseMoEBlock(config)
    # A new gate is constant, and would send every token to the same experts.
    block.gate.weight.set_value(paddle.randn([WIDTH, EXPERTS]) / WIDTH**0.5)
    if accelerated:
        accelerate(block)
    x = paddle.randn([1, tokens, WIDTH])
    x.stop_gradient = False

    def step() -> list[float]:
        output, aux_loss = block(x)
        (output.square().mean() + aux_loss).backward()
        block.clear_gradients()
        x.clear_gradient()
        return [float(aux_loss), *np.ravel(output[0, :: tokens // 16].numpy()).tolist()]

    resting = _megabytes("VmRSS")
    sample = step()
    wall, cpu = [], []
    for _ in range(repeats):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        step()
        wall.append(time.perf_counter() - wall_start)
        cpu.append(time.process_time() - cpu_start)
    peak = _megabytes("VmHWM")
    figures = [statistics.median(wall), statistics.median(cpu), peak, peak - resting]
    return {"figures": figures, "sample": sample}


def _in_new_process(accelerated: bool, tokens: int, repeats: int) -> dict[str, Any]:
    case = json.dumps([accelerated, tokens, repeats])
    with tempfile.NamedTemporaryFile("r") as report:
        subprocess.run(
            [sys.executable, "-W", "ignore", __file__, "--case", case, report.name],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            check=True,
        )
        return json.load(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=5, help="timed steps, after one to warm up")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        case, report = options.case
        Path(report).write_text(json.dumps(_measure(*json.loads(case))))
        return

    tokens = options.tokens
    stock = _in_new_process(False, tokens, options.repeats)
    ours = _in_new_process(True, tokens, options.repeats)
    if not all(abs(a - b) <= 1e-5 for a, b in zip(stock["sample"], ours["sample"])):
        raise SystemExit("the accelerated block's output differs from the stock block's")
    large = _in_new_process(True, GROWTH * tokens, options.repeats)

    rows = {
        f"stock, {tokens} tokens": stock["figures"],
        f"accelerated, {tokens} tokens": ours["figures"],
        f"accelerated, {GROWTH * tokens} tokens": large["figures"],
        "stock / accelerated": [a / b for a, b in zip(stock["figures"], ours["figures"])],
        f"growth at {GROWTH}x the tokens": [
            a / b for a, b in zip(large["figures"], ours["figures"])
        ],
    }
    print(" " * 28 + "".join(f"{h:>12}" for h in ("wall s", "CPU s", "peak MB", "added MB")))
    for name, figures in rows.items():
        print(f"{name:28}" + "".join(f"{figure:12.3f}" for figure in figures))
    print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} CPUs")


if __name__ == "__main__":
    main()

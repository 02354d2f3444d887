"""Prints how fast `generate` runs Qwen3's models on a GPU, beside torch.compile.

    python benchmarks/generation_gpu.py [--formats bfloat16 nvfp4] [--no-peer]

It needs 70 GB of GPU memory, the extra [models], and torch. docs/models.md gives the method.
"""

from __future__ import annotations

import argparse
import time
from typing import Any, NamedTuple

import numpy as np

import decoders
import random_models

CASES = {"Qwen3-30B-A3B": (1, 32), "Qwen3-8B": (1,)}  # The numbers of sequences.
CONTEXT, LONG_PROMPT, ROUNDS = 1024, 4096, 2
STEPS = 256  # Those that are timed. Their contexts lie around CONTEXT.
UNTIMED_STEPS = 8
# The format and the activations.
FORMATS = {
    "bfloat16": (None, None),
    "fp8_e4m3": ("fp8_e4m3", None),
    "fp8_activations": ("fp8_e4m3", "fp8"),
    "nvfp4": ("nvfp4", None),
}


class Figures(NamedTuple):
    step_seconds: dict[int, float]
    experts_reached: dict[int, float]  # In a layer, by one step.
    first_token_seconds: float
    weight_bytes: int
    peak_over_needed: float  # The most, over all requests. Needed are the weights and the cache.


def _prompts(model: Any, count: int, length: int) -> list[list[int]]:
    ids = np.random.default_rng(0).integers(model.config["vocab_size"], size=(count, length))
    return list(ids.tolist())


def _seconds(model: Any, prompts: list[list[int]], n_token: int) -> float:
    from paddle_custom_ops import models

    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        models.generate(model, prompts, max_new_tokens=n_token, eos_token_id=[])
        times.append(time.perf_counter() - start)
    return min(times)


def step_seconds(model: Any, n_sequence: int) -> float:
    """Two calls differ only in their number of steps."""
    prompts = _prompts(model, n_sequence, CONTEXT - STEPS // 2 - UNTIMED_STEPS)
    short, long = [_seconds(model, prompts, UNTIMED_STEPS + n) for n in (0, STEPS)]
    return (long - short) / STEPS


def experts_reached(model: Any, n_sequence: int) -> float:
    from paddle_custom_ops import models, moe

    counts: list[int] = []

    def count(_: Any, inputs: tuple[Any, moe.Routing]) -> None:
        counts.append(int(np.count_nonzero(inputs[1].counts.numpy())))

    experts = [layer for layer in model.sublayers() if isinstance(layer, moe.GatedExperts)]
    hooks = [layer.register_forward_pre_hook(count) for layer in experts]
    models.generate(model, _prompts(model, n_sequence, 4), max_new_tokens=16, eos_token_id=[])
    for hook in hooks:
        hook.remove()
    return float(np.mean(counts[-len(experts) :])) if experts else 0


def measure(name: str, format: str) -> Figures:
    """Paddle cannot forget its peak, so the requests come in the order of their caches' sizes."""
    import paddle

    config = random_models.CONFIGS[name]
    model = random_models.load(config, *FORMATS[format])
    weights = sum(int(np.prod(t.shape)) * t.element_size() for t in model.state_dict().values())
    token_bytes = (
        4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    )
    first_token = _seconds(model, _prompts(model, 1, LONG_PROMPT), 1)
    peak = paddle.device.cuda.max_memory_allocated() / (weights + token_bytes * LONG_PROMPT)
    steps = {n: step_seconds(model, n) for n in CASES[name]}
    longest = max(LONG_PROMPT, max(steps) * (CONTEXT + STEPS // 2))
    peak = max(peak, paddle.device.cuda.max_memory_allocated() / (weights + token_bytes * longest))
    return Figures(steps, {n: experts_reached(model, n) for n in steps}, first_token, weights, peak)


def measure_peer(name: str, n_sequence: int) -> float:
    import torch_decoder

    return torch_decoder.step_seconds(random_models.CONFIGS[name], n_sequence, CONTEXT)


def _alone(*call: Any) -> Any:
    """In a process of its own, since two such models do not fit on the GPU."""
    with decoders.new_process() as process:
        return process.submit(*call).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    for name, batches in CASES.items():
        peer = {n: np.nan if options.no_peer else _alone(measure_peer, name, n) for n in batches}
        for n in batches:
            print(f"{name}, torch.compile, {n} sequences: {n / peer[n]:,.0f} tokens/s")
        for format in options.formats:
            own: Figures = _alone(measure, name, format)
            print(
                f"{name}, {format}: {own.weight_bytes / 1e9:.2f} GB of weights, peak memory "
                f"{own.peak_over_needed:.3f} of the need, "
                f"first token after {LONG_PROMPT:,} in {own.first_token_seconds * 1e3:.1f} ms"
            )
            for n, seconds in own.step_seconds.items():
                print(
                    f"  {n} sequences: {n / seconds:,.0f} tokens/s, {peer[n] / seconds:.2f} times "
                    f"torch, {own.experts_reached[n]:.0f} experts reached",
                    flush=True,
                )


if __name__ == "__main__":
    main()

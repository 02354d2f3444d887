"""Prints each format's size, speed, memory and quality on a trained Llama model, on the CPU.

    python benchmarks/quantized_model.py [--formats nvfp4 ...] [--model name-or-folder]

It needs what examples/llama.py needs. docs/quantized-quality.md gives the method.
"""

from __future__ import annotations

import argparse
import math
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import paddle
from paddle import Tensor

import decoders
import paddle_custom_ops as pco
from paddle_custom_ops.formats.schemes import SCHEMES

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "examples"))
import llama  # noqa: E402

TEXT_TOKENS = 1024


def log_probabilities(model: llama.Llama, ids: list[int]) -> Tensor:
    with paddle.no_grad():
        logits = model(ids[:-1], {})
    return logits - paddle.logsumexp(logits, -1, keepdim=True)  # log_softmax takes minutes.


def quality(exact: Tensor, found: Tensor, ids: list[int]) -> tuple[float, float]:
    """The mean KL divergence from `exact` to `found`, and the perplexity of `found`."""
    divergence = (exact.exp() * (exact - found)).sum(-1).mean()
    chosen = paddle.take_along_axis(found, paddle.to_tensor(ids[1:])[:, None], 1)
    return float(divergence), math.exp(-float(chosen.mean()))


def load(folder: Path, saved: Path, prompt: list[int]) -> decoders.Decode:
    paddle.set_device("cpu")
    model = llama.empty_model(folder)
    pco.quantization.load(model, saved)
    count = decoders.NEW_TOKENS + 1
    return lambda: [time.perf_counter() for _ in islice(llama.generate(model, prompt), count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=llama.DEFAULT_MODEL)
    widest_first = sorted(SCHEMES, key=lambda name: -SCHEMES[name].bits)
    parser.add_argument("--formats", nargs="+", choices=widest_first, default=widest_first)
    parser.add_argument("--text", type=Path, default=ROOT / "LICENSE")
    options = parser.parse_args()

    paddle.set_device("cpu")
    folder = llama.find_folder(options.model)
    text = " ".join(options.text.read_text().split())
    ids = llama.read_tokenizer(folder).encode(text).ids[:TEXT_TOKENS]
    formats, rows = ["float32", *options.formats], []
    with tempfile.TemporaryDirectory() as saved:
        for format in formats:
            model = llama.float_model(folder)
            size = sum(4 * math.prod(parameter.shape) for parameter in model.parameters())
            if format != "float32":
                size -= pco.quantization.quantize_model(model, format)
            found = log_probabilities(model, ids)
            if format == "float32":
                exact = found
            rows.append((format, size, *quality(exact, found, ids)))
            pco.quantization.save(model, Path(saved, format))
        prompt = ids[: decoders.PROMPT_TOKENS]
        costs = decoders.measure([partial(load, folder, Path(saved, f), prompt) for f in formats])
    print("| format | MB | tokens a second | speedup | peak MB | KL | perplexity |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for (format, size, divergence, perplexity), (speed, peak) in zip(rows, costs):
        print(
            f"| `{format}` | {size / 1e6:.0f} | {speed:.1f} | {speed / costs[0][0]:.2f} "
            f"| {peak / 1e6:.0f} | {divergence:.4f} | {perplexity:.2f} |"
        )


if __name__ == "__main__":
    main()

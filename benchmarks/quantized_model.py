"""Prints each format's size, speed, memory and quality on a trained Llama model, on the CPU.

    python benchmarks/quantized_model.py [--formats nvfp4 ...] [--model name-or-folder]

It needs the extra [models]. docs/quantized-quality.md gives the method.
"""

from __future__ import annotations

import argparse
import math
import tempfile
from functools import partial
from pathlib import Path

import paddle
from paddle import Tensor, nn

import decoders
import paddle_custom_ops as pco
from paddle_custom_ops.formats.schemes import SCHEMES

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT_TOKENS = 1024


def log_probabilities(model: nn.Layer, ids: list[int]) -> Tensor:
    with paddle.no_grad():
        logits = model(paddle.to_tensor([ids[:-1]]))[0]
    return logits - paddle.logsumexp(logits, -1, keepdim=True)  # log_softmax takes minutes.


def quality(exact: Tensor, found: Tensor, ids: list[int]) -> tuple[float, float]:
    """The mean KL divergence from `exact` to `found`, and the perplexity of `found`."""
    divergence = (exact.exp() * (exact - found)).sum(-1).mean()
    chosen = paddle.take_along_axis(found, paddle.to_tensor(ids[1:])[:, None], 1)
    return float(divergence), math.exp(-float(chosen.mean()))


def load(saved: Path, ids: list[int]) -> decoders.Decode:
    paddle.set_device("cpu")
    return decoders.of_model(pco.models, pco.models.load(saved), ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    widest_first = sorted(SCHEMES, key=lambda name: -SCHEMES[name].bits)
    parser.add_argument("--formats", nargs="+", choices=widest_first, default=widest_first)
    parser.add_argument("--text", type=Path, default=ROOT / "LICENSE")
    options = parser.parse_args()

    paddle.set_device("cpu")
    text = " ".join(options.text.read_text().split())
    formats, rows = ["float32", *options.formats], []
    with tempfile.TemporaryDirectory() as saved:
        for format in formats:
            own = None if format == "float32" else format
            model = pco.models.load(options.model, own, dense_format=own, dtype="float32")
            ids = model.tokenizer.encode(text).ids[:TEXT_TOKENS]
            tensors = {t.data_ptr(): t for t in model.state_dict().values()}  # The head is tied.
            size = sum(math.prod(t.shape) * t.element_size() for t in tensors.values())
            found = log_probabilities(model, ids)
            if format == "float32":
                exact = found
            rows.append((format, size, *quality(exact, found, ids)))
            pco.models.save(model, Path(saved, format))
        costs = decoders.measure([partial(load, Path(saved, f), ids) for f in formats])
    print("| format | MB | tokens a second | speedup | peak MB | KL | perplexity |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for (format, size, divergence, perplexity), (speed, peak) in zip(rows, costs):
        print(
            f"| `{format}` | {size / 1e6:.0f} | {speed:.1f} | {speed / costs[0][0]:.2f} "
            f"| {peak / 1e6:.0f} | {divergence:.4f} | {perplexity:.2f} |"
        )


if __name__ == "__main__":
    main()

"""Draws docs/speed.svg: python benchmarks/chart.py. Needs matplotlib.

It reads results/ and the manual's tables, so that it cannot disagree with them.
"""

from __future__ import annotations

import csv
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
# A bar's label, its row in the results, and the peer that it is compared with.
LAYERS = [
    ("Qwen3-30B's experts, 16,384 tokens", "Qwen3-30B, 16384 tokens", "torch.compile"),
    ("the same in mxfp4, 32 tokens", "Qwen3-30B mxfp4, 32 tokens", "bf16"),
    ("a linear layer in mxfp4, 1 token", "quantized_matmul 14336x4096 mxfp4, 1 rows", "bf16"),
    ("top-k and top-p, 32 rows", "sample 32x151936 f32, top-k 50, top-p 0.9", "torch"),
]
# A bar's label, the first cells of its row in models.md, and the index of its cell.
ON_GPU = [
    ("Qwen3-30B-A3B, 1 sequence", "Qwen3-30B-A3B | 1", 3),
    ("the same in nvfp4", "Qwen3-30B-A3B | 1", 5),
    ("Qwen3-30B-A3B in nvfp4, 32 sequences", "Qwen3-30B-A3B | 32", 5),
    ("Qwen3-8B in nvfp4, 1 sequence", "Qwen3-8B | 1", 5),
]
# A bar's label, the page, the first cells of its row, the index of its cell, and the peer.
MODELS = [
    ("Granite 1B, decoding", "quantized-quality", "pco.models | `bfloat16`", 3, "transformers"),
    ("experts in nvfp4", "quantized-quality", "pco.models | `nvfp4`", 3, "transformers"),
    ("all in nvfp4, AVX-512", "models", "Xeon | 1 | 256", 8, "llama.cpp"),
    ("all in nvfp4, AVX2", "models", "EPYC | 1 | 256", 8, "llama.cpp"),
]
# A bar's label, its file of results, the first cells of its row, and its column.
_FORMERS = "paddleformers 1.2.0"
ACCELERATED = [
    ("Qwen3-30B's widths, generating", "generate", [_FORMERS, "Qwen3-30B-A3B"], "speedup"),
    ("a small Qwen3-MoE, decoding", "models", [_FORMERS, "Qwen3-MoE"], "decoding speedup"),
    ("the same, training", "models", [_FORMERS, "Qwen3-MoE"], "training speedup"),
    ("a small Qwen2-MoE, decoding", "models", ["PaddleNLP", "Qwen2-MoE"], "decoding speedup"),
    ("the same, training", "models", ["PaddleNLP", "Qwen2-MoE"], "training speedup"),
]


def _rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((ROOT / f"benchmarks/results/{name}.csv").read_text().splitlines()))


def _accelerated(name: str, start: list[str], column: str) -> float:
    (row,) = (row for row in _rows(f"paddlenlp_{name}") if list(row.values())[:2] == start)
    return float(row[column])


def _measured(work: str, peer: str) -> float:
    (row,) = (row for row in _rows("h100") if row["work"] == work)
    return float(dict(map(str.split, row["peers_us"].split("; ")))[peer]) / float(row["us"])


def _documented(page: str, start: str, index: int) -> float:
    lines = (ROOT / f"docs/{page}.md").read_text().splitlines()
    (row,) = (line for line in lines if line.startswith(f"| {start} |"))
    return float(row.split("|")[1 + index].split()[-1].strip("()"))


def main() -> None:
    panels = {
        "Decoding on an H100": [
            (name, _documented("models", start, index), "torch.compile")
            for name, start, index in ON_GPU
        ],
        "Whole models on one CPU thread": [
            (name, _documented(page, start, index), peer)
            for name, page, start, index, peer in MODELS
        ],
        "With accelerate, on one CPU thread": [
            (name, _accelerated(file, start, column), start[0].split()[0])
            for name, file, start, column in ACCELERATED
        ],
        "Layers on an H100": [(name, _measured(work, peer), peer) for name, work, peer in LAYERS],
    }
    # Text stays text, and the same results give the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    heights = list(map(len, panels.values()))
    figure, all_axes = pyplot.subplots(
        len(panels), figsize=(8, 6.5), sharex=True, layout="constrained", height_ratios=heights
    )
    for axes, (title, bars) in zip(all_axes, panels.items()):
        names, gains, peers = zip(*bars)
        drawn = axes.barh(range(len(bars)), gains, 0.6, color="#1565c0", tick_label=names)
        labels = [f"{gain:.3g}\N{MULTIPLICATION SIGN} {peer}" for gain, peer in zip(gains, peers)]
        axes.bar_label(drawn, labels, padding=4)
        axes.axvline(1, color="#ef9a3c")
        axes.invert_yaxis()
        axes.margins(x=0.3)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times as fast as the named peer, which is the orange line")
    figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

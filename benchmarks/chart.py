"""Draws docs/speed.svg from results/h100.csv: python benchmarks/chart.py. Needs matplotlib."""

from __future__ import annotations

import csv
from pathlib import Path

from matplotlib import pyplot

HERE = Path(__file__).parent
WORKS = {
    "masked_scatter\nhalf the elements": "forward 16384x4096 bf16, 50% of elements",
    "its gradient": "backward 16384x4096 bf16, 50% of elements",
    "prune_gate_by_capacity\n2²⁰ tokens, 64 experts": "prune 1048576 tokens, 64 experts",
    "moe.route\n64 experts, k=2": "route 16384 tokens, 64 experts, k=2, by token",
    "moe.dispatch\nk=2": "dispatch 16384x4096 bf16, k=2",
    "moe.combine\nk=2": "combine 16384x4096 bf16, k=2",
    "quantize\nfp8, groups of 128": "quantize 16384x4096 bf16 fp8_e4m3/128",
    "dequantize": "dequantize 16384x4096 bf16 fp8_e4m3/128",
    "sampling_scaling_penalties\n1024 x 151936": "dense 1024x151936 bf16, tensor",
}
OURS = "paddle-custom-ops"
COLORS = {OURS: "#1565c0", "torch.compile": "#ef9a3c", "torch": "#b0b0b0"}
BAR = 0.27


def _times(row: dict[str, str]) -> list[tuple[str, float]]:
    peers = dict(peer.split() for peer in row["peers_us"].split("; "))
    given = {OURS: row["us"], **peers}
    return [(name, float(given[name])) for name in COLORS if name in given]


def main() -> None:
    lines = (HERE / "results/h100.csv").read_text().splitlines()
    rows = {row["work"]: row for row in csv.DictReader(lines)}
    # Text stays text, and the same results give the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 5.6), layout="constrained")
    legend = {}
    for place, work in enumerate(WORKS.values()):
        times = _times(rows[work])
        for i, (name, us) in enumerate(times):
            middle = place + (i - (len(times) - 1) / 2) * BAR
            legend[name] = axes.barh(middle, us, BAR, color=COLORS[name])
            axes.bar_label(legend[name], [f"{us:.0f}"], padding=4, fontsize=8)
        reach = len(times) * BAR / 2
        floor = axes.vlines(float(rows[work]["floor_us"]), place - reach, place + reach, "black")
    axes.legend(
        [*(legend[name] for name in COLORS), floor],
        [*COLORS, "floor: the bytes at copy bandwidth"],
        loc="center right",
        bbox_to_anchor=(1, 0.64),
        frameon=False,
    )
    axes.set_yticks(range(len(WORKS)), list(WORKS))
    axes.set_ylim(len(WORKS) - 0.5, -0.5)
    axes.set_xlabel("µs on an H100 with validate=False, for 16384 x 4096 bfloat16 unless noted")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE.parent / "docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

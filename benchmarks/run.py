"""Times the ops beside their floors and their peers: python benchmarks/run.py --help.

On the H100, this work stays well above its floor, by what limits it:

- Access by elements: odd widths, and views at odd offsets.
- Instructions: a broadcast `x` in `masked_scatter`, short groups, stochastic FP4, long histories
  of penalties, 4-bit products of 16 rows, and probably `append_kv_`.
- Launches: the routing and capacity ops at usual sizes, `masked_scatter_` on rows, and a few
  experts or tokens.
- Scattered accesses: `masked_scatter` with 99% selected, and short histories of penalties.
- Idle or part-empty tiles: quantized products of 64 to 256 rows, experts of a few hundred rows,
  and batches of short prompts.
- A second pass, or latency: `prune_gate_by_capacity` on millions of tokens, and
  `limit_by_capacity` on thousands of workers.
- No tensor cores: a float32 prompt in `attention`.
- Waiting, 20 to 50 us: `validate=True`, where the check needs the whole op.
"""

from __future__ import annotations

import argparse
import csv
import importlib
import zlib  # noqa: F401  (before Paddle, as in paddle_custom_ops/__init__.py)
from pathlib import Path

import paddle

import timer
from harness import HAS_TORCH, Work

FAMILIES = [
    "scatter",
    "moe",
    "experts",
    "accelerated",
    "quantization",
    "products",
    "prompts",
    "training",
    "transformer",
    "attention",
    "penalties",
    "sampling",
    "decode",
]
COLUMNS = ["family", "work", "us", "floor_us", "efficiency", "launches", "peers_us"]


def _measure(family: str, work: Work, bandwidth: float, with_peers: bool) -> dict[str, str]:
    peers = work.peers if with_peers else {}
    if work.products:
        launches = None
        time, products, *times = timer.queued_in_turn(
            [work.calls[0], work.products, *peers.values()]
        )
    else:
        time, launches = timer.timed(work.calls, work.waits)
        products, times = 0, [timer.queued(call) for call in peers.values()]
    floor = max(work.bytes_moved / bandwidth, products)
    others = [f"{name} {us:.1f}" for name, us in zip(peers, times)]
    others += [f"{name} {timer.timed(calls).us:.1f}" for name, calls in work.rivals.items()]
    if with_peers:
        others += [
            f"{name} {timer.timed_in_torch(calls):.1f}" for name, calls in work.torch_rivals.items()
        ]
    cells = [
        family,
        work.name,
        f"{time:.1f}",
        f"{floor:.1f}" if floor else "",
        f"{floor / time:.1%}" if floor else "",
        str(launches or ""),
        "; ".join(others),
    ]
    return dict(zip(COLUMNS, cells))


def _save(path: Path, rows: list[dict[str, str]]) -> None:
    """Replace the measured families' rows, and keep the others."""
    measured = {row["family"] for row in rows}
    old = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
    rows = [row for row in old if row["family"] not in measured] + rows
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: FAMILIES.index(row["family"])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--device", default=paddle.device.get_device(), help="cpu or gpu")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads, for the peers too")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--csv", type=Path, help="a file of results to update")
    options = parser.parse_args()

    paddle.set_device(options.device)
    if not timer.on_gpu():
        if HAS_TORCH:
            importlib.import_module("torch").set_num_threads(options.threads)
        paddle.base.core.set_num_threads(options.threads)
    bandwidth = timer.copy_bandwidth()
    hardware = paddle.device.cuda.get_device_name() if timer.on_gpu() else "CPU"
    print(f"{hardware}, Paddle {paddle.__version__}, copy {bandwidth / 1e3:.0f} GB/s")
    line = "{work:66} {us:>9} {floor_us:>9} {efficiency:>10} {launches:>8}  {peers_us}"
    print(line.format(**{column: column for column in COLUMNS}))
    rows = []
    for family in options.family:
        for work in importlib.import_module(family).works():
            rows.append(_measure(family, work, bandwidth, not options.no_peers))
            print(line.format(**rows[-1]), flush=True)
    if options.csv:
        _save(options.csv, rows)


if __name__ == "__main__":
    main()

"""How each op's time and memory grow with ten times the tokens: python benchmarks/scaling.py."""

from __future__ import annotations

import argparse
import zlib  # noqa: F401  (before Paddle, as in paddle_custom_ops/__init__.py)

import paddle
from paddle.base import core

import timer
from calls import SCALING_FAMILIES


def _allocated(stat: str) -> int:
    kind = "device" if timer.on_gpu() else "host"
    return getattr(core, f"{kind}_memory_stat_{stat}_value")("Allocated", 0)


def _bytes_taken(call: timer.Call) -> int:
    """The most that the call holds from Paddle's allocator: its outputs and its scratch."""
    # Paddle 2.6 cannot reset the peak, so memory that is never touched fills the gap up to it.
    ballast = paddle.empty([_allocated("peak") - _allocated("current") + 1], "uint8")
    before = _allocated("current")
    call()
    taken = _allocated("peak") - before
    del ballast
    if timer.on_gpu():
        paddle.device.cuda.empty_cache()  # The pool would keep every ballast.
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=paddle.device.get_device(), help="cpu or gpu")
    paddle.set_device(parser.parse_args().device)
    # On the CPU, glibc would recycle smaller results, and spare only those their page faults.
    n_token = 16384 if timer.on_gpu() else 4096
    print(f"{f'{n_token} tokens':28} {'us':>9} {'grows':>7} {'MB':>9} {'grows':>7}")
    for family in SCALING_FAMILIES:
        usual, large = (
            {name: (_bytes_taken(call), timer.timed([call]).us) for name, call in family(n)}
            for n in (n_token, 10 * n_token)
        )
        for name, (taken, us) in usual.items():
            memory = f"{large[name][0] / taken:6.1f}x" if taken else "   none"
            print(f"{name:28} {us:9.1f} {large[name][1] / us:6.1f}x {taken / 1e6:9.3f} {memory}")


if __name__ == "__main__":
    main()

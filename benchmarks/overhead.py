"""What Python adds to a small call on the CPU: python benchmarks/overhead.py --help."""

from __future__ import annotations

import argparse
import timeit
import zlib  # noqa: F401  (before Paddle, as in paddle_custom_ops/__init__.py)
from typing import Any
from unittest import mock

import numpy as np
import paddle

import paddle_custom_ops as pco
from paddle_custom_ops._paddle import ops

ROUNDS, CALLS_A_ROUND = 150, 200

# Each names the op that it times, and takes its arguments from `_inputs`.
DIFFERENTIABLE = [
    "masked_scatter(x, mask, value)",
    "moe.route(x, 2, 3)",
    "moe.assign(ids, weights, 4, 3)",
    "moe.gate_loss(x, counts, 2)",
    "moe.dispatch(x, routing)",
    "moe.combine(sent, routing)",
    "sampling_scaling_penalties(x, 1.5)",
]
OTHERS = [
    "masked_scatter_(x, mask, value)",
    "limit_by_capacity(asked, counts, 4)",
    "prune_gate_by_capacity(ids, counts, 4, 1)",
    "number_count(ids, 4)",
    "assign_pos(ids, counts)",
    "random_routing(ids, weights, per_row)",
    "quantize(x)",
    "dequantize(planar)",
    "selective_dequantize(planar, counts)",
    "get_scales(packed)",
    "sampling_scaling_penalties(x, per_row)",
    "sampling_scaling_penalties_(x, 1.0)",
    "apply_token_penalties(x, ids, repetition=1.5)",
    "apply_token_penalties(x, ids, repetition=per_row)",
    "apply_token_penalties_(x, ids, repetition=1.0)",
]


def _inputs(gradients: bool) -> dict[str, Any]:
    random = np.random.default_rng(0)

    def floats(*shape: int) -> paddle.Tensor:
        return paddle.to_tensor(random.random(shape, np.float32), stop_gradient=not gradients)

    x = floats(4, 4)
    return {
        "x": x,
        "value": floats(16),
        "weights": floats(4, 2),
        "sent": floats(4, 3, 2),
        "per_row": paddle.full([4], 1.5),
        "mask": paddle.to_tensor(random.random((4, 4)) < 0.5),
        "ids": paddle.to_tensor(random.integers(0, 4, (4, 2))),
        "asked": paddle.to_tensor(random.integers(0, 4, (4, 4))),
        "counts": paddle.arange(4),
        "routing": pco.moe.route(x, 2, 3),
        "planar": pco.quantize(x),
        "packed": pco.quantize(x, layout="packed"),
    }


def _bare(statement: str, names: dict[str, Any]) -> timeit.Timer:
    """Times the custom-op calls that `statement` makes, with the arguments that it gave them."""
    with mock.patch.object(ops, "run_bare", wraps=ops.run_bare) as spy:
        exec(statement, names)
    recorded = {f"arguments{i}": call.args for i, call in enumerate(spy.call_args_list)}
    replay = "; ".join(f"run(*{name})" for name in recorded)
    return timeit.Timer(replay, globals={"run": ops.run_bare, **recorded})


def _timers(statement: str, gradients: bool) -> list[timeit.Timer]:
    names = {**vars(pco), **_inputs(gradients)}
    return [_bare(statement, names), timeit.Timer(statement, globals=names)]


def _least_us(timers: list[timeit.Timer]) -> list[float]:
    """All take turns, so that each meets the machine's quiet moments."""
    rounds = [[timer.timeit(CALLS_A_ROUND) for timer in timers] for _ in range(ROUNDS)]
    return (np.min(rounds, axis=0) / CALLS_A_ROUND * 1e6).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gradients", action="store_true", help="on floats that need a gradient")
    options = parser.parse_args()

    paddle.set_device("cpu")
    statements = DIFFERENTIABLE if options.gradients else sorted(DIFFERENTIABLE + OTHERS)
    built_in = timeit.Timer("x + x", globals=_inputs(options.gradients))
    timers = [timer for statement in statements for timer in _timers(statement, options.gradients)]
    add, *times = _least_us([built_in, *timers])
    print(f"Paddle {paddle.__version__}, µs a call. Its own x + x takes {add:.1f}.")
    print(f"{'call':52}{'bare':>7}{'ours':>7}{'added':>7}")
    for statement, bare, ours in zip(statements, times[::2], times[1::2]):
        print(f"{statement:52}{bare:7.1f}{ours:7.1f}{ours - bare:7.1f}")


if __name__ == "__main__":
    main()

"""What a small call costs on the host: python benchmarks/overhead.py --help."""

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

ROUNDS, CALLS_A_ROUND = 60, 100

# Each names the op that it times, and takes its arguments from `_inputs`.
DIFFERENTIABLE = [
    "masked_scatter(x, mask, value)",
    "moe.route(x, 2, 3)",
    "moe.assign(ids, weights, 4, 3)",
    "moe.gate_loss(x, counts, 2)",
    "moe.dispatch(x, routing)",
    "moe.combine(sent, routing)",
    "sampling_scaling_penalties(x, 1.5)",
    "quantized_matmul(row, matrix)",
    "moe.fused_experts(row, choice, gate_up, down)",
    "moe.fused_experts(row, choice, pairs_of_128, downs_of_128)",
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
    "sample(x, top_p=0.9, validate=False)",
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
        "row": floats(1, 32),
        "matrix": pco.quantize(floats(4, 32)),
        "choice": pco.moe.route(floats(1, 128), 8),
        "gate_up": floats(128, 32, 16),
        "down": floats(128, 8, 32),
        "pairs_of_128": [(floats(32, 8), floats(32, 8)) for _ in range(128)],
        "downs_of_128": [floats(8, 32) for _ in range(128)],
        "planar": pco.quantize(x),
        "packed": pco.quantize(x, layout="packed"),
    }


def _least_us(statements: list[str], names: dict[str, Any]) -> list[float]:
    """All take turns, so that each meets the machine's quiet moments."""
    timers = [timeit.Timer(statement, globals=names) for statement in statements]
    rounds = [[timer.timeit(CALLS_A_ROUND) for timer in timers] for _ in range(ROUNDS)]
    return (np.min(rounds, axis=0) / CALLS_A_ROUND * 1e6).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gradients", action="store_true", help="on floats that need a gradient")
    options = parser.parse_args()

    paddle.set_device("cpu")
    statements = DIFFERENTIABLE if options.gradients else sorted(DIFFERENTIABLE + OTHERS)
    names = {**vars(pco), **_inputs(options.gradients), "matmul": paddle.matmul}
    matmul, *times = _least_us(["matmul(x, x)", *statements], names)
    with mock.patch.object(ops, "run_directly", lambda *_: None):
        through_paddle = _least_us(statements, names)
    print(f"Paddle {paddle.__version__}. Its own matmul of 4 x 4 takes {matmul:.1f} µs.")
    print(f"{'call':60}{'µs':>7}{'matmuls':>9}{'µs through Paddle':>19}")
    for statement, ours, theirs in zip(statements, times, through_paddle):
        print(f"{statement:60}{ours:7.1f}{ours / matmul:9.1f}{theirs:19.1f}")


if __name__ == "__main__":
    main()

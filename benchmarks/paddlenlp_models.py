"""Times whole small models of PaddleNLP or paddleformers, before and after `accelerate`.

It runs on one CPU thread. docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import paddle

from paddle_custom_ops.integrations.paddlenlp import accelerate

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "integrations")]
models: Any = importlib.import_module("stock_models")

EXPERTS, K, HIDDEN, WIDTH, VOCABULARY = 64, 8, 256, 128, 1000
PROMPT, NEW_TOKENS, BATCH = 8, 16, (2, 128)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "seq_length": BATCH[1],
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], WIDTH),
    "shared_expert_intermediate_size": WIDTH,
    "num_experts_per_tok": K,
}


def _build(name: str) -> Any:
    """Random weights, since a new gate would send every token to the same experts."""
    heads = {} if "deepseek" in name else {"head_dim": HIDDEN // 4}
    model, random = models.build(name, random=False, **SIZES, **heads), np.random.default_rng(0)
    for key, value in model.state_dict().items():
        if "norm" not in key:
            value.set_value(random.normal(0, 0.03, value.shape).astype(np.float32))
    return model


def _ids(*shape: int) -> paddle.Tensor:
    return paddle.to_tensor(np.random.default_rng(1).integers(3, VOCABULARY, shape))


def _decode(model: Any) -> None:
    model.eval()
    ids, count = _ids(1, PROMPT), {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    model.generate(ids, attention_mask=paddle.ones_like(ids), use_cache=True, **count)


def _train(model: Any) -> Any:
    model.train()
    logits = models.as_tuple(model(_ids(*BATCH)))[0]
    logits.square().mean().backward()
    model.clear_gradients(False)
    return logits.numpy()


def _seconds(work: Callable[[Any], Any], pair: list[Any], rounds: int) -> list[float]:
    """The two models take turns. The first round warms them up."""

    def once(model: Any) -> float:
        start = time.perf_counter()
        work(model)
        return time.perf_counter() - start

    times = [list(map(once, pair)) for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*times[1:])]


def _share_of_blocks(model: Any) -> float:
    """How much of the time of decoding is in the MoE blocks."""
    seconds = []

    def timed(forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter(), forward(*arguments)
            seconds.append(time.perf_counter() - start)
            return result

        return call

    patches = [mock.patch.object(b, "forward", timed(b.forward)) for b in models.blocks(model)]
    for patch in patches:
        patch.start()
    start = time.perf_counter()
    _decode(model)
    whole = time.perf_counter() - start
    mock.patch.stopall()
    return sum(seconds) / whole


def main() -> None:
    # ERNIE's stock block needs a GPU, and the other two are variants for the tests.
    names = [
        n for n in [*models.MODELS, "paddleformers.gpt_oss"] if n.startswith(models.INSTALLED[0])
    ]
    names = [n for n in names if not n.endswith(("ernie", "top1", "formers.deepseek_v2"))]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(1)
    print("| model | ms a token | speedup | blocks' share | ms a training step | speedup | error |")
    for name in options.models:
        pair = [_build(name), accelerate(_build(name))]
        error = np.abs(_train(pair[0]) - _train(pair[1])).max()
        stock, ours = (1e3 * s / NEW_TOKENS for s in _seconds(_decode, pair, options.rounds))
        stock_step, our_step = (1e3 * s for s in _seconds(_train, pair, options.rounds))
        print(
            f"| {name} | {stock:.1f} to {ours:.1f} | {stock / ours:.1f} "
            f"| {_share_of_blocks(pair[0]):.0%} | {stock_step:.0f} to {our_step:.0f} "
            f"| {stock_step / our_step:.1f} | {error:.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

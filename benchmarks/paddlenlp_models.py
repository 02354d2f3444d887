"""Times whole small models of PaddleNLP or paddleformers, before and after `accelerate`.

It runs on one CPU thread. docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import importlib
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import paddle

from paddle_custom_ops.integrations.paddlenlp import accelerate

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "integrations")]
models: Any = importlib.import_module("stock_models")

EXPERTS, K, HIDDEN, WIDTH, VOCABULARY = 64, 8, 256, 128, 1000
NEW_TOKENS, BATCH = 16, (2, 128)
_FORMERS_DEEPSEEK = "paddleformers.transformers.deepseek"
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


def _prepare(pair: list[Any], trains: bool) -> None:
    for layer in (layer for model in pair for layer in model.sublayers(include_self=True)):
        layer.training = trains
        modules = " ".join(cls.__module__ for cls in type(layer).__mro__)
        if _FORMERS_DEEPSEEK in modules and hasattr(layer, "config"):
            # Its attention takes only this length.
            layer.seq_length = layer.config.seq_length = BATCH[1] if trains else 1


def _decode(model: Any) -> None:
    if _FORMERS_DEEPSEEK in type(model).__module__:  # Its cache is broken.
        with paddle.no_grad():
            for token in _ids(NEW_TOKENS, 1, 1):
                model(token, use_cache=False)
        return
    ids, count = _ids(1, 1), {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    model.generate(ids, attention_mask=paddle.ones_like(ids), use_cache=True, **count)


def _train(model: Any) -> Any:
    logits = models.as_tuple(model(_ids(*BATCH)))[0]
    logits.square().mean().backward()
    model.clear_gradients(False)
    return logits.numpy()


def _cells(work: Callable[[Any], Any], pair: list[Any], n_step: int, rounds: int) -> str:
    """The models take turns, and each one's median CPU time counts."""
    calls = [partial(work, model) for model in pair]
    times = [[timeit.timeit(c, timer=process_time, number=1) for c in calls] for _ in range(rounds)]
    stock, ours = 1e3 * np.median(times, axis=0) / n_step
    return f"{stock:.1f} | {ours:.1f} | {stock / ours:.1f}"


def main() -> None:
    # ERNIE's stock block needs a GPU, and the other two are variants for the tests.
    names = [
        n for n in [*models.MODELS, "paddleformers.gpt_oss"] if n.startswith(models.INSTALLED[0])
    ]
    names = [n for n in names if not n.endswith(("ernie", "top1", "formers.deepseek_v2"))]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(1)
    columns = "stock ms | accelerated ms | speedup"
    print(f"| model | decoding: {columns} | training: {columns} | error |")
    for name in options.models:
        pair = [_build(name), accelerate(_build(name))]
        _prepare(pair, trains=False)
        decoding = _cells(_decode, pair, NEW_TOKENS, options.rounds)
        _prepare(pair, trains=True)
        error = np.abs(_train(pair[0]) - _train(pair[1])).max()
        training = _cells(_train, pair, 1, options.rounds)
        print(f"| {name} | {decoding} | {training} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()

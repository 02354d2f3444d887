"""Times `generate` on long prompts, for two stock layers at real widths, with `accelerate` or not.

It runs on one CPU thread. docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_custom_ops.integrations.paddlenlp import accelerate

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "integrations")]
models: Any = importlib.import_module("stock_models")

NEW_TOKENS = 32
DISTINCT_EXPERTS = 32  # They take 600 MB, far more than a CPU's caches hold.


class Case(NamedTuple):
    model: str  # Its name in tests/integrations/stock_models.py.
    prompts: tuple[int, ...]  # Their lengths. The shorter ones are padded on the left.
    config: dict[str, Any]


def _widths(hidden: int, heads: int, kv_heads: int, vocabulary: int, **rest: Any) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        **rest,
    }


_LLAMA = f"{models.INSTALLED[0]}.llama"
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
CASES = {
    "llama-8-on-1": Case(_LLAMA, (1500, 1100), _widths(1024, 8, 1, 32000, intermediate_size=2816)),
    "llama-3.2-1b": Case(
        _LLAMA, (1500, 1100), _widths(2048, 32, 8, 128256, intermediate_size=8192)
    ),
    "qwen3-0.6b": Case(
        "paddleformers.dense_qwen3",
        (2048,),
        _widths(1024, 16, 8, 151936, head_dim=128, intermediate_size=3072),
    ),
    "qwen3-30b-a3b": Case(
        "paddleformers.qwen3", (4096,), _widths(2048, 32, 4, 151936, head_dim=128, **_QWEN3_EXPERTS)
    ),
}


def _build(case: Case) -> list[Any]:
    """The stock model and the accelerated one.

    To fit in 12 GB beside the stock scores, they share their weights, the head is the embedding,
    and the experts are `DISTINCT_EXPERTS` layers that recur.
    """
    settings = {"max_position_embeddings": 8192, "tie_word_embeddings": True, **case.config}
    model = models.build(case.model, random=False, **settings | {"moe_intermediate_size": 2})
    if blocks := models.blocks(model):
        few = {"num_experts": DISTINCT_EXPERTS, "num_hidden_layers": 1, "vocab_size": 8}
        experts = models.blocks(models.build(case.model, random=False, **settings | few))[0].experts
    for block in blocks:
        block.experts = paddle.nn.LayerList(list(experts) * (len(block.experts) // len(experts)))
        block.gate.weight.set_value(0.02 * paddle.randn(block.gate.weight.shape))
    model.eval()
    shared = {id(parameter): parameter for parameter in model.parameters()}
    return [model, accelerate(copy.deepcopy(model, shared))]


def _generate(model: Any, case: Case) -> tuple[list[float], list[list[int]]]:
    """The CPU seconds until the first token, for each later one and in all. Then the tokens."""
    length = max(case.prompts)
    mask = (np.arange(length)[::-1] < np.array(case.prompts)[:, None]).astype(np.int64)
    ids = mask * np.random.default_rng(1).integers(3, case.config["vocab_size"], mask.shape)
    steps, prepare = [], model.prepare_inputs_for_generation

    def timed(*arguments: Any, **options: Any) -> Any:
        steps.append(time.process_time())
        return prepare(*arguments, **options)

    model.prepare_inputs_for_generation = timed
    start = time.process_time()
    tokens, _ = model.generate(
        paddle.to_tensor(ids),
        attention_mask=paddle.to_tensor(mask),
        use_cache=True,
        max_new_tokens=NEW_TOKENS,
        min_new_tokens=NEW_TOKENS,
    )
    end = time.process_time()
    del model.prepare_inputs_for_generation
    return [steps[1] - start, (end - steps[1]) / (NEW_TOKENS - 1), end - start], tokens.tolist()


def main() -> None:
    names = [name for name, case in CASES.items() if case.model.startswith(models.INSTALLED[0])]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(1)
    print("Each cell has the stock seconds, the accelerated ones and their ratio.")
    print("| model | prompts | first token | each later one | in all | same tokens |")
    for name in options.models:
        case = CASES[name]
        pair = _build(case)
        runs = [[_generate(model, case) for model in pair] for _ in range(options.rounds)]
        stock, ours = np.median([[seconds for seconds, _ in run] for run in runs], axis=0)
        cells = " | ".join(f"{a:.3g}, {b:.3g}, {a / b:.1f}" for a, b in zip(stock, ours))
        is_same = all(first[1] == second[1] for first, second in runs)
        print(f"| {name} | {case.prompts} | {cells} | {is_same} |", flush=True)
        del pair


if __name__ == "__main__":
    main()

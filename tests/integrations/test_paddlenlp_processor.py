"""The logits processor in a real `generate`."""

import importlib

import paddle
import pytest

from paddle_custom_ops.integrations.paddlenlp import TokenPenaltyProcessor
from support import manual
from test_paddlenlp import INSTALLED, SMALL

PROMPTS = [[5, 6, 7, 5], [9, 9, 3, 4]]


@pytest.fixture
def model():
    library = importlib.import_module(INSTALLED[0] + ".transformers")
    paddle.seed(0)
    model = library.LlamaForCausalLM(library.LlamaConfig(**SMALL))
    model.eval()
    return model


def generate(model, strategy="greedy_search", **options):
    paddle.seed(1)
    ids, _ = model.generate(
        paddle.to_tensor(PROMPTS),
        attention_mask=paddle.ones([2, 4], "int64"),
        use_cache=True,
        max_new_tokens=20,
        min_new_tokens=20,
        decode_strategy=strategy,
        **options,
    )
    return ids.tolist()


@pytest.mark.parametrize(
    ("strategy", "options"), [("greedy_search", {}), ("sampling", {"top_k": 3})]
)
def test_the_same_tokens_as_with_the_stock_processor(model, strategy, options):
    plain = generate(model, strategy, **options)
    stock = generate(model, strategy, repetition_penalty=1.8, **options)
    assert stock != plain
    with TokenPenaltyProcessor(repetition=1.8).applied_to(model):
        assert generate(model, strategy, **options) == stock
    assert generate(model, strategy, **options) == plain


def test_the_example_in_the_manual(model):
    inputs = {"input_ids": paddle.to_tensor(PROMPTS), "mask": paddle.ones([2, 4], "int64")}
    names = manual.run("penalties.md", "generate(", model=model, **inputs)
    assert names["ids"].shape[0] == len(PROMPTS)


def test_a_large_presence_penalty_forbids_repeats(model):
    with TokenPenaltyProcessor(presence=100).applied_to(model):
        for prompt, made in zip(PROMPTS, generate(model)):
            assert len(set(made) - set(prompt)) == len(made)

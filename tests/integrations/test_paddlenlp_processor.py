"""The logits processor in a real `generate`."""

import importlib

import numpy as np
import paddle
import pytest

from paddle_custom_ops.integrations.paddlenlp import TokenPenaltyProcessor
from stock_models import INSTALLED, SMALL
from support import manual

PROMPTS = [[5, 6, 7, 5], [9, 9, 3, 4]]


@pytest.fixture
def model():
    library = importlib.import_module(INSTALLED[0] + ".transformers")
    paddle.seed(0)
    model = library.LlamaForCausalLM(library.LlamaConfig(**SMALL))
    model.eval()
    return model


def generate(model, strategy="greedy_search", prompts=PROMPTS, **options):
    paddle.seed(1)
    options.setdefault("min_new_tokens", 20)
    options.setdefault("attention_mask", paddle.ones_like(paddle.to_tensor(prompts)))
    ids, _ = model.generate(
        paddle.to_tensor(prompts),
        use_cache=True,
        max_new_tokens=20,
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


class Recording(TokenPenaltyProcessor):
    """Notes by how much each step lowers each logit."""

    def __call__(self, input_ids, logits):
        result = super().__call__(input_ids, logits)
        self.steps.append(logits.numpy() - result.numpy())
        return result


SEARCHES = {
    "greedy": ("greedy_search", {}),
    "three samples": ("sampling", {"num_return_sequences": 3}),
    "beams": ("beam_search", {"num_beams": 3}),
    "groups of beams": ("beam_search", {"num_beams": 4, "num_beam_groups": 2}),
}


def first_step(model, processor, search, **options):
    """For each prompt, how much each of its rows lowers each logit."""
    type(processor).steps = []
    strategy, more = SEARCHES[search]
    with processor.applied_to(model):
        generate(model, strategy, **more, **options)
    lowered = processor.steps[0]
    return lowered.reshape(2, -1, lowered.shape[-1]).round(3)


@pytest.mark.parametrize("search", SEARCHES)
def test_left_padding_is_not_penalized(model, search):
    """The padding is the end token, as in most models. In the second prompt that is real."""
    options = {
        "prompts": [[2, 2, 7, 3], [2, 5, 2, 4]],
        "attention_mask": paddle.to_tensor([[0, 0, 1, 1], [0, 1, 1, 1]]),
        "pad_token_id": 2,
        "eos_token_id": 2,
        "min_new_tokens": 0,
    }
    lowered = first_step(model, Recording(frequency=1), search, **options)
    for rows, tokens in zip(lowered, [[7, 3], [5, 2, 4]]):
        assert (rows == np.bincount(tokens, minlength=rows.shape[1])).all()


@pytest.mark.parametrize("search", SEARCHES)
def test_a_penalty_for_each_prompt(model, search):
    processor = Recording(presence=paddle.to_tensor([1.0, 3.0]))
    for rows, prompt, penalty in zip(first_step(model, processor, search), PROMPTS, [1, 3]):
        assert (rows == penalty * np.isin(np.arange(rows.shape[1]), prompt)).all()


@pytest.mark.parametrize("search", SEARCHES)
def test_only_new_tokens_count_whatever_the_length_of_each_calls_prompts(model, search):
    processor, (strategy, options) = Recording(frequency=1), SEARCHES[search]
    calls_per_step = options.get("num_beam_groups", 1)
    with processor.applied_to(model, only_new_tokens=True):
        for prompts in (PROMPTS, [[5, 6], [7, 8]]):
            Recording.steps = []
            generate(model, strategy, prompts, **options)
            for call, lowered in enumerate(processor.steps):
                np.testing.assert_allclose(lowered.sum(1), call // calls_per_step, atol=1e-3)
            assert len(processor.steps) == 20 * calls_per_step
    assert processor.prompt_lengths is None


def test_only_new_tokens_refuses_other_lengths(model):
    processor = TokenPenaltyProcessor(prompt_lengths=paddle.to_tensor([4, 4]))
    with pytest.raises(ValueError, match="prompt_lengths must be None"):
        processor.applied_to(model, only_new_tokens=True).__enter__()

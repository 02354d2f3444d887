"""`accelerate(model, sampling=True)` against the stock `generate`."""

import copy
import importlib
import warnings

import numpy as np
import paddle
import pytest

from paddle_custom_ops.integrations.paddlenlp import TokenPenaltyProcessor, accelerate
from stock_models import INSTALLED, QWEN, SMALL, VOCABULARY
from support import manual, reference

library = importlib.import_module(INSTALLED[0] + ".transformers")
generation = importlib.import_module(INSTALLED[0] + ".generation")
PROMPTS = [[5, 6, 7, 5], [9, 9, 3, 4], [8, 7, 6, 5]]


def build(family="Llama", **options):
    paddle.seed(0)
    config = getattr(library, f"{family}Config")(**SMALL, **options)
    classes = importlib.import_module(type(config).__module__.replace("configuration", "modeling"))
    head = f"{family}ForCausalLM"
    model = getattr(classes, f"{head}Deprecated", getattr(classes, head))(config)
    model.eval()
    return model


def generate(model, prompts=PROMPTS, paddles_seed=1, **options):
    paddle.seed(paddles_seed)
    inputs = paddle.to_tensor(prompts)
    options = {"max_new_tokens": 12, "decode_strategy": "sampling", "use_cache": True, **options}
    ids, scores = model.generate(inputs, attention_mask=paddle.ones_like(inputs), **options)
    return ids.numpy(), scores.numpy()


@pytest.fixture
def no_stock_sampler(monkeypatch):
    return lambda: monkeypatch.delattr(paddle, "multinomial")


# With each of these, both samplers can draw only the most likely token.
CERTAIN = [
    {"top_k": 1, "temperature": 0.5},
    {"top_k": 0, "top_p": 1e-6, "temperature": 2.0},
    {"top_k": 1, "repetition_penalty": 1.8, "min_new_tokens": 5, "trunc_input": False},
    {"top_k": 1, "num_return_sequences": 2, "use_cache": False},
    {"top_k": 1, "forced_eos_token_id": 2, "no_repeat_ngram_size": 2},
    {"top_k": 1, "fast_ptq_sampling": True},
]


@pytest.mark.parametrize("options", CERTAIN, ids=str)
@pytest.mark.parametrize(("family", "config"), [("Llama", {}), ("Qwen2Moe", QWEN)])
def test_the_same_tokens_and_scores_as_stock(family, config, options, no_stock_sampler):
    model = build(family, **config)
    ids, scores = generate(model, **options)
    no_stock_sampler()
    our_ids, our_scores = generate(accelerate(model, sampling=True), **options)
    np.testing.assert_array_equal(our_ids, ids, strict=True)
    np.testing.assert_allclose(our_scores, scores, atol=1e-5)
    assert our_scores.dtype == scores.dtype


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("n_ending", [1, 3])
def test_rows_end_are_padded_and_stream_as_in_stock(n_ending):
    model = build()
    ends = np.diagonal(generate(model, top_k=1)[0][:, 1:])[:n_ending].tolist()

    def run():
        streamer = Streamer()
        ids, scores = generate(model, top_k=1, eos_token_id=ends, pad_token_id=0, streamer=streamer)
        return (ids.tolist(), streamer), scores

    stock, scores = run()
    assert stock[0][0][-1] == 0 or len(stock[0][0]) < 12
    accelerate(model, sampling=True)
    assert run()[0] == stock
    np.testing.assert_allclose(run()[1], scores, atol=1e-5)


def test_a_stopping_criterion():
    criteria = generation.StoppingCriteriaList([lambda ids, scores: ids.shape[1] == 7])
    ids, _ = generate(accelerate(build(), sampling=True), top_k=1, stopping_criteria=criteria)
    assert ids.shape == (3, 3)


def test_generates_options_reach_the_sampler():
    model = accelerate(build(), sampling=True)
    outputs = model(paddle.to_tensor(PROMPTS[:1]))
    logits = (outputs if isinstance(outputs, paddle.Tensor) else outputs[0]).numpy()[0, -1]
    options = {"temperature": float(logits.std()), "top_k": 10, "top_p": 0.8}
    ids, scores = generate(
        model, PROMPTS[:1], max_new_tokens=1, num_return_sequences=4000, **options
    )
    chances = reference.sampling_probabilities(logits, **options)
    shares = np.bincount(ids[:, 0], minlength=VOCABULARY) / len(ids)
    np.testing.assert_array_equal(shares > 0, chances > 0)
    np.testing.assert_allclose(shares, chances, atol=0.03)
    np.testing.assert_allclose(scores, reference.log_softmax(logits)[ids], atol=1e-5)


def test_paddles_seed_decides():
    model = accelerate(build(), sampling=True)
    first, again, other = (generate(model, paddles_seed=seed)[0].tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("seed", [7, [7, 8, 9]])
def test_a_seed_decides_instead(seed):
    model = accelerate(build(), sampling=True)
    first, again = (
        generate(model, paddles_seed=own, seed=seed, num_return_sequences=2, min_new_tokens=12)[
            0
        ].tolist()
        for own in (1, 2)
    )
    assert first == again
    assert len({tuple(row) for row in first}) == 6
    assert all(len(set(row)) > 4 for row in first)  # Each step draws anew.


@pytest.mark.parametrize("form", [list, np.array, paddle.to_tensor])
@pytest.mark.parametrize(
    ("name", "greedy", "free"), [("top_k", 1, -1), ("top_p", 1e-6, 1.0), ("min_p", 1.0, 0.0)]
)
def test_options_by_prompt(form, name, greedy, free):
    model = accelerate(build(), sampling=True)
    best = generate(model, top_k=1, min_new_tokens=12)[0].repeat(2, axis=0)
    options = {name: form([greedy, free, greedy]), "num_return_sequences": 2}
    found = generate(model, **options, min_new_tokens=12)[0]
    assert (found == best).all(1).tolist() == [True, True, False, False, True, True]


def test_one_prompts_sequences_differ_under_its_seed():
    ids, _ = generate(accelerate(build(), True), PROMPTS[:1], seed=[1], num_return_sequences=2)
    assert ids[0].tolist() != ids[1].tolist()


def test_min_p_from_the_generation_config():
    model = accelerate(build(), sampling=True)
    config = generation.GenerationConfig(min_p=1.0)
    assert (generate(model, generation_config=config)[0] == generate(model, top_k=1)[0]).all()


def test_the_stock_sampler_is_not_given_what_it_would_ignore():
    model = accelerate(build(), sampling=True)
    with pytest.raises(ValueError, match="but min_p is one"):
        generate(model, min_p=0.1, synced_gpus=True)


def test_with_penalties():
    model = accelerate(build(), sampling=True)
    with TokenPenaltyProcessor(presence=100).applied_to(model, only_new_tokens=True):
        ids, _ = generate(model, min_new_tokens=30, max_new_tokens=30)
    assert [len(set(row)) for row in ids] == [30] * 3


def test_the_model_is_copied_saved_and_accelerated_again(tmp_path, no_stock_sampler):
    model = accelerate(build(), sampling=True)
    no_stock_sampler()
    ids = generate(model)[0]
    model.save_pretrained(tmp_path)
    loaded = library.AutoModelForCausalLM.from_pretrained(str(tmp_path))
    loaded.eval()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "accelerate")
        for other in (copy.deepcopy(model), accelerate(model, True), accelerate(loaded, True)):
            np.testing.assert_array_equal(generate(other)[0], ids)


def test_a_wrapped_model(no_stock_sampler):
    model = build()
    accelerate(paddle.nn.Sequential(model), sampling=True)
    no_stock_sampler()
    assert generate(model)[0].shape[0] == 3


def test_a_models_own_sample_stays():
    class Own(library.LlamaForCausalLM):
        def sample(self, *arguments, **options):
            return super().sample(*arguments, **options)

    model = build()
    model.__class__ = Own
    with pytest.warns(UserWarning, match="left the sampler of Own alone: its sample is not"):
        accelerate(model, sampling=True)
    assert type(model) is Own


def test_what_the_op_does_not_offer_goes_to_the_stock_sampler():
    model = build()

    def run():
        paddle.seed(1)
        model.is_encoder_decoder = False
        inputs = paddle.to_tensor(PROMPTS)
        options = {"top_k": 1, "min_tokens_to_keep": 5, "attention_mask": paddle.ones_like(inputs)}
        return model.sample(inputs, None, 12, 0, 2, **options)[0].tolist()

    stock = run()
    accelerate(model, sampling=True)
    with pytest.warns(UserWarning, match="uses the stock sampler"):
        assert run() == stock


def test_the_example_in_the_manual():
    inputs = {"input_ids": paddle.to_tensor(PROMPTS), "mask": paddle.ones([3, 4], "int64")}
    names = manual.run("sampling.md", "generate(", model=build(), **inputs)
    assert names["ids"].shape[0] == len(PROMPTS)

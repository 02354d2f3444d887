"""Trained models from the Hub give the tokens that transformers gives."""

import pytest

import paddle_custom_ops as pco

PROMPTS = ["The capital of France is", "def fibonacci(n):", "日本で一番高い山は"]


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M"]
)
def test_tokens(builtins, name):
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    outputs = [model.generate(**x, do_sample=False, max_new_tokens=32)[0].tolist() for x in inputs]
    expected = [ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids for ids in outputs]

    del model  # Each takes over 5 GB.
    model = pco.models.load(name, dtype="float32")
    prompts = [model.tokenizer.encode(prompt).ids for prompt in PROMPTS]
    found = pco.models.generate(model, prompts, max_new_tokens=32)
    assert [prompt + new for prompt, new in zip(prompts, found)] == expected

"""examples/generate.py on a tiny Granite with random weights, and on the trained one."""

import json
import re
import runpy
import sys
from functools import partial
from itertools import islice
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

import paddle_custom_ops as pco
from support import tensor
from support.checkout import ROOT
from support.transformer import attention, log_softmax, rms_norm

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/generate.py")))

CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
    "rms_norm_eps": 1e-3,
    "rope_theta": 100,
    "rope_scaling": None,
    "tie_word_embeddings": True,
    "eos_token_id": 128,  # It never comes.
}
LAYER_SHAPES = {
    "input_layernorm": [64],
    "self_attn.q_proj": [64, 64],
    "self_attn.k_proj": [32, 64],
    "self_attn.v_proj": [32, 64],
    "self_attn.o_proj": [64, 64],
    "post_attention_layernorm": [64],
    "block_sparse_moe.router.layer": [5, 64],
    "block_sparse_moe.input_linear": [5, 64, 64],
    "block_sparse_moe.output_linear": [5, 64, 32],
}
PROMPT = "Hello"
IDS = list(PROMPT.encode())


class ByteTokenizer:
    """Stands in for `tokenizers.Tokenizer`, with a token for each byte."""

    @classmethod
    def from_file(cls, path):
        return cls()

    def encode(self, text):
        return SimpleNamespace(ids=list(text.encode()))

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))


def write_weights(folder, weights):
    stored = {f"model.{n}.weight": w.astype(ml_dtypes.bfloat16) for n, w in weights.items()}
    save_file(stored, folder / "model.safetensors")


@pytest.fixture
def weights(rng, tmp_path):
    """They are also written to `tmp_path`, in bfloat16 as Granite's are."""
    shapes = {f"layers.{i}.{name}": s for i in range(2) for name, s in LAYER_SHAPES.items()}
    shapes |= {"embed_tokens": [128, 64], "norm": [64]}
    weights = {name: rng.standard_normal(s) / 6 + (len(s) == 1) for name, s in shapes.items()}
    weights = {n: w.astype(ml_dtypes.bfloat16).astype(np.float32) for n, w in weights.items()}
    write_weights(tmp_path, weights)
    write_config(tmp_path)
    (tmp_path / "tokenizer.json").touch()
    return weights


@pytest.fixture
def run(weights, tmp_path, monkeypatch, capsys):
    """Runs the command on the tiny model, and returns what it printed."""
    monkeypatch.setitem(sys.modules, "tokenizers", SimpleNamespace(Tokenizer=ByteTokenizer))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)  # Nothing can be downloaded.

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["generate.py", "--model", str(tmp_path), *arguments])
        example.main()
        return capsys.readouterr()

    return run


@pytest.fixture
def refusal(run, capsys):
    """The message of a command that must fail."""

    def refusal(*arguments):
        with pytest.raises(SystemExit) as caught:
            run(*arguments)
        assert caught.value.code
        return f"{capsys.readouterr().err}{caught.value.code}"

    return refusal


def rounded(weights, experts, dense):
    """`dense` must not be nvfp4: in the example, q, k and v would share its outer scale."""

    def values(name, w):
        format = experts if w.ndim == 3 else dense
        if w.ndim == 1 or "router" in name or format == "float32":
            return w
        return pco.dequantize(pco.quantize(tensor(w), format)).numpy()

    return {name: values(name, w) for name, w in weights.items()}


def logits(weights, ids):
    """Granite in float64."""
    norm = partial(rms_norm, epsilon=1e-3)

    def mixture(token, router, gate_up, down):
        chosen = np.argsort(router @ token)[-2:]
        g, u = np.split(gate_up[chosen] @ token, 2, -1)
        shares = np.exp(log_softmax(router[chosen] @ token))
        return np.einsum("e,ehw,ew->h", shares, down[chosen], g / (1 + np.exp(-g)) * u)

    x = 3 * weights["embed_tokens"][ids].astype(np.float64)
    for i in range(2):
        first, wq, wk, wv, wo, second, *moe = (weights[f"layers.{i}.{n}"] for n in LAYER_SHAPES)
        x = x + 0.7 * attention(*(norm(x, first) @ w.T for w in (wq, wk, wv)), scale=0.4) @ wo.T
        x = x + 0.7 * np.stack([mixture(token, *moe) for token in norm(x, second)])
    return norm(x, weights["norm"]) @ weights["embed_tokens"].T / 2


def greedy(weights, prompt, count, repetition=1):
    ids = list(prompt)
    for _ in range(count):
        last = logits(weights, ids)[-1]
        last[ids] = np.where(last > 0, last / repetition, last * repetition)[ids]
        ids.append(int(last.argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize(
    ("formats", "expected"),
    [
        ([], ["float32", "float32"]),
        (["nvfp4"], ["nvfp4", example.DENSE_FORMAT]),
        (["mxfp4", "float32"], ["mxfp4", "float32"]),
        (["mxfp8", "mxfp4"], ["mxfp8", "mxfp4"]),
    ],
)
def test_logits_with_a_cache(builtins, weights, tmp_path, formats, expected):
    model, cache = example.Granite(tmp_path, *formats), example.Cache(CONFIG)
    found = paddle.concat([model(ids, cache, len(ids)) for ids in (IDS[:2], IDS[2:3], IDS[3:])])
    np.testing.assert_allclose(found.numpy(), logits(rounded(weights, *expected), IDS), atol=1e-4)


def test_the_cache_grows(weights, tmp_path, rng):
    ids = rng.integers(128, size=3 * example.CHUNK + 5).tolist()
    ends = [0, example.CHUNK, example.CHUNK + 1, len(ids)]
    model, cache = example.Granite(tmp_path), example.Cache(CONFIG)
    found = paddle.concat([model(ids[a:b], cache, b - a) for a, b in zip(ends, ends[1:])])
    np.testing.assert_allclose(found.numpy(), logits(weights, ids), atol=1e-3)


def test_a_long_prompt_is_read_in_steps(weights, tmp_path, rng):
    ids = rng.integers(128, size=2 * example.CHUNK - 1).tolist()
    tokens = example.generate(example.Granite(tmp_path), ids, temperature=0)
    assert list(islice(tokens, 3)) == greedy(weights, ids, 3)


def test_the_command_prints_the_text_and_then_its_cost(run, weights):
    out, err = run(PROMPT, "--max-new-tokens", "6")
    assert out == PROMPT + bytes(greedy(weights, IDS, 6)).decode() + "\n"
    assert "Loading layer 2 of 2" in err
    assert re.search(r"New tokens: 6, .* [\d.]+ a second\. Peak memory: [\d.]+ GB", err)


def test_the_format_and_the_chat_template(run, weights):
    out, _ = run(PROMPT, "--chat", "--format", "nvfp4", "--max-new-tokens", "6")
    ids = list(example.CHAT.format(PROMPT).encode())
    expected = greedy(rounded(weights, "nvfp4", example.DENSE_FORMAT), ids, 6)
    assert out == bytes(expected).decode() + "\n"


def test_the_penalty(run, weights):
    expected = greedy(weights, IDS, 20, repetition=3)
    assert expected != greedy(weights, IDS, 20)
    out, _ = run(PROMPT, "--repetition-penalty", "3", "--max-new-tokens", "20")
    assert out == PROMPT + bytes(expected).decode() + "\n"


def test_a_seed_repeats_a_sample(run):
    texts = [run(PROMPT, "--temperature", "2", "--seed", seed).out for seed in "112"]
    assert texts[0] == texts[1] != texts[2]


def test_top_p_alone_samples_at_a_temperature_of_1(run):
    options = PROMPT, "--top-p", "0.999", "--seed", "1"
    assert run(*options).out == run(*options, "--temperature", "1").out != run(PROMPT).out


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_it_stops_at_the_end_token(run, weights, tmp_path, count, is_listed):
    *text, end = greedy(weights, IDS, count + 1, repetition=3)
    write_config(tmp_path, eos_token_id=[128, end] if is_listed else end)
    out, err = run(PROMPT, "--repetition-penalty", "3")
    assert out == PROMPT + bytes(text).decode() + "\n"
    assert f"New tokens: {count}" in err


def test_streaming_keeps_characters_whole():
    def pieces(data):
        return [piece for piece in example.stream(ByteTokenizer(), data) if piece]

    assert pieces("aé語🦙!".encode()) == list("aé語🦙!")
    assert pieces("a🦙".encode()[:-1]) == ["a"]
    assert pieces(b"\xffa") == ["\ufffda"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        ([PROMPT, "--format", "int4"], "nvfp4.*int4"),
        ([PROMPT, "--dense-format", "int4"], "nvfp4.*int4"),
        ([PROMPT, "--temperature", "-1"], "temperature must"),
        ([PROMPT, "--repetition-penalty", "0"], "repetition must"),
        ([PROMPT, "--max-new-tokens", "0"], "at least 1"),
        ([PROMPT, "--model", "./missing"], "neither a folder nor a name"),
        ([PROMPT, "--model", "some/name"], "pip install huggingface_hub"),
    ],
)
def test_bad_arguments(refusal, arguments, message):
    assert re.search(message, refusal(*arguments))


def test_a_failed_download(refusal, monkeypatch):
    def fail(*_, **__):
        raise OSError("not found")

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(snapshot_download=fail))
    assert "its download failed: not found" in refusal(PROMPT, "--model", "some/name")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file(refusal, tmp_path, name):
    (tmp_path / name).unlink()
    assert name in refusal(PROMPT)


def test_a_missing_tensor(refusal, weights, tmp_path):
    del weights["layers.1.self_attn.k_proj"]
    write_weights(tmp_path, weights)
    assert "no float tensor model.layers.1.self_attn.k_proj.weight" in refusal(PROMPT)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "llama"},
        {"tie_word_embeddings": False},
        {"attention_bias": True},
        {"rope_scaling": {"rope_type": "yarn"}},
    ],
)
def test_other_architectures_are_refused(refusal, tmp_path, change):
    write_config(tmp_path, **change)
    assert "this example needs" in refusal(PROMPT)


@pytest.mark.pretrained
def test_the_trained_model_gives_transformers_tokens(builtins):
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    prompts = ["The capital of France is", "def fibonacci(n):", "日本で一番高い山は"]
    folder = example.find_folder(example.DEFAULT_MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    outputs = [model.generate(**x, do_sample=False, max_new_tokens=32)[0].tolist() for x in inputs]

    del model  # Each takes over 5 GB.
    model, ours = example.Granite(folder), example.read_tokenizer(folder)
    for prompt, expected in zip(prompts, outputs):
        ids = ours.encode(prompt).ids
        new = list(islice(example.generate(model, ids, temperature=0), 32))
        assert ids + new == [token for token in expected if token != tokenizer.eos_token_id]
        assert "".join(example.stream(ours, new)) == ours.decode(new).rstrip("\ufffd")

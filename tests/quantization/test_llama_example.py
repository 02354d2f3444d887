"""examples/llama.py and the benchmark that uses it, on a tiny model with random weights."""

import json
import os
import runpy
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

import paddle_custom_ops as pco
from support import checkout, tensor
from support.checkout import ROOT
from support.transformer import attention, log_softmax, rms_norm

example = runpy.run_path(str(ROOT / "examples/llama.py"))

CONFIG = {
    "vocab_size": 20,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
    "tie_word_embeddings": True,
}
LAYER_SHAPES = {
    "input_layernorm": [64],
    "self_attn.q_proj": [64, 64],
    "self_attn.k_proj": [32, 64],
    "self_attn.v_proj": [32, 64],
    "self_attn.o_proj": [64, 64],
    "post_attention_layernorm": [64],
    "mlp.gate_proj": [96, 64],
    "mlp.up_proj": [96, 64],
    "mlp.down_proj": [64, 96],
}
IDS = [3, 17, 0, 8, 8, 11]


@pytest.fixture
def weights(rng, tmp_path):
    """They are also written to `tmp_path`, as transformers would."""
    shapes = {f"layers.{i}.{name}": s for i in range(2) for name, s in LAYER_SHAPES.items()}
    shapes |= {"embed_tokens": [20, 64], "norm": [64]}
    weights = {
        name: rng.standard_normal(shape, np.float32) / 8 + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    save_file({f"model.{n}.weight": w for n, w in weights.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return weights


def rounded(weights, format):
    return {
        name: w if w.ndim == 1 else pco.dequantize(pco.quantize(tensor(w), format)).numpy()
        for name, w in weights.items()
    }


def logits(weights, ids):
    """Llama in float64."""
    norm = partial(rms_norm, epsilon=1e-5)
    x = weights["embed_tokens"][ids].astype(np.float64)
    for i in range(2):
        first, wq, wk, wv, wo, second, gate, up, down = (
            weights[f"layers.{i}.{name}"].T for name in LAYER_SHAPES
        )
        x = x + attention(*(norm(x, first) @ w for w in (wq, wk, wv)), scale=1 / 4) @ wo
        g, u = norm(x, second) @ gate, norm(x, second) @ up
        x = x + (g / (1 + np.exp(-g)) * u) @ down
    return norm(x, weights["norm"]) @ weights["embed_tokens"].T


@pytest.mark.parametrize("format", ["float32", "fp8_e4m3", "nvfp4"])
def test_logits_with_a_cache(weights, tmp_path, format):
    model, cache = example["float_model"](tmp_path), {}
    if format != "float32":
        assert pco.quantization.quantize_model(model, format, layers="auto").left == {}
        weights = rounded(weights, format)
    found = paddle.concat([model(ids, cache) for ids in (IDS[:3], IDS[3:4], IDS[4:])])
    np.testing.assert_allclose(found.numpy(), logits(weights, IDS), atol=1e-4)


def test_generation_takes_the_most_likely_tokens(weights, tmp_path):
    new = list(islice(example["generate"](example["float_model"](tmp_path), IDS), 4))
    assert new == logits(weights, IDS + new)[-5:-1].argmax(-1).tolist()


@pytest.mark.parametrize(
    "change", [{"tie_word_embeddings": False}, {"rope_scaling": {"rope_type": "llama3"}}]
)
def test_other_architectures_are_refused(change):
    with pytest.raises(ValueError, match="tied embeddings, and RoPE without scaling"):
        example["Llama"](CONFIG | change)


def test_the_benchmark_s_quality(weights, tmp_path):
    pytest.importorskip("tokenizers", reason="the benchmark needs tokenizers")
    script = ROOT / "benchmarks/quantized_model.py"
    if not script.exists():
        pytest.skip("the sdist has no benchmarks")
    model = {"type": "WordLevel", "vocab": {str(i): i for i in range(20)}, "unk_token": "0"}
    described = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    (tmp_path / "text").write_text(" ".join(map(str, IDS)))
    options = ["--model", tmp_path, "--text", tmp_path / "text", "--formats", "mxfp4"]
    path = os.pathsep.join([str(Path(pco.__file__).parents[1]), checkout.SCRIPT_PATH])
    table = checkout.run(sys.executable, script, *options, cwd=tmp_path, PYTHONPATH=path)
    divergence, perplexity = map(float, table.split("`mxfp4`")[1].split("|")[5:7])

    exact, found = (log_softmax(logits(w, IDS[:-1])) for w in (weights, rounded(weights, "mxfp4")))
    assert divergence == pytest.approx((np.exp(exact) * (exact - found)).sum(1).mean(), abs=1e-4)
    assert perplexity == pytest.approx(np.exp(-found[range(5), IDS[1:]].mean()), abs=0.01)

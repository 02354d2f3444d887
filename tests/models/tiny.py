"""Tiny checkpoints of each architecture. Their weights are drawn from their names.

record.py has stored what transformers writes for each case, and the logits that it computes.
"""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

RECORDS = Path(__file__).parent / "records"
IDS = [3, 17, 0, 8, 8, 39, 11, 25, 2, 30, 14, 7, 21, 5]
N_WORD = 40

_SIZES = {
    "vocab_size": N_WORD,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": None,
}
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED}
_YARN = {"type": "yarn", **_STRETCHED}
_QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ERNIE_MOE = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16}
_GRANITE = {
    "num_local_experts": 5,
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
_WINDOW = {"sliding_window": 4, "use_sliding_window": True}

# As transformers 4 wrote them, less all that may be left out. "stacked" ones have the tensors'
# names of transformers 5, and the others those of the Hub.
CASES = {
    "llama": {"num_key_value_heads": 4, "tie_word_embeddings": True},
    "llama-3": {"rope_scaling": _LLAMA3, "rope_theta": 500.0, "head_dim": 16},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    "llama-linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "mistral": {"sliding_window": 4},
    "qwen2": {"sliding_window": 4, "max_window_layers": 0},
    "qwen2-window": {**_WINDOW, "max_window_layers": 1},
    "qwen3": {"rope_scaling": _YARN},
    "qwen3-scaled": {"rope_scaling": {**_YARN, "mscale": 2, "mscale_all_dim": 1}, "head_dim": 16},
    "qwen3_moe": {**_QWEN_MOE, "norm_topk_prob": True, "head_dim": 16},
    "qwen3_moe-stacked": {**_QWEN_MOE, **_WINDOW, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 4},
    "mixtral-stacked": {"num_local_experts": 4, "sliding_window": 4},
    "granitemoe": _GRANITE,
    "granitemoe-stacked": {"num_local_experts": 4, "attention_bias": True},
    "ernie4_5": {"use_bias": True},
    "ernie4_5_moe": _ERNIE_MOE,
    "ernie4_5_moe-stacked": {**_ERNIE_MOE, "use_bias": True, "moe_num_shared_experts": 0},
    "gpt_oss": {"num_local_experts": 5, "sliding_window": 4, "intermediate_size": 32},
}


def short_config(case):
    return {"model_type": case.partition("-")[0], **_SIZES, **CASES[case]}


def draw(name, shape):
    """Values that bfloat16 and float16 both hold exactly."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    values = values * (0.3 if "norm" in name or "correction" in name else 0.2) + ("norm" in name)
    if "gate_up_proj" in name:
        values *= 3  # Enough to reach gpt-oss's limit.
    return (np.round(values * 4096) / 4096).astype(ml_dtypes.bfloat16).astype(np.float32)


def record(case):
    """The config that transformers 5 writes, and the shapes of the tensors."""
    return json.loads((RECORDS / f"{case}.json").read_text())


def logits(case):
    """Those of transformers for IDS, in float32."""
    return load_file(RECORDS / "logits.safetensors")[case]


def tensors(case, dtype=np.float32):
    return {name: draw(name, shape).astype(dtype) for name, shape in record(case)["shapes"].items()}


def write(folder, config, tensors, generation_config=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if generation_config is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    stored = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_with_words(folder, case):
    """With a tokenizer, whose words are w0, w1 and so on."""
    write(folder, short_config(case), tensors(case))
    words = {f"w{i}": i for i in range(N_WORD)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "w0"}
    described = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    # As after training. It must not cut prompts short.
    described["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(described))
    return folder

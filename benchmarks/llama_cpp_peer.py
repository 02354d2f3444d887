"""Granite in llama.cpp, from the same checkpoint. It needs llama-cpp-python and gguf.

Let pip compile llama-cpp-python for this processor: a prebuilt one can be ten times slower.
"""

from __future__ import annotations

import ctypes
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
import numpy as np
from safetensors import safe_open


def _tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    size = config["hidden_size"] // config["num_attention_heads"]

    def paired(weight: Any) -> Any:  # Its RoPE turns adjacent channels.
        return (
            weight.reshape(-1, 2, size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        )

    with safe_open(folder / "model.safetensors", "numpy") as file:
        yield "token_embd", file.get_tensor("model.embed_tokens.weight")
        yield "output_norm", file.get_tensor("model.norm.weight")
        for i in range(config["num_hidden_layers"]):
            prefix = f"model.layers.{i}."
            own = {
                name.split(".")[-2]: file.get_tensor(name)
                for name in file.offset_keys()
                if name.startswith(prefix)
            }
            gate, up = np.split(own["input_linear"], 2, axis=1)
            renamed = {
                "attn_norm": own["input_layernorm"],
                "attn_q": paired(own["q_proj"]),
                "attn_k": paired(own["k_proj"]),
                "attn_v": own["v_proj"],
                "attn_output": own["o_proj"],
                "ffn_norm": own["post_attention_layernorm"],
                "ffn_gate_inp": own["layer"],
                "ffn_gate_exps": gate,
                "ffn_up_exps": up,
                "ffn_down_exps": own["output_linear"],
            }
            yield from ((f"blk.{i}.{name}", weight) for name, weight in renamed.items())


def convert(folder: Path, path: Path) -> None:
    """Writes a Q4_0 file, with every matrix but the routers in 4 bits."""
    config, floats = json.loads((folder / "config.json").read_text()), path.with_suffix(".f16")
    writer = gguf.GGUFWriter(floats, "granitemoe")
    settings = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "layer_norm_rms_eps": "rms_norm_eps",
        "rope_freq_base": "rope_theta",
        "vocab_size": "vocab_size",
        "attention_scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }
    for name, key in settings.items():
        getattr(writer, f"add_{name}")(config[key])
    writer.add_tokenizer_model("none")
    for name, weight in _tensors(folder, config):
        is_exact = weight.ndim == 1 or name.endswith("gate_inp")
        writer.add_tensor(f"{name}.weight", weight.astype(np.float32 if is_exact else np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.pure = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True
    status = llama_cpp.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(options))
    assert status == 0, "llama.cpp could not quantize the model"
    floats.unlink()


class Model:
    """With llama.cpp's default settings."""

    def __init__(self, path: Path, capacity: int, n_thread: int) -> None:
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = capacity
        options.n_threads = options.n_threads_batch = n_thread
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._n_word = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def stream(self, ids: list[int]) -> Iterator[int]:
        """Greedy tokens without end."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        while True:
            tokens = (llama_cpp.llama_token * len(ids))(*ids)
            batch = llama_cpp.llama_batch_get_one(tokens, len(ids))
            status = llama_cpp.llama_decode(self._context, batch)
            assert status == 0, "llama.cpp could not decode"
            logits = llama_cpp.llama_get_logits_ith(self._context, -1)
            ids = [int(np.ctypeslib.as_array(logits, [self._n_word]).argmax())]
            yield ids[0]

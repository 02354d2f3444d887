"""Models of published sizes with random weights, made on the GPU without a checkpoint."""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

_STRETCH = 2**23
_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "rope_theta": 1e6}
CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "Qwen3-8B": {
        **_QWEN3,
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
    },
}


def shapes(config: dict[str, Any]) -> dict[str, list[int]]:
    """Of a Qwen3 checkpoint's tensors, as transformers 5 names them."""
    hidden, size, n_word = config["hidden_size"], config["head_dim"], config["vocab_size"]
    q, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    layer = {
        "input_layernorm.weight": [hidden],
        "post_attention_layernorm.weight": [hidden],
        "self_attn.q_norm.weight": [size],
        "self_attn.k_norm.weight": [size],
        "self_attn.q_proj.weight": [q, hidden],
        "self_attn.k_proj.weight": [kv, hidden],
        "self_attn.v_proj.weight": [kv, hidden],
        "self_attn.o_proj.weight": [hidden, q],
    }
    if n_expert := config.get("num_experts"):
        width = config["moe_intermediate_size"]
        layer["mlp.gate.weight"] = [n_expert, hidden]
        layer["mlp.experts.gate_up_proj"] = [n_expert, 2 * width, hidden]
        layer["mlp.experts.down_proj"] = [n_expert, hidden, width]
    else:
        width = config["intermediate_size"]
        layer["mlp.gate_proj.weight"] = layer["mlp.up_proj.weight"] = [width, hidden]
        layer["mlp.down_proj.weight"] = [hidden, width]
    found = {"model.embed_tokens.weight": [n_word, hidden], "model.norm.weight": [hidden]}
    for i in range(config["num_hidden_layers"]):
        found |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return found | {"lm_head.weight": [n_word, hidden]}


class _Checkpoint:
    """What `load` reads. A tensor is made of random stretches of one pool of numbers."""

    def __init__(self, config: dict[str, Any]) -> None:
        import ml_dtypes
        import paddle

        self._shapes, self._rng = shapes(config), np.random.default_rng(0)
        normal = self._rng.standard_normal(2 * _STRETCH, np.float32)
        # Beside so large an embedding, a token's state stays its own, which spreads the routing.
        pools = {"embed": normal * 8, "norm": np.ones_like(normal), "": normal * 0.02}
        self._pools = {
            key: paddle.to_tensor(pool.astype(ml_dtypes.bfloat16).view(np.uint16))
            for key, pool in pools.items()
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __getitem__(self, name: str) -> Any:
        from paddle_custom_ops._paddle import memory

        pool = next(pool for key, pool in self._pools.items() if key in name)
        count = math.prod(self._shapes[name])
        values = memory.empty([count], "bfloat16", pool.place)
        for first in range(0, count, _STRETCH):
            size, start = min(_STRETCH, count - first), int(self._rng.integers(_STRETCH))
            stretch = memory.rows(pool, start, start + size)
            memory.assign(memory.rows(values, first, first + size), stretch)
        return values.reshape(self._shapes[name])

    def dtype_of(self, name: str) -> str:
        return "bfloat16"

    def is_quantized(self, name: str) -> bool:
        return False


def load(config: dict[str, Any], format: str | None, activations: str | None = None) -> Any:
    """In bfloat16, or with every matrix but the routers in `format`."""
    from paddle_custom_ops import models

    checkpoint = _Checkpoint(config)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(models.weights, "open_checkpoint", lambda _: checkpoint),
    ):
        Path(folder, "config.json").write_text(json.dumps(config))
        return models.load(folder, format, dense_format=format, activations=activations)

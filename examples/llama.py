"""Continues a prompt with a pretrained Llama model in plain Paddle, whose weights it quantizes.

    python examples/llama.py "Gravity is" --format mxfp8    # downloads SmolLM2-135M
    python examples/llama.py "Gravity is" --model path/to/folder

It needs tokenizers, and huggingface_hub to download.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

import paddle_custom_ops as pco

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"

Config = dict[str, Any]  # The contents of config.json.
Cache = dict[nn.Layer, tuple[Tensor, Tensor]]  # Each attention layer's keys and values so far.


def linear(n_in: int, n_out: int) -> nn.Linear:
    return nn.Linear(n_in, n_out, bias_attr=False)


class RMSNorm(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.epsilon = config["rms_norm_eps"]
        self.weight = self.create_parameter([config["hidden_size"]])

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + self.epsilon) * self.weight


class Attention(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.n_kv_head = config["hidden_size"], config["num_key_value_heads"]
        self.head_size = hidden // config["num_attention_heads"]
        self.q_proj, self.o_proj = linear(hidden, hidden), linear(hidden, hidden)
        self.k_proj = linear(hidden, self.n_kv_head * self.head_size)
        self.v_proj = linear(hidden, self.n_kv_head * self.head_size)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, cache: Cache) -> Tensor:
        def split(y: Tensor) -> Tensor:  # To [key heads, heads that share one, tokens, head size].
            return y.reshape([len(x), self.n_kv_head, -1, self.head_size]).transpose([1, 2, 0, 3])

        def rotate(y: Tensor) -> Tensor:
            return y * cos + y.roll(self.head_size // 2, -1) * sin

        q, k = rotate(split(self.q_proj(x))), rotate(split(self.k_proj(x)))
        v = split(self.v_proj(x))
        if self in cache:
            k, v = (paddle.concat([old, new], 2) for old, new in zip(cache[self], (k, v)))
        cache[self] = k, v
        scores = paddle.matmul(q * self.head_size**-0.5, k, transpose_y=True)
        y = paddle.matmul(functional.softmax(scores + mask), v)
        return self.o_proj(y.transpose([2, 0, 1, 3]).reshape(x.shape))


class MLP(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, width = config["hidden_size"], config["intermediate_size"]
        self.gate_proj, self.up_proj = linear(hidden, width), linear(hidden, width)
        self.down_proj = linear(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = RMSNorm(config), MLP(config)

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), *context)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Layer):
    """For one sequence at a time, and models whose head is tied to the embedding."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        rope = config.get("rope_scaling") or config.get("rope_parameters") or config
        if not config.get("tie_word_embeddings") or rope.get("rope_type", "default") != "default":
            raise ValueError("this example needs tied embeddings, and RoPE without scaling")
        self.theta = rope["rope_theta"]
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.LayerList(Block(config) for _ in range(config["num_hidden_layers"]))
        self.norm = RMSNorm(config)

    def forward(self, ids: list[int], cache: Cache) -> Tensor:
        """The logits after each of `ids`. They follow the tokens in `cache`, and join them."""
        first = self.layers[0].self_attn
        start = cache[first][0].shape[2] if cache else 0
        positions = paddle.arange(start + len(ids), dtype="float32")
        steps = paddle.arange(0, first.head_size, 2, dtype="float32") / first.head_size
        angles = positions[start:, None] * self.theta**-steps
        cos = paddle.concat([angles.cos(), angles.cos()], -1)
        sin = paddle.concat([-angles.sin(), angles.sin()], -1)
        mask = (positions > positions[start:, None]).astype("float32") * -1e30

        x = self.embed_tokens(paddle.to_tensor(ids))
        for block in self.layers:
            x = block(x, cos, sin, mask, cache)
        x = self.norm(x)
        if isinstance(self.embed_tokens, pco.quantization.QuantizedEmbedding):
            return pco.quantized_matmul(x, self.embed_tokens.quantized_weight())
        return paddle.matmul(x, self.embed_tokens.weight, transpose_y=True)


def find_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


def empty_model(folder: Path) -> Llama:
    """A model whose weights take no memory yet."""
    with paddle.LazyGuard():
        return Llama(json.loads((folder / "config.json").read_text()))


def float_model(folder: Path) -> Llama:
    model, checkpoint = empty_model(folder), pco.quantization.read_checkpoint(folder)
    for name, parameter in model.named_parameters():
        weight = checkpoint[f"model.{name}"]
        assert isinstance(weight, Tensor), "this example starts from a float checkpoint"
        values = weight.astype("float32").numpy()
        is_linear = "_proj" in name  # Paddle stores its weight as [in, out].
        parameter.set_value(values.T.copy() if is_linear else values)
    return model


def read_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # New in 1.0.


def generate(model: Llama, ids: list[int]) -> Iterator[int]:
    """The most likely next token, again and again."""
    cache: Cache = {}
    while True:
        with paddle.no_grad():
            ids = [int(model(ids, cache)[-1].argmax())]
        yield ids[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the Hub")
    parser.add_argument("--format", default="fp8_e4m3", help="as in quantize, or float32")
    parser.add_argument("--tokens", type=int, default=40)
    options = parser.parse_args()

    folder = find_folder(options.model)
    model, tokenizer = float_model(folder), read_tokenizer(folder)
    if options.format != "float32":
        pco.quantization.quantize_model(model, options.format)
    ids = tokenizer.encode(options.prompt).ids
    print(tokenizer.decode([*ids, *islice(generate(model, ids), options.tokens)]))


if __name__ == "__main__":
    main()

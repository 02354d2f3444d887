"""Continues a prompt with Granite, a mixture-of-experts model, and can quantize it as it loads.

    python examples/generate.py "The capital of France is"    # downloads 2.7 GB
    python examples/generate.py "Why is the sky blue?" --chat --temperature 0.7 --format nvfp4

It needs tokenizers, and huggingface_hub to download. The text goes to stdout, the rest to stderr.
"""

from __future__ import annotations

import argparse
import json
import logging
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

import paddle_custom_ops as pco
from paddle_custom_ops.moe import GatedExperts, MoELayer
from paddle_custom_ops.quantization import QuantizedEmbedding, QuantizedLinear, read_checkpoint

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FLOAT = "float32"
# For attention and the tied head, which are 30% of the weights that a token reads. 12 bits add no
# error that shows, while 8 add more than mxfp8 experts do, and gain little speed.
DENSE_FORMAT = "fp12_e4m7"
CHUNK = 128  # A prompt is read in steps of this many tokens, and the cache grows by as many.
CHAT = (
    "<|start_of_role|>system<|end_of_role|>You are a helpful AI assistant.<|end_of_text|>\n"
    "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>"
)

Config = dict[str, Any]  # The contents of config.json.
Read = Callable[[str], Tensor]  # From a layer's name to its weight, whose last axes are [out, in].


def fill(parameter: Tensor, weight: Tensor) -> None:
    """Paddle's float layers hold `[in, out]`."""
    *rest, rows, columns = range(weight.ndim)
    parameter.set_value(weight.transpose([*rest, columns, rows]).contiguous().astype(FLOAT))


class Linear(nn.Linear):
    """Paddle 3.3's own reads a flag in every call, which takes longer than a router's product."""

    def forward(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.weight)


def linear(weight: Tensor, format: str) -> nn.Layer:
    if format != FLOAT:
        return QuantizedLinear.from_quantized(pco.quantize(weight, format))
    with paddle.LazyGuard():  # No random values are drawn.
        layer = Linear(weight.shape[1], weight.shape[0], bias_attr=False)
    fill(layer.weight, weight)
    return layer


def experts(gate_up: Tensor, down: Tensor, format: str) -> GatedExperts:
    if format != FLOAT:
        quantized = pco.quantize(gate_up, format), pco.quantize(down, format)
        return GatedExperts.from_quantized(*quantized)
    with paddle.LazyGuard():
        layer = GatedExperts(*down.shape)
    fill(layer.gate_up_proj, gate_up)
    fill(layer.down_proj, down)
    return layer


class RMSNorm(nn.Layer):
    def __init__(self, config: Config, weight: Tensor) -> None:
        super().__init__()
        self.epsilon = config["rms_norm_eps"]
        self.register_buffer("weight", weight.astype(FLOAT))

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + self.epsilon) * self.weight


class Cache:
    """One sequence's keys and values, and what all layers need to know of its newest tokens."""

    def __init__(self, config: Config) -> None:
        size = config["hidden_size"] // config["num_attention_heads"]
        theta = (config.get("rope_parameters") or config)["rope_theta"]
        self.frequencies = theta ** -(paddle.arange(0, size, 2, dtype=FLOAT) / size)
        self.shape = [config["num_key_value_heads"], 1, CHUNK, size]
        self.keys = [paddle.zeros(self.shape) for _ in range(config["num_hidden_layers"])]
        self.values = [paddle.zeros(self.shape) for _ in self.keys]
        self.start = self.end = 0
        self.n_sharing = config["num_attention_heads"] // config["num_key_value_heads"]

    def advance(self, n_token: int) -> None:
        self.start, self.end = self.end, self.end + n_token
        while self.keys[0].shape[2] < self.end:  # Growing at each token would copy much more.
            for tensors in self.keys, self.values:
                for i, old in enumerate(tensors):
                    tensors[i] = paddle.concat([old, paddle.zeros(self.shape)], 2)
        slots = paddle.arange(self.keys[0].shape[2], dtype=FLOAT)
        positions = slots[self.start : self.end, None]
        mask = (slots > positions).astype(FLOAT) * -1e30  # It also hides the unused slots.
        self.mask = mask.tile([self.n_sharing, 1])
        angles = positions * self.frequencies
        self.cos = paddle.concat([angles.cos(), angles.cos()], -1)
        self.sin = paddle.concat([-angles.sin(), angles.sin()], -1)


class Attention(nn.Layer):
    def __init__(self, config: Config, read: Read, index: int, format: str) -> None:
        super().__init__()
        self.index, self.scale = index, config["attention_multiplier"]
        self.n_head, self.n_kv_head = config["num_attention_heads"], config["num_key_value_heads"]
        qkv = [read(f"self_attn.{name}_proj").astype(FLOAT) for name in "qkv"]
        self.qkv_proj = linear(paddle.concat(qkv), format)  # One call, not three.
        self.o_proj = linear(read("self_attn.o_proj"), format)

    def forward(self, x: Tensor, cache: Cache) -> Tensor:
        n_token, n_head, n_kv_head = x.shape[0], self.n_head, self.n_kv_head
        size = x.shape[1] // n_head
        heads = self.qkv_proj(x).reshape([n_token, -1, 1, size]).transpose([1, 2, 0, 3])
        qk, v = heads[:-n_kv_head], heads[-n_kv_head:]
        qk = qk * cache.cos + qk.roll(size // 2, -1) * cache.sin
        keys, values = cache.keys[self.index], cache.values[self.index]
        keys[:, :, cache.start : cache.end] = qk[n_head:]
        values[:, :, cache.start : cache.end] = v
        # The heads that share a key head become rows of one product.
        q = qk[:n_head].reshape([n_kv_head, 1, -1, size]) * self.scale
        shares = functional.softmax(paddle.matmul(q, keys, transpose_y=True) + cache.mask)
        y = paddle.matmul(shares, values).reshape([n_head, n_token, size])
        return self.o_proj(y.transpose([1, 0, 2]).reshape(x.shape))


class Block(nn.Layer):
    def __init__(self, config: Config, read: Read, index: int, format: str, dense: str) -> None:
        super().__init__()

        def own(name: str) -> Tensor:
            return read(f"layers.{index}.{name}")

        self.scale = config["residual_multiplier"]
        self.attention_norm = RMSNorm(config, own("input_layernorm"))
        self.attention = Attention(config, own, index, dense)
        self.moe_norm = RMSNorm(config, own("post_attention_layernorm"))
        # The router is never quantized: it is tiny, and rounding sends tokens to other experts.
        router = linear(own("block_sparse_moe.router.layer"), FLOAT)
        gate_up, down = own("block_sparse_moe.input_linear"), own("block_sparse_moe.output_linear")
        k = config["num_experts_per_tok"]
        self.moe = MoELayer(router, experts(gate_up, down, format), k, scale=self.scale)

    def forward(self, x: Tensor, cache: Cache) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cache) * self.scale
        y, _loss, _load = self.moe(self.moe_norm(x))
        return x + y


class Granite(nn.Layer):
    """For one sequence at a time. It reads and quantizes one block's weights after the other.

    Args:
        folder: A float checkpoint, as on the Hub.
        format: For the experts: "float32", or a format of `pco.quantize`.
        dense: The same for attention and the tied head. By default they are quantized if the
            experts are, to `DENSE_FORMAT`.
    """

    def __init__(self, folder: Path, format: str = FLOAT, dense: str | None = None) -> None:
        super().__init__()
        dense = dense or (FLOAT if format == FLOAT else DENSE_FORMAT)
        self.config = config = read_config(folder)
        checkpoint = read_checkpoint(folder)  # Nothing is read until it is looked up.

        def read(name: str) -> Tensor:
            weight = checkpoint.get(f"model.{name}.weight")
            if not isinstance(weight, Tensor):
                raise ValueError(f"{folder} has no float tensor model.{name}.weight")
            return weight

        self.head = linear(read("embed_tokens").astype(FLOAT), dense)
        self.embedding = None
        if dense != FLOAT:
            self.embedding = QuantizedEmbedding.from_quantized(self.head.quantized_weight())
        self.norm = RMSNorm(config, read("norm"))
        self.blocks = nn.LayerList()
        n_layer = config["num_hidden_layers"]
        for index in range(n_layer):
            print(f"Loading layer {index + 1} of {n_layer}", end="\r", file=sys.stderr, flush=True)
            self.blocks.append(Block(config, read, index, format, dense))
        print(file=sys.stderr)
        for parameter in self.parameters():
            parameter.stop_gradient = True
        self.eval()

    def forward(self, ids: list[int], cache: Cache, n_last: int = 1) -> Tensor:
        """The logits after each of the last `n_last` ids. All join the tokens in `cache`."""
        cache.advance(len(ids))
        tokens = paddle.to_tensor(ids)
        if self.embedding is None:  # The head's columns are the embeddings.
            x = self.head.weight.index_select(tokens, 1).T
        else:
            x = self.embedding(tokens)
        x = x * self.config["embedding_multiplier"]
        for block in self.blocks:
            x = block(x, cache)
        return self.head(self.norm(x[-n_last:])) / self.config["logits_scaling"]


def read_config(folder: Path) -> Config:
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    needs = {
        'the model_type "granitemoe"': config.get("model_type") == "granitemoe",
        "tied embeddings": config.get("tie_word_embeddings"),
        "attention without biases": not config.get("attention_bias"),
        "RoPE without scaling": rope.get("rope_type", rope.get("type", "default")) == "default",
    }
    for need, is_met in needs.items():
        if not is_met:
            raise ValueError(f"this example needs {need}, unlike {folder / 'config.json'}")
    return config


def generate(
    model: Granite, prompt: list[int], repetition: float = 1.0, **sampling: Any
) -> Iterator[int]:
    """The new tokens, up to but without an end token. `sampling` is for `pco.sample`."""
    cache, ids = Cache(model.config), list(prompt)
    ends = model.config["eos_token_id"]
    while True:
        while cache.end < len(ids):
            logits = model(ids[cache.end : cache.end + CHUNK], cache)
        if repetition != 1:
            pco.apply_token_penalties_(logits, paddle.to_tensor([ids]), repetition=repetition)
        token = pco.sample(logits, step=len(ids), **sampling).item()
        if token in (ends if isinstance(ends, list) else [ends]):
            return
        ids.append(token)
        yield token


def stream(tokenizer: Any, tokens: Iterable[int]) -> Iterator[str]:
    """The text, piece by piece. A token may end inside a character, which then waits."""
    waiting = []
    for token in tokens:
        waiting.append(token)
        text = tokenizer.decode(waiting)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text
            waiting.clear()
    yield tokenizer.decode(waiting).rstrip("\N{REPLACEMENT CHARACTER}")


def find_folder(model: str) -> Path:
    folder = Path(model)
    if not folder.exists():
        if model.count("/") != 1 or model.startswith(("/", ".", "~")):
            raise ValueError(f"{model} is neither a folder nor a name such as {DEFAULT_MODEL}")
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
        except Exception as error:  # Those of the Hub and of its HTTP client share no other base.
            raise ValueError(f"{model} is no folder, and its download failed: {error}") from None
    for name in "config.json", "tokenizer.json":
        if not (folder / name).is_file():
            raise ValueError(f"{model} is no model's folder: it has no {name}")
    return folder


def read_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # New in 1.0.


def peak_memory() -> str:
    text = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    if paddle.get_device().startswith("gpu"):
        text += f", and {paddle.device.cuda.max_memory_allocated() / 1e9:.2f} GB on the GPU"
    return text


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("prompt")
    add("--model", default=DEFAULT_MODEL, help="a folder, or a name on the Hub (%(default)s)")
    add("--chat", action="store_true", help="answer the prompt as a user's message")
    add("--max-new-tokens", type=int, default=100, metavar="N", help="(%(default)s)")
    add(
        "--temperature", type=float, metavar="T", help="(0: the likeliest token, or 1 with --top-p)"
    )
    add("--top-p", type=float, metavar="P", help="(1: all tokens)")
    add("--repetition-penalty", type=float, default=1.0, metavar="R", help="(1: none)")
    add("--seed", type=int, help="(a new one for each run)")
    add(
        "--format",
        default=FLOAT,
        help="quantize the experts to nvfp4, mxfp4, mxfp8 or another format of pco.quantize, and "
        f"attention and the tied head to {DENSE_FORMAT}. The router stays in float32",
    )
    add(
        "--dense-format",
        metavar="FORMAT",
        help="another format for attention and the head: with float32, only experts are quantized",
    )
    options = parser.parse_args()
    if options.temperature is None:
        options.temperature = 0.0 if options.top_p is None else 1.0
    if options.top_p is None:
        options.top_p = 1.0
    if not options.prompt:
        parser.error("the prompt is empty: give some text to continue")
    if options.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    try:  # The ops check their own options. Let them do so before the download.
        x = paddle.ones([1, 1])
        for format in {options.format, options.dense_format} - {FLOAT, None}:
            pco.quantize(x, format)
        pco.apply_token_penalties(x, paddle.to_tensor([[0]]), repetition=options.repetition_penalty)
        pco.sample(x, temperature=options.temperature, top_p=options.top_p, seed=options.seed)
    except ValueError as error:
        parser.error(str(error))
    return options


def main() -> None:
    options = parse_options()
    try:
        folder = find_folder(options.model)
        tokenizer = read_tokenizer(folder)
        model = Granite(folder, options.format, options.dense_format)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Run: pip install huggingface_hub tokenizers")
    except ValueError as error:
        sys.exit(f"error: {error}")
    prompt = tokenizer.encode(CHAT.format(options.prompt) if options.chat else options.prompt).ids
    sampling = {"temperature": options.temperature, "top_p": options.top_p, "seed": options.seed}
    tokens = generate(model, prompt, options.repetition_penalty, **sampling)
    start, times = time.perf_counter(), []

    def timed() -> Iterator[int]:
        for token in islice(tokens, options.max_new_tokens):
            times.append(time.perf_counter())
            yield token

    print("" if options.chat else options.prompt, end="", flush=True)
    for text in stream(tokenizer, timed()):
        print(text, end="", flush=True)
    print(flush=True)
    report = f"New tokens: {len(times)}"
    if len(times) > 1:
        speed = (len(times) - 1) / (times[-1] - times[0])
        report += f", the first after {times[0] - start:.1f} s and then {speed:.1f} a second"
    print(f"{report}. Peak memory: {peak_memory()}.", file=sys.stderr)


if __name__ == "__main__":
    logging.disable(logging.INFO)  # Paddle's logging setup would print each HTTP request.
    main()

"""Quantizes a pretrained model's linear layers to each format, and prints the size and the error.

    python examples/quantize_weights.py                 # downloads all-MiniLM-L6-v2
    python examples/quantize_weights.py path/to/folder  # reads its *.safetensors

It needs safetensors, and huggingface_hub to download.
"""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import paddle
import safetensors
from numpy.typing import NDArray

import paddle_custom_ops as pco

FORMATS = (
    "fp12_e4m7",
    "fp8_e4m3",
    "fp8_e4m3_full",
    "fp8_e5m2",
    "fp8_e5m2_full",
    "fp6_e2m3",
    "fp6_e3m2",
    "fp4_e2m1",
)
FIXED_GROUPS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
# A file does not say which layer a matrix belongs to, so embedding tables are told by their names.
EMBEDDING = re.compile(r"embed|\b(wte|wpe|shared|relative_attention_bias)\b")

Matrix = NDArray[np.float32]


def find_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns="*.safetensors"))


def read_weights(folder: Path) -> Iterator[Matrix]:
    """The float matrices of the folder's files, other than embeddings."""
    for path in sorted(folder.glob("*.safetensors")):
        for name, entry in sorted(safetensors.deserialize(path.read_bytes())):
            if len(entry["shape"]) != 2 or EMBEDDING.search(name):
                continue
            if entry["dtype"] == "BF16":  # NumPy lacks it. It is the upper half of a float32.
                values = (np.frombuffer(entry["data"], "<u2").astype("<u4") << 16).view("<f4")
            elif entry["dtype"] in ("F32", "F16"):
                values = np.frombuffer(entry["data"], "<f4" if entry["dtype"] == "F32" else "<f2")
            else:
                continue
            yield values.astype(np.float32).reshape(entry["shape"])


def make_linear(weight: Matrix) -> paddle.nn.Linear:
    linear = paddle.nn.Linear(*weight.shape, bias_attr=False)
    linear.weight.set_value(np.ascontiguousarray(weight))
    return linear


def squared_norm(matrix: Matrix) -> float:
    return float(np.square(matrix).sum(dtype=np.float64))


def measure(
    linears: list[paddle.nn.Linear], format: str, group_size: int
) -> tuple[int, float, float]:
    """The bytes saved, and the relative error of all the weights and of the worst layer's."""
    model = paddle.nn.LayerList(linears)
    saved = pco.quantization.quantize_model(model, format, group_size)
    errors, norms = [], []
    for linear, layer in zip(linears, model):
        weight = linear.weight.numpy()
        errors.append(squared_norm(pco.dequantize(layer.quantized_weight()).numpy().T - weight))
        norms.append(squared_norm(weight))
    worst = max(error / (norm or 1) for error, norm in zip(errors, norms))
    return saved, math.sqrt(sum(errors) / (sum(norms) or 1)), math.sqrt(worst)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "model",
        nargs="?",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a folder, or a name on the Hugging Face Hub",
    )
    parser.add_argument(
        "--group-size", type=int, default=128, help="for formats that do not fix it"
    )
    parser.add_argument(
        "--inputs-first",
        action="store_true",
        help="the files hold [in, out], as GPT-2's and Paddle's do, and not PyTorch's [out, in]",
    )
    options = parser.parse_args(arguments)

    weights = read_weights(find_folder(options.model))
    linears = [make_linear(weight if options.inputs_first else weight.T) for weight in weights]
    if not linears:
        parser.error(f"{options.model} has no *.safetensors file with a linear layer's weight")
    count = sum(math.prod(linear.weight.shape) for linear in linears)
    print(f"{len(linears)} layers, {count:,} weights, {4 * count / 1e6:.2f} MB in float32\n")
    print("| format | MB | bits a weight | error | worst layer |\n|---|--:|--:|--:|--:|")
    for format, group_size in (dict.fromkeys(FORMATS, options.group_size) | FIXED_GROUPS).items():
        saved, error, worst = measure(linears, format, group_size)
        size = 4 * count - saved
        bits = 8 * size / count
        print(f"| `{format}` | {size / 1e6:.2f} | {bits:.2f} | {error:.2%} | {worst:.2%} |")


if __name__ == "__main__":
    main()

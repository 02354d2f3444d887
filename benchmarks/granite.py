"""Prints the speed, memory and quality of Granite in pco.models and transformers on one CPU thread.

    python benchmarks/granite.py [--formats nvfp4 ...]
    python benchmarks/granite.py --formats fp8_e4m3 fp8_activations --dense-format fp8_e4m3
    python benchmarks/granite.py --dense-format float --torchao    # only the experts quantized

It needs torch, transformers and 20 GB of memory. docs/quantized-quality.md gives the method.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import decoders
from decoders import NEW_TOKENS, PROMPT_TOKENS

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT_TOKENS = 384
TORCHAO_FORMATS = ["mxfp8", "mxfp4", "nvfp4"]
# Made up for this file, so that no model knows it by heart.
TEXT = """
The ferry stopped running in the autumn that the bridge was finished, and for some years nobody in
the village could agree on what to do with the landing. The council wanted a car park. The
fishermen, of whom there were by then only five, wanted it left alone, because the stone ramp was
the one place where a boat could be hauled out at any state of the tide. While they argued, grass
grew between the slabs, and the waiting room, which had a stove and a good roof, was quietly taken
over by a retired teacher who kept records of the birds on the estuary.

She had begun counting them as a way to get out of the house. Every morning she walked the same two
miles of shore, wrote down what she saw, and noted the wind, the height of the water and the hour.
The numbers meant little from one day to the next. A falcon could empty the mudflats in a minute,
and fog could hide ten thousand waders from someone standing fifty yards away. But after twelve
winters the notebooks showed something that no single visit could have revealed: the geese were
arriving later, leaving earlier, and feeding farther up the river than they used to.

A student from the university heard about the notebooks and came to copy them. He expected to stay
for a weekend and stayed until spring. Together they compared her counts with the harbour's dredging
logs, and found that the channel had shifted after the piers of the bridge were sunk, burying the
beds of eelgrass under a foot of sand. Their report was short and cautious, and it was ignored for
three years. Then an engineer who was planning a second crossing read it on a train, got off at the
next station, and telephoned to ask whether the author was still alive. She told him that she was,
and that he should bring boots, since the best way to understand the problem was to stand in it.
"""


def _ours(name: str, format: str, dense: str | None) -> tuple[Any, Any]:
    """Each process imports only what its row needs, so that its peak holds nothing else."""
    import paddle

    from paddle_custom_ops import models

    paddle.set_device("cpu")
    if format in ("float32", "bfloat16"):
        return models, models.load(name, dtype=format)
    if format == "fp8_activations":
        return models, models.load(name, "fp8_e4m3", dense_format=dense, activations="fp8")
    return models, models.load(name, format, dense_format=dense)


def prepare(name: str, text: str) -> tuple[Path, list[int]]:
    _, model = _ours(name, "bfloat16", None)
    return model.folder, model.tokenizer.encode(" ".join(text.split())).ids[:TEXT_TOKENS]


def load_ours(folder: Path, ids: list[int], format: str, dense: str | None) -> decoders.Decode:
    models, model = _ours(str(folder), format, dense)
    return decoders.of_model(models, model, ids)


def logits_of_ours(folder: Path, ids: list[int], format: str, dense: str | None) -> Any:
    import paddle

    with paddle.no_grad():
        return _ours(str(folder), format, dense)[1](paddle.to_tensor([ids]))[0].numpy()


def rounded_by_torchao(matrix: Any, format: str) -> Any:
    import torch
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    if format == "nvfp4":
        scale = nvfp4_tensor.per_tensor_amax_to_scale(matrix.abs().max())
        q = nvfp4_tensor.NVFP4Tensor.to_nvfp4(matrix, per_tensor_scale=scale)
    else:
        element = torch.float8_e4m3fn if format == "mxfp8" else torch.float4_e2m1fn_x2
        q = mx_tensor.MXTensor.to_mx(matrix, element, 32)
    return q.dequantize(torch.float32)


def _transformers(folder: Path) -> Any:
    import torch
    import transformers

    torch.set_grad_enabled(False)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def load_transformers(folder: Path, ids: list[int]) -> decoders.Decode:
    import torch

    model, prompt = _transformers(folder), torch.tensor([ids[:PROMPT_TOKENS]])
    limits = {"min_new_tokens": NEW_TOKENS + 1, "max_new_tokens": NEW_TOKENS + 1}

    def decode() -> list[float]:
        ends = []

        def note_time(*_: Any, **__: Any) -> bool:
            ends.append(time.perf_counter())
            return False

        model.generate(prompt, do_sample=False, stopping_criteria=[note_time], **limits)
        return ends

    return decode


def logits_of_transformers(folder: Path, ids: list[int], format: str) -> Any:
    """With a format, the experts get torchao's values, but stay in float32."""
    import torch

    model = _transformers(folder)
    for stacked in model.parameters():
        if format != "float32" and stacked.ndim == 3:
            for matrix in stacked:
                matrix.copy_(rounded_by_torchao(matrix, format))
    return model(torch.tensor([ids])).logits[0].numpy()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with decoders.new_process() as process:
        return process.submit(function, *arguments).result()


def divergence(exact: NDArray[np.float32], found: NDArray[np.float32]) -> float:
    """The mean KL divergence between the rows' distributions, from their logits."""
    p, q = (x - np.logaddexp.reduce(x.astype(float), -1, keepdims=True) for x in (exact, found))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--formats", nargs="+", default=["bfloat16", *TORCHAO_FORMATS, "int8", "int4", "uint4"])
    add("--dense-format", help="as in models.load, for the quantized rows")
    add("--torchao", action="store_true", help="add the KL of transformers with torchao's experts")
    add("--model", default=MODEL)
    add("--text", type=Path, help="a file to take the prompt and the KL's text from")
    options = parser.parse_args()

    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    text = options.text.read_text() if options.text else TEXT
    folder, ids = in_new_process(prepare, options.model, text)
    exact = in_new_process(logits_of_transformers, folder, ids, "float32")
    arguments = [(folder, ids, format, options.dense_format) for format in options.formats]
    loaders = [partial(load_ours, *given) for given in arguments]
    base, *costs = decoders.measure([partial(load_transformers, folder, ids), *loaders])

    def row(program: str, format: str, logits: Any, cost: decoders.Cost | None) -> str:
        cells = "| |"
        if cost:
            speed, peak = cost
            cells = f"{speed:.1f} | {speed / base.tokens_a_second:.2f} | {peak / 1e9:.2f}"
        return f"| {program} | `{format}` | {cells} | {divergence(exact, logits):.4f} |"

    rows = [row("transformers", "float32", exact, base)]
    for format, given, cost in zip(options.formats, arguments, costs):
        rows.append(row("pco.models", format, in_new_process(logits_of_ours, *given), cost))
        if options.torchao and format in TORCHAO_FORMATS:
            logits = in_new_process(logits_of_transformers, folder, ids, format)
            rows.append(row("transformers, torchao's experts", format, logits, None))
    print("| program | format | tokens a second | speedup | peak GB | KL |")  # After all progress.
    print("|---|---|--:|--:|--:|--:|", *rows, sep="\n")


if __name__ == "__main__":
    main()

"""Continues a prompt with any model that pco.models loads, and can quantize it on the way.

    python examples/generate.py "The capital of France is"    # downloads 2.7 GB
    python examples/generate.py "Why is the sky blue?" --chat --temperature 0.7 --format nvfp4

It needs the extra [models]. The text goes to stdout, and the rest to stderr.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from common import add_model_options, as_chat, load_model, peak_memory, run_command

import paddle_custom_ops as pco


def as_text(tokenizer: Any, before: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Piece by piece. A token's text depends on the one before, and may end inside a character."""
    ids = list(before)
    done = len(tokenizer.decode(ids))
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")
        yield text[done:]
        done = max(done, len(text))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("prompt")
    add_model_options(parser)
    add("--adapter", metavar="FOLDER", help="LoRA adapters, from finetune.py or from PEFT")
    add("--chat", action="store_true", help="answer the prompt as a user's message")
    add("--max-new-tokens", type=int, default=100, metavar="N", help="(%(default)s)")
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token (the model's)")
    add("--top-p", type=float, metavar="P", help="alone, it samples at a temperature of 1")
    add("--repetition-penalty", type=float, metavar="R", help="1 is none (the model's)")
    add("--seed", type=int, help="(a new one for each run)")
    options = parser.parse_args()
    if options.temperature is None and options.top_p is not None:
        options.temperature = 1.0
    if not options.prompt:
        parser.error("the prompt is empty: give some text to continue")
    if options.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    return options


def run(options: argparse.Namespace) -> None:
    model = load_model(options)
    if options.adapter is not None:
        pco.quantization.load_adapter(model, options.adapter)
    messages = [{"role": "user", "content": options.prompt}]
    prompt = as_chat(model.folder, messages) if options.chat else options.prompt
    ids = list(model.tokenizer.encode(prompt, add_special_tokens=not options.chat).ids)
    tokens = pco.models.stream(
        model,
        ids,
        max_new_tokens=options.max_new_tokens,
        temperature=options.temperature,
        top_p=options.top_p,
        repetition=options.repetition_penalty,
        seed=options.seed,
    )
    start, times = time.perf_counter(), []

    def timed() -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            yield token

    print("" if options.chat else prompt, end="", flush=True)
    for text in as_text(model.tokenizer, [] if options.chat else ids[-4:], timed()):
        print(text, end="", flush=True)
    print(flush=True)
    report = f"New tokens: {len(times)}"
    if len(times) > 1:
        speed = (len(times) - 1) / (times[-1] - times[0])
        report += f", the first after {times[0] - start:.1f} s and then {speed:.1f} a second"
    print(f"{report}. Peak memory: {peak_memory()}.", file=sys.stderr)


if __name__ == "__main__":
    run_command(lambda: run(parse_options()))

"""Continues a prompt with any model that pco.models loads, and can quantize it on the way.

    python examples/generate.py "The capital of France is"    # downloads 2.7 GB
    python examples/generate.py "Why is the sky blue?" --chat --temperature 0.7 --format nvfp4

It needs the extra [models]. The text goes to stdout, and the rest to stderr.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import resource
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import paddle

import paddle_custom_ops as pco

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def as_chat(folder: Path, message: str) -> str:
    """The checkpoint's own template, run in Jinja's sandbox as transformers runs it."""
    import jinja2.sandbox

    def refuse(reason: object) -> NoReturn:
        raise ValueError(f"--chat cannot use the chat template in {folder}: {reason}")

    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes()) if path.exists() else {}
    path = folder / "chat_template.jinja"
    template = path.read_text("utf-8") if path.exists() else config.get("chat_template")
    if isinstance(template, list):
        template = {named["name"]: named["template"] for named in template}.get("default")
    if not template:
        refuse("there is none")
    tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and token
    }
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(raise_exception=refuse, strftime_now=time.strftime)
    chat = {"messages": [{"role": "user", "content": message}], "tools": None, "documents": None}
    try:
        return environment.from_string(template).render(
            add_generation_prompt=True, **chat, **tokens
        )
    except jinja2.TemplateError as error:
        refuse(error)


def as_text(tokenizer: Any, before: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Piece by piece. A token's text depends on the one before, and may end inside a character."""
    ids = list(before)
    done = len(tokenizer.decode(ids))
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")
        yield text[done:]
        done = max(done, len(text))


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
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token (the model's)")
    add("--top-p", type=float, metavar="P", help="alone, it samples at a temperature of 1")
    add("--repetition-penalty", type=float, metavar="R", help="1 is none (the model's)")
    add("--seed", type=int, help="(a new one for each run)")
    add("--format", help="for experts and MLPs: nvfp4, any other of pco.quantize, or float32")
    add("--dense-format", metavar="FORMAT", help="the same for attention and the head")
    cores = len(os.sched_getaffinity(0))
    add("--threads", type=int, default=cores, metavar="N", help="on the CPU (all %(default)s)")
    options = parser.parse_args()
    if options.temperature is None and options.top_p is not None:
        options.temperature = 1.0
    if not options.prompt:
        parser.error("the prompt is empty: give some text to continue")
    if min(options.max_new_tokens, options.threads) < 1:
        parser.error("--max-new-tokens and --threads must be at least 1")
    return options


def run(options: argparse.Namespace) -> None:
    paddle.base.core.set_num_threads(options.threads)
    formats = [options.format, options.dense_format]
    format, dense_format = ("float" if name == "float32" else name for name in formats)
    dtype = "float32" if "float32" in formats else None
    model = pco.models.load(options.model, format, dense_format=dense_format, dtype=dtype)
    prompt = as_chat(model.folder, options.prompt) if options.chat else options.prompt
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


def main() -> None:
    try:
        run(parse_options())
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Run: pip install huggingface_hub tokenizers jinja2 tqdm")
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    logging.disable(logging.INFO)  # Paddle's logging setup would print each HTTP request.
    main()

"""What generate.py and finetune.py share: their model, its chat template, and their errors."""

from __future__ import annotations

import argparse
import functools
import json
import logging
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import paddle

import paddle_custom_ops as pco

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def add_model_options(parser: argparse.ArgumentParser, format: str | None = None) -> None:
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    formats = f"nvfp4, any other of pco.quantize, or float32 ({format or 'as stored'})"
    add("--model", default=DEFAULT_MODEL, help="a folder, or a name on the Hub (%(default)s)")
    add("--format", default=format, help=f"for experts and MLPs: {formats}")
    add("--dense-format", metavar="FORMAT", help="the same for attention and the head")
    add("--threads", type=int, default=cores, metavar="N", help="on the CPU (all %(default)s)")


def load_model(options: argparse.Namespace) -> Any:
    if options.threads < 1:
        raise ValueError("--threads must be at least 1")
    paddle.base.core.set_num_threads(options.threads)
    formats = [options.format, options.dense_format]
    format, dense_format = ("float" if name == "float32" else name for name in formats)
    dtype = "float32" if "float32" in formats else None
    return pco.models.load(options.model, format, dense_format=dense_format, dtype=dtype)


def _refuse(folder: Path, reason: object) -> NoReturn:
    raise ValueError(f"cannot use the chat template in {folder}: {reason}")


@functools.cache
def _chat_template(folder: Path) -> Any:
    import jinja2.sandbox

    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes()) if path.exists() else {}
    path = folder / "chat_template.jinja"
    template = path.read_text("utf-8") if path.exists() else config.get("chat_template")
    if isinstance(template, list):
        template = {named["name"]: named["template"] for named in template}.get("default")
    if not template:
        _refuse(folder, "there is none")
    tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and token
    }
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    refuse = functools.partial(_refuse, folder)
    environment.globals.update(tokens, raise_exception=refuse, tools=None, documents=None)
    return environment.from_string(template)


def as_chat(
    folder: Path, messages: list[dict[str, str]], *, asks: bool = True, now: float | None = None
) -> str:
    """The checkpoint's own template, run in Jinja's sandbox as transformers runs it.

    If it `asks`, the text ends with the start of the assistant's answer.
    """
    import jinja2

    def date(form: str) -> str:
        return time.strftime(form, time.localtime(now))

    try:
        template = _chat_template(folder)
        return template.render(messages=messages, add_generation_prompt=asks, strftime_now=date)
    except jinja2.TemplateError as error:
        _refuse(folder, error)


def peak_memory() -> str:
    text = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    if paddle.get_device().startswith("gpu"):
        text += f", and {paddle.device.cuda.max_memory_allocated() / 1e9:.2f} GB on the GPU"
    return text


def run_command(command: Callable[[], None]) -> None:
    logging.getLogger().setLevel(logging.WARNING)  # Paddle's level would print each HTTP request.
    try:
        command()
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Run: pip install huggingface_hub tokenizers jinja2 tqdm")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

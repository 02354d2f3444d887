"""Tunes LoRA adapters on a quantized model, from a JSON Lines file.

    python examples/finetune.py data.jsonl my-adapter    # downloads 2.7 GB

Each line is {"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [...]}. After a kill,
the same command goes on from the last save. It needs the extra [models].
"""

from __future__ import annotations

import argparse
import hashlib
import json
import math
import operator
import os
import sys
import time
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
from common import add_model_options, as_chat, load_model, peak_memory, run_command

import paddle_custom_ops as pco

IGNORED = -100
STATE = "training_state.pdparams"
WARMUP_SHARE, MAX_GRADIENT_NORM = 0.05, 1.0


class Record(NamedTuple):
    ids: list[int]
    n_prompt: int  # The tokens before those that the model learns to predict. At least 1.


def texts_of(fields: Any, folder: Path, now: float) -> tuple[str, str]:
    """The prompt, and the whole text."""

    def has_strings(item: Any, *keys: str) -> bool:
        return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in keys)

    if isinstance(fields, dict) and "messages" in fields:
        messages = fields["messages"] if isinstance(fields["messages"], list) else []
        if len(messages) < 2 or not all(has_strings(own, "role", "content") for own in messages):
            raise ValueError('"messages" must list two or more, each with a "role" and a "content"')
        if messages[-1]["role"] != "assistant":
            raise ValueError('the last message must have the role "assistant"')
        whole = as_chat(folder, messages, asks=False, now=now)
        return as_chat(folder, messages[:-1], now=now), whole
    if has_strings(fields, "prompt", "completion"):
        return fields["prompt"], fields["prompt"] + fields["completion"]
    if has_strings(fields, "text"):
        return "", fields["text"]
    raise ValueError('it must have "messages", a string "text", or a "prompt" and a "completion"')


def as_record(fields: Any, model: Any, max_tokens: int, now: float) -> Record:
    prompt, whole = texts_of(fields, model.folder, now)
    whole.encode()  # JSON can spell half of a surrogate pair, which the tokenizer cannot take.
    is_chat = "messages" in fields  # A template writes the special tokens itself.
    known, ids = (
        list(model.tokenizer.encode(text, add_special_tokens=not is_chat).ids)
        for text in (prompt, whole)
    )
    n_prompt = sum(1 for _ in takewhile(bool, map(operator.eq, known, ids)))
    ends = (model.config | model.generation_config).get("eos_token_id")
    ends = [ends] if isinstance(ends, int) else ends
    if n_prompt < len(ids) and ends and not is_chat and ids[-1] not in ends:
        ids.append(ends[0])
    if max(n_prompt, 1) >= len(ids):
        raise ValueError("it has no tokens to learn")
    if len(ids) > max_tokens:
        raise ValueError(f"it has {len(ids)} tokens. Shorten it, or raise --max-tokens.")
    return Record(ids, max(n_prompt, 1))


def read_records(path: Path, model: Any, max_tokens: int, now: float) -> list[Record]:
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line.strip():
                records.append(as_record(json.loads(line), model, max_tokens, now))
        except json.JSONDecodeError as error:
            fault = f"it is not JSON ({error.msg} at column {error.colno})"
            raise ValueError(f"{path}, line {number}: {fault}") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not records:
        raise ValueError(f"{path} has no records")
    return records


def batches_of(records: list[Record], options: argparse.Namespace) -> Iterator[list[Record]]:
    rng = np.random.default_rng(options.seed)
    for _ in range(options.epochs):
        order = rng.permutation(len(records))
        for first in range(0, len(order), options.batch_size):
            yield [records[i] for i in order[first : first + options.batch_size]]


def passes_of(batch: list[Record], max_tokens: int) -> Iterator[list[paddle.Tensor]]:
    """The ids and labels of records of like lengths, with at most `max_tokens` after padding."""
    rest = sorted(batch, key=lambda record: -len(record.ids))
    while rest:
        width = len(rest[0].ids)
        own, rest = rest[: max_tokens // width], rest[max_tokens // width :]
        ids, labels = (np.full([len(own), width], fill, np.int64) for fill in (0, IGNORED))
        for row, (tokens, n_prompt) in enumerate(own):
            ids[row, : len(tokens)], labels[row, n_prompt : len(tokens)] = tokens, tokens[n_prompt:]
        yield [paddle.to_tensor(ids), paddle.to_tensor(labels)]


def find_gradients(model: Any, batch: list[Record], max_tokens: int) -> float:
    """Returns the batch's mean loss."""
    count, total = sum(len(ids) - n_prompt for ids, n_prompt in batch), 0.0
    for ids, labels in passes_of(batch, max_tokens):
        loss = model(ids, labels=labels, reduction="sum", recompute=True) / count
        loss.backward()
        total += float(loss)
    return total


def first_state(options: argparse.Namespace) -> dict[str, Any]:
    """That of the last save, if there is one. A chat template may hold the date of the start."""
    free = {"data", "out", "threads", "save_every"}
    settings = {f"--{k.replace('_', '-')}": v for k, v in vars(options).items() if k not in free}
    settings["data"] = hashlib.sha256(options.data.read_bytes()).hexdigest()
    if not (options.out / STATE).exists():
        if (options.out / "adapter_config.json").exists():
            raise ValueError(f"{options.out} holds another adapter. Choose a new folder.")
        return {"settings": settings, "started": time.time(), "step": 0}
    state = paddle.load(str(options.out / STATE), return_numpy=True)
    if changed := [name for name, value in settings.items() if state["settings"][name] != value]:
        raise ValueError(
            f"{options.out} holds a run that differs in {' and '.join(changed)}. "
            "Repeat its command to go on, or choose a new folder."
        )
    return dict(state)


def save(model: Any, state: dict[str, Any], folder: Path) -> None:
    """The state is one file that appears at once, so a kill leaves the old one or the new one."""
    paddle.save(state, str(folder / f"{STATE}.new"))
    os.replace(folder / f"{STATE}.new", folder / STATE)
    pco.quantization.save_adapter(model, folder)


def run(options: argparse.Namespace) -> None:
    state = first_state(options)
    options.out.mkdir(parents=True, exist_ok=True)
    model = load_model(options)
    records = read_records(options.data, model, options.max_tokens, state["started"])
    batches = list(batches_of(records, options))

    paddle.seed(options.seed)
    targets = [name for name, _ in model.named_sublayers() if name.endswith(("_proj", ".experts"))]
    sizes = options.rank, options.alpha
    adapters = pco.quantization.add_lora(model, targets, *sizes, dropout=options.dropout)
    clip = paddle.nn.ClipGradByGlobalNorm(MAX_GRADIENT_NORM)
    optimizer = paddle.optimizer.AdamW(parameters=list(adapters.values()), grad_clip=clip)
    model.train()
    if done := state["step"]:
        print(f"Going on after step {done}.", file=sys.stderr)
        for name, parameter in adapters.items():
            parameter.set_value(state["adapters"].pop(name))
        optimizer.set_state_dict(state.pop("optimizer"))

    start, n_warmup = time.perf_counter(), math.ceil(WARMUP_SHARE * len(batches))
    for step, batch in enumerate(batches[done:], done + 1):
        paddle.seed(options.seed + step)  # So that dropout is the same after a kill.
        loss = find_gradients(model, batch, options.max_tokens)
        if not math.isfinite(loss):
            raise ValueError(f"the loss of step {step} is {loss}. Try a lower --learning-rate.")
        share = min(step / n_warmup, (len(batches) + 1 - step) / (len(batches) + 1 - n_warmup))
        optimizer.set_lr(options.learning_rate * share)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        left = (time.perf_counter() - start) / (step - done) * (len(batches) - step) / 60
        print(f"step {step} of {len(batches)}: loss {loss:.6f}, {left:.1f} min left", flush=True)
        if step % options.save_every == 0 or step == len(batches):
            own = {"step": step, "adapters": adapters, "optimizer": optimizer.state_dict()}
            save(model, state | own, options.out)
    if done == len(batches):  # The kill may have come between the two files.
        pco.quantization.save_adapter(model, options.out)
    print(f"The adapter is in {options.out}. Peak memory: {peak_memory()}.", file=sys.stderr)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", type=Path, help="a JSON Lines file")
    add("out", type=Path, help="a folder for the adapter, and for the state of the run")
    add_model_options(parser, "nvfp4")
    add("--rank", type=int, default=8, help="(%(default)s)")
    add("--alpha", type=float, default=16.0, help="(%(default)s)")
    add("--dropout", type=float, default=0.0, metavar="SHARE", help="(%(default)s)")
    add("--learning-rate", type=float, default=2e-4, metavar="R", help="at its peak (%(default)s)")
    add("--epochs", type=int, default=3, metavar="N", help="(%(default)s)")
    add("--batch-size", type=int, default=8, metavar="N", help="records a step (%(default)s)")
    add("--max-tokens", type=int, default=1024, metavar="N", help="of one pass (%(default)s)")
    add("--save-every", type=int, default=10, metavar="N", help="steps (%(default)s)")
    add("--seed", type=int, default=0, help="(%(default)s)")
    options = parser.parse_args()
    for name in ("learning_rate", "epochs", "batch_size", "max_tokens", "save_every"):
        if not getattr(options, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be more than 0")
    if not 0 <= options.seed < 2**32:
        parser.error("--seed must be from 0 to 2^32 - 1")
    return options


if __name__ == "__main__":
    run_command(lambda: run(parse_options()))

"""sample, on logits of Qwen's vocabulary."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle

import paddle_custom_ops as pco
from harness import DTYPES, HAS_TORCH, Array, Work, to_paddle, to_torch
from timer import Call, on_gpu

_VOCABULARY = 151_936
_TEMPERATURE = 0.8
_USUAL, _FLAT = 3, 0.1  # Standard deviations of the logits.


def _check(row: Array, token: int, top_k: int, top_p: float) -> None:
    ids = np.argsort(-row.astype(np.float64), kind="stable")[: top_k or None]
    weights = np.exp(row[ids].astype(np.float64) / _TEMPERATURE)
    if token not in ids[np.cumsum(weights) - weights <= top_p * weights.sum()]:
        raise SystemExit("a token is outside the kept set, so its time would mean nothing")


def _torch_sample(logits: Any, top_k: int, top_p: float) -> Any:
    """It draws as vLLM does, since `multinomial` would wait for the GPU."""
    ranked, ids = logits.topk(top_k) if top_k else logits.sort(descending=True)
    shares = (ranked.float() / _TEMPERATURE).softmax(-1)
    shares = shares * (shares.cumsum(-1) - shares < top_p)
    noise = shares.new_empty(shares.shape).exponential_()
    return ids.gather(1, (shares / noise).argmax(-1, keepdim=True))


def _cpu_peers(logits: paddle.Tensor, top_k: int, top_p: float) -> dict[str, Call]:
    if top_k:
        return {"paddle.topk alone": partial(paddle.topk, logits, top_k)}
    if top_p == 1 or not importlib.util.find_spec("paddlenlp"):
        return {}
    stock = importlib.import_module("paddlenlp.generation.logits_process").TopPProcess
    shares = paddle.nn.functional.softmax(logits / _TEMPERATURE)
    return {"paddlenlp top-p alone": partial(stock, shares, top_p, 1)}


def _work(n_row: int, top_k: int, top_p: float, spread: float = _USUAL, dtype: str = "f32") -> Work:
    # A row's time depends on what it draws, so each call has its own step. The calls also go
    # through more logits than the GPU's cache holds, except for one row.
    random = np.random.default_rng(0)
    arrays = [
        (random.standard_normal((n_row, _VOCABULARY), np.float32) * spread).astype(DTYPES[dtype])
        for _ in range(min(max(256 // n_row, 2), 8) if on_gpu() else 1)
    ]
    sets = [to_paddle(array) for array in arrays]
    options: dict[str, Any] = {"temperature": _TEMPERATURE, "top_k": top_k, "top_p": top_p}
    calls = [
        partial(pco.sample, sets[step % len(sets)], **options, seed=1, step=step, validate=False)
        for step in range(32)
    ]
    _check(arrays[0][0], calls[0]().numpy()[0], top_k, top_p)
    peers = {} if on_gpu() else _cpu_peers(sets[0], top_k, top_p)
    if HAS_TORCH and top_p < 1:
        peers["torch"] = partial(_torch_sample, to_torch(arrays[0]), top_k, top_p)
    limits = [f"top-k {top_k}"] * bool(top_k) + [f"top-p {top_p}"] * (top_p < 1)
    name = f"sample {n_row}x{_VOCABULARY} {dtype}, {', '.join(limits) or 'all tokens'}"
    return Work(name + ", flat" * (spread == _FLAT), arrays[0].nbytes, calls, peers)


def works() -> Iterator[Work]:
    for n_row in (1, 32, 256) if on_gpu() else (1, 32):
        for spread in (_USUAL, _FLAT):
            yield _work(n_row, 50, 0.9, spread)
            yield _work(n_row, 0, 0.9, spread)
        yield _work(n_row, 0, 1)
    yield _work(32, 50, 0.9, dtype="bf16") if on_gpu() else _work(32, 50, 1)
    yield _work(32, 1000, 0.9)

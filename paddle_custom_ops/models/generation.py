"""From prompts to new tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import paddle

from .. import _checks
from .._paddle import graphs, modes
from .._paddle.reading import Reader
from ..quantization.adapters import Adapter
from .batch import Batch
from .decoder import Decoder
from .layers import is_replayable
from .requests import Request, read_list, read_requests

# Up to this many rows, a CPU's products give a row the same bits beside any others.
_BATCH_ON_CPU = 8
_BATCH_ON_GPU = 256  # It only bounds a step's activations and logits.
_QUEUED_STEPS_ON_GPU = 3  # So it has work while the tokens of the first are handed out.
# A batch is cut short once its cache would be larger. On a GPU that is half of the free memory.
_CACHE_BYTES_ON_CPU = 4 << 30


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int | Sequence[int],
    **options: Any,
) -> list[list[int]]:
    """Continue each prompt, up to but without an end token.

    Decoding is greedy unless one of the first four options or generation_config.json says to
    sample. That file also gives the defaults. A prompt gets the same tokens alone and in a batch:
    any on a CPU, and one of up to 8 on a GPU.

    Args:
        model: From `load`.
        prompts: Lists of token ids, of any lengths.
        max_new_tokens: A number, or one for each prompt.
        options: `temperature`, `top_k`, `top_p`, `min_p` and `seed`, as in `sample`, and
            `repetition`, `frequency` and `presence`, as in `apply_token_penalties`. Each is a
            number, or a list with one for each prompt, where None is the default. `eos_token_id`
            is a list of end tokens for all prompts. With `[]`, only `max_new_tokens` ends them.

    Returns:
        The new ids of each prompt.

    Raises:
        ValueError: Before anything runs, for a bad prompt or option, or a context that is too long
            for the model. Later, if the model's logits are NaN or infinite.
    """
    op = "generate"
    _check_model(op, model)
    given = read_list(op, "prompts", prompts, "a list of lists of token ids")
    named = {f"prompts[{i}]": prompt for i, prompt in enumerate(given)}
    requests = read_requests(op, model, named, max_new_tokens, options)
    results: dict[str, list[int]] = {name: [] for name in named}
    for batch in _batches(model, [request for request in requests if request.max_new_tokens]):
        for request, token in _decode(op, model, batch):
            results[request.name].append(token)
    return list(results.values())


def stream(
    model: Decoder, prompt: Sequence[int], *, max_new_tokens: int, **options: Any
) -> Iterator[int]:
    """`generate` for one prompt. It yields the new ids as they come.

    A layer or hook that joins the model meanwhile may have no effect until the next call.
    """
    op = "stream"
    _check_model(op, model)
    requests = read_requests(op, model, {"prompt": prompt}, max_new_tokens, options)
    if not requests[0].max_new_tokens:
        return iter(())
    return (token for _, token in _decode(op, model, requests))


def _check_model(op: str, model: Decoder) -> None:
    if not isinstance(model, Decoder):
        raise _checks.wrong_type(op, "model", "from models.load", model)
    if not modes.in_dynamic_mode():
        raise ValueError(f"{op}: tokens have values only in dygraph, so call it there")


def _batches(model: Decoder, requests: list[Request]) -> Iterator[list[Request]]:
    """Prompts of like lengths go together, because each gets a cache as long as the longest."""
    settings, place = model._settings, model._place()
    most, room = _BATCH_ON_CPU, _CACHE_BYTES_ON_CPU
    if not place.is_cpu_place():
        cuda, gpu = paddle.device.cuda, place.gpu_device_id()
        free = cuda.get_device_properties(gpu).total_memory - cuda.memory_allocated(gpu)
        most, room = _BATCH_ON_GPU, free // 2
    element = 4 if model._precision().weights == "float32" else 2
    room //= 2 * len(settings.windows) * settings.n_kv_head * settings.head_size * element
    batch: list[Request] = []
    for request in sorted(requests, key=lambda request: len(request.prompt)):
        capacity = len(request.prompt) + max(r.max_new_tokens for r in (*batch, request))
        if len(batch) == most or (batch and (len(batch) + 1) * capacity > room):
            yield batch
            batch = []
        batch.append(request)
    if batch:
        yield batch


@contextlib.contextmanager
def _inference(place: Any) -> Iterator[None]:
    """No `yield` of a token may lie within it, or the caller's own code would run there too."""
    with graphs.device_lock(place), paddle.no_grad(), paddle.amp.auto_cast(False):
        yield


def _can_replay(model: Decoder) -> bool:
    layers = model.sublayers()
    drops = any(isinstance(own, Adapter) and own.training and own._dropout for own in layers)
    return not drops and all(map(is_replayable, layers))


def _decode(op: str, model: Decoder, requests: list[Request]) -> Iterator[tuple[Request, int]]:
    """Yields each new token with its request. These are decoded as one batch."""
    n_step, place = max(request.max_new_tokens for request in requests), model._place()
    with _inference(place):
        batch = Batch(model, requests, n_step)
        for row in range(len(requests)):
            batch.rows(row, row + 1).read(requests[row].prompt)
        pending = Reader()
        pending.put(batch.ids)
    can_replay, weights = _can_replay(model), [*model.parameters(), *model.buffers()]
    rows: list[Request | None] = list(requests)  # None once a row's request has ended.
    step = graphs.Repeated(partial(batch.step, can_replay), place, can_replay, weights)
    try:
        for done in range(1, n_step + 1):
            with graphs.device_lock(place):
                tokens = pending.get()
            yield from _hand_out(op, rows, tokens, done)
            if not any(rows):
                return
            with _inference(place):
                if place.is_cpu_place() and not all(rows):  # Each row costs a CPU its full time.
                    batch = _close_gaps(batch, rows)
                    step = graphs.Repeated(
                        partial(batch.step, can_replay), place, can_replay, weights
                    )
                while len(pending) < min(_steps_to_queue(step, place), n_step - done):
                    step()
                    pending.put(batch.ids)
    finally:
        step.close()


def _steps_to_queue(step: graphs.Repeated, place: Any) -> int:
    """Where the host is the limit, steps past a request's end would only cost time."""
    return _QUEUED_STEPS_ON_GPU if step.replays() and not place.is_cpu_place() else 1


def _hand_out(
    op: str, rows: list[Request | None], tokens: list[list[int]], number: int
) -> Iterator[tuple[Request, int]]:
    """Gives each request its token of this number, and takes those that end out of `rows`."""
    for row, (request, (token,)) in enumerate(zip(rows, tokens)):
        if request is None:
            continue
        if token < 0:
            raise ValueError(
                f"{op}: the logits for new token {number} of {request.name} are NaN or infinite. "
                'If the model overflows in float16, load it with dtype="bfloat16".'
            )
        if token not in request.end_tokens:
            yield request, token
        if token in request.end_tokens or number == request.max_new_tokens:
            rows[row] = None


def _close_gaps(batch: Batch, rows: list[Request | None]) -> Batch:
    """Moves the last rows into the places of those that have ended, in both arguments."""
    while not all(rows):
        if (last := rows.pop()) is not None:
            gap = rows.index(None)
            batch.move(len(rows), gap)
            rows[gap] = last
    return batch.rows(0, len(rows))

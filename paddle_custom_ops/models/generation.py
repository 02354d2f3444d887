"""From prompts to new tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle import nn

from .. import _checks
from .._paddle import graphs, modes, tracing
from ..formats.layers import QuantizedLinear
from ..moe.gated import GatedExperts, InterleavedExperts, QuantizedExperts
from . import decoder, layers
from .batch import Batch
from .decoder import Decoder
from .requests import Request, read_list, read_requests

# Up to this many rows, a CPU's products give a row the same bits beside any others.
_BATCH_ON_CPU = 8
# Reading a token leaves a GPU idle until the next step is queued, so it runs this many at a time.
_STEPS_ON_GPU = 8
# The layers that launch only this package's ops.
_KNOWN_LAYERS = {
    *(Decoder, decoder.Body, decoder.Block, decoder.Attention, decoder.MLP, decoder.MoE),
    *(layers.Linear, layers.RMSNorm, layers.Embedding, layers.QuantizedTable, nn.LayerList),
    *(QuantizedLinear, GatedExperts, QuantizedExperts, InterleavedExperts),
}


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int | Sequence[int],
    **options: Any,
) -> list[list[int]]:
    """Continue each prompt, up to but without an end token.

    Decoding is greedy unless one of the first four options or generation_config.json says to
    sample. That file also gives the defaults. On a CPU, a prompt gets the same tokens alone and in
    any batch.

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
    # Prompts of like lengths share a batch, whose cache has the longest one's size for each.
    waiting = sorted((r for r in requests if r.max_new_tokens), key=lambda r: len(r.prompt))
    size = _BATCH_ON_CPU if model._place().is_cpu_place() else max(len(waiting), 1)
    for first in range(0, len(waiting), size):
        for request, token in _decode(op, model, waiting[first : first + size]):
            results[request.name].append(token)
    return list(results.values())


def stream(
    model: Decoder, prompt: Sequence[int], *, max_new_tokens: int, **options: Any
) -> Iterator[int]:
    """`generate` for one prompt. It yields the new ids as they come."""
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


@contextlib.contextmanager
def _inference() -> Iterator[None]:
    """No `yield` of a token may lie within it, or the caller's own code would run there too."""
    with paddle.no_grad(), paddle.amp.auto_cast(False):
        yield


def _can_replay(model: Decoder) -> bool:
    """A replay runs no Python, so it would leave out hooks and the user's own layers."""
    return all(
        type(layer) in _KNOWN_LAYERS
        and not (layer._forward_pre_hooks or layer._forward_post_hooks)
        and not tracing.has_another_forward(layer)
        for layer in model.sublayers()
    )


def _decode(op: str, model: Decoder, requests: list[Request]) -> Iterator[tuple[Request, int]]:
    """Yields each new token with its request. These are decoded as one batch."""
    n_step, place = max(request.max_new_tokens for request in requests), model._place()
    with _inference():
        batch = Batch(model, requests, n_step)
        for row in range(len(requests)):
            batch.rows(row, row + 1).read(requests[row].prompt)
    can_replay, weights = _can_replay(model), [*model.parameters(), *model.buffers()]
    rows: list[Request | None] = list(requests)  # None once a row's request has ended.
    step = graphs.Repeated(batch.step, place, can_replay, weights)
    done, unread = 0, [batch.ids]
    try:
        while True:
            for tokens in unread:
                done += 1
                for row, (request, (token,)) in enumerate(zip(rows, tokens.tolist())):
                    if request is None:
                        continue
                    if token < 0:
                        raise ValueError(
                            f"{op}: the logits for new token {done} of {request.name} are NaN or "
                            'infinite. If the model overflows in float16, load it in "bfloat16".'
                        )
                    if token not in request.end_tokens:
                        yield request, token
                    if token in request.end_tokens or done == request.max_new_tokens:
                        rows[row] = None
            if not any(rows):
                return
            with _inference():
                if place.is_cpu_place() and not all(rows):  # Each row costs a CPU its full time.
                    batch = _close_gaps(batch, rows)
                    step = graphs.Repeated(batch.step, place, can_replay, weights)
                unread = []
                for _ in range(1 if place.is_cpu_place() else min(_STEPS_ON_GPU, n_step - done)):
                    step()
                    unread.append(batch.ids._copy_to(place, False))
    finally:
        step.close()


def _close_gaps(batch: Batch, rows: list[Request | None]) -> Batch:
    """Moves the last rows into the places of those that have ended, in both arguments."""
    while not all(rows):
        if (last := rows.pop()) is not None:
            gap = rows.index(None)
            batch.move(len(rows), gap)
            rows[gap] = last
    return batch.rows(0, len(rows))

"""Runs a list of experts on the tokens that a routing gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from .. import _checks
from .._paddle import dtypes, modes, tracing
from .permute import _combine, _dispatch
from .routing import NO_SHARE, _compact
from .tokens import size_of


def run_experts(
    op: str, experts: nn.LayerList, tokens: Tensor, routing: Sequence[Tensor], run_idle: bool
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, in the dtype of those outputs.

    In the layout with a capacity, every expert runs on all its slots. In the other the counts are
    read on the host, and an expert without a token is skipped, unless `run_idle` or in a static
    program. It then runs on one row of zeros, which nothing reads back. So its gradients are zero
    rather than None, which data parallelism and weight decay tell apart.
    """
    rows, sources, *batches = _split(tokens, list(routing), len(experts), run_idle)
    outputs = []
    for i, expert in enumerate(experts):
        outputs.append(None if tracing.is_none(batches[i]) else expert(batches[i]))
    return _combine(_join(op, outputs, batches), routing[1], rows, sources)


@tracing.traced_whole
def _split(tokens: Tensor, routing: list[Tensor], n_expert: int, run_idle: bool) -> list[Any]:
    """The `rows` and `sources` of the experts' batches, and then each one's batch or None."""
    n_expert = _checks.integer("MoELayer", "n_expert", n_expert, 1)  # Makes SOT fix it.
    _, _, _, counts, _, rows, sources = routing
    if len(sources.shape) == 2:
        return [rows, sources.reshape([-1]), *_dispatch(tokens, rows, sources).unbind()]
    if not modes.in_dynamic_mode():
        rows, sources = _with_idle_rows(routing)
        sizes = counts + (counts == 0).astype("int64")
        sources = sources[: sizes.sum()]
        batches = _dispatch(tokens, rows, sources).split([sizes[i] for i in range(n_expert)])
        return [rows, sources, *(batch.reshape([-1, size_of(tokens, 1)]) for batch in batches)]

    sizes = counts.tolist()
    if (run_idle and not all(sizes)) or not any(sizes):
        rows, sources = _with_idle_rows(routing)
        # Even if all are skipped, one must show the outputs' width and dtype.
        sizes = [max(size, 1) for size in sizes] if run_idle else [1, *sizes[1:]]
    sources = sources[: sum(sizes)]
    pieces = iter(_dispatch(tokens, rows, sources).split([size for size in sizes if size]))
    return [rows, sources, *(next(pieces) if size else None for size in sizes)]


def _with_idle_rows(routing: list[Tensor]) -> list[Tensor]:
    experts, weights, *rest = routing
    return _compact([experts, weights.detach(), *rest], NO_SHARE, None, True)[-2:]


@tracing.traced_whole
def _join(op: str, outputs: list[Any], batches: list[Any]) -> Tensor:
    allowed: tuple[str, ...] = dtypes.FLOAT
    busy = [i for i, batch in enumerate(batches) if batch is not None]
    for i in busy:
        # The first one's dtype is the only one allowed for the others.
        allowed = (_checks.tensor(op, f"the output of experts[{i}]", outputs[i], allowed),)
        shape, expected = outputs[i].shape, [batches[i].shape[0], *outputs[busy[0]].shape[-1:]]
        if len(shape) != 2 or not modes.may_equal(shape, expected):
            raise ValueError(
                f"{op}: experts[{i}] must return [rows, width], here {expected}, "
                f"but returns {list(shape)}"
            )
    return paddle.concat([outputs[i] for i in busy])

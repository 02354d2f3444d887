"""A mixture-of-experts layer over the routing ops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.communication.group import Group

from .. import _checks
from .._paddle import autograd, dtypes, modes, tracing
from . import parallel
from .capacity import limit_by_capacity, prune_gate_by_capacity
from .indices import assign_pos
from .permute import _combine, _dispatch, combine, dispatch
from .routing import MAX_CHOICES, MAX_GATE_EXPERTS, SCORES, _route, assign

_OP = "MoELayer"
_MAX_TOKENS = 2**31
# As in `route`, NaN counts as -inf, and the infinities as finite. Differences must not overflow.
_LARGEST_LOGIT = 1e30


class MoELayer(nn.Layer):
    """Sends each token to its `k` best experts, and sums their outputs, weighted.

    `layer(x)` takes `[..., hidden]` and returns three tensors: the output `[..., width]`, the
    load-balancing loss, and the load, which is each expert's number of choices before any was
    dropped.

    Args:
        gate: Maps `[tokens, hidden]` to the logits of all experts, `[tokens, n_expert]`.
        experts: Each maps `[rows, hidden]` to `[rows, width]`, row by row. With a group, only this
            rank's: every rank has as many, and they are numbered rank by rank.
        k: The experts for each token.
        capacity_factor: Each expert keeps the first `expert_capacity(tokens, n_expert, k, factor)`
            tokens that choose it. With None it keeps all.
        score: As in `route`.
        normalize: As in `route`.
        group: The ranks that share the experts. Their tokens count as one batch, in rank order.

    Example:
        >>> experts = [paddle.nn.Linear(8, 8) for _ in range(4)]
        >>> layer = MoELayer(paddle.nn.Linear(8, 4), experts, k=2)
        >>> list(layer.state_dict())[:3]
        ['gate.weight', 'gate.bias', 'experts.0.weight']
    """

    def __init__(
        self,
        gate: nn.Layer,
        experts: Iterable[nn.Layer],
        k: int,
        *,
        capacity_factor: float | None = None,
        score: str = "softmax",
        normalize: bool = True,
        group: Group | None = None,
    ) -> None:
        super().__init__()
        self.gate = _check_layer("gate", gate)
        self._group = _check_group(group)
        n_rank = self._group.nranks if self._group else 1
        self.experts = _check_experts(experts, MAX_GATE_EXPERTS // n_rank)
        self._n_expert = len(self.experts) * n_rank
        self._k = _checks.integer(_OP, "k", k, 1, min(self._n_expert, MAX_CHOICES))
        self._share = _check_share(capacity_factor, self._k, self._n_expert)
        _checks.one_of(_OP, "score", score, SCORES)
        self._score = score
        self._normalize = _checks.flag(_OP, "normalize", normalize)
        self._mark_experts()

    def _mark_experts(self) -> None:
        """Keeps `DataParallel` from overwriting this rank's experts with the first rank's."""
        for parameter in self.experts.parameters() if self._group else ():
            parameter.no_sync = True

    def _obtain_parameters_buffers(self, *arguments: Any, **options: Any) -> Any:
        """What `DataParallel` copies from the first rank. In Paddle 2.6 a buffer takes no mark."""
        self._mark_experts()  # They may have been replaced.
        own = {id(buffer) for buffer in self.experts.buffers()} if self._group else set()
        tensors = super()._obtain_parameters_buffers(*arguments, **options)
        for name in [name for name, tensor in tensors.items() if id(tensor) in own]:
            del tensors[name]  # In place: the layers above share this dict.
        return tensors

    @tracing.traced_forward
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = _as_rows(x)
        logits = self.gate(tokens)
        choices, weights, load = _choose(
            x, tokens, logits, self._n_expert, self._k, self._score, self._normalize
        )
        if self._group is None:
            if self._share is not None:
                capacity = _capacity(load, self._k, self._share)
                choices = prune_gate_by_capacity(
                    choices, capacity, self._n_expert, 1, validate=False
                )
            y = self._run_experts(tokens, choices, weights)
        else:
            y, load = self._run_on_ranks(tokens, choices, weights, load, self._group)
        return _shaped_like(x, y), _balance_loss(x, logits, load, self._k, self._score), load

    def _run_experts(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        rows, sources, *batches = _sort_by_expert(tokens, choices, weights, len(self.experts))
        outputs = []
        for i, expert in enumerate(self.experts):
            outputs.append(expert(batches[i]))
        return _combine(_join(outputs, batches), weights, rows, sources)

    @tracing.traced_inside
    def _run_on_ranks(
        self, tokens: Tensor, choices: Tensor, weights: Tensor, load: Tensor, group: Group
    ) -> tuple[Tensor, Tensor]:
        """Returns this rank's output, and the load from all ranks."""
        if not modes.in_dynamic_mode():
            raise ValueError(f"{_OP}: a layer with a group runs only in dygraph")
        n_rank, n_local = group.nranks, len(self.experts)
        granted = paddle.to_tensor(parallel.gather(load.numpy(), group))
        load = granted.sum(0)
        if self._share is not None:
            granted = limit_by_capacity(granted, _capacity(load, self._k, self._share), n_rank)
            choices = prune_gate_by_capacity(
                choices, granted[group.rank], n_local, n_rank, validate=False
            )
        counts = granted.numpy().reshape(n_rank, n_rank, n_local)  # From, to, and expert there.
        traffic = counts.sum(2)
        ids = np.repeat(np.tile(np.arange(n_local), n_rank), counts[:, group.rank].ravel())
        ids = paddle.to_tensor(ids if ids.size else [-1]).reshape([-1, 1])

        routing = assign(choices, weights, self._n_expert, validate=False)
        arrived = parallel.exchange(dispatch(tokens, routing), traffic, group, ids.shape[0])
        outputs = self._run_experts(arrived, ids, paddle.ones(ids.shape, weights.dtype))
        outputs = parallel.equalize_depth(outputs, arrived, group)
        returned = parallel.exchange(outputs, traffic.T, group, routing.sources.shape[0])
        return combine(returned, routing), load


def _check_layer(name: str, layer: nn.Layer) -> nn.Layer:
    if not isinstance(layer, nn.Layer):
        raise _checks.wrong_type(_OP, name, "a Layer", layer)
    return layer


def _check_experts(experts: Iterable[nn.Layer], maximum: int) -> nn.LayerList:
    if not isinstance(experts, Iterable):
        raise _checks.wrong_type(_OP, "experts", "a list of Layers", experts)
    layers = []
    for i, expert in enumerate(experts):
        if i == maximum:
            raise ValueError(f"{_OP}: experts must have at most {maximum} Layers, but has more")
        layers.append(_check_layer(f"experts[{i}]", expert))
    if not layers:
        raise ValueError(f"{_OP}: experts must have at least one Layer, but is empty")
    return nn.LayerList(layers)


def _check_group(group: Group | None) -> Group | None:
    if group is None:
        return None
    if not isinstance(group, Group):
        raise _checks.wrong_type(_OP, "group", "a process group", group)
    if group.rank < 0:
        raise ValueError(f"{_OP}: group must include this rank, but has only {group.ranks}")
    return group if group.nranks > 1 else None


def _check_share(factor: float | None, k: int, n_expert: int) -> tuple[int, int, int] | None:
    """`(a, b, c)` that fit int64, such that the capacity for `n` tokens is `(n * a + b) // c`.

    A static program learns `n` only as it runs, and so cannot call `expert_capacity`.
    """
    if factor is None:
        return None
    share = min(_checks.factor(_OP, "capacity_factor", factor) * k / n_expert, Fraction(1))
    # No fraction m / n lies between `share` and `near`, so n times either rounds up to the same
    # integer, unless n * near is an integer itself. `b` handles that case.
    near = share.limit_denominator(_MAX_TOKENS)
    return near.numerator, near.denominator - (near >= share), near.denominator


def _is_empty(x: Tensor) -> bool:
    """Few of Paddle's kernels take an empty tensor, so a zero token with no choices stands in."""
    return modes.in_dynamic_mode() and 0 in x.shape


def _zeros_from(x: Tensor, shape: list[int]) -> Tensor:
    """Zeros of any shape that depend on `x`, so that the backward pass goes on to the exchanges."""
    x_shape, dtype = x.shape, x.dtype
    return autograd.with_gradient(
        x, lambda _: paddle.zeros(shape, dtype), lambda _: paddle.zeros(x_shape, dtype)
    )


def _size(x: Tensor, axis: int) -> Any:
    """An int, or a tensor if a static program has left the size open."""
    return paddle.shape(x)[axis] if x.shape[axis] < 0 else x.shape[axis]


def _reshaped(x: Tensor, shape: list[Any]) -> Tensor:
    """In as many nodes as `_zeros_from` takes, so that a rank without tokens has the same graph."""
    x = x.reshape(shape)
    return autograd.add_node(x) if modes.in_dynamic_mode() else x


@tracing.traced_whole
def _as_rows(x: Tensor) -> Tensor:
    _checks.tensor(_OP, "x", x, dtypes.FLOAT)
    if len(x.shape) == 0 or x.shape[-1] == 0:
        raise ValueError(
            f"{_OP}: x must be [..., hidden] with a positive hidden, but is {list(x.shape)}"
        )
    if _is_empty(x):
        return _zeros_from(x, [1, x.shape[-1]])
    return _reshaped(x, [-1, _size(x, -1)])


@tracing.traced_whole
def _shaped_like(x: Tensor, y: Tensor) -> Tensor:
    if _is_empty(x):
        return _zeros_from(y, [*x.shape[:-1], y.shape[1]])
    return _reshaped(y, [*(_size(x, axis) for axis in range(len(x.shape) - 1)), _size(y, 1)])


@tracing.traced_whole
def _choose(
    x: Tensor, tokens: Tensor, logits: Tensor, n_expert: int, k: int, score: str, normalize: bool
) -> list[Tensor]:
    """Each token's experts and their weights, and each expert's load."""
    _checks.tensor(_OP, "the output of gate", logits, dtypes.FLOAT)
    n_expert = _checks.integer(_OP, "n_expert", n_expert, 1)  # Makes SOT fix it: see `_route`.
    if not _checks.may_equal(logits.shape, [tokens.shape[0], n_expert]):
        raise ValueError(
            f"{_OP}: gate must return [tokens, {n_expert}], but returns {list(logits.shape)}"
        )
    weights, choices, _, load, *_ = _route(logits, [n_expert], k, None, score, normalize, "token")
    if _is_empty(x):
        return [paddle.full_like(choices, -1), weights, paddle.zeros_like(load)]
    return [choices, weights, load]


@tracing.traced_whole
def _capacity(load: Tensor, k: int, share: tuple[int, int, int]) -> Tensor:
    k, *ints = (_checks.integer(_OP, "k", n, 0) for n in (k, *share))  # Makes SOT fix them.
    # As tensors, because Paddle passes a Python int through a float.
    k, a, b, c = (paddle.assign(np.full(load.shape, n, np.int64)) for n in (k, *ints))
    return (load.sum() // k * a + b) // c


@tracing.traced_whole
def _sort_by_expert(
    tokens: Tensor, choices: Tensor, weights: Tensor, n_expert: int
) -> list[Tensor]:
    """The `rows` and `sources` of a `Routing`, and then each expert's batch.

    An idle expert gets one row of zeros, which nothing reads back. So no expert sees an empty
    tensor, and each has a gradient in every step.
    """
    routing = assign(choices, weights.detach(), n_expert, validate=False)
    idle = (routing.counts == 0).astype("int64")
    sizes = routing.counts + idle
    shifts = paddle.gather(idle.cumsum(), choices.flatten().clip(min=0))
    rows = routing.rows + shifts.reshape([-1, choices.shape[1]]) * (choices >= 0).astype("int64")
    spare = paddle.full([n_expert], -1, "int64")
    if modes.in_dynamic_mode():
        sections = sizes.tolist()
        n_row = sum(sections)
    else:
        sections, n_row = [sizes[i] for i in range(n_expert)], sizes.sum()
    sources = assign_pos(paddle.concat([choices.flatten(), spare]), sizes.cumsum())[:n_row]
    batches = _dispatch(tokens, rows, sources).split(sections)
    if not modes.in_dynamic_mode():
        batches = [batch.reshape([-1, _size(tokens, 1)]) for batch in batches]
    return [rows, sources, *batches]


@tracing.traced_whole
def _join(outputs: list[Tensor], batches: list[Tensor]) -> Tensor:
    allowed: tuple[str, ...] = dtypes.FLOAT
    for i, (output, batch) in enumerate(zip(outputs, batches)):
        # The first one's dtype is the only one allowed for the others.
        allowed = (_checks.tensor(_OP, f"the output of experts[{i}]", output, allowed),)
        expected = [batch.shape[0], *outputs[0].shape[-1:]]
        if len(output.shape) != 2 or not _checks.may_equal(output.shape, expected):
            raise ValueError(
                f"{_OP}: experts[{i}] must return [rows, width], here {expected}, "
                f"but returns {list(output.shape)}"
            )
    return paddle.concat(outputs)


@tracing.traced_whole
def _balance_loss(x: Tensor, logits: Tensor, load: Tensor, k: int, score: str) -> Tensor:
    """The part of `n_expert * sum(share of choices * mean probability)` due to these tokens."""
    k = _checks.integer(_OP, "k", k, 1)  # Makes SOT fix it.
    dtype = "float64" if dtypes.name_of(logits.dtype) == "float64" else "float32"
    legacy = isinstance(logits, paddle.static.Variable)  # Such a program refuses auto_cast.
    with contextlib.nullcontext() if legacy else paddle.amp.auto_cast(enable=False):
        logits, load = logits.astype(dtype), load.astype(dtype)
        lowest = paddle.full_like(logits, -_LARGEST_LOGIT)
        logits = paddle.where(logits > lowest, logits.clip(max=_LARGEST_LOGIT), lowest)
        if score == "sigmoid":
            logits = nn.functional.log_sigmoid(logits)
        n_choice = load.sum().clip(min=1)
        probability = nn.functional.softmax(logits).sum(0) / n_choice
        return (load / n_choice * probability).sum() * (0 if _is_empty(x) else k * load.shape[0])

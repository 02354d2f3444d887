"""A mixture-of-experts layer over the routing ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import paddle
from paddle import Tensor, distributed, nn
from paddle.distributed.communication.group import Group

from .. import _checks
from .._paddle import dtypes, marks, modes, tracing
from . import parallel, training
from .balance import gate_loss, step_bias
from .gated import GatedExperts
from .permute import zero_padding
from .routing import (
    GROUP_SCORES,
    MAX_CHOICES,
    MAX_GATE_EXPERTS,
    MAX_GROUPS,
    NO_SHARE,
    SCORES,
    Share,
    _compact,
    _route,
)
from .runner import run_experts
from .tokens import as_rows, choices_like, flat_choices, flat_mask, mask_or_stand_in, shaped_like

_OP = "MoELayer"
_MAX_TOKENS = 2**31


class MoELayer(nn.Layer):
    """Sends each token to its `k` best experts, and sums their outputs, weighted.

    `layer(x, mask=None)` takes `[..., hidden]` and returns three tensors: the output
    `[..., width]`, the gate's loss, and the load, which is each expert's number of choices before
    any was dropped. Where the bool `mask`, of shape `[...]`, is False, a token is padding: it gets
    zeros, and reaches no other result and no gradient.

    With `return_experts=True` a fourth result, `[..., k]`, holds the experts that each token chose.
    Pass it as `experts=` to replay that choice, as in `route`.

    Args:
        gate: Maps `[tokens, hidden]` to the logits of all experts, `[tokens, n_expert]`.
        experts: One `GatedExperts`, or Layers that each map `[rows, hidden]` to `[rows, width]`,
            row by row. With a group, only this rank's: every rank has as many, and they are
            numbered rank by rank.
        k: The experts for each token.
        capacity_factor: Each expert keeps the first `expert_capacity(tokens, n_expert, k, factor)`
            tokens that choose it, where padding does not count. With None it keeps all.
        score: As in `route`.
        normalize: As in `route`. By default True, but with `k=1` you must choose: one normalized
            weight is always 1, so the gate then learns only from its own loss.
        selection_bias: Whether the layer has a float32 buffer of this name, which is the `bias` of
            `route`. It starts as zeros. Load it from a state, or train it with `update_bias`.
        n_group: As in `route`.
        topk_group: As in `route`.
        group_score: As in `route`.
        scale: As in `route`.
        shared_expert: Runs on every token. Its output is added, without a weight.
        balance_weight: As in `gate_loss`.
        z_weight: As in `gate_loss`.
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
        experts: GatedExperts | Iterable[nn.Layer],
        k: int,
        *,
        capacity_factor: float | None = None,
        score: str = "softmax",
        normalize: bool | None = None,
        selection_bias: bool = False,
        n_group: int = 1,
        topk_group: int | None = None,
        group_score: str = "top2",
        scale: float = 1.0,
        shared_expert: nn.Layer | None = None,
        balance_weight: float = 1.0,
        z_weight: float = 0.0,
        group: Group | None = None,
    ) -> None:
        super().__init__()
        self.gate = _check_layer("gate", gate)
        self._group = _check_group(_OP, group)
        n_rank = self._group.nranks if self._group else 1
        self.experts, n_local = _check_experts(experts, MAX_GATE_EXPERTS // n_rank)
        self._n_expert = n_local * n_rank
        self._k = _checks.integer(_OP, "k", k, 1, min(self._n_expert, MAX_CHOICES))
        self._share = _check_share(capacity_factor, self._k, self._n_expert)
        _checks.one_of(_OP, "score", score, SCORES)
        self._score = score
        self._choice_options = (
            _check_normalize(normalize, self._k),
            *_check_groups(self._n_expert, self._k, n_group, topk_group, group_score),
            _checks.float32(_OP, "scale", scale, _checks.FLOAT32_TINY),
        )
        self._loss_weights = (
            _checks.float32(_OP, "balance_weight", balance_weight, 0),
            _checks.float32(_OP, "z_weight", z_weight, 0),
        )
        # Without these options, the two attributes' names are free for a subclass's own use.
        self._has_shared = shared_expert is not None
        self._has_bias = _checks.flag(_OP, "selection_bias", selection_bias)
        if self._has_shared:
            self.shared_expert = _check_layer("shared_expert", shared_expert)
        if self._has_bias and modes.in_dynamic_mode():
            self.register_buffer("selection_bias", paddle.zeros([self._n_expert], "float32"))
        elif self._has_bias:  # A layer that is made in a static program can have no buffer.
            frozen = paddle.ParamAttr(initializer=nn.initializer.Constant(0), trainable=False)
            self.selection_bias = self.create_parameter([self._n_expert], frozen, "float32")
        if self._group:
            marks.add(self, f"rank_{self._group.rank}_of_{n_rank}")
        self._mark_experts()

    @tracing.traced_forward
    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        experts: Tensor | None = None,
        return_experts: bool = False,
    ) -> tuple[Tensor, ...]:
        on_ranks = self._group is not None
        tokens = as_rows(x, on_ranks)
        if not tracing.is_none(mask):
            mask = flat_mask(x, mask)
            # A weight's gradient sums over all rows, so NaN in padding would reach it even times 0.
            tokens = zero_padding(tokens, mask)
        logits = self._logits(tokens)
        options = (self._n_expert, self._k, self._score, *self._choice_options)
        bias = self.selection_bias if self._has_bias else None
        routing = _choose(x, tokens, logits, bias, mask, experts, return_experts, *options)
        chosen = routing[0]
        if on_ranks:
            y, load = self._run_on_ranks(tokens, routing)
        else:
            if self._share[2] != 0:
                routing = _compact(routing, self._share, None, False)
            y, load = self._run_experts(tokens, routing), routing[4]
        if self._has_shared:
            y = _add_shared(y, self.shared_expert(tokens), mask)
        loss = _loss(x, logits, load, mask, self._k, self._score, *self._loss_weights)
        if return_experts:
            return shaped_like(x, y, on_ranks), loss, load, choices_like(x, chosen)
        return shaped_like(x, y, on_ranks), loss, load

    def update_bias(self, load: Tensor, rate: float = 0.001, *, group: Group | None = None) -> None:
        """Move each expert's `selection_bias` by `rate`: down if its load is above the mean, and up
        if it is below. Call it in dygraph, after the step's last backward pass.

        Args:
            load: The layer's third result, or the sum of those of a step's batches.
            rate: Not negative. DeepSeek-V3 trains with the default.
            group: Ranks with other tokens and a copy of the layer, over which the load is summed
                first. The load already includes the ranks that share the experts.
        """
        op = "update_bias"
        _checks.tensor(op, "load", load, dtypes.INT64)
        rate, group = _checks.float32(op, "rate", rate, 0), _check_group(op, group)
        if not self._has_bias:
            raise ValueError(f"{op}: the layer has no bias. Make it with selection_bias=True.")
        if not modes.in_dynamic_mode():
            raise ValueError(f"{op}: it runs only in dygraph. Call it outside the static program.")
        if group is not None:
            load = load.clone()
            distributed.all_reduce(load, group=group)
        # Into the same memory, which CUDA graphs and static programs may hold.
        self.selection_bias.copy_(step_bias(self.selection_bias, load, rate), False)

    def _logits(self, tokens: Tensor) -> Tensor:
        gate = self.gate
        if tokens.dtype in (paddle.float16, paddle.bfloat16) and _is_plain_linear(gate):
            return _linear(tokens, gate.weight, gate.bias)
        return gate(tokens)

    def _run_experts(self, tokens: Tensor, routing: Sequence[Tensor]) -> Tensor:
        if isinstance(self.experts, GatedExperts):
            return self.experts(tokens, routing)
        # In training, `recompute` runs a pass with and without gradients, and both must draw the
        # same random numbers.
        run_idle = self.training or paddle.is_grad_enabled()
        return run_experts(_OP, self.experts, tokens, routing, run_idle)

    @tracing.traced_inside
    def _run_on_ranks(self, tokens: Tensor, routing: list[Tensor]) -> tuple[Tensor, Tensor]:
        if not modes.in_dynamic_mode():
            raise ValueError(f"{_OP}: a layer with a group runs only in dygraph")
        depths_differ = not isinstance(self.experts, GatedExperts)
        return parallel.run_on_ranks(
            self._run_experts, tokens, routing, self._share, self._group, depths_differ
        )

    def _mark_experts(self) -> None:
        if self._group:
            training.mark(self.experts, self._group)

    def _obtain_parameters_buffers(self, *arguments: Any, **options: Any) -> Any:
        """What `DataParallel` copies from the first rank. In Paddle 2.6 a buffer takes no mark."""
        self._mark_experts()  # They may have been replaced.
        own = {id(buffer) for buffer in self.experts.buffers()} if self._group else set()
        tensors = super()._obtain_parameters_buffers(*arguments, **options)
        for name in [name for name, tensor in tensors.items() if id(tensor) in own]:
            del tensors[name]  # In place: the layers above share this dict.
        return tensors

    def _apply(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        """`Layer.to` and `amp.decorate` come through here: move the bias, but do not cast it."""
        bias = self.selection_bias if self._has_bias else None

        def keep_bias_dtype(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            return func(tensor, device, None if tensor is bias else dtype, blocking)

        super()._apply(keep_bias_dtype, *args, **kwargs)


def _check_layer(name: str, layer: nn.Layer) -> nn.Layer:
    if not isinstance(layer, nn.Layer):
        raise _checks.wrong_type(_OP, name, "a Layer", layer)
    return layer


def _check_experts(experts: Any, maximum: int) -> tuple[nn.Layer, int]:
    """The experts as one Layer, and their number."""
    if isinstance(experts, GatedExperts):
        return experts, _checks.integer(_OP, "experts.n_expert", experts.n_expert, 1, maximum)
    if not isinstance(experts, Iterable):
        raise _checks.wrong_type(_OP, "experts", "a list of Layers or a GatedExperts", experts)
    layers = []
    for i, expert in enumerate(experts):
        if i == maximum:
            raise ValueError(f"{_OP}: experts must have at most {maximum} Layers, but has more")
        layers.append(_check_layer(f"experts[{i}]", expert))
    if not layers:
        raise ValueError(f"{_OP}: experts must have at least one Layer, but is empty")
    return nn.LayerList(layers), len(layers)


def _check_normalize(normalize: bool | None, k: int) -> bool:
    if normalize is None and k == 1:
        raise ValueError(
            f"{_OP}: with k=1, normalize must be given. Pass False to train the gate on the task, "
            "as Switch Transformers do. With True, every weight is 1 and gives it no gradient."
        )
    return normalize is None or _checks.flag(_OP, "normalize", normalize)


def _check_group(op: str, group: Group | None) -> Group | None:
    if group is None:
        return None
    if not isinstance(group, Group):
        raise _checks.wrong_type(op, "group", "a process group", group)
    if group.rank < 0:
        raise ValueError(f"{op}: group must include this rank, but has only {group.ranks}")
    return group if group.nranks > 1 else None


def _check_groups(
    n_expert: int, k: int, n_group: int, topk_group: int | None, group_score: str
) -> tuple[int, int, str]:
    """For groups of experts. `route` checks the same, but only once the layer runs."""
    n_group = _checks.integer(_OP, "n_group", n_group, 1, MAX_GROUPS)
    size, rest = divmod(n_expert, n_group)
    if rest:
        raise ValueError(f"{_OP}: n_group must divide the {n_expert} experts, but is {n_group}")
    kept = n_group if topk_group is None else topk_group
    kept = _checks.integer(_OP, "topk_group", kept, -(-k // size), n_group)
    is_single = size == 1 and kept < n_group
    _checks.one_of(_OP, "group_score", group_score, ("max",) if is_single else GROUP_SCORES)
    return n_group, kept, group_score


def _check_share(factor: float | None, k: int, n_expert: int) -> Share:
    """Integers from which the device gets `expert_capacity` for any number of tokens, in int64."""
    if factor is None:
        return NO_SHARE
    share = min(_checks.factor(_OP, "capacity_factor", factor) * k / n_expert, Fraction(1))
    # No fraction m / n lies between `share` and `near`, so n times either rounds up to the same
    # integer, unless n * near is an integer itself. The second number handles that case.
    near = share.limit_denominator(_MAX_TOKENS)
    return near.numerator, near.denominator - (near >= share), near.denominator


def _check_logits(logits: Tensor, tokens: Tensor, n_expert: int) -> None:
    _checks.tensor(_OP, "the output of gate", logits, dtypes.FLOAT)
    n_expert = _checks.integer(_OP, "n_expert", n_expert, 1)  # Makes SOT fix it: see `_compact`.
    if not modes.may_equal(logits.shape, [tokens.shape[0], n_expert]):
        raise ValueError(
            f"{_OP}: gate must return [tokens, {n_expert}], but returns {list(logits.shape)}"
        )


def _is_plain_linear(layer: nn.Layer) -> bool:
    has_hooks = len(layer._forward_pre_hooks) + len(layer._forward_post_hooks) > 0
    return type(layer) is nn.Linear and not has_hooks and "forward" not in layer.__dict__


@tracing.traced_whole
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`quantize_model` leaves a router in floats, and a 16-bit one must run on a CPU too."""
    if dtypes.lacks_arithmetic(x):
        x, weight, bias = (t if t is None else t.astype("float32") for t in (x, weight, bias))
    return nn.functional.linear(x, weight, bias)


@tracing.traced_whole
def _choose(
    x: Tensor,
    tokens: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    experts: Tensor | None,
    return_experts: bool,
    n_expert: int,
    k: int,
    score: str,
    normalize: bool,
    n_group: int,
    topk_group: int,
    group_score: str,
    scale: float,
) -> list[Tensor]:
    """The fields of a `Routing` without a capacity."""
    _checks.flag(_OP, "return_experts", return_experts)
    _check_logits(logits, tokens, n_expert)
    selection = (bias, n_group, topk_group, group_score, scale, mask_or_stand_in(x, mask))
    replayed = None if experts is None else flat_choices(x, experts, k)
    return _route(logits, k, None, score, normalize, "token", *selection, replayed, True)


@tracing.traced_whole
def _add_shared(y: Tensor, shared: Tensor, mask: Tensor | None) -> Tensor:
    _checks.tensor(_OP, "the output of shared_expert", shared, dtypes.FLOAT)
    if not modes.may_equal(shared.shape, y.shape):
        raise ValueError(
            f"{_OP}: shared_expert must return [tokens, width], here {list(y.shape)}, "
            f"but returns {list(shared.shape)}"
        )
    return dtypes.add(y, shared if mask is None else zero_padding(shared, mask))


@tracing.traced_whole
def _loss(
    x: Tensor,
    logits: Tensor,
    load: Tensor,
    mask: Tensor | None,
    k: int,
    score: str,
    balance_weight: float,
    z_weight: float,
) -> Tensor:
    weights = {"balance_weight": balance_weight, "z_weight": z_weight}
    return gate_loss(logits, load, k, score=score, mask=mask_or_stand_in(x, mask), **weights)

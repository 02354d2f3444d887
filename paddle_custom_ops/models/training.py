"""The decoder's loss, and a pass that keeps little for its gradients."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from .. import _checks
from .._paddle import dtypes, modes, tracing
from ..transformer.loss import linear_cross_entropy
from . import ops
from .context import WholeSequences
from .layers import Linear, is_plain_linear

_IGNORED = -100


@tracing.traced_whole
def next_labels(ids: Tensor, labels: Tensor, reduction: str, training: bool) -> Tensor:
    if not (training or modes.in_dynamic_mode()) and modes.is_grad_enabled():
        raise ValueError(
            "model: to_static gives no gradients in evaluation mode. Call model.train(), or "
            "evaluate under paddle.no_grad()."
        )
    _checks.tensor("model", "labels", labels, dtypes.INDEX)
    _checks.one_of("model", "reduction", reduction, ("mean", "sum", "none"))
    if not modes.may_equal(labels.shape, ids.shape):
        raise ValueError(
            f"model: labels must have the shape of ids, {list(ids.shape)}, "
            f"but has {list(labels.shape)}"
        )
    return paddle.concat([labels, paddle.full_like(labels[:, :1], _IGNORED)], 1)[:, 1:]


@tracing.traced_whole
def loss(head: nn.Layer, hidden: Tensor, scale: float, labels: Tensor, reduction: str) -> Tensor:
    if is_plain_linear(head) and head.bias is None and not getattr(head, "activations", None):
        weight = head.weight if isinstance(head, Linear) else head.quantized_weight()
        if isinstance(head, Linear) and not dtypes.is_on_cpu(hidden):
            weight = ops.cast(weight, dtypes.of(hidden))
        return linear_cross_entropy(ops.scale(hidden, scale), weight, labels, reduction=reduction)

    # A head with a bias, an adapter, a hook or FP8 activations gives all its logits.
    logits = ops.scale(head(hidden), scale).astype("float32")
    counts = labels != _IGNORED
    is_wrong = counts & ((labels < 0) | (labels >= logits.shape[-1]))
    if modes.in_dynamic_mode() and is_wrong.any():
        raise ValueError(
            f"model: labels must be from 0 to {logits.shape[-1] - 1} or {_IGNORED}, "
            f"but one is {int(labels[is_wrong][0])}"
        )
    picked = logits.take_along_axis(
        labels.clip(0, logits.shape[-1] - 1)[..., None], -1, broadcast=False
    )[..., 0]
    losses = (logits.logsumexp(-1) - picked) * counts.astype("float32")
    if reduction == "none":
        return losses
    return losses.sum() / (counts.astype("float32").sum().clip(1) if reduction == "mean" else 1)


class Recomputed(WholeSequences):
    """Each block runs twice, with the same kernels and random numbers, so to the same bits."""

    def run(self, block: Any, x: Tensor, residual: Tensor | None) -> Any:
        from paddle.distributed.fleet.utils import recompute

        if not modes.is_grad_enabled():
            return block(x, residual, self)
        if not modes.in_dynamic_mode():
            raise ValueError("model: recompute needs dygraph, so leave it out under to_static")
        # `recompute` itself keeps no modes, and the generator's state only on a GPU.
        layers, is_first = block.sublayers(include_self=True), True

        def state() -> tuple[Any, list[bool]]:
            return paddle.get_rng_state(), [layer.training for layer in layers]

        def restore(generator: Any, training: list[bool]) -> None:
            paddle.set_rng_state(generator)
            for layer, flag in zip(layers, training):
                layer.training = flag

        def run_block(x: Tensor, residual: Tensor | None = None) -> Any:
            nonlocal is_first
            if is_first:
                is_first = False
                with paddle.enable_grad():  # Without gradients, other kernels would run.
                    return tuple(own.detach() for own in block(x, residual, self))
            now = state()
            restore(*first)
            try:
                return block(x, residual, self)
            finally:
                restore(*now)

        first = state()
        if x.stop_gradient:  # Or `recompute` would record nothing.
            x = x.detach()
            x.stop_gradient = False
        inputs = [x] if residual is None else [x, residual]
        return recompute(run_block, *inputs, preserve_rng_state=False)

"""PaddleNLP's gate, without its `[tokens, experts, capacity]` tensors."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from ... import moe


def policy_obstacle(gate: nn.Layer) -> str | None:
    if gate.drop_tokens and gate.drop_policy != "position":
        return f"its gate has drop_policy={gate.drop_policy!r}, and only 'position' is supported"
    return None


class SparseGate(nn.Layer):
    """Stands in for `PretrainedMoEGate`. Scores, top-k, capacity and losses stay the gate's own."""

    @paddle.jit.not_to_static  # type: ignore[untyped-decorator]
    def gate_score_func(self, logits: Tensor) -> Tensor:
        """The stock method, kept from `to_static`, which fails on the logger that it calls."""
        return super().gate_score_func(logits)

    def topkgating(
        self, gates: Tensor
    ) -> tuple[int | None, moe.Routing, None, Tensor, Tensor, Tensor]:
        """The stock result, with a `Routing` for the dense weights and None for the dense mask."""
        if obstacle := policy_obstacle(self):
            raise ValueError(f"accelerate: this block cannot run, because {obstacle}")
        scores = gates.reshape([-1, gates.shape[-1]])
        n_token, n_expert = scores.shape
        capacity = None
        if self.drop_tokens:
            factor = self.capacity_factor * self.top_k
            wanted = self._capacity(scores, factor, self.max_capacity, self.min_capacity)
            capacity = min(int(wanted), n_token)

        chosen, weights = _choose(self, scores)
        routing = moe.assign(chosen, weights, n_expert, capacity, priority="choice", validate=False)

        if getattr(self.config, "seq_aux", False):
            aux_loss = self._cal_seq_aux_loss(gates, self.top_k, chosen)
        else:
            # It needs only the mean of the tokens' one-hot rows.
            load = routing.requested.astype("float32").unsqueeze(0)
            load = load / (load.sum() / self.top_k)
            aux_loss = self._cal_aux_loss(scores, load)
        return capacity, routing, None, routing.requested, aux_loss, self._cal_z_loss(scores)


def _choose(gate: nn.Layer, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights.

    The stock gate weighs differently in its two modes: training leaves out `routed_scaling_factor`,
    and inference does not normalize a single choice.
    """
    top_k = getattr(gate, f"_topk_{gate.topk_method}")
    groups = () if gate.topk_method == "greedy" else (gate.n_group, gate.topk_group)
    weights, chosen = top_k(scores, gate.top_k, *groups)
    if gate.training:
        weights = scores.take_along_axis(chosen, axis=1, broadcast=False)
        if gate.norm_topk_prob:
            floor = paddle.finfo(weights.dtype).eps
            weights = weights / weights.sum(axis=1, keepdim=True).clip(min=floor)
        return chosen, weights
    if gate.norm_topk_prob and gate.top_k > 1:
        weights = weights / (weights.sum(axis=1, keepdim=True) + 1e-20)
    return chosen, weights * gate.routed_scaling_factor

"""Stand-ins for ERNIE 4.5's block on one process. Unlike the stock one, it also runs on a CPU."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from ... import moe
from ...moe.indices import number_count
from ...moe.tokens import as_rows, shaped_like
from . import _experts

BYPASSED = (
    "forward",
    "fused_gate_and_dispatch",
    "fused_gate_logits_process_fused",
    "forward_experts",
    "combine_expert_output",
    "calc_router_loss_and_logging",
)


def obstacle(block: nn.Layer) -> str | None:
    reasons = {
        "its experts are spread over several processes": block.world_size > 1,
        "it has experts for several modalities": block.multimodal_experts,
        "it has moe_group_experts": block.group_experts,
        "it has moe_all_to_all_dropout": block.all_to_all_dropout,
        "it has global_aux_loss": block.gate.global_aux_loss,
        "it has an output_postprocess": block.output_postprocess,
        "its moe_capacity may drop tokens": min(block.gate.cap) < len(block.experts),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


class ErnieBlock(nn.Layer):
    """paddleformers' `MOEAllGatherLayerV2`."""

    def forward(
        self, input: Tensor, token_type_ids: Tensor | None = None, use_dense_expert: bool = False
    ) -> Any:
        if token_type_ids is not None:
            return super().forward(input, token_type_ids, use_dense_expert)
        tokens = as_rows(input, False)
        logits, _, loss = self.gate(tokens, transform_weight=False)
        scores = ranked = self.gate.act(logits)
        if self.use_correction_bias:
            ranked = scores + self.moe_statics.e_score_correction_bias[0].detach()
        chosen = ranked.topk(self.k)[1]
        weights = scores.take_along_axis(chosen, axis=1, broadcast=False)
        if self.gate.norm_gate_logits:
            weights = weights / weights.sum(axis=1, keepdim=True).clip(min=1e-12)
        routing = moe.assign(chosen, weights, len(self.experts), validate=False)
        if self.use_correction_bias and paddle.in_dynamic_mode():
            self.moe_statics.expert_usage[0] += routing.counts
        result = _experts.run(self.experts, tokens, routing, paddle.is_grad_enabled())
        if self.shared_experts is not None:
            result = result + self.shared_experts(tokens)
        n_expert = len(self.experts)
        loss = loss + self._calc_router_loss(routing.counts, logits, scores, n_expert, False, 0, 0)
        return shaped_like(input, result, False), weights.astype(tokens.dtype), loss, logits


class ErnieGate(nn.Layer):
    """Its `TopKGate`, without the ops that Paddle has only for GPUs."""

    def get_capacity(self, num_tokens: int, cap_factor: float | None = None) -> int:
        """The stock method fails on a number of tokens that a static program has left open."""
        if not paddle.in_dynamic_mode():
            return num_tokens
        return super().get_capacity(num_tokens, cap_factor)

    def _cal_aux_loss(self, scores: Tensor, counts: Tensor, *options: Any) -> Tensor:
        """With a correction bias, it counts the choices that the gate would make without it."""
        if options[2] is not None:  # A mask of tokens, from the stock `forward`.
            return super()._cal_aux_loss(scores, counts, *options)
        n_expert, k = scores.shape[1], self.config.moe_k
        if self.act is functional.sigmoid:
            scores = scores / scores.sum(axis=1, keepdim=True)
        if self.use_correction_bias:
            counts = number_count(scores.topk(k)[1], n_expert, validate=False)
        load = counts.astype("float32")
        return (scores.mean(axis=0) * load).sum() * (n_expert * k) / load.sum()

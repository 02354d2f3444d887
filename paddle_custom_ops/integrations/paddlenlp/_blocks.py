"""The methods that stand in for the stock blocks' own, one class for each design of block.

Experts are chosen by Paddle's top-k and not by `moe.route`, because the two break ties differently.
A new model's scores all tie, and in 16 bits so do some of a trained model's.
"""

from __future__ import annotations

import contextlib

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from ..._paddle import amp, modes
from ...moe.routing import assign
from ...moe.tokens import as_rows, shaped_like
from . import _experts
from ._export import Exportable


class DenseMaskLayer(nn.Layer):
    """PaddleNLP's `MoELayer`, whose gate has become a `SparseGate`."""

    def forward(
        self, hidden_state: Tensor, used_token: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        _, routing, _, _, aux_loss, z_loss = self.gate(hidden_state)
        tokens = as_rows(hidden_state, False)
        result = _experts.run(self.experts, tokens, routing, paddle.is_grad_enabled())
        return shaped_like(hidden_state, result, False), aux_loss, z_loss


class SortingLayer(nn.Layer):
    """paddleformers' `MoELayer`, whose gate says which choices fit."""

    def forward(self, hidden_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, weights, chosen, fits, aux_loss, z_loss = self.gate(hidden_state)
        kept = paddle.where(fits.astype("bool"), chosen, paddle.full_like(chosen, -1))
        routing = assign(kept, weights, len(self.experts), validate=False)
        result = _experts.run(self.experts, as_rows(hidden_state, False), routing, _learning(self))
        return shaped_like(hidden_state, result, False), aux_loss, z_loss


class MixtralBlock(nn.Layer):
    """PaddleNLP's Mixtral block."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        return _softmax_block(self, hidden_states, normalize=True, run_idle=False)


class Qwen3Block(nn.Layer):
    """paddleformers' Qwen3-MoE block."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        return _softmax_block(self, hidden_states, self.norm_topk_prob, _learning(self))


class Qwen2Block(nn.Layer):
    """paddleformers' Qwen2-MoE block, which adds a shared expert."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        routed, logits = _softmax_block(self, hidden_states, self.norm_topk_prob, _learning(self))
        share = functional.sigmoid(self.shared_expert_gate(hidden_states))
        return routed + share * self.shared_expert(hidden_states), logits


class RouterBlock(Exportable):
    """paddleformers' DeepSeek and GLM blocks, which pass their router's choices to `moe`."""

    _runs_idle_experts = False

    def moe(self, hidden_states: Tensor, topk_indices: Tensor, topk_weights: Tensor) -> Tensor:
        routing = assign(topk_indices, topk_weights, len(self.experts), validate=False)
        run_idle = self._runs_idle_experts and paddle.is_grad_enabled()
        result = _experts.run(self.experts, hidden_states, routing, run_idle)
        return result.astype(hidden_states.dtype)


class RouterBlockWithIdleExperts(RouterBlock):
    """DeepSeek's block in paddleformers 1, whose idle experts get gradients of zeros."""

    _runs_idle_experts = True


def _learning(block: nn.Layer) -> bool:
    return block.training and paddle.is_grad_enabled()


def _softmax_block(
    block: nn.Layer, hidden: Tensor, normalize: bool, run_idle: bool
) -> tuple[Tensor, Tensor]:
    tokens = as_rows(hidden, False)
    logits = block.gate(tokens)
    may_cast = not modes.in_dynamic_mode() or amp.is_on()  # `auto_cast` takes longer than the ops.
    with paddle.amp.auto_cast(False) if may_cast else contextlib.nullcontext():
        weights, chosen = functional.softmax(logits.astype("float32")).topk(block.top_k)
        if normalize:
            weights = weights / weights.sum(axis=1, keepdim=True)
    routing = assign(chosen, weights, len(block.experts), validate=False)
    result = _experts.run(block.experts, tokens, routing, run_idle)
    return shaped_like(hidden, result.astype(hidden.dtype), False), logits

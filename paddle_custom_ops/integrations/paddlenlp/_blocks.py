"""The methods that stand in for the stock blocks' own, one class for each design of block.

Experts are chosen by Paddle's top-k and not by `moe.route`, because the two break ties differently.
A new model's scores all tie, and in 16 bits so do some of a trained model's.
"""

from __future__ import annotations

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from ... import moe
from ...moe.runner import run_experts


class DenseMaskLayer(nn.Layer):
    """PaddleNLP's `MoELayer`, whose gate has become a `SparseGate`."""

    def forward(
        self, hidden_state: Tensor, used_token: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        _, routing, _, _, aux_loss, z_loss = self.gate(hidden_state)
        tokens = _flat(hidden_state)
        result = _run(self, tokens, routing, run_idle=paddle.is_grad_enabled())
        return result.reshape(hidden_state.shape), aux_loss, z_loss


class SortingLayer(nn.Layer):
    """paddleformers' `MoELayer`, whose gate says which choices fit."""

    def forward(self, hidden_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, weights, chosen, fits, aux_loss, z_loss = self.gate(hidden_state)
        kept = paddle.where(fits.astype("bool"), chosen, paddle.full_like(chosen, -1))
        routing = moe.assign(kept, weights, len(self.experts), validate=False)
        result = _run(self, _flat(hidden_state), routing, run_idle=_learning(self))
        return result.reshape(hidden_state.shape), aux_loss, z_loss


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


class RouterBlock(nn.Layer):
    """paddleformers' DeepSeek and GLM blocks, which pass their router's choices to `moe`."""

    def moe(self, hidden_states: Tensor, topk_indices: Tensor, topk_weights: Tensor) -> Tensor:
        routing = moe.assign(topk_indices, topk_weights, len(self.experts), validate=False)
        return _run(self, hidden_states, routing).astype(hidden_states.dtype)


def _run(block: nn.Layer, tokens: Tensor, routing: moe.Routing, run_idle: bool = False) -> Tensor:
    return run_experts("accelerate", block.experts, tokens, routing, run_idle)


def _flat(hidden: Tensor) -> Tensor:
    return hidden.reshape([-1, hidden.shape[-1]])


def _learning(block: nn.Layer) -> bool:
    return block.training and paddle.is_grad_enabled()


def _softmax_block(
    block: nn.Layer, hidden: Tensor, normalize: bool, run_idle: bool
) -> tuple[Tensor, Tensor]:
    tokens = _flat(hidden)
    logits = block.gate(tokens)
    with paddle.amp.auto_cast(False):
        weights, chosen = functional.softmax(logits.astype("float32")).topk(block.top_k)
        if normalize:
            weights = weights / weights.sum(axis=1, keepdim=True)
    routing = moe.assign(chosen, weights, len(block.experts), validate=False)
    result = _run(block, tokens, routing, run_idle=run_idle)
    return result.astype(hidden.dtype).reshape(hidden.shape), logits

"""One decoder for all architectures. Its layers have the names that transformers gives them.

A new model has no values: loading.py fills it. Each block adds the previous one's output to the
residual stream within its first norm, which saves a pass over memory.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor, nn

from .. import _checks
from .._paddle import dtypes, tracing
from ..moe.gated import GatedExperts
from ..moe.routing import route
from . import ops, training
from .context import Context, WholeSequences
from .layers import Embedding, Linear, Precision, RMSNorm, blank, replayable, together
from .settings import Mixture, Settings


def _linear(name: str, n_in: int, n_out: int, s: Settings, precision: Precision) -> Linear:
    return Linear(n_in, n_out, name in s.biased, precision)


@replayable
class Attention(nn.Layer):
    def __init__(self, s: Settings, precision: Precision, index: int) -> None:
        super().__init__()
        self.index, self.window, self.scale = index, s.windows[index], s.attention_scale
        self.q_proj = _linear("q_proj", s.hidden, s.n_head * s.head_size, s, precision)
        self.k_proj = _linear("k_proj", s.hidden, s.n_kv_head * s.head_size, s, precision)
        self.v_proj = _linear("v_proj", s.hidden, s.n_kv_head * s.head_size, s, precision)
        self.o_proj = _linear("o_proj", s.n_head * s.head_size, s.hidden, s, precision)
        has_norms = s.architecture.has_head_norms
        self.q_norm = RMSNorm(s.head_size, s.epsilon) if has_norms else None
        self.k_norm = RMSNorm(s.head_size, s.epsilon) if has_norms else None
        self.sinks = blank([s.n_head], "float32") if s.architecture.has_sinks else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        y = context.attend(self, x)
        return together(y.reshape([0, 0, y.shape[2] * y.shape[3]]), self.o_proj)


@replayable
class MLP(nn.Layer):
    def __init__(self, s: Settings, precision: Precision, width: int) -> None:
        super().__init__()
        self._scale = s.residual_scale
        self.gate_proj = _linear("gate_proj", s.hidden, width, s, precision)
        self.up_proj = _linear("up_proj", s.hidden, width, s, precision)
        self.down_proj = _linear("down_proj", width, s.hidden, s, precision)

    def forward(self, x: Tensor) -> Tensor:
        y = together(together(x, self.gate_proj, self.up_proj), self.down_proj)
        return ops.scale(y, self._scale)


@replayable
class MoE(nn.Layer):
    def __init__(self, s: Settings, precision: Precision, mixture: Mixture) -> None:
        super().__init__()
        architecture, n_expert = s.architecture, mixture.n_expert
        self._router_name = architecture.router
        self._k, self._normalizes, self._scale = mixture.k, mixture.normalizes, s.residual_scale
        wide = Precision("float32", "float32") if architecture.corrects_scores else precision
        self.add_sublayer(architecture.router, _linear("router", s.hidden, n_expert, s, wide))
        self.e_score_correction_bias = None
        if architecture.corrects_scores:
            self.e_score_correction_bias = blank([n_expert], "float32")
            self.e_score_correction_bias.stop_gradient = True

        sizes, bias = (n_expert, s.hidden, mixture.width), "experts" in s.biased
        with paddle.LazyGuard():
            self.experts = GatedExperts(*sizes, activation=architecture.activation, bias=bias)
        for name, lazy in self.experts.named_parameters():
            dtype = precision.activations if name.endswith("bias") else precision.weights
            setattr(self.experts, name, blank(lazy.shape, dtype))
        shared_width = mixture.shared_width
        self.shared_experts = MLP(s, precision, shared_width) if shared_width else None

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.reshape([-1, x.shape[-1]])
        router, bias = getattr(self, self._router_name), self.e_score_correction_bias
        if bias is None:
            logits = router(tokens)
        else:
            logits, bias = router(ops.cast(tokens, "float32")), ops.cast(bias, "float32")
        routing = route(logits, self._k, normalize=self._normalizes, bias=bias, scale=self._scale)
        y = ops.shaped_like(self.experts(tokens, routing), x)
        return y if self.shared_experts is None else ops.add(y, self.shared_experts(x))


@replayable
class Block(nn.Layer):
    def __init__(self, s: Settings, precision: Precision, index: int) -> None:
        super().__init__()
        self._mlp_name, self._scale = s.architecture.mlp, s.residual_scale
        self.input_layernorm = RMSNorm(s.hidden, s.epsilon)
        self.self_attn = Attention(s, precision, index)
        self.post_attention_layernorm = RMSNorm(s.hidden, s.epsilon)
        mixture = s.mixtures[index]
        mlp = MoE(s, precision, mixture) if mixture else MLP(s, precision, s.mlp_width)
        self.add_sublayer(self._mlp_name, mlp)

    def forward(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, ...]:
        """The hidden state is `x + residual`, both here and in the result."""
        x, residual = self.input_layernorm(x, residual)
        x = ops.scale(self.self_attn(x, context), self._scale)
        x, residual = context.needed(self.self_attn, x, residual)
        x, residual = self.post_attention_layernorm(x, residual)
        return getattr(self, self._mlp_name)(x), residual


@replayable
class Body(nn.Layer):
    """From ids to the last hidden state, after its norm."""

    def __init__(self, s: Settings, precision: Precision) -> None:
        super().__init__()
        self._scale = s.embedding_scale
        self.embed_tokens = Embedding(s.n_word, s.hidden, precision)
        self.layers = nn.LayerList([Block(s, precision, i) for i in range(len(s.windows))])
        self.norm = RMSNorm(s.hidden, s.epsilon)

    def forward(self, ids: Tensor, context: Context) -> Tensor:
        x = ops.scale(self.embed_tokens(ids, context.dtype, context.validates), self._scale)
        residual = None
        for block in self.layers:
            x, residual = context.run(block, x, residual)
        return self.norm(x, residual)[0]


class Decoder(nn.Layer):
    """What `load` returns. `model(ids)` gives the logits, and with `labels` the loss.

    Attributes:
        config: The contents of config.json. Changing it does not change the model.
        generation_config: The contents of generation_config.json, which `generate` reads anew in
            each call.
        folder: The folder that the model came from.
        tokenizer: That of its tokenizer.json, from the `tokenizers` library.
    """

    config: dict[str, Any]
    generation_config: dict[str, Any]
    folder: Path
    _tokenizer_files: dict[str, bytes]
    _peft_settings: dict[str, str]  # For `save_adapter`.

    def __init__(self, s: Settings, precision: Precision) -> None:
        super().__init__()
        self._settings = s
        self._renamed_parts = dict(s.architecture.renamed)  # For `load_adapter`.
        self.model = Body(s, precision)
        self.lm_head = _linear("lm_head", s.hidden, s.n_word, s, precision)
        if s.is_tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def __getattr__(self, name: str) -> Any:
        """`jit.save` would read a property, and a model need not have a tokenizer."""
        if name != "tokenizer":
            return super().__getattr__(name)
        self.tokenizer = self._read_tokenizer()
        return self.tokenizer

    def _read_tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        try:
            # A file that was saved after training keeps these, and would cut prompts short.
            plain = {"truncation": None, "padding": None}
            described = json.loads(self._tokenizer_files["tokenizer.json"]) | plain
            tokenizer = Tokenizer.from_str(json.dumps(described))
        except Exception as error:  # The library raises no narrower class.
            raise ValueError(
                f"tokenizer: {self.folder} has no valid tokenizer.json ({error!r})"
            ) from None
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # New in 1.0.

    def _place(self) -> Any:
        return self.model.norm.weight.place

    def _precision(self) -> Precision:
        return self.model.embed_tokens.precision()

    def _logits(self, hidden: Tensor) -> Tensor:
        return ops.scale(self.lm_head(hidden), self._settings.logit_scale)

    def forward(
        self,
        ids: Tensor,
        labels: Tensor | None = None,
        reduction: str = "mean",
        recompute: bool = False,
    ) -> Tensor:
        """The logits, `[batch, tokens, vocabulary]`, or the loss. Both are differentiable.

        Args:
            ids: `[batch, tokens]`. Pad sequences on the right.
            labels: `[batch, tokens]`, often the ids themselves. As in transformers, each position
                is scored on the next one's label, and -100 does not count.
            reduction: As in `linear_cross_entropy`. With "none", a position's loss is that of the
                next one's label, and the last is 0.
            recompute: Whether to keep only each block's input, and run the block again in the
                backward pass. That needs dygraph.
        """
        return _pass(self, ids, labels, reduction, recompute)


@tracing.untraced  # SOT fails on the context, so under it the model runs in dygraph.
def _pass(
    model: Decoder, ids: Tensor, labels: Tensor | None, reduction: str, recompute: bool
) -> Tensor:
    _check_ids(ids, model._settings.rope.max_tokens)
    targets = (
        None if labels is None else training.next_labels(ids, labels, reduction, model.training)
    )
    kind = training.Recomputed if _checks.flag("model", "recompute", recompute) else WholeSequences
    hidden = model.model(ids, kind(model._settings, model._precision().activations, ids))
    if targets is None:
        return model._logits(hidden)
    return training.loss(model.lm_head, hidden, model._settings.logit_scale, targets, reduction)


@tracing.traced_whole
def _check_ids(ids: Tensor, limit: int) -> None:
    _checks.tensor("model", "ids", ids, dtypes.INDEX)
    if len(ids.shape) != 2 or 0 in ids.shape or ids.shape[1] > limit:
        raise ValueError(
            f"model: ids must have shape [batch, tokens], with 1 to {limit} tokens, "
            f"but has {list(ids.shape)}"
        )

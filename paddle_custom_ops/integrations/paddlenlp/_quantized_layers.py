"""What `quantize_model` and `load` must know about the two packages' layers."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from paddle import Tensor, nn

from ..._paddle import tracing
from ...formats.layers import QuantizedEmbedding, QuantizedLinear
from ...formats.quantized_layer import ByRole
from ...formats.tensor import DTYPES, dtype_name
from ...moe.gated import QuantizedExperts, StackedLayer
from ...moe.routing import assign
from ...moe.tokens import as_rows, shaped_like
from ...quantization.rules import Rule, adapter_names
from . import _accelerate, _refusal, _stacked, _stock
from ._experts import activation_of
from ._fingerprints import design_of

_NLP = "paddlenlp.transformers"
# Each computes `x @ weight`, or `x @ weight.T` where the function says so.
_HEADS: dict[str, Callable[[nn.Layer], bool]] = {
    f"{_NLP}.llama.modeling.LlamaLMHead": lambda head: head.transpose_y,
    f"{_NLP}.qwen2.modeling.Qwen2LMHead": lambda head: head.transpose_y,
    f"{_NLP}.gemma.modeling.GemmaLMHead": lambda head: head.config.tie_word_embeddings,
    f"{_NLP}.mistral.modeling.MistralLMHead": lambda head: False,
    f"{_NLP}.mixtral.modeling.MixtralLMHead": lambda head: False,
    f"{_NLP}.qwen2_moe.modeling.Qwen2MoeLMHead": lambda head: False,
    f"{_NLP}.deepseek_v2.modeling.DeepseekV2LMHead": lambda head: False,
    "paddleformers.transformers.llama.modeling.LlamaLMHead": lambda head: head.transpose_y,
    "paddleformers.nn.lm_head.LMHead": lambda head: True,
}
_GPT_OSS = "paddleformers.transformers.gpt_oss.modeling.GptOssExperts"
_STACKED = "paddleformers.nn.experts.MoeExperts"
_STAND_INS = {_GPT_OSS: _stacked.GptOssExperts, _STACKED: _stacked.StackedExperts}
# With any of these, a head exchanges tensors between processes or hands its weight to the loss.
_HEAD_OPTIONS = (
    "sequence_parallel",
    "use_fused_head_and_loss_fn",
    "use_fused_linear_cross_entropy",
)


class QuantizedHead(QuantizedLinear):
    """Stands in for an LM head whose weight is `[hidden, vocabulary]`."""

    @tracing.traced_forward
    def forward(self, hidden_states: Tensor, tensor_parallel_output: bool | None = None) -> Tensor:
        return QuantizedLinear.forward(self, hidden_states)


class QuantizedTiedHead(QuantizedHead):
    """The same for a weight in the shape of the embedding's."""

    _transposed = False


class TokenEmbedding(QuantizedEmbedding):
    """paddleformers' models read `embed_tokens.weight.dtype` in every pass, and no value."""

    @property
    def weight(self) -> Any:
        dtype = DTYPES[dtype_name("QuantizedEmbedding", "dtype", self._dtype)]
        shape = [self.num_embeddings, self.embedding_dim]
        return SimpleNamespace(dtype=dtype, shape=shape, _codes=self.quantized_weight().codes)


class GptOssExperts(QuantizedExperts):
    """Stands in for paddleformers' class of this name."""

    @classmethod
    def _replacing(cls, layer: nn.Layer, weights: ByRole) -> QuantizedExperts:
        if isinstance(layer, cls):
            return super()._replacing(layer, weights)
        biases = layer.gate_up_proj_bias, layer.down_proj_bias
        return cls._made_of(weights, "clamped_swiglu", *biases)

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor
    ) -> Tensor:
        routing = _stacked.gpt_oss_routing(router_indices, routing_weights)
        result = QuantizedExperts.forward(self, as_rows(hidden_states, False), routing)
        return shaped_like(hidden_states, result, False)


class MoeExperts(QuantizedExperts):
    """Stands in for the class of this name in paddleformers 1."""

    @classmethod
    def _replacing(cls, layer: nn.Layer, weights: ByRole) -> QuantizedExperts:
        if isinstance(layer, cls):
            return super()._replacing(layer, weights)
        return cls._made_of(weights, str(activation_of(layer)), None, None)

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        routing = assign(top_k_index, top_k_weights, self.n_expert, validate=False)
        return QuantizedExperts.forward(self, hidden_states, routing)


def rule_for(layer: nn.Layer) -> Rule | None:
    base: Any = _stock.find_base(layer, [*_HEADS, _GPT_OSS, _STACKED])
    if base is None:
        return None
    obstacle = _stock.version_obstacle(base)
    if design_of(base.forward) is None:
        obstacle = obstacle or "this release has changed its forward"
    if _stock.full_name(base) in (_GPT_OSS, _STACKED):
        return _rule_for_experts(layer, base, obstacle or _stacked.obstacle(layer))
    options = [f"its config has {n}" for n in _HEAD_OPTIONS if getattr(layer.config, n, False)]
    cls = QuantizedTiedHead if _HEADS[_stock.full_name(base)](layer) else QuantizedHead
    obstacle = obstacle or next(iter(options), None)
    return Rule(base, cls, {"weight": "weight"}, cls._transposed, ("bias",), obstacle)


def _rule_for_experts(layer: nn.Layer, base: type, obstacle: str | None) -> Rule:
    # What the packages' own subclasses and `accelerate` add changes no result.
    own = ("paddleformers.", "paddle_custom_ops.")
    forward = type(layer).forward
    is_known = design_of(forward) is not None or forward.__module__ == _stacked.__name__
    original = type(layer) if is_known and type(layer).__module__.startswith(own) else base
    if _stock.full_name(base) == _STACKED:
        roles = {"gate_up_proj": "gate_up_proj", "down_proj": "down_proj"}
        return Rule(original, MoeExperts, roles, True, (), obstacle, ("act_fn",))
    roles = {"gate_up_proj": "gate_up_interleaved", "down_proj": "down_proj"}
    biases = "gate_up_proj_bias", "down_proj_bias"
    return Rule(original, GptOssExperts, roles, True, biases, obstacle, ("act_fn",))


def adapt(model: nn.Layer) -> None:
    """Called whenever a model has got quantized layers or adapters."""
    for layer in model.sublayers(include_self=True):
        if adapter_names(layer) and not isinstance(layer, StackedLayer):  # Stock code ignores them.
            stock = _stock.find_base(layer, list(_STAND_INS))
            if stock:
                stand_in = _STAND_INS[_stock.full_name(stock)]
                _accelerate._apply([_stock.Switch(layer, stock, stand_in)])
        if base := _stock.find_base(layer, _stock.PRETRAINED):
            _refusal.install(layer)
            embedding = layer._sub_layers.get("embed_tokens")
            if type(embedding) is QuantizedEmbedding and "paddleformers" in base.__module__:
                embedding.__class__ = TokenEmbedding

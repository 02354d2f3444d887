"""What `quantize_model` and `load` must know about the two packages' layers."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from paddle import Tensor, nn

from ..._paddle import tracing
from ...quantization.base import QuantizedLayer
from ...quantization.kinds import Kind
from ...quantization.layers import QuantizedEmbedding, QuantizedLinear
from ...quantization.tensor import DTYPES, dtype_name
from . import _stock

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
        return SimpleNamespace(dtype=dtype, shape=[self.num_embeddings, self.embedding_dim])


def kind_of(layer: nn.Layer) -> Kind | None:
    base = _stock.find_base(layer, _HEADS)
    if base is None:
        return None
    option = next((name for name in _HEAD_OPTIONS if getattr(layer.config, name, False)), None)
    obstacle = _stock.version_obstacle(base) or (option and f"its config has {option}")
    cls = QuantizedTiedHead if _HEADS[_stock.full_name(base)](layer) else QuantizedHead
    return Kind(base, cls, {"weight": "weight"}, cls._transposed, ("bias",), obstacle)


def adapt(model: nn.Layer) -> None:
    """Called whenever a model has got quantized layers."""
    for layer in model.sublayers(include_self=True):
        base = _stock.find_base(layer, _stock.PRETRAINED)
        if base is None or not any(isinstance(part, QuantizedLayer) for part in layer.sublayers()):
            continue
        if "save_pretrained" not in vars(layer):
            layer.save_pretrained = functools.partial(_warn_and_save, layer)
        embedding = layer._sub_layers.get("embed_tokens")
        if type(embedding) is QuantizedEmbedding and base.__module__.startswith("paddleformers."):
            embedding.__class__ = TokenEmbedding


def _warn_and_save(model: nn.Layer, *arguments: Any, **options: Any) -> Any:
    """It must still save: checkpoints of a Trainer are loaded into a model that is quantized."""
    warnings.warn(
        "save_pretrained: this model is quantized, so from_pretrained will give it RANDOM weights. "
        "Use save_quantized and load_quantized, from paddle_custom_ops.integrations.paddlenlp.",
        stacklevel=2,
    )
    return type(model).save_pretrained(model, *arguments, **options)

"""The architectures that the decoder can be. Each is a row of `ARCHITECTURES`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Config = Mapping[str, Any]  # The contents of config.json, with the defaults filled in.
OfLayer = Callable[[Config, int], bool]

QKV = ("q_proj", "k_proj", "v_proj")
ATTENTION = (*QKV, "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


def _never(config: Config, layer: int) -> bool:
    return False


def _always(config: Config, layer: int) -> bool:
    return True


def _as_listed(otherwise: OfLayer) -> OfLayer:
    def slides(config: Config, layer: int) -> bool:
        kinds = config.get("layer_types")
        return kinds[layer] == "sliding_attention" if kinds else otherwise(config, layer)

    return slides


class Architecture(NamedTuple):
    """How a `model_type` differs from Llama. Layers are named as in transformers 5.

    Attributes:
        defaults: For the settings that config.json leaves out.
        keys: The keys that may hold a setting, where they are not just its usual name.
        options: The settings that only some architectures read. The others keep their defaults.
        fixed: Settings that are implemented for only one value.
        biases: For each flag in the config, the linear layers that it gives a bias.
        slides: Whether a layer sees only `sliding_window` tokens.
        is_sparse: Whether a layer has experts in place of one MLP.
        has_head_norms: Whether each head of the queries and keys gets an RMS norm.
        has_sinks: Whether each head has one more score in its softmax.
        interleaves_rope: Whether RoPE turns adjacent channels.
        mlp: The name of a layer's MLP or experts.
        router: The name of the router within that.
        corrects_scores: Whether the router is float32, and has a bias that only steers its choice.
        activation: Of the experts, as in `fused_experts`.
        interleaves_experts: Whether checkpoints hold gate and up in turns, and float experts as
            `[n_expert, in, out]`.
        renamed: Parts of tensors' names in checkpoints, and what they stand for here.
    """

    defaults: Config
    keys: Mapping[str, tuple[str, ...]] = {}
    options: tuple[str, ...] = ()
    fixed: Mapping[str, Any] = {}
    biases: Mapping[str, tuple[str, ...]] = {}
    slides: OfLayer = _never
    is_sparse: OfLayer = _never
    has_head_norms: bool = False
    has_sinks: bool = False
    interleaves_rope: bool = False
    mlp: str = "mlp"
    router: str = "gate"
    corrects_scores: bool = False
    activation: str = "swiglu"
    interleaves_experts: bool = False
    renamed: Mapping[str, str] = {}


# fmt: off
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False,
         "max_window_layers": 28}
_LONG = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
_ERNIE = {**_LONG, "rope_theta": 5e5, "tie_word_embeddings": True}

ARCHITECTURES = {
    "llama": Architecture({}, biases={"attention_bias": ATTENTION, "mlp_bias": MLP}),
    "mistral": Architecture(
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        slides=_always,
    ),
    "qwen2": Architecture(
        {**_QWEN, "qkv_bias": True},
        options=("use_sliding_window",),
        fixed={"qkv_bias": True},
        biases={"qkv_bias": QKV},
        slides=_as_listed(lambda c, layer: layer >= c["max_window_layers"]),
    ),
    "qwen3": Architecture(
        {**_QWEN, "head_dim": 128},
        options=("use_sliding_window",),
        biases={"attention_bias": ATTENTION},
        slides=_as_listed(lambda c, layer: layer >= c["max_window_layers"]),
        has_head_norms=True,
    ),
    "qwen3_moe": Architecture(
        {**_QWEN, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
         "moe_intermediate_size": 768, "norm_topk_prob": False, "decoder_sparse_step": 1},
        keys={"num_experts": ("num_experts", "num_local_experts")},
        options=("use_sliding_window", "norm_topk_prob"),
        biases={"attention_bias": ATTENTION},
        slides=_always,
        is_sparse=lambda c, layer: (
            layer not in (c.get("mlp_only_layers") or ())
            and (layer + 1) % c["decoder_sparse_step"] == 0
        ),
        has_head_norms=True,
    ),
    "mixtral": Architecture(
        {**_LONG, "rope_theta": 1e6, "num_key_value_heads": 8, "num_experts": 8,
         "num_experts_per_tok": 2},
        keys={"num_experts": ("num_local_experts", "num_experts"),
              "moe_intermediate_size": ("intermediate_size",)},
        slides=_always,
        is_sparse=_always,
        renamed={".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w2.": ".down_proj.",
                 ".w3.": ".up_proj."},
    ),
    "granitemoe": Architecture(
        {"num_experts": 8, "num_experts_per_tok": 2, "attention_multiplier": 1.0},
        keys={"num_experts": ("num_local_experts",),
              "moe_intermediate_size": ("intermediate_size",)},
        options=("attention_multiplier", "embedding_multiplier", "residual_multiplier",
                 "logits_scaling"),
        biases={"attention_bias": ATTENTION},
        is_sparse=_always,
        mlp="block_sparse_moe",
        router="router",
        renamed={".input_linear.weight": ".experts.gate_up_proj",
                 ".output_linear.weight": ".experts.down_proj", ".router.layer.": ".router."},
    ),
    "ernie4_5": Architecture(
        {**_ERNIE, "num_key_value_heads": 2, "head_dim": 128},
        biases={"use_bias": ATTENTION + MLP},
        interleaves_rope=True,
    ),
    "ernie4_5_moe": Architecture(
        {**_ERNIE, "num_key_value_heads": 4, "num_experts": 64, "num_experts_per_tok": 6,
         "moe_intermediate_size": 1536, "moe_num_shared_experts": 2, "moe_layer_start_index": 1,
         "moe_layer_end_index": -1, "moe_layer_interval": 1},
        keys={"num_experts": ("moe_num_experts", "num_experts"),
              "num_experts_per_tok": ("moe_k", "num_experts_per_tok")},
        options=("moe_num_shared_experts",),
        fixed={"moe_norm_min": 1e-12},
        biases={"use_bias": (*ATTENTION, *MLP, "lm_head")},
        is_sparse=lambda c, layer: (
            (layer + 1) % c["moe_layer_interval"] == 0
            and layer >= c["moe_layer_start_index"]
            and (layer <= c["moe_layer_end_index"] or c["moe_layer_end_index"] == -1)
        ),
        interleaves_rope=True,
        corrects_scores=True,
        renamed={".gate.moe_statics.e_score": ".e_score", ".moe_statics.e_score": ".e_score"},
    ),
    "gpt_oss": Architecture(
        {**_LONG, "rope_theta": 1.5e5, "num_key_value_heads": 8, "head_dim": 64,
         "sliding_window": 128, "num_experts": 128, "num_experts_per_tok": 4,
         "attention_bias": True, "moe_bias": True,
         "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": False,
                             "original_max_position_embeddings": 4096}},
        keys={"num_experts": ("num_local_experts", "num_experts"),
              "moe_intermediate_size": ("intermediate_size",)},
        fixed={"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "moe_bias": True},
        biases={"attention_bias": ATTENTION, "moe_bias": ("router", "experts")},
        slides=_as_listed(lambda c, layer: layer % 2 == 0),
        is_sparse=_always,
        has_sinks=True,
        router="router",
        activation="clamped_swiglu",
        interleaves_experts=True,
        renamed={"gate_up_proj_bias": "gate_up_bias", "down_proj_bias": "down_bias"},
    ),
}
# fmt: on

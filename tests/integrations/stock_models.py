"""Small stock models of PaddleNLP or paddleformers, whichever is installed."""

import importlib
import importlib.metadata
import importlib.util
import re
import sys
import warnings
from unittest import mock

import numpy as np
import paddle
import pytest

import ernie_kernels
from paddle_custom_ops._paddle import ops
from paddle_custom_ops.integrations.paddlenlp import accelerate
from support import tensor

INSTALLED = [name for name in ("paddlenlp", "paddleformers") if importlib.util.find_spec(name)]
if not INSTALLED:
    pytest.skip("needs paddlenlp or paddleformers: see .ci/integrations", allow_module_level=True)

FORMERS_1 = "paddleformers" in INSTALLED and importlib.metadata.version("paddleformers") >= "1"
if FORMERS_1:
    # Its models import parts of paddlefleet, which is not on PyPI and which they do not call.
    importlib.import_module("paddleformers.transformers")
    sys.modules["paddlefleet_ops"] = mock.Mock(is_deep_ep_available=lambda: False)
    sys.modules["paddleformers.transformers.gpt_provider"] = mock.Mock(
        GPTModelProvider=type("Provider", (), {"transform_rules": {}})
    )

HIDDEN, EXPERTS, VOCABULARY, LENGTH = 16, 8, 50, 12
SMALL = dict(
    vocab_size=VOCABULARY,
    hidden_size=HIDDEN,
    intermediate_size=24,
    moe_intermediate_size=12,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_experts_per_tok=2,
    max_position_embeddings=64,
    seq_length=LENGTH,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    fuse_rms_norm=False,
)
QWEN = dict(num_experts=EXPERTS, shared_expert_intermediate_size=20)
GROUPED = dict(
    n_routed_experts=EXPERTS,
    n_shared_experts=1,
    n_group=4,
    topk_group=2,
    num_experts_per_tok=3,
    routed_scaling_factor=2.5,
    first_k_dense_replace=0,
)
DEEPSEEK = dict(
    GROUPED,
    kv_lora_rank=8,
    q_lora_rank=8,
    qk_rope_head_dim=4,
    qk_nope_head_dim=4,
    v_head_dim=8,
    rope_scaling=dict(type="yarn", factor=2.0, original_max_position_embeddings=32),
)
V2 = dict(DEEPSEEK, topk_method="group_limited_greedy")
V3 = dict(DEEPSEEK, topk_method="noaux_tc", scoring_func="sigmoid", norm_topk_prob=True)
MODELS = {
    "paddlenlp.qwen2": ("Qwen2Moe", QWEN),
    "paddlenlp.deepseek_v2": ("DeepseekV2", V2),
    "paddlenlp.deepseek_v2_top1": (
        "DeepseekV2",
        dict(V2, topk_method="greedy", num_experts_per_tok=1, norm_topk_prob=True, seq_aux=False),
    ),
    "paddlenlp.deepseek_v3": ("DeepseekV3", V3),
    "paddlenlp.mixtral": ("Mixtral", dict(num_local_experts=EXPERTS)),
    "paddleformers.qwen2": ("Qwen2Moe", QWEN),
    "paddleformers.qwen3": ("Qwen3Moe", dict(QWEN, norm_topk_prob=True, head_dim=8)),
    "paddleformers.deepseek_v3": ("DeepseekV3", V3),
    "paddleformers.glm4": ("Glm4Moe", dict(GROUPED, head_dim=8)),
    "paddleformers.ernie": (
        "Ernie4_5_Moe",
        dict(
            moe_num_experts=EXPERTS,
            moe_k=2,
            moe_layer_start_index=0,
            head_dim=8,
            num_nextn_predict_layers=0,
        ),
    ),
}
GPT_OSS = dict(num_local_experts=EXPERTS, num_experts=EXPERTS, head_dim=8, intermediate_size=12)
if FORMERS_1:
    for name in ("qwen2", "qwen3", "deepseek_v3", "glm4"):
        family, settings = MODELS[f"paddleformers.{name}"]
        MODELS[f"paddleformers.{name}_stacked"] = family, dict(settings, fd_fallback=True)
else:
    MODELS["paddleformers.deepseek_v2"] = "DeepseekV2", V2
DENSE = {
    "paddlenlp.llama": ("Llama", {}),
    "paddlenlp.dense_qwen2": ("Qwen2", {}),
    "paddleformers.llama": ("Llama", {}),
    "paddleformers.dense_qwen2": ("Qwen2", {}),
    "paddleformers.dense_qwen3": ("Qwen3", dict(head_dim=8)),
    "paddleformers.dense_ernie": ("Ernie4_5", dict(head_dim=8)),
}
if FORMERS_1:
    DENSE["paddleformers.phi3"] = "Phi3", {}
    DENSE["paddleformers.gemma3"] = "Gemma3", dict(head_dim=8, query_pre_attn_scalar=5)
DENSE_MASK = [name for name in MODELS if re.match(r"paddlenlp\.(qwen|deepseek)", name)]

every_model = pytest.mark.parametrize("name", [n for n in MODELS if n.split(".")[0] in INSTALLED])
every_package = pytest.mark.parametrize("package", INSTALLED)
both_modes = pytest.mark.parametrize("mode", ["train", "eval"])


# `.ci/integrations` leaves these tests out by their names.
before_formers_1 = pytest.mark.skipif(FORMERS_1, reason="it needs the older models and checkpoints")


def needs(package):
    return pytest.mark.skipif(package not in INSTALLED, reason=f"needs {package}")


def stock(package, module=""):
    return importlib.import_module(f"{package}.transformers.{module}".rstrip("."))


def randomize(layer):
    """Large enough weights for every expert, and the gate's choice, to show in the output."""
    rng = np.random.default_rng(1)
    for key, value in layer.state_dict().items():
        if "norm" not in key and value.is_floating_point():
            value.set_value(rng.normal(0, 0.25, value.shape).astype(np.float32))
    return layer


def build(name, *, random=True, **changes):
    family, settings = {**MODELS, **DENSE, "paddleformers.gpt_oss": ("GptOss", GPT_OSS)}[name]
    package = name.split(".")[0]
    paddle.seed(0)
    config_name = "Gemma3TextConfig" if family == "Gemma3" else f"{family}Config"
    config = getattr(stock(package), config_name)(**{**SMALL, **settings, **changes})
    classes = importlib.import_module(type(config).__module__.replace("configuration", "modeling"))
    # paddleformers' DeepseekV2ForCausalLM fails on a misnamed attribute, so its body is tested.
    head = family + ("Model" if name == "paddleformers.deepseek_v2" else "ForCausalLM")
    # In paddleformers 1, the usual name may build a model of paddlefleet.
    model = getattr(classes, f"{head}Deprecated", getattr(classes, head))(config)
    if name == "paddleformers.ernie":
        ernie_kernels.install()
    return randomize(model) if random else model


def router_of(block):
    return block.router if hasattr(block, "router") else block.gate


def blocks(model):
    return [layer for layer in model.sublayers(include_self=True) if hasattr(layer, "experts")]


def switched(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert accelerate(layer) is layer
    return layer


def pair(make, mode="train"):
    """Two equal layers, the second accelerated."""
    layers = make(), switched(make())
    for layer in layers:
        getattr(layer, mode)()
    return layers


def with_dropping(model, factor=0.75):
    for block in blocks(model):
        block.gate.drop_tokens, block.gate.drop_policy = True, "position"
        block.gate.capacity_factor = factor
    return model


def token_ids(length=LENGTH):
    return tensor(np.random.default_rng(2).integers(3, VOCABULARY, (2, length)))


def hidden(batch=2, length=LENGTH):
    return np.random.default_rng(3).normal(size=(batch, length, HIDDEN)).astype(np.float32)


def as_tuple(result):
    result = result.to_tuple() if hasattr(result, "to_tuple") else result
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def observe(model):
    """The logits, and all that each block returns: its output, and its loss or router logits."""
    seen = []
    for block in blocks(model):
        block.register_forward_post_hook(lambda _, __, result: seen.extend(as_tuple(result)))
        if hasattr(router_of(block), "topkgating"):  # Its last three: counts and two losses.
            block.gate.register_forward_post_hook(lambda _, __, result: seen.extend(result[3:]))
    return [as_tuple(model(token_ids()))[0], *seen]


def assert_close(actual, expected):
    assert len(actual) == len(expected) > 0
    for ours, theirs in zip(actual, expected):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=0, atol=3e-5, equal_nan=False)


def called_ops(function):
    """The names of our ops that `function()` runs."""
    with mock.patch.object(ops, "call", side_effect=ops.call) as run:
        function()
    return [call.args[0] for call in run.call_args_list]

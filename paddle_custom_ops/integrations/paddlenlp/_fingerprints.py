"""Recognizes a stock method by its code, since names outlive changes of the arithmetic.

A release that leaves a method alone needs no change here. If one has changed it, read the new code,
make sure that the stand-in still computes the same, and add its `fingerprint` to the table.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
from pathlib import Path
from types import CodeType
from typing import Any

import paddle

# The design that each fingerprint belongs to. Beside it is a method that has it, and the releases
# of PaddleNLP ("NLP") or paddleformers ("formers") in which it does.
DESIGNS = {
    "f72d880788cc": "dense mask",  # MoELayer.forward, NLP 3.0.0b4
    "21c81bc862d6": "dense mask",  # MoELayer.expert_forward, NLP 3.0.0b4
    "c20cb5a0c597": "dense gate",  # PretrainedMoEGate.topkgating, NLP 3.0.0b4
    "72fc88ccbaff": "dense gate",  # PretrainedMoEGate._priority, NLP 3.0.0b4 and formers
    "4d527d4579f3": "dense gate",  # Qwen2MoeGate.forward, NLP 3.0.0b4
    "2ba338630758": "dense gate",  # MoEGate.forward, NLP 3.0.0b4
    "a6f168fc1abc": "caller",  # Qwen2MoeSparseMoEBlock.forward, NLP 3.0.0b4
    "040b376dffe1": "caller",  # DeepseekV2MoE.forward, NLP 3.0.0b4
    "ac0a7531e2bf": "sorting",  # MoELayer.forward, formers 0.4.1 to 1.2.0
    "307eb926b1bf": "mixtral",  # MixtralSparseMoeBlock.forward, NLP 3.0.0b4
    "e1a2930503a7": "qwen2",  # Qwen2MoeSparseMoeBlock.forward, formers 0.4.1
    "cdfe3de24aa9": "qwen2",  # Qwen2MoeSparseMoeBlock.forward, formers 1.0.0
    "5f89ca810a65": "qwen2",  # Qwen2MoeSparseMoeBlock.forward, formers 1.1.1 to 1.2.0
    "6f565a4f0e15": "qwen3",  # Qwen3MoeSparseMoeBlock.forward, formers 0.4.1
    "200020f06b6e": "qwen3",  # Qwen3MoeSparseMoeBlock.forward, formers 1.0.0
    "ddabaef93184": "qwen3",  # Qwen3MoeSparseMoeBlock.forward, formers 1.1.1 to 1.2.0
    "3c68fd3dc5f1": "router",  # DeepseekV2MoE.moe, formers 0.4.1
    "8bbb50194179": "router",  # Glm4MoeMoE.moe, formers 0.4.1 to 1.2.0
    "908e9a2a6a2d": "router that runs idle experts",  # DeepseekV3MoE.moe, formers 1.0.0 to 1.2.0
    "97ec0e30e0f6": "ernie",  # MOEAllGatherLayerV2.forward, formers 0.4.1 to 1.2.0
    "ff916bc373af": "ernie",  # Its fused_gate_and_dispatch, formers 0.4.1 to 1.2.0
    "a8dfb04c2e50": "ernie",  # Its fused_gate_logits_process_fused, formers 0.4.1 to 1.2.0
    "985d2dbe9afb": "ernie",  # MOEAllGatherLayerV2.forward_experts, formers 0.4.1 to 1.2.0
    "4c701a3843c2": "ernie",  # Its calc_router_loss_and_logging, formers 0.4.1 to 1.2.0
    "5bf22ed1c35e": "ernie",  # MOEAlltoAllLayer.combine_expert_output, formers 0.4.1 to 1.2.0
    "3dd4c7cace48": "ernie gate",  # TopKGate._cal_aux_loss, formers 0.4.1 to 1.2.0
    "2f9418cde5d6": "group router",  # DeepseekV2TopkRouter.get_topk_indices, formers 0.4.1
    "008e4819d49c": "group router",  # Glm4MoeTopkRouter.get_topk_indices, formers 0.4.1 to 1.2.0
    "685c0b120b84": "group router",  # DeepseekV3TopkRouter.get_topk_indices, formers 1.0.0 to 1.2.0
    "3b3f21683732": "stacked",  # MoeExperts.forward, formers 1.2.0
    "7ff8f00d200b": "gpt-oss",  # GptOssExperts.forward, formers 0.4.1 to 1.2.0
    "8be0171296cb": "gated mlp",  # Qwen2MLP.forward, NLP 3.0.0b4
    "8751c399eec8": "gated mlp",  # DeepseekV2MLP.forward, NLP 3.0.0b4
    "26947cc1359f": "gated mlp",  # MixtralMLP.forward, NLP 3.0.0b4
    "74102a732f4e": "gated mlp",  # MLP.forward, formers 0.4.1
    "3fdde528ddb7": "gated mlp",  # MLP.forward, formers 1.0.0 to 1.2.0
    "4e3d6188e9db": "gated mlp",  # Ernie4_5_MoeMLP.forward, formers 0.4.1 to 1.2.0
    "bf6191c5e5f9": "llama mlp",  # LlamaMLP.forward, NLP 3.0.0b4 and formers 0.4.1
    "7829d2c6a60a": "head",  # LlamaLMHead.forward, NLP 3.0.0b4
    "56a8d3b0ef65": "head",  # Qwen2LMHead.forward, NLP 3.0.0b4
    "018ba634d650": "head",  # GemmaLMHead.forward, NLP 3.0.0b4
    "01e58b9b6860": "head",  # MistralLMHead.forward, NLP 3.0.0b4
    "df3c19c5d22d": "head",  # MixtralLMHead.forward, NLP 3.0.0b4
    "5ff361c85ff1": "head",  # DeepseekV2LMHead.forward, NLP 3.0.0b4
    "cf541f166246": "head",  # LlamaLMHead.forward, formers 0.4.1
    "bbe041c437b0": "head",  # LMHead.forward, formers 0.4.1 to 1.2.0
    "a0128ffbfd1e": "sampler",  # GenerationMixin.sample, NLP 3.0.0b4
    "b99f8c5cb87c": "sampler",  # GenerationMixin.sample, formers 0.4.1 to 1.2.0
    "734f2cd367f7": "norm",  # LlamaRMSNorm.forward, NLP 3.0.0b4
    "05dfede97fa5": "norm",  # Qwen2RMSNorm.forward, NLP 3.0.0b4
    "c11999fcf62d": "norm",  # MixtralRMSNorm.forward, NLP 3.0.0b4
    "c1ba0d859cdd": "norm",  # DeepseekV2RMSNorm.forward, NLP 3.0.0b4
    "90afb798cdbc": "norm",  # LlamaRMSNorm.forward, formers 0.4.1
    "63a0de90e25b": "norm",  # RMSNorm.forward, formers 0.4.1
    "c9508e948055": "norm",  # RMSNorm.forward, formers 1.2.0
    "7af093224dc3": "gemma norm",  # Gemma3RMSNorm.forward, formers 1.2.0
    "33f10f96897d": "gemma norm",  # Gemma3RMSNorm._norm, formers 1.2.0
    "79be8f69d47a": "attention",  # LlamaAttention.forward, NLP 3.0.0b4
    "f7ec519ade63": "attention",  # Qwen2Attention.forward, NLP 3.0.0b4
    "efd38a053dae": "attention",  # Qwen2MoeAttention.forward, NLP 3.0.0b4
    "6265b89dc4a6": "attention",  # MixtralAttention.forward, NLP 3.0.0b4
    "a9ca73b17554": "attention",  # DeepseekV2Attention.forward, NLP 3.0.0b4
    "35f9dafb5939": "attention",  # LlamaAttention.forward, formers 0.4.1
    "a1a5a4ec37cc": "attention",  # Qwen2Attention.forward, formers 0.4.1
    "3706fc6b9680": "attention",  # Qwen3Attention.forward, formers 0.4.1
    "5e7feef43426": "attention",  # DeepseekV2Attention.forward, formers 0.4.1
    "a7845fea34bb": "attention",  # Ernie4_5Attention.forward, formers 0.4.1
    "a4ca91329ee7": "attention",  # Glm4MoeAttention.forward, formers 0.4.1
    "6a7704044733": "attention",  # GptOssAttention.forward, formers 0.4.1
    "af0834c8c306": "attention",  # LLamaAttention.forward, formers 1.2.0
    "dc9011bb57bc": "attention",  # Qwen2Attention.forward, formers 1.2.0
    "d23267966169": "attention",  # Qwen3Attention.forward, formers 1.2.0
    "0875a73cf243": "attention",  # DeepseekV3Attention.forward, formers 1.2.0
    "d6f63c6c27eb": "attention",  # Ernie4_5Attention.forward, formers 1.2.0
    "cbeff1b0f0a3": "attention",  # Glm4MoeAttention.forward, formers 1.2.0
    "d0950079bc98": "attention",  # GptOssAttention.forward, formers 1.2.0
    "e21027006ba6": "attention",  # Gemma3Attention.forward, formers 1.2.0
    "6ab3b45b3fdd": "attention",  # Phi3Attention.forward, formers 1.2.0
    "1e2ece3ddfb5": "plain attention",  # Llama's scaled_dot_product_attention, NLP 3.0.0b4
    "0a4a88c7f2e0": "plain attention",  # Qwen2's scaled_dot_product_attention, NLP 3.0.0b4
    "ef62fb5844e9": "plain attention",  # Qwen2-MoE's scaled_dot_product_attention, NLP 3.0.0b4
    "97a533e20224": "plain attention",  # Mixtral's scaled_dot_product_attention, NLP 3.0.0b4
    "b8c94fc517e6": "plain attention",  # DeepSeek's scaled_dot_product_attention, NLP 3.0.0b4
    "5277a3374c67": "plain attention",  # Llama's scaled_dot_product_attention, formers 0.4.1
    "1f1f3dbca5c8": "interface caller",  # DeepSeek's scaled_dot_product_attention, formers 0.4.1
    "1554a47ab03e": "interface caller",  # DeepSeek's scaled_dot_product_attention, formers 1.2.0
    "c176353a1099": "eager",  # eager_attention_forward, formers 0.4.1
    "1606602b82de": "eager, heads first",  # eager_attention_forward, formers 1.2.0
    "bce0f5b6664c": "sdpa",  # sdpa_attention_forward, formers 0.4.1
    "21241dad9402": "sdpa, heads first",  # sdpa_attention_forward, formers 1.2.0
    "e0f1502de180": "rotation",  # Llama's apply_rotary_pos_emb, NLP 3.0.0b4 and formers 0.4.1
    "89ff891be878": "rotary table",  # LlamaRotaryEmbedding.forward, NLP 3.0.0b4 and formers 0.4.1
    "b4a3df3d0809": "rotary table",  # MixtralRotaryEmbedding.forward, NLP 3.0.0b4
    "db02836b2474": "mask",  # LlamaModel._prepare_decoder_attention_mask, NLP and formers 0.4.1
    "a61a76003369": "mask",  # MixtralModel._prepare_decoder_attention_mask, NLP 3.0.0b4
    "d45ba9ee515e": "mask",  # Qwen2Model._prepare_decoder_attention_mask, NLP 3.0.0b4
    "b8367f5176a3": "language model",  # LlamaForCausalLM.forward, NLP 3.0.0b4
    "e4cad2525a40": "language model",  # Qwen2ForCausalLM.forward, NLP 3.0.0b4
    "b578fd7efc00": "language model",  # Qwen2MoeForCausalLM.forward, NLP 3.0.0b4
    "a4c08acfdbdf": "language model",  # MixtralForCausalLM.forward, NLP 3.0.0b4
    "64f4d610b225": "language model",  # DeepseekV2ForCausalLM.forward, NLP 3.0.0b4
    "2e150770b3b8": "language model",  # DeepseekV3ForCausalLM.forward, NLP 3.0.0b4
    "14e4324b3289": "language model",  # LlamaForCausalLM.forward, formers 0.4.1
    "1d8c2e295a5a": "language model",  # DeepseekV3ForCausalLM.forward, formers 0.4.1
    "3d8561b0ed7e": "language model",  # Ernie4_5ForCausalLM.forward, formers 0.4.1
    "e95f6d96f253": "language model",  # Ernie4_5_MoeForCausalLM.forward, formers 0.4.1
    "ec4cc80d799c": "language model",  # Qwen2ForCausalLM.forward, formers 0.4.1 and 1.2.0
    "e47abd212525": "language model",  # Qwen3ForCausalLM.forward, formers 0.4.1 and 1.2.0
    "ec9154dcfe1b": "language model",  # Qwen3MoeForCausalLM.forward, formers 0.4.1 and 1.2.0
    "739ae6a8bd47": "language model",  # Glm4MoeForCausalLM.forward, formers 0.4.1 and 1.2.0
    "15821e274403": "language model",  # GptOssForCausalLM.forward, formers 0.4.1 and 1.2.0
    "32273f0cccba": "language model",  # LlamaForCausalLM.forward, formers 1.2.0
    "bf8a706dbf4a": "language model",  # DeepseekV3ForCausalLM.forward, formers 1.2.0
    "40b321ed9904": "language model",  # Ernie4_5ForCausalLM.forward, formers 1.2.0
    "620bfd342ca4": "language model",  # Ernie4_5_MoeForCausalLM.forward, formers 1.2.0
    "e9e06416f87c": "language model",  # Gemma3ForCausalLM.forward, formers 1.2.0
    "337188090f97": "language model",  # Phi3ForCausalLM.forward, formers 1.2.0
    "46ffaf6ecfa3": "search",  # GenerationMixin.generate, NLP 3.0.0b4
    "c7d8b81a8a6b": "search",  # GenerationMixin.generate, formers 0.4.1
    "f018c58a4a71": "search",  # GenerationMixin.generate, formers 1.2.0
    "0f2470d9cb4e": "search",  # GenerationMixin.greedy_search, NLP 3.0.0b4
    "9113e1e4b6b3": "search",  # GenerationMixin.greedy_search, formers 0.4.1 and 1.2.0
    "e24b9f6684e5": "search",  # GenerationMixin.beam_search, NLP 3.0.0b4
    "e42f680ebb0e": "search",  # GenerationMixin.beam_search, formers 0.4.1 and 1.2.0
    "9c81e2a96c45": "search",  # GenerationMixin.group_beam_search, NLP 3.0.0b4
    "ff24e5b62547": "search",  # GenerationMixin.group_beam_search, formers 0.4.1 and 1.2.0
}
_PADDLE = f"{Path(paddle.__file__).parent}/"
_IGNORED_FIELDS = {"annotation", "returns", "decorator_list"}


def design_of(method: Any) -> str | None:
    """Its entry in `DESIGNS`, or None."""
    return DESIGNS.get(fingerprint(method))


def fingerprint(method: Any) -> str:
    """A hash of a function's syntax tree, or "" if it has no source.

    Layout, comments, docstrings, annotations and Python's version do not change it. A wrapper has
    its own, unless it is Paddle's, such as `no_grad`.
    """
    method = getattr(method, "__func__", method)  # A static method has no code of its own.
    code = getattr(method, "__code__", None)
    if code and hasattr(method, "__wrapped__") and _is_paddles_wrapper(method):
        return fingerprint(method.__wrapped__)
    return _hash_of(code) if code else ""


def _is_paddles_wrapper(wrapper: Any) -> bool:
    """Paddle 3.0 makes them with the `decorator` package, which keeps Paddle's code as `caller`."""
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or ()))
    function = cells["caller"].cell_contents if "caller" in cells else wrapper
    return hasattr(function, "__code__") and function.__code__.co_filename.startswith(_PADDLE)


@functools.cache
def _hash_of(code: CodeType) -> str:
    try:
        source = inspect.getsource(code)
        tree = ast.parse("if True:\n" + source if source[0].isspace() else source)  # For a method.
    except (OSError, SyntaxError):
        return ""
    return hashlib.sha256(repr(_outline(tree)).encode()).hexdigest()[:12]


def _outline(node: Any) -> Any:
    if isinstance(node, list):
        return [_outline(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    # Newer Pythons add fields, which are empty in code that the older ones can run.
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    kept = [(name, _outline(value)) for name, value in fields if name not in _IGNORED_FIELDS]
    return type(node).__name__, kept


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

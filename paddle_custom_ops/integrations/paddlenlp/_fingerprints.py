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
    code = getattr(method, "__code__", None)
    if code and code.co_filename.startswith(_PADDLE) and hasattr(method, "__wrapped__"):
        return fingerprint(method.__wrapped__)
    return _hash_of(code) if code else ""


@functools.cache
def _hash_of(code: CodeType) -> str:
    try:
        tree = ast.parse("if True:\n" + inspect.getsource(code))  # A method's source is indented.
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

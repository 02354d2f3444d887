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

# The fingerprints of each design's methods. Beside each is a method that has it, and the releases
# of PaddleNLP ("NLP") or paddleformers ("formers") in which it does.
DESIGNS = {
    "dense mask": {
        "f72d880788cc",  # MoELayer.forward, NLP 3.0.0b4
        "21c81bc862d6",  # MoELayer.expert_forward, NLP 3.0.0b4
    },
    "dense gate": {
        "c20cb5a0c597",  # PretrainedMoEGate.topkgating, NLP 3.0.0b4
        "72fc88ccbaff",  # PretrainedMoEGate._priority, NLP 3.0.0b4 and formers 0.4.1 to 1.2.0
        "4d527d4579f3",  # Qwen2MoeGate.forward, NLP 3.0.0b4
        "2ba338630758",  # MoEGate.forward, NLP 3.0.0b4
    },
    "caller": {
        "a6f168fc1abc",  # Qwen2MoeSparseMoEBlock.forward, NLP 3.0.0b4
        "040b376dffe1",  # DeepseekV2MoE.forward, NLP 3.0.0b4
    },
    "sorting": {
        "ac0a7531e2bf",  # MoELayer.forward, formers 0.4.1 to 1.2.0
    },
    "mixtral": {
        "307eb926b1bf",  # MixtralSparseMoeBlock.forward, NLP 3.0.0b4
    },
    "qwen2": {
        "e1a2930503a7",  # Qwen2MoeSparseMoeBlock.forward, formers 0.4.1
        "cdfe3de24aa9",  # Qwen2MoeSparseMoeBlock.forward, formers 1.0.0
        "5f89ca810a65",  # Qwen2MoeSparseMoeBlock.forward, formers 1.1.1 to 1.2.0
    },
    "qwen3": {
        "6f565a4f0e15",  # Qwen3MoeSparseMoeBlock.forward, formers 0.4.1
        "200020f06b6e",  # Qwen3MoeSparseMoeBlock.forward, formers 1.0.0
        "ddabaef93184",  # Qwen3MoeSparseMoeBlock.forward, formers 1.1.1 to 1.2.0
    },
    "router": {
        "3c68fd3dc5f1",  # DeepseekV2MoE.moe, formers 0.4.1
        "8bbb50194179",  # Glm4MoeMoE.moe, formers 0.4.1 to 1.2.0
    },
    "router that runs idle experts": {
        "908e9a2a6a2d",  # DeepseekV3MoE.moe, formers 1.0.0 to 1.2.0
    },
    "ernie": {
        "97ec0e30e0f6",  # MOEAllGatherLayerV2.forward, formers 0.4.1 to 1.2.0
        "ff916bc373af",  # MOEAllGatherLayerV2.fused_gate_and_dispatch, formers 0.4.1 to 1.2.0
        "a8dfb04c2e50",  # Its fused_gate_logits_process_fused, formers 0.4.1 to 1.2.0
        "985d2dbe9afb",  # MOEAllGatherLayerV2.forward_experts, formers 0.4.1 to 1.2.0
        "4c701a3843c2",  # Its calc_router_loss_and_logging, formers 0.4.1 to 1.2.0
        "5bf22ed1c35e",  # MOEAlltoAllLayer.combine_expert_output, formers 0.4.1 to 1.2.0
    },
    "ernie gate": {
        "3dd4c7cace48",  # TopKGate._cal_aux_loss, formers 0.4.1 to 1.2.0
    },
    "group router": {
        "2f9418cde5d6",  # DeepseekV2TopkRouter.get_topk_indices, formers 0.4.1
        "008e4819d49c",  # Glm4MoeTopkRouter.get_topk_indices, formers 0.4.1 to 1.2.0
        "685c0b120b84",  # DeepseekV3TopkRouter.get_topk_indices, formers 1.0.0 to 1.2.0
    },
    "stacked": {
        "3b3f21683732",  # MoeExperts.forward, formers 1.2.0
    },
    "gpt-oss": {
        "7ff8f00d200b",  # GptOssExperts.forward, formers 0.4.1 to 1.2.0
    },
    "gated mlp": {
        "8be0171296cb",  # Qwen2MLP.forward, NLP 3.0.0b4
        "8751c399eec8",  # DeepseekV2MLP.forward, NLP 3.0.0b4
        "26947cc1359f",  # MixtralMLP.forward, NLP 3.0.0b4
        "74102a732f4e",  # MLP.forward, formers 0.4.1
        "3fdde528ddb7",  # MLP.forward, formers 1.0.0 to 1.2.0
        "4e3d6188e9db",  # Ernie4_5_MoeMLP.forward, formers 0.4.1 to 1.2.0
    },
    "head": {
        "7829d2c6a60a",  # LlamaLMHead.forward, NLP 3.0.0b4
        "56a8d3b0ef65",  # Qwen2LMHead.forward, NLP 3.0.0b4
        "018ba634d650",  # GemmaLMHead.forward, NLP 3.0.0b4
        "01e58b9b6860",  # MistralLMHead.forward, NLP 3.0.0b4
        "df3c19c5d22d",  # MixtralLMHead.forward, NLP 3.0.0b4
        "5ff361c85ff1",  # DeepseekV2LMHead.forward, NLP 3.0.0b4
        "cf541f166246",  # LlamaLMHead.forward, formers 0.4.1
        "bbe041c437b0",  # LMHead.forward, formers 0.4.1 to 1.2.0
    },
    "sampler": {
        "a0128ffbfd1e",  # GenerationMixin.sample, NLP 3.0.0b4
        "b99f8c5cb87c",  # GenerationMixin.sample, formers 0.4.1 to 1.2.0
    },
}
_DESIGN_OF = {code: design for design, codes in DESIGNS.items() for code in codes}
_PADDLE = f"{Path(paddle.__file__).parent}/"
_IGNORED_FIELDS = {"annotation", "returns", "decorator_list"}


def design_of(method: Any) -> str | None:
    """The key of `DESIGNS` that lists this function, or None."""
    return _DESIGN_OF.get(fingerprint(method))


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

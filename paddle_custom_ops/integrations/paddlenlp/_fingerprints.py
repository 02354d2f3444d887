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

# The fingerprints of the methods that each design has had in the tested releases.
DESIGNS = {
    "dense mask": "f72d880788cc 21c81bc862d6",
    "dense gate": "c20cb5a0c597 72fc88ccbaff 4d527d4579f3 2ba338630758",
    "caller": "a6f168fc1abc 040b376dffe1",
    "sorting": "ac0a7531e2bf",
    "mixtral": "307eb926b1bf",
    "qwen2": "e1a2930503a7 cdfe3de24aa9 5f89ca810a65",
    "qwen3": "6f565a4f0e15 200020f06b6e ddabaef93184",
    "router": "3c68fd3dc5f1 8bbb50194179",
    "router that runs idle experts": "908e9a2a6a2d",
    "ernie": "97ec0e30e0f6 ff916bc373af a8dfb04c2e50 985d2dbe9afb 4c701a3843c2 5bf22ed1c35e",
    "ernie gate": "3dd4c7cace48",
    "group router": "2f9418cde5d6 008e4819d49c 685c0b120b84",
    "stacked": "3b3f21683732",
    "gpt-oss": "7ff8f00d200b",
    "gated mlp": "8be0171296cb 8751c399eec8 26947cc1359f 74102a732f4e 3fdde528ddb7 4e3d6188e9db",
    "head": (
        "7829d2c6a60a 56a8d3b0ef65 018ba634d650 01e58b9b6860 df3c19c5d22d 5ff361c85ff1 "
        "cf541f166246 bbe041c437b0"
    ),
    "sampler": "a0128ffbfd1e b99f8c5cb87c",
}
_DESIGN_OF = {code: design for design, codes in DESIGNS.items() for code in codes.split()}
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

"""Imports and includes run one way: from a layer to itself, or to those listed after it."""

import ast
import re

from support.checkout import ROOT

PYTHON = [
    {"__init__", "__main__", "_samples"},
    {"integrations"},
    {"models"},
    {"quantization"},
    {"moe"},
    {"transformer", "scatter", "penalties", "sampling"},
    {"formats"},
    {"_checks"},
    {"_paddle"},
]
NATIVE = [
    {"legacy", "models"},
    {"moe"},
    {"transformer", "scatter", "quantization", "penalties", "sampling"},
    {"binding"},
    {"gemm"},
    {"formats"},
    {"cpu", "gpu", "core"},
]


def upward(layers, uses):
    depth = {name: i for i, names in enumerate(layers) for name in names}
    return [(path, used) for path, user, used in uses if depth[used] < depth[user]]


def test_python_imports_run_down():
    package, uses = ROOT / "paddle_custom_ops", []
    for path in package.rglob("*.py"):
        parts = path.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module] if node.module else [alias.name for alias in node.names]
                used = {name.split(".")[0] for name in names} - {"__version__"}
                uses += [(path.name, parts[0], name) for name in used]
    assert len(uses) > 100
    assert upward(PYTHON, uses) == []


def test_includes_run_down_and_kernels_know_no_paddle():
    uses = []
    for path in ROOT.glob("csrc/**/*.[ch]*"):
        included = re.findall(r'#include "(\w+)/', path.read_text())
        folder = path.relative_to(ROOT / "csrc").parts[0]
        uses += [(path.name, folder, name) for name in included if name != "paddle"]
        if re.search(r"_(cpu|gpu|sm90)\.", path.name):
            assert not {"paddle", "binding"} & set(included), path
    assert len(uses) > 100
    assert upward(NATIVE, uses) == []

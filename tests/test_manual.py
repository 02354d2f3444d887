"""Every example runs: those in docstrings, in the manual and in examples/. Every link resolves."""

import doctest
import importlib
import pkgutil
import re

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.communication.group import Group

import paddle_custom_ops as pco
from support import assert_same_bits, manual, reference, tensor

TESTS = "".join(path.read_text() for path in manual.ROOT.glob("tests/**/*.py"))


def test_docstring_examples():
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs={"paddle": paddle, "pco": pco})
        for _, name, _ in pkgutil.walk_packages(pco.__path__, "paddle_custom_ops.")
        if not name.endswith("._lib")
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 0


@pytest.mark.parametrize(
    "page", [n for n, path in manual.PAGES.items() if ">>>" in path.read_text()]
)
def test_doctests(page):
    text = manual.PAGES[page].read_text().replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, {}, page, str(manual.PAGES[page]), 0)
    assert doctest.DocTestRunner().run(examples).failed == 0


def test_some_test_runs_each_other_block():
    calls = re.findall(r'manual\.run\(\s*"([^"]+)",\s*"([^"]+)"', TESTS)
    blocks = {block for page in manual.PAGES for block in manual.plain_blocks(page)}
    assert {manual.find(*call) for call in calls} == blocks


def test_some_test_runs_each_example_file():
    files = {path.name for path in manual.ROOT.glob("examples/*.py")}
    assert set(re.findall(r'examples\.run\("(\w+\.py)"', TESTS)) == files - {"common.py"}


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def anchors(path):
    """The anchors that GitHub gives to a page's headings. It numbers those that repeat."""
    headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{n}" if n else name for name in names for n in range(names.count(name))}


def test_relative_links_point_at_files_and_headings_that_exist():
    broken = []
    for page in [manual.ROOT / "README.md", *sorted(manual.ROOT.glob("docs/**/*.md"))]:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose(page)):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (
                anchor and target.suffix == ".md" and anchor not in anchors(target)
            ):
                broken.append(f"{page.relative_to(manual.ROOT)}: {link}")
    assert not broken, "\n".join(broken)


def test_a_training_step_reaches_the_gate_through_the_balance():
    layer = pco.moe.MoELayer(
        nn.Linear(8, 4), [nn.Linear(8, 8) for _ in range(4)], k=1, normalize=False
    )
    x = paddle.randn([5, 8])
    manual.run("moe.md", "task_loss", layer=layer, x=x, task_loss=lambda y: 0 * y.sum())
    assert layer.gate.weight.grad.numpy().any()


def test_making_a_layer_on_a_rank(monkeypatch):
    """As the first of two ranks. test_expert_parallel.py has real ones."""
    monkeypatch.setattr(paddle.distributed, "init_parallel_env", lambda: Group(0, 1, [0, 1]))
    names = {"Expert": lambda: nn.Linear(8, 8), "n_expert": 6, "gate": nn.Linear(8, 6)}
    layer = manual.run("moe.md", "init_parallel_env", paddle=paddle, pco=pco, **names)["layer"]
    assert [expert.weight.no_sync for expert in layer.experts] == [True] * 3


def test_storing_a_quantized_tensor(rng, tmp_path):
    x = rng.standard_normal((3, 5), np.float32)
    names = {"q": pco.quantize(tensor(x)), "path": str(tmp_path / "q.pdparams")}
    q = manual.run("quantization.md", "paddle.save", paddle=paddle, pco=pco, **names)["q"]
    assert q is not names["q"]
    assert_same_bits(pco.dequantize(q), reference.quantize(x, "fp8_e4m3", 128)[2])

"""Each guide's program runs and does what the guide says. The programs also check themselves."""

import re
import shutil

import paddle
import pytest

from support import PADDLE_3, guides, manual
from support.checkout import ROOT


def test_some_test_runs_each_guide():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    assert set(re.findall(r'guides\.run\("([^"]+)"', tests)) == set(guides.GUIDES)


@pytest.mark.parametrize("command", guides.blocks("train-moe.md", "sh")[0].splitlines())
def test_training(command, tmp_path):
    losses = guides.losses(guides.run("train-moe.md", tmp_path, command))
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 4
    state = paddle.load(str(tmp_path / "block.pdparams"))
    assert list(state["experts.down_proj"].shape) == [16, 16, 32]


def test_quantizing(tmp_path):
    def edit(program):
        return program if PADDLE_3 else program.replace(".json", ".pdmodel")

    output = guides.run("quantize.md", tmp_path, edit=edit)
    assert "4.5 MB saved. Left: {'moe.gate'" in output
    assert 0 < float(re.search(r"Relative error: (.+)", output)[1]) < 0.2
    assert "Served: [" in output


def test_sampling(tmp_path):
    *rows, alone = guides.run("sample.md", tmp_path).splitlines()[-4:]
    assert [row.count(",") for row in rows] == [11] * 3
    assert alone == f"Alone: {rows[2]}"


@pytest.mark.hub
def test_the_readme_takes_a_name_to_tokens(capsys):
    manual.run("README.md", "models.load")
    assert capsys.readouterr().out == " the capital of the country.\n\n\n"


@pytest.mark.hub
def test_generating(tmp_path):
    output = guides.run("generate.md", tmp_path)
    assert "Greedy:  the capital of the country.\n" in output  # As transformers continues it.
    assert "Quantized:  the capital of" in output


@pytest.mark.hub
def test_tuning(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    commands = "".join(["set -e\n", *guides.blocks("finetune.md", "sh")])
    output = guides.run("finetune.md", tmp_path, commands)
    assert len(guides.losses(output)) == 12
    assert output.endswith("Answer: A heron named Quill.\n")

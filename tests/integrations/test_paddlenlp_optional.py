"""What holds with or without PaddleNLP."""

import subprocess
import sys

import paddle
import pytest

from paddle_custom_ops.integrations.paddlenlp import accelerate


def test_importing_the_integrations_imports_neither_package(tmp_path):
    program = (
        "from paddle_custom_ops.integrations import incubate, paddlenlp; import sys;"
        "print([name for name in ('paddlenlp', 'paddleformers') if name in sys.modules])"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.splitlines()[-1] == "[]"


def test_a_model_without_a_block_is_an_error():
    with pytest.raises(ValueError, match="accelerate: Linear has no MoE block"):
        accelerate(paddle.nn.Linear(2, 2))


def test_only_layers_are_taken():
    with pytest.raises(TypeError, match=r"accelerate: model must be an nn\.Layer, but is str"):
        accelerate("Qwen/Qwen1.5-MoE-A2.7B")

"""examples/quantize_weights.py, on a small file."""

import runpy

import numpy as np
import pytest

from paddle_custom_ops.quantization.schemes import FORMATS
from support import bfloat16
from support.checkout import ROOT
from test_quantized_linear import normal, rounded

files = pytest.importorskip("safetensors.numpy", reason="the example needs safetensors")
main = runpy.run_path(str(ROOT / "examples/quantize_weights.py"))["main"]


@pytest.mark.parametrize(
    ("dtype", "inputs_first"), [(np.float32, False), (np.float16, True), (bfloat16, False)]
)
def test_sizes_and_errors(rng, tmp_path, capsys, dtype, inputs_first):
    weight = normal(rng, 64, 24).astype(dtype)
    stored = {
        "dense.weight": weight if inputs_first else weight.T.copy(),
        "dense.bias": normal(rng, 24),
        "embeddings.weight": normal(rng, 9, 64),
        "positions": np.zeros((1, 9), np.int64),
    }
    files.save_file(stored, tmp_path / "model.safetensors")
    main([str(tmp_path), "--group-size", "32", *["--inputs-first"] * inputs_first])
    out = capsys.readouterr().out
    weight = weight.astype(np.float32)
    error = np.linalg.norm(rounded(weight, "fp4_e2m1", 32) - weight) / np.linalg.norm(weight)
    assert "1 layers, 1,536 weights" in out
    assert f"| `fp4_e2m1` | 0.00 | 5.00 | {error:.2%} | {error:.2%} |" in out
    assert set(out.split("`")[1::2]) == set(FORMATS)


def test_a_folder_without_weights(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path)])
    assert "has no *.safetensors" in capsys.readouterr().err

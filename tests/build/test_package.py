"""The package as a whole: its self-check and the guard at import."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

import paddle_custom_ops as pco
from paddle_custom_ops import __main__ as self_check
from paddle_custom_ops._paddle import library
from support import tensor
from support.checkout import ROOT


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def test_self_check_passes(tmp_path):
    result = python("-m", "paddle_custom_ops", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Paddle {paddle.__version__}" in result.stdout
    assert "prune_gate_by_capacity" in result.stdout


def test_self_check_notices_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(pco, "limit_by_capacity", lambda *_: tensor([0]))
    assert self_check.main() == 1
    assert "FAILED limit_by_capacity" in capsys.readouterr().out


def test_import_under_another_paddle_names_both_and_the_cure(tmp_path):
    copy = shutil.copytree(Path(pco.__file__).parent, tmp_path / "paddle_custom_ops")
    record = json.loads((copy / "_build.json").read_text())
    (copy / "_build.json").write_text(json.dumps({**record, "paddle": "2.5.9"}))
    message = python("-c", "import paddle_custom_ops", cwd=tmp_path).stderr.splitlines()[-1]
    assert message.startswith("ImportError")
    for part in ("Paddle 2.5.9", f"Paddle {paddle.__version__}", "pip install --force-reinstall"):
        assert part in message


@pytest.mark.parametrize(("rocm", "backend"), [(True, "rocm"), (False, "cuda")])
def test_a_rocm_paddle_is_told_from_a_cuda_one(monkeypatch, rocm, backend):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: rocm)
    monkeypatch.setattr(paddle, "__version__", "2.5.9")
    with pytest.raises(ImportError, match=rf"but Paddle 2.5.9 \({backend}, "):
        library._load()


def test_every_gpu_kernel_waits_for_the_one_before():
    """Kernels are launched early, so one without this call would race, and mostly get away."""
    wait, late = "gpu::wait_for_previous_kernel(", []
    for path in sorted(ROOT.glob("csrc/**/*.cu*")):
        for body in re.findall(r"__global__[^{]*{\s*(.*?)\n}\n", path.read_text(), re.DOTALL):
            assert wait in body, path
            if not re.match(rf"((__shared__|constexpr) .*\s+)*{re.escape(wait)}", body):
                late.append(f"{path.parent.name}/{path.name}")
    # These first do what needs no input.
    folders, names = ("attention", "dense", "quantized"), ("mma_gpu.cu", "wgmma_sm90.cu")
    others = ["attention/attention_gpu.cu", "transformer/append_gpu.cu", "transformer/norm_gpu.cu"]
    others += ["fp8/round_gpu.cu", "fp8/wgmma_sm90.cu", "large/wgmma_sm90.cu"]
    assert sorted(late) == sorted([f"{a}/{b}" for a in folders for b in names] + others)


def test_process_groups_are_freed_at_exit(tmp_path):
    """One that is not leaves a thread running, in which rank 0 sometimes crashes."""
    program = """if True:
        import functools, os, paddle_custom_ops
        from paddle.distributed.communication import group
        backend = type("Backend", (), {"__del__": functools.partial(os.write, 1, b"freed")})
        group._add_new_group(group.Group(0, 0, [0, 1], pg=backend()))
        del group
    """
    result = python("-c", program, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "freed"), result.stderr

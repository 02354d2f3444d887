"""Builds for ROCm with a real toolchain and loads the result. Nothing runs on an AMD GPU."""

import collections
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.rocm

ROOT = Path(__file__).parents[1]
ARCHS = ["gfx906", "gfx90a", "gfx1030"]
LIST_OPS = """
import paddle, paddle_custom_ops as pco
print(pco._native.BUILD["backend"], *(p.type for p in paddle.base.framework.get_all_op_protos()))
"""


def python(source, *arguments, **variables):
    # The host's code is tested elsewhere, so it need not be optimized here.
    settings = {"PADDLE_ROCM_ARCH_LIST": ";".join(ARCHS), "PCO_EXTRA_FLAGS": "-O0", **variables}
    return subprocess.run(
        [sys.executable, ROOT / "tests/as_rocm_paddle.py", *arguments],
        cwd=source,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def build(source, **variables):
    return python(source, "setup.py", "build_ext", "--inplace", **variables)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    left_out = shutil.ignore_patterns(".*", "build", "*.so", "_build.json")
    copy = shutil.copytree(ROOT, tmp_path_factory.mktemp("rocm") / "source", ignore=left_out)
    result = build(copy)
    assert result.returncode == 0, result.stdout
    return copy


def test_the_library_loads_and_registers_every_op(source):
    (source / "list_ops.py").write_text(LIST_OPS)
    result = python(source, "list_ops.py")
    assert result.returncode == 0, result.stdout
    backend, *registered = result.stdout.splitlines()[-1].split()
    bindings = "".join(path.read_text() for path in ROOT.glob("csrc/*/*.cc"))
    declared = set(re.findall(r"PD_BUILD_OP\((\w+)\)", bindings))
    assert backend == "rocm"
    assert "pco_masked_scatter" in declared
    assert declared <= set(registered)


def test_each_architecture_has_every_kernel(source):
    library = source / "paddle_custom_ops/_lib.so"
    listing = subprocess.check_output(["roc-obj-ls", library], text=True)
    contents, code = library.read_bytes(), collections.defaultdict(bytes)
    for arch, offset, size in re.findall(r"--(gfx\w+)\s.*offset=(\d+)&size=(\d+)", listing):
        code[arch] += contents[int(offset) :][: int(size)]
    sources = "".join(path.read_text() for path in ROOT.glob("csrc/*/*.cu*"))
    kernels = re.findall(r"__global__[^{]*?(\w+_kernel)\(", sources)
    assert len(kernels) == sources.count("__global__")
    assert sorted(code) == sorted(ARCHS)
    assert [(a, k) for a in ARCHS for k in kernels if f"{len(k)}{k}".encode() not in code[a]] == []


def test_a_cuda_only_call_fails_the_build(source):
    path = source / "csrc/scatter/gpu_select.cu"
    planted = "gpu::begin_kernel(); __match_any_sync(~0u, 0);"
    path.write_text(path.read_text().replace("gpu::begin_kernel();", planted, 1))
    result = build(source)
    assert result.returncode != 0
    assert "undeclared identifier '__match_any_sync'" in result.stdout

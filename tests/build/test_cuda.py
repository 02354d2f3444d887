"""Builds for CUDA. With a CPU Paddle, that Paddle stands in for its own GPU build."""

import os
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import paddle
import pytest

from support import HAS_GPU
from support.checkout import ROOT, copy_into, drop_ops, run

pytestmark = pytest.mark.cuda

HERE = Path(__file__).parent
CALL = """
import paddle_custom_ops._paddle.ops as ops, paddle
print(ops.call("pco_probe", paddle.to_tensor([0]))[0].tolist())
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The sources, with the small op of probe/ in place of all the others."""
    copy = drop_ops(copy_into(tmp_path_factory.mktemp("cuda")))
    shutil.copytree(HERE / "probe", copy / "csrc/probe")
    (copy / "call.py").write_text(CALL)
    return copy


def python(source, *arguments, **variables):
    stand_in = [] if paddle.is_compiled_with_cuda() else [HERE / "as_gpu_paddle.py", "cuda"]
    return run(sys.executable, *stand_in, *arguments, cwd=source, **variables)


@pytest.mark.parametrize(
    ("archs", "on_hopper"), [("8.0", [800, 0]), ("8.5;8.9", [890, 0]), ("8.0;9.0", [0x90A, 1])]
)
def test_a_file_for_hopper_is_built_and_chosen_only_for_hopper(source, archs, on_hopper):
    settings = {"PADDLE_CUDA_ARCH_LIST": archs, "PCO_EXTRA_FLAGS": "-O0"}
    python(source, "setup.py", "build_ext", "--inplace", **settings)
    library = (source / "paddle_custom_ops/_lib.so").read_bytes()
    assert b"portable_kernel" in library
    assert (b"hopper_kernel" in library) == ("9.0" in archs)
    if not HAS_GPU:
        assert "[0, 0]" in python(source, "call.py")
    elif paddle.device.cuda.get_device_capability() == (9, 0):
        assert str(on_hopper) in python(source, "call.py")


def test_the_bindings_compile_against_paddles_gpu_declarations(tmp_path):
    """The build hides these declarations from all files but one. Here every binding sees them.

    They need the headers of cuBLAS, cuDNN, cuFFT, cuRAND, cuSOLVER and cuSPARSE, whose folders
    .ci/cuda lists in NVIDIA_HEADERS.
    """
    include = paddle.sysconfig.get_include()
    command = [
        "g++",
        "-std=c++17",
        "-w",
        f"-I{include}",
        f"-I{include}/third_party",
        f"-I{sysconfig.get_paths()['include']}",
    ]
    command += ["-Icsrc", "-DPADDLE_NO_PYTHON", "-DPCO_WITH_GPU", "-DPADDLE_WITH_CUDA"]
    headers = os.environ["NVIDIA_HEADERS"]
    # Reading Paddle's headers once saves most of the time.
    header = tmp_path / "shared.h"
    header.write_text('#include "binding/register.h"\n#include "paddle/extension.h"\n')
    assert run(*command, "-x", "c++-header", header, cwd=ROOT, CPATH=headers) == ""
    command += ["-fsyntax-only", "-include", header]
    bindings = {*ROOT.glob("csrc/binding/*.cc"), *ROOT.glob("csrc/**/*_op.cc")}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outputs = list(
            pool.map(lambda path: run(*command, path, cwd=ROOT, CPATH=headers), bindings)
        )
    assert set(outputs) == {""}

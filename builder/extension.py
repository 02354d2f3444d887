"""Describes the operator library to `paddle.utils.cpp_extension`, and builds it."""

from __future__ import annotations

import contextlib
import io
import json
import os
from pathlib import Path
from typing import Any
from unittest import mock

import paddle
from paddle.utils.cpp_extension import cpp_extension
from setuptools import Extension
from setuptools.command.build_ext import build_ext

from builder import cuda, ninja

_SOURCES = Path("csrc")
_RECORD = "_build.json"
_COMMON_FLAGS = ["-std=c++17", "-O3", "-DPADDLE_NO_PYTHON"]
# No -march: the library must run on other CPUs. No contraction, here or on the GPU: results
# must not depend on where a compiler fuses a multiplication and an addition. Without traps, loops
# that compare floats can vectorize.
_HOST_FLAGS = [
    "-g0",
    "-fopenmp",
    "-ffp-contract=off",
    "-fno-trapping-math",
    f"-ffile-prefix-map={Path.cwd()}/=",
]


def backend() -> str:
    """The backend follows the installed Paddle, unless PCO_CPU_ONLY is set."""
    if os.environ.get("PCO_CPU_ONLY", "0") not in ("", "0"):
        return "cpu"
    if paddle.is_compiled_with_rocm():
        raise SystemExit(
            "paddle-custom-ops: there is no ROCm build. Set PCO_CPU_ONLY=1 for the CPU kernels."
        )
    return "cuda" if paddle.is_compiled_with_cuda() else "cpu"


def library() -> Extension:
    """Every source under csrc/, so that a new family touches no build file."""
    return Extension("paddle_custom_ops._lib", _sources(".cc"))


def _sources(suffix: str) -> list[str]:
    return sorted(str(path) for path in _SOURCES.glob(f"*/*{suffix}"))


def _visible_archs() -> list[int]:
    gpus = range(paddle.device.cuda.device_count())
    return [
        10 * major + minor for major, minor in map(paddle.device.cuda.get_device_capability, gpus)
    ]


def _configure(plain: Extension) -> Extension:
    """Add Paddle's and the backend's sources, headers, flags and libraries."""
    flags = {"cxx": _COMMON_FLAGS + _HOST_FLAGS, "nvcc": [*_COMMON_FLAGS, "-fmad=false"]}
    options = {"include_dirs": [str(_SOURCES.resolve())], "extra_compile_args": flags}
    # Paddle 3 would add flags of its own for this variable, and no PTX.
    requested_archs = os.environ.pop(cuda.ARCH_VARIABLE, "")
    if backend() == "cuda":
        home = cuda.find_home()
        os.environ["CUDA_HOME"] = cpp_extension.CUDA_HOME = str(home)
        flags["nvcc"] += cuda.arch_flags(
            requested_archs, _visible_archs(), cuda.supported_archs(home)
        )
        flags["cxx"] += ["-DPCO_WITH_GPU", f"-I{home}/include/cccl"]
        extension = cpp_extension.CUDAExtension(_sources(".cu") + plain.sources, **options)
        # A static runtime frees the installed library from the toolkit that built it.
        extension.extra_link_args.remove("-lcudart")
        extension.extra_link_args += ["-lcudart_static", "-ldl", "-lrt", "-lpthread"]
    else:
        extension = cpp_extension.CppExtension(plain.sources, **options)
    # Where Paddle brings an OpenMP runtime, share it and its thread count.
    if not Path(paddle.sysconfig.get_lib(), "libiomp5.so").exists():
        extension.extra_link_args.append("-fopenmp")
    return extension


class BuildLibrary(cpp_extension.BuildExtension):
    """Paddle's build command writes the compile lines, and ninja runs them.

    Left alone, that command recompiles everything, on one core in 2.6, and in 3.3 it swallows
    compile errors. It also adds a generated Python stub and renames the library.
    """

    def run(self) -> None:
        build_ext.run(self)
        record = {"paddle": paddle.__version__, "commit": paddle.version.commit}
        record["paddle_backend"] = "cuda" if paddle.is_compiled_with_cuda() else "cpu"
        record["backend"] = backend()
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        (folder / _RECORD).write_text(json.dumps(record))

    def _record_op_info(self) -> None:
        # Keeps PADDLE_WITH_CUDA from the host files: see csrc/common/op_stream.cc.
        self.contain_cuda_file = False

    def build_extension(self, plain: Extension) -> None:
        extension = _configure(plain)
        commands = {source: self._compile_line(source, extension) for source in extension.sources}
        folder = Path("build", f"objects-paddle-{paddle.__version__}-{backend()}").resolve()
        target = Path(self.get_ext_fullpath(plain.name))
        # Paddle's stamp file would slip into the wheel.
        target.with_name("version.txt").unlink(missing_ok=True)
        target.unlink(missing_ok=True)
        self.compiler.link_shared_object(
            ninja.compile_objects(commands, folder),
            str(target),
            library_dirs=extension.library_dirs,
            extra_postargs=extension.extra_link_args,
            target_lang="c++",
        )

    def _compile_line(self, source: str, extension: Extension) -> list[str]:
        """The command that Paddle would run for `source`, less its output."""
        lines: list[list[str]] = []

        def record(line: list[Any], **_: Any) -> None:
            lines.append([str(word) for word in line])

        # setuptools starts the compiler through `spawn` or `call`, depending on its version.
        recording = mock.patch.multiple(self.compiler, create=True, spawn=record, call=record)
        with recording, contextlib.redirect_stdout(io.StringIO()):  # Paddle claims success there.
            self.compiler.compile(
                [source],
                output_dir=os.path.abspath(self.build_temp),
                include_dirs=extension.include_dirs,
                extra_postargs=extension.extra_compile_args,
            )
        (line,) = lines
        output = line.index("-o")
        return line[:output] + line[output + 2 :]

"""Describes the operator library to `paddle.utils.cpp_extension`, and builds it."""

from __future__ import annotations

import contextlib
import io
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import paddle
from paddle.utils.cpp_extension import cpp_extension
from setuptools import Extension
from setuptools.command.build_ext import build_ext

from builder import cuda, cutlass, headers, ninja, rocm, settings, sources

_SOURCES = Path("csrc")
_RECORD = "_build.json"
_COMMON_FLAGS = ["-std=c++17", "-O3", "-DPADDLE_NO_PYTHON"]
# No -march: the library must run on other CPUs. Without traps, loops that compare floats vectorize.
_HOST_FLAGS = ["-g0", "-fopenmp", "-fno-trapping-math", f"-ffile-prefix-map={Path.cwd()}/="]


def paddle_backend() -> str:
    if paddle.is_compiled_with_rocm():  # Such a Paddle claims CUDA too.
        return "rocm"
    return "cuda" if paddle.is_compiled_with_cuda() else "cpu"


def backend() -> str:
    """The backend follows the installed Paddle, unless PCO_CPU_ONLY is set."""
    return "cpu" if settings.cpu_only() else paddle_backend()


def library() -> Extension:
    """The host's sources. `BuildLibrary` adds the rest, once it is asked to compile."""
    return Extension("paddle_custom_ops._lib", sources.find(_SOURCES, ".cc"))


def _extra_flags() -> list[str]:
    return shlex.split(os.environ.get("PCO_EXTRA_FLAGS", ""))


def _visible_archs() -> list[int]:
    gpus = range(paddle.device.cuda.device_count())
    return [
        10 * major + minor for major, minor in map(paddle.device.cuda.get_device_capability, gpus)
    ]


def _for_cuda(host_sources: list[str], requested_archs: str) -> Extension:
    toolkit = cuda.find_toolkit()
    os.environ["CUDA_HOME"] = cpp_extension.CUDA_HOME = str(toolkit.home)
    supported = cuda.supported_archs(toolkit.home)
    if visible := _visible_archs():
        cuda.check_against_driver(toolkit.home, cuda.driver_version(), paddle.version.cuda())
    archs = cuda.choose_archs(requested_archs, visible, supported)
    portable = settings.portable()
    with_sm90 = 90 in archs and not portable and cuda.knows_sm90a(toolkit.home)
    macros = ["-DPCO_PORTABLE"] * portable + ["-DPCO_WITH_SM90"] * with_sm90
    extension = cpp_extension.CUDAExtension(
        sources.find(_SOURCES, ".cu", with_sm90) + host_sources,
        include_dirs=[str(_SOURCES.resolve()), str(toolkit.include)],
        extra_compile_args={
            "cxx": [*_COMMON_FLAGS, *_HOST_FLAGS, *macros, "-DPCO_WITH_GPU"],
            "nvcc": [*_COMMON_FLAGS, *macros, *cuda.arch_flags(archs, supported)],
        },
    )
    extension.record = {"archs": sorted(archs), "portable": portable}
    # A static runtime frees the installed library from the toolkit that built it.
    extension.extra_link_args.remove("-lcudart")
    extension.extra_link_args += [str(toolkit.runtime), "-ldl", "-lrt", "-lpthread"]
    return extension


def _for_rocm(host_sources: list[str], folder: Path) -> Extension:
    home = rocm.find_home()
    os.environ["ROCM_HOME"] = cpp_extension.ROCM_HOME = str(home)
    os.environ.setdefault("HIP_PLATFORM", "amd")
    archs = rocm.arch_flags(os.environ.get(rocm.ARCH_VARIABLE, ""), rocm.visible_archs(home))
    hipified = rocm.hipify(rocm.find_hipify(home), _SOURCES, folder / "hipified")
    return cpp_extension.CUDAExtension(
        sources.find(hipified, ".cu") + host_sources,
        include_dirs=[str(_SOURCES.resolve())],
        extra_compile_args={
            "cxx": [*_COMMON_FLAGS, *_HOST_FLAGS, "-DPCO_WITH_GPU", "-D__HIP_PLATFORM_AMD__"],
            # -iquote comes before any -I, so the GPU sources get the hipified headers.
            "hipcc": [*_COMMON_FLAGS, *rocm.FLAGS, *archs, f"-iquote{hipified}"],
        },
    )


def _configure(plain: Extension, folder: Path) -> Extension:
    """Add Paddle's and the backend's sources, headers, flags and libraries."""
    # Paddle 3 would add flags of its own for this variable, and no PTX.
    requested_archs = os.environ.pop(cuda.ARCH_VARIABLE, "")
    if backend() == "cuda":
        extension = _for_cuda(plain.sources, requested_archs)
    elif backend() == "rocm":
        extension = _for_rocm(plain.sources, folder)
    else:
        extension = cpp_extension.CppExtension(
            plain.sources,
            include_dirs=[str(_SOURCES.resolve())],
            extra_compile_args={"cxx": _COMMON_FLAGS + _HOST_FLAGS},
        )
    extension.extra_link_args += _extra_flags()
    # Where Paddle brings an OpenMP runtime, share it and its thread count.
    if not Path(paddle.sysconfig.get_lib(), "libiomp5.so").exists():
        extension.extra_link_args.append("-fopenmp")
    return extension


def _with_stable_headers(line: list[str]) -> list[str]:
    """The command, with no path of the environment that pip builds in."""
    own = paddle.sysconfig.get_include()
    name = f"paddle-{paddle.__version__}-{paddle_backend()}-{paddle.version.commit[:8]}"
    copy = headers.stable_copy(Path(own), name)
    words = [word.replace(own, str(copy)) for word in line if word != f"-I{sys.prefix}/include"]
    return [*words, f"-I{headers.of_python()}"]


def _adapt(line: list[str], source: str) -> list[str]:
    """Turn Paddle's command for a source into the one to run."""
    line = _with_stable_headers(line)
    if not source.endswith(".cu"):
        return line + sources.own_flags(source, "cxx") + _extra_flags()
    if backend() == "rocm":
        return rocm.without_paddles_targets(line) + sources.own_flags(source, "hipcc")
    if sources.is_sm90(source):
        line = [word for word in line if not word.startswith("-gencode")] + cuda.SM90_FLAGS
    if sources.uses_cutlass(source) and not settings.portable():
        line = line + cutlass.flags()
    return cuda.with_host_compiler(line) + sources.own_flags(source, "nvcc")


class BuildLibrary(cpp_extension.BuildExtension):
    """Paddle's build command writes the compile lines, and ninja runs them.

    Left alone, that command recompiles everything, on one core in 2.6, and in 3.3 it swallows
    compile errors. It also adds a generated Python stub and renames the library.
    """

    def run(self) -> None:
        build_ext.run(self)
        record = {"paddle": paddle.__version__, "commit": paddle.version.commit}
        record |= {"paddle_backend": paddle_backend(), "backend": backend()}
        record |= self._gpu_record
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        (folder / _RECORD).write_text(json.dumps(record))

    def _record_op_info(self) -> None:
        # Keeps Paddle's GPU macros from the host files: see csrc/binding/stream.cc.
        self.contain_cuda_file = False

    def build_extension(self, plain: Extension) -> None:
        folder = Path("build", f"objects-paddle-{paddle.__version__}-{backend()}").resolve()
        extension = _configure(plain, folder)
        self._gpu_record: dict[str, Any] = getattr(extension, "record", {})
        commands = {s: _adapt(self._compile_line(s, extension), s) for s in extension.sources}
        # Reading Paddle's headers is most of the time that a binding takes.
        precompiled = {s: _SOURCES / "binding/register.h" for s in commands if s.endswith("_op.cc")}
        target = Path(self.get_ext_fullpath(plain.name))
        # Paddle's stamp file would slip into the wheel.
        target.with_name("version.txt").unlink(missing_ok=True)
        target.unlink(missing_ok=True)
        self.compiler.link_shared_object(
            ninja.compile_objects(commands, folder, precompiled),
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
        printed = io.StringIO()  # Paddle claims success there, and also reports its failures.
        with recording, contextlib.redirect_stdout(printed):
            self.compiler.compile(
                [source],
                output_dir=os.path.abspath(self.build_temp),
                include_dirs=extension.include_dirs,
                extra_postargs=extension.extra_compile_args,
            )
        if not lines:
            raise SystemExit(f"paddle-custom-ops: Paddle says: {printed.getvalue()}")
        (line,) = lines
        output = line.index("-o")
        return line[:output] + line[output + 2 :]

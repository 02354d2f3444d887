"""Finds the CUDA toolkit and picks the GPU architectures to compile for."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

ARCH_VARIABLE = "PADDLE_CUDA_ARCH_LIST"
OLDEST_ARCH = 70
# Volta to Blackwell. Code for 8.0 also runs on 8.6 and 8.9.
DEFAULT_ARCHS = (70, 75, 80, 90, 100, 120)
_JETSON_ARCHS = (72, 87, 101, 110)  # Never a stand-in for another: their code is for Jetsons.
SM90_FLAGS = ["-gencode=arch=compute_90a,code=sm_90a"]

_OR_CPU = "or set PCO_CPU_ONLY=1 to build without GPU kernels."


class Toolkit(NamedTuple):
    home: Path  # Its bin/ holds nvcc.
    include: Path
    runtime: Path  # The static runtime library.


def find_toolkit() -> Toolkit:
    """NVIDIA's installer, Linux distributions, conda-forge and PyPI each have their own layout."""
    nvcc = _find_nvcc()
    # The nvcc on PATH may be a wrapper script, so ask it where the toolkit is.
    plan = subprocess.run(
        [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True
    )
    roots = [*map(Path, re.findall(r"\bTOP=(.+)", plan.stderr)), nvcc.parents[1]]
    header = _find_file(roots, ["include"], "cuda_runtime.h")
    runtime = _find_file(roots, ["lib64", "lib", "lib/*-linux-gnu"], "libcudart_static.a")
    # Paddle runs <home>/bin/nvcc. A wrapper such as ccache's may be in a folder of another name.
    here = nvcc.parent if nvcc.parent.name == "bin" else re.findall(r"_HERE_=(.+)", plan.stderr)[0]
    return Toolkit(Path(here).parent, header.parent, runtime)


def _find_nvcc() -> Path:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        candidates = [f"{home}/bin/nvcc"]
    else:
        from_pypi = [str(p) for site in sys.path for p in Path(site).glob("nvidia/cu*/bin/nvcc")]
        candidates = ["nvcc", *from_pypi, "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, candidates)), None)
    if nvcc is None:
        raise SystemExit(
            "paddle-custom-ops: the installed Paddle is a CUDA build, but nvcc was not found "
            f"(tried {' and '.join(candidates)}). Install the CUDA toolkit and set CUDA_HOME, "
            + _OR_CPU
        )
    return Path(nvcc)


def _find_file(roots: Sequence[Path], folders: Sequence[str], name: str) -> Path:
    for root, folder in itertools.product(roots, folders):
        for path in root.glob(f"{folder}/{name}"):
            return path.parent.resolve() / name
    raise SystemExit(
        f"paddle-custom-ops: nvcc was found, but {name} is not under {roots[0]}. "
        f"Install the CUDA runtime's development files, {_OR_CPU}"
    )


def with_host_compiler(line: Sequence[str]) -> list[str]:
    """Paddle gives nvcc `-ccbin cc`, whatever the user has chosen."""
    words = shlex.split(os.environ.get("CC") or os.environ.get("CXX") or "cc")
    # nvcc takes one program, so leave out a launcher such as ccache, and any flags.
    *_, program = itertools.takewhile(lambda word: not word.startswith("-"), words)
    return [program if before == "-ccbin" else word for before, word in zip(["", *line], line)]


def driver_version() -> tuple[int, int]:
    """The newest CUDA release that the installed driver runs."""
    number = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000, number.value % 1000 // 10


def check_against_driver(home: Path, driver: tuple[int, int], paddles: str) -> None:
    """A driver runs every toolkit of its own major release, but none of a later one."""
    printed = subprocess.check_output([home / "bin/nvcc", "--version"], text=True)
    major, minor = map(int, re.findall(r"release (\d+)\.(\d+)", printed)[0])
    if major > driver[0]:
        raise SystemExit(
            f"paddle-custom-ops: the toolkit in {home} is CUDA {major}.{minor}, but this machine's "
            f"driver runs only up to CUDA {driver[0]}.{driver[1]}. Set CUDA_HOME to a toolkit like "
            f"Paddle's own, CUDA {paddles}: see docs/install.md. To build for another machine, set "
            "CUDA_VISIBLE_DEVICES to an empty string."
        )


def supported_archs(home: Path) -> list[int]:
    listing = subprocess.check_output([home / "bin/nvcc", "--list-gpu-arch"], text=True)
    return sorted({int(arch) for arch in re.findall(r"compute_(\d+)", listing)})


def knows_sm90a(home: Path) -> bool:
    return "sm_90a" in subprocess.check_output([home / "bin/nvcc", "--help"], text=True)


def choose_archs(requested: str, visible: Iterable[int], supported: Sequence[int]) -> set[int]:
    """The requested architectures, or else those of the visible GPUs, or else the default ones."""
    if requested.strip():
        archs = {_parse_arch(word) for word in re.findall(r"[^\s,;]+", requested)}
    else:
        archs = set(visible) or set(DEFAULT_ARCHS) & set(supported)
    oldest = min(arch for arch in supported if arch >= OLDEST_ARCH)
    if not archs or min(archs) < oldest:
        hint = " A V100 (7.0) needs CUDA 12 or older." if OLDEST_ARCH in archs else ""
        raise SystemExit(
            f"paddle-custom-ops: cannot compile for GPU architectures {sorted(archs)}.{hint} "
            f"Set {ARCH_VARIABLE} to {oldest / 10} or later, {_OR_CPU}"
        )
    return archs


def arch_flags(archs: set[int], supported: Sequence[int]) -> list[str]:
    """Machine code for each architecture, and PTX for the newest so that later GPUs run it too.

    One that nvcc does not know gets both for the nearest older one that it does.
    """
    known = {
        arch: max(s for s in supported if s == arch or (s < arch and s not in _JETSON_ARCHS))
        for arch in archs
    }
    ptx = {known[arch] for arch in archs if known[arch] != arch or arch == max(archs)}
    return [
        *(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in sorted({*known.values()})),
        *(f"-gencode=arch=compute_{arch},code=compute_{arch}" for arch in sorted(ptx)),
    ]


def _parse_arch(word: str) -> int:
    match = re.fullmatch(r"(\d+)\.?(\d)(\+PTX)?", word)
    if match is None:
        raise SystemExit(
            f"paddle-custom-ops: {ARCH_VARIABLE} must look like '8.0;9.0', but holds {word!r}"
        )
    return int(match[1] + match[2])

"""Finds ROCm, picks the GPU architectures to compile for, and translates the sources to HIP."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ARCH_VARIABLE = "PADDLE_ROCM_ARCH_LIST"
# The same bits as on the other devices need subnormals and exact division.
# Kernels view memory as several types, which nvcc allows.
FLAGS = [
    "-g0",
    "-fno-gpu-flush-denormals-to-zero",
    "-fhip-fp32-correctly-rounded-divide-sqrt",
    "-fno-strict-aliasing",
]

_ARCH = r"gfx[0-9a-f]{3,4}"
_OR_CPU = "or set PCO_CPU_ONLY=1 to build without GPU kernels."


def _first_program(candidates: Sequence[str | Path]) -> Path | None:
    found = next(filter(None, map(shutil.which, candidates)), None)
    return Path(found) if found else None


def find_home() -> Path:
    """The folder whose `bin` holds hipcc."""
    home = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH")
    candidates = [f"{home}/bin/hipcc"] if home else ["hipcc", "/opt/rocm/bin/hipcc"]
    hipcc = _first_program(candidates)
    if hipcc is None:
        raise SystemExit(
            "paddle-custom-ops: the installed Paddle is a ROCm build, but hipcc was not found "
            f"(tried {' and '.join(candidates)}). Install ROCm's hip-dev and hipcc packages and "
            f"set ROCM_PATH, {_OR_CPU}"
        )
    # AMD's packages put a link in /usr/bin, far from the headers.
    return Path(home) if home else hipcc.resolve().parents[1]


def find_hipify(home: Path) -> Path:
    folders = ("bin", "hip/bin", "libexec/hipify")
    hipify = _first_program([*(home / f / "hipify-perl" for f in folders), "hipify-perl"])
    if hipify is None:
        raise SystemExit(
            f"paddle-custom-ops: hipify-perl was not found under {home} or on PATH. Install ROCm's "
            f"hipify-clang package, which holds it, {_OR_CPU}"
        )
    return hipify


def visible_archs(home: Path) -> list[str]:
    rocminfo = _first_program([home / "bin/rocminfo", "rocminfo"])
    if rocminfo is None:
        return []
    listing = subprocess.run([rocminfo], capture_output=True, text=True).stdout
    return re.findall(rf"^\s*Name:\s+({_ARCH})\s*$", listing, re.MULTILINE)


def arch_flags(requested: str, visible: Sequence[str]) -> list[str]:
    """There is no default: code for one AMD architecture runs on no other."""
    archs = re.findall(r"[^\s,;]+", requested) or visible
    if not archs:
        raise SystemExit(
            f"paddle-custom-ops: rocminfo shows no GPU. Set {ARCH_VARIABLE} to the architectures "
            f"to compile for, such as 'gfx906;gfx90a', {_OR_CPU}"
        )
    for arch in archs:
        if not re.fullmatch(rf"{_ARCH}(:\w+[+-])*", arch):
            raise SystemExit(
                f"paddle-custom-ops: {ARCH_VARIABLE} must look like 'gfx906;gfx90a', "
                f"but holds {arch!r}"
            )
    return [f"--offload-arch={arch}" for arch in sorted(set(archs))]


def without_paddles_targets(line: Sequence[str]) -> list[str]:
    """Paddle adds nvcc's -Xcompiler, and fixed architectures that only Hygon's compiler knows."""
    return [w for w in line if w != "-Xcompiler" and not w.startswith("-amdgpu-target=")]


def _gpu_files(root: Path) -> set[Path]:
    return {p.relative_to(root) for p in root.rglob("*") if p.suffix in (".cu", ".cuh", ".h")}


def hipify(program: Path, sources: Path, folder: Path) -> Path:
    """Translate the GPU sources and all headers into `folder`. What did not change is left as it
    is, so that it is not compiled again."""
    names = _gpu_files(sources)
    for old in _gpu_files(folder) - names:
        (folder / old).unlink()

    def translate(name: Path) -> None:
        result = subprocess.run([program, sources / name], capture_output=True)
        if result.returncode != 0:
            raise SystemExit(
                f"paddle-custom-ops: {program} failed on {name}:\n{result.stderr.decode()}"
            )
        target = folder / name
        if not target.exists() or target.read_bytes() != result.stdout:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(result.stdout)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(translate, names))
    return folder

"""Finds the headers of CUTLASS, whose CuTe atoms the tensor-core kernels are built on."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
from pathlib import Path

from builder import headers

REQUIREMENT = "nvidia-cutlass==4.2.0.0"
PATH_VARIABLE = "CUTLASS_PATH"


def flags() -> list[str]:
    """For nvcc. Without NDEBUG, CuTe's assertions keep wgmma instructions from overlapping."""
    return ["-isystem", str(_find_include()), "-DNDEBUG", "--expt-relaxed-constexpr"]


def _find_include() -> Path:
    package = importlib.util.find_spec("cutlass_library")
    installed = Path(package.origin).with_name("source") if package and package.origin else None
    root = os.environ.get(PATH_VARIABLE) or installed
    if root and Path(root, "include/cute").is_dir():
        include = Path(root, "include").resolve()
        if root is not installed:
            return include
        name = f"cutlass-{importlib.metadata.version('nvidia-cutlass')}"
        return headers.stable_copy(include, name)
    raise SystemExit(
        "paddle-custom-ops: a CUDA build needs the headers of CUTLASS"
        + (f", but {root} has no include/cute. " if root else ". ")
        + f"Run `pip install --no-deps {REQUIREMENT}`, or set {PATH_VARIABLE} to a copy of CUTLASS."
    )

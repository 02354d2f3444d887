"""Finds the CUDA toolkit and picks the GPU architectures to compile for."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

ARCH_VARIABLE = "PADDLE_CUDA_ARCH_LIST"
OLDEST_ARCH = 75
# Turing to Blackwell. Code for 8.0 also runs on 8.6 and 8.9.
DEFAULT_ARCHS = (75, 80, 90, 100, 120)


def find_home() -> Path:
    """The toolkit's folder. nvcc is asked for it, since the one on PATH may be a wrapper script."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    candidates = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, candidates)), None)
    if nvcc is None:
        raise SystemExit(
            "paddle-custom-ops: the installed Paddle is a CUDA build, but nvcc was not found "
            f"(tried {' and '.join(candidates)}). Install the CUDA toolkit and set CUDA_HOME, "
            "or set PCO_CPU_ONLY=1 to build without GPU kernels."
        )
    if home:
        return Path(home)
    plan = subprocess.run(
        [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True
    )
    here = re.search(r"_HERE_=(.+)", plan.stderr)
    folders = [Path(here[1]).parent] if here else []
    # A distribution's package keeps nvcc apart from the headers, which are then beside the wrapper.
    return next((f for f in folders if (f / "include/cuda.h").exists()), Path(nvcc).parents[1])


def supported_archs(home: Path) -> list[int]:
    listing = subprocess.check_output([home / "bin/nvcc", "--list-gpu-arch"], text=True)
    return sorted({int(arch) for arch in re.findall(r"compute_(\d+)", listing)})


def arch_flags(requested: str, visible: Sequence[int], supported: Sequence[int]) -> list[str]:
    """Machine code for each architecture, and PTX for the newest so that later GPUs run it too."""
    if requested.strip():
        archs = {_parse_arch(word) for word in re.findall(r"[^\s,;]+", requested)}
    elif visible:
        # A GPU newer than nvcc runs the PTX of the newest architecture that nvcc knows.
        archs = {min(arch, max(supported)) for arch in visible}
    else:
        archs = set(DEFAULT_ARCHS) & set(supported)
    usable = [arch for arch in supported if arch >= OLDEST_ARCH]
    if not archs or not archs <= set(usable):
        raise SystemExit(
            f"paddle-custom-ops: cannot compile for GPU architectures {sorted(archs)}. "
            f"Set {ARCH_VARIABLE} to some of {usable}, or set PCO_CPU_ONLY=1."
        )
    flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in sorted(archs)]
    return [*flags, f"-gencode=arch=compute_{max(archs)},code=compute_{max(archs)}"]


def _parse_arch(word: str) -> int:
    match = re.fullmatch(r"(\d+)\.?(\d)(\+PTX)?", word)
    if match is None:
        raise SystemExit(
            f"paddle-custom-ops: {ARCH_VARIABLE} must look like '8.0;9.0', but holds {word!r}"
        )
    return int(match[1] + match[2])

"""Which files under csrc/ are compiled, and the flags that only some of them get."""

from __future__ import annotations

from pathlib import Path

# These kernels must give the same bits on every device, and multiply and then add floats. So their
# compilers may not fuse the two into one instruction, which rounds once instead of twice.
_UNFUSED = (
    "gemm/fp8/round_[cg]pu.*",
    "moe/permute/permute_[cg]pu.*",
    "moe/routing/top_k_[cg]pu.*",
    "penalties/token_[cg]pu.*",
    "quantization/quantize_*[cg]pu.*",
    "sampling/sample_[cg]pu.*",
    "transformer/append_[cg]pu.*",
    "transformer/rope_[cg]pu.*",
)
_ON_CUTLASS = ("dense/mma_gpu.cu", "attention/mma_gpu.cu", "wgmma_sm90.cu")
_NO_FUSING = {"cxx": "-ffp-contract=off", "hipcc": "-ffp-contract=off", "nvcc": "-fmad=false"}


def find(root: Path, suffix: str, with_sm90: bool = False) -> list[str]:
    """The sources at any depth, so that a new op or family touches no build file."""
    paths = map(str, root.rglob(f"*{suffix}"))
    return sorted(path for path in paths if with_sm90 or not is_sm90(path))


def is_sm90(source: str) -> bool:
    """Whether a file uses instructions that only Hopper has, such as wgmma."""
    return source.endswith("_sm90.cu")


def uses_cutlass(source: str) -> bool:
    return any(map(Path(source).match, _ON_CUTLASS))


def own_flags(source: str, compiler: str) -> list[str]:
    """A file's flags besides the common ones, for the compiler "cxx", "nvcc" or "hipcc"."""
    return [_NO_FUSING[compiler]] if any(map(Path(source).match, _UNFUSED)) else []

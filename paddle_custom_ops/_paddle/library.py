"""Loads the operator library."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core

_FOLDER = Path(__file__).parents[1]
_LIBRARY = _FOLDER / "_lib.so"
_REBUILD = (
    "Rebuild it from its source folder with: "
    "python -m pip install --force-reinstall --no-deps --no-cache-dir ."
)


def _paddle_backend() -> str:
    if paddle.is_compiled_with_rocm():  # First, because such a Paddle also claims CUDA.
        return "rocm"
    return "cuda" if paddle.is_compiled_with_cuda() else "cpu"


def _describe(build: dict[str, str]) -> str:
    return f"Paddle {build['paddle']} ({build['paddle_backend']}, commit {build['commit'][:8]})"


def _load() -> dict[str, Any]:
    """Load the library, unless it was built for another Paddle: that would kill the process."""
    record = _FOLDER / "_build.json"
    if not (_LIBRARY.exists() and record.exists()):
        raise ImportError(
            f"paddle_custom_ops has no compiled library in {_FOLDER}. If that is a source folder, "
            "run Python from another one, or install with: python -m pip install -e ."
        )
    build: dict[str, Any] = json.loads(record.read_text())
    running = {
        "paddle": paddle.__version__,
        "commit": paddle.version.commit,
        "paddle_backend": _paddle_backend(),
    }
    if _describe(build) != _describe(running):
        raise ImportError(
            f"paddle_custom_ops was built for {_describe(build)}, "
            f"but {_describe(running)} is installed. {_REBUILD}"
        )
    core.load_op_meta_info_and_register_op(str(_LIBRARY))
    return build


BUILD = _load()
# The same file as a Python module: see csrc/binding/module.cc.
NATIVE: Any = importlib.import_module("paddle_custom_ops._lib")

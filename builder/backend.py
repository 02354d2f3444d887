"""The PEP 517 backend: setuptools', with the build requirements that depend on the user's Paddle.

Paddle itself is one only where it is missing: a fixed requirement in pyproject.toml would build
against another Paddle than the user's. CUTLASS is one only for a CUDA build.
"""

from __future__ import annotations

import os
from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from builder import cutlass, find_paddle, settings

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    installed = find_paddle.make_importable()
    if installed is None:
        return [find_paddle.DEFAULT_REQUIREMENT]
    uses_cutlass = "gpu==" in installed and not (settings.cpu_only() or settings.portable())
    return [cutlass.REQUIREMENT] if uses_cutlass and not os.getenv(cutlass.PATH_VARIABLE) else []


get_requires_for_build_editable = get_requires_for_build_wheel

"""The PEP 517 backend: setuptools', with Paddle as a build requirement only where it is missing.

A fixed requirement in pyproject.toml would build against another Paddle than the user's.
"""

from __future__ import annotations

from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from builder import find_paddle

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
    return [] if find_paddle.make_importable() else [find_paddle.DEFAULT_REQUIREMENT]


get_requires_for_build_editable = get_requires_for_build_wheel

"""The environment variables that switch parts of the build off. docs/install.md describes them."""

from __future__ import annotations

import os


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def cpu_only() -> bool:
    return _is_set("PCO_CPU_ONLY")


def portable() -> bool:
    return _is_set("PCO_PORTABLE")

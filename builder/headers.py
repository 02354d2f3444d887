"""Finds the headers that are not ours, at paths that stay the same from one build to the next."""

from __future__ import annotations

import shutil
import sysconfig
import tempfile
from pathlib import Path


def stable_copy(source: Path, name: str) -> Path:
    """Copy a folder of headers once, and return the copy. `name` must hold its version.

    pip may install a build's requirements into a new temporary folder each time. Compiling against
    that would change every command line, and so compile everything again.
    """
    target = Path("build", "headers", name).resolve()
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            shutil.copytree(source, Path(scratch, "copy")).rename(target)
    return target


def of_python() -> Path:
    """The interpreter's own folder, which all its environments share."""
    folder = Path(sysconfig.get_paths()["include"])
    if not (folder / "Python.h").is_file():
        version = sysconfig.get_python_version()
        raise SystemExit(
            f"paddle-custom-ops: the build needs Python's headers, but {folder} has no Python.h. "
            f"Install python{version}-dev (Debian, Ubuntu) or python{version}-devel (Fedora, RHEL)."
        )
    return folder

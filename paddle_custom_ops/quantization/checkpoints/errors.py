"""The messages of `read_checkpoint`. Each names the file, and the tensor or setting at fault."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from .._files import Entry

OP = "read_checkpoint"


def bad_tensor(entry: Entry, fault: str) -> ValueError:
    return ValueError(f"{OP}: {entry.name!r} in {entry.path} {fault}")


def wrong_shape(entry: Entry, expected: object) -> ValueError:
    return bad_tensor(entry, f"must have shape {expected}, but has {entry.shape}")


def unsupported(path: Path, found: str, expected: str) -> ValueError:
    return ValueError(f"{OP}: {path} has {found}, but only {expected} can be read")


def check_setting(path: Path, key: str, value: object, known: Collection[object]) -> None:
    """Writers spell a name in either case."""
    if str(value).lower() not in [str(name).lower() for name in known]:
        raise unsupported(path, f"the {key} {value!r}", ", ".join(map(str, known)))

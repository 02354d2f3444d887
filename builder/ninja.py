"""Runs compile commands through ninja: in parallel, and only where inputs or flags changed."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

_RULE = """\
rule compile
  command = $line -o $out -MD -MF $out.d
  description = compiling $source
  depfile = $out.d
  deps = gcc
"""


def compile_objects(commands: Mapping[str, Sequence[str]], folder: Path) -> list[str]:
    """Run each source's command, which names no output, and return the objects made in `folder`."""
    objects = {source: "-".join(Path(source).parts[-2:]) + ".o" for source in commands}
    steps = [
        f"build {objects[source]}: compile\n"
        f"  source = {source}\n"
        f"  line = {shlex.join(command).replace('$', '$$')}\n"
        for source, command in commands.items()
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("".join([_RULE, *steps]))
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    if subprocess.run([_find_ninja(), *jobs], cwd=folder).returncode != 0:
        raise SystemExit("paddle-custom-ops: compiling failed; the compiler's message is above")
    return [str(folder / name) for name in objects.values()]


def _find_ninja() -> str:
    ninja = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)
    if ninja is None:
        raise SystemExit("paddle-custom-ops: the build needs ninja: pip install ninja")
    return ninja

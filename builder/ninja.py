"""Runs compile commands through ninja: in parallel, and only where inputs or flags changed."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

_RULE = """\
rule compile
  command = $line -o $out -MD -MF $out.d
  description = compiling $source
  depfile = $out.d
  deps = gcc
"""


def compile_objects(
    commands: Mapping[str, Sequence[str]], folder: Path, headers: Mapping[str, Path] | None = None
) -> list[str]:
    """Run each source's command, which names no output, and return the objects made in `folder`.

    `headers` names a header to precompile for some of the sources. Those that share one must have
    the same flags.
    """
    folder.mkdir(parents=True, exist_ok=True)
    objects = {source: _object_name(source) for source in commands}
    steps = {}
    for source, command in commands.items():
        compiled = ""
        if header := (headers or {}).get(source):
            # The compiler takes the compiled form from beside this file, or else the file itself.
            stand_in = folder / header.name
            text = f'#include "{header.resolve()}"\n'
            if not stand_in.exists() or stand_in.read_text() != text:
                stand_in.write_text(text)
            compiled, at = f"{header.name}.gch", command.index("-c") + 1
            line = [*command[:at], "-x", "c++-header", str(stand_in), *command[at + 1 :]]
            steps[compiled] = _step(compiled, str(header), line)
            command = [*command, "-include", str(stand_in)]
        steps[source] = _step(objects[source], source, command, compiled)
    (folder / "build.ninja").write_text("".join([_RULE, *steps.values()]))
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    if subprocess.run([_find_ninja(), *jobs], cwd=folder).returncode != 0:
        raise SystemExit("paddle-custom-ops: compiling failed; the compiler's message is above")
    return [str(folder / name) for name in objects.values()]


def _object_name(source: str) -> str:
    """Files of one name in different folders must get different objects."""
    return f"{Path(source).name}-{zlib.crc32(source.encode()):08x}.o"


def _step(output: str, source: str, command: Sequence[str], after: str = "") -> str:
    return (
        f"build {output}: compile | {after}\n"
        f"  source = {source}\n"
        f"  line = {shlex.join(command).replace('$', '$$')}\n"
    )


def _find_ninja() -> str:
    ninja = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)
    if ninja is None:
        raise SystemExit("paddle-custom-ops: the build needs ninja: pip install ninja")
    return ninja

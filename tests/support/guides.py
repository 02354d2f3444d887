"""Runs a guide as its reader would: its Python blocks as one program, in a folder of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.checkout import ROOT

GUIDES = {path.name: path for path in ROOT.glob("docs/guides/*.md")}


def blocks(guide, language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDES[guide].read_text(), re.DOTALL)


def run(guide, folder, command="python train.py", edit=str):
    """Returns what the command printed."""
    (folder / "train.py").write_text(edit("\n".join(blocks(guide, "python"))))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]

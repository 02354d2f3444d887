"""Finds the user's Paddle, also from inside pip's isolated build environment."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

DEFAULT_REQUIREMENT = "paddlepaddle==3.3.1"

# pip hides the user's packages from a build by setting these two.
_ISOLATING_VARIABLES = ("PYTHONPATH", "PYTHONNOUSERSITE")
_PRINT_ORIGIN = "import importlib.util as u; s = u.find_spec('paddle'); print(s and s.origin or '')"


def make_importable() -> str | None:
    """Put the user's Paddle, if any, on `sys.path` and return a requirement that pins it."""
    spec = importlib.util.find_spec("paddle")
    origin = (spec and spec.origin) or _origin_outside_isolation()
    if not origin:
        return None
    site = str(Path(origin).parents[1])
    if site not in sys.path:
        sys.path.append(site)
    return _pin(site)


def _origin_outside_isolation() -> str:
    environment = {k: v for k, v in os.environ.items() if k not in _ISOLATING_VARIABLES}
    output = subprocess.check_output(
        [sys.executable, "-c", _PRINT_ORIGIN], env=environment, text=True
    )
    return output.splitlines()[-1]


def _pin(site: str) -> str:
    pins = sorted(
        f"{distribution.metadata['Name']}=={distribution.version}"
        for distribution in importlib.metadata.distributions(path=[site])
        if any(file.parts == ("paddle", "__init__.py") for file in distribution.files or ())
    )
    if len(pins) != 1:
        raise SystemExit(
            f"paddle-custom-ops: expected one installed Paddle in {site}, found "
            f"{' and '.join(pins) or 'none that pip knows'}. Remove them all and install one."
        )
    return pins[0]

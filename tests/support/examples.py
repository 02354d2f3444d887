"""Runs the scripts of examples/ in this process."""

import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from support import threads
from support.checkout import ROOT

FOLDER = ROOT / "examples"


def load(name, run_name=None):
    with mock.patch.object(sys, "path", [str(FOLDER), *sys.path]):
        return SimpleNamespace(**runpy.run_path(str(FOLDER / name), run_name=run_name))


def run(name, capsys, *arguments):
    """Returns what the command printed. The number of threads is put back afterwards."""
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]), threads(1):
        load(name, "__main__")
    return capsys.readouterr()


def refusal(name, capsys, *arguments):
    """The message of a command that must fail."""
    with pytest.raises(SystemExit) as caught:
        run(name, capsys, *arguments)
    assert caught.value.code
    return f"{capsys.readouterr().err}{caught.value.code}"

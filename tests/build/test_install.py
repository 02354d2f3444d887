"""Real installs into new environments, each with one op: the others would only take time.

`make test` covers the editable install of all ops, and .ci/run their wheel and their folder.
"""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from support.checkout import copy_into, drop_ops, run

pytestmark = pytest.mark.install

ONE_OP = ["moe/capacity/limit_*"]
CALL = """
import paddle, paddle_custom_ops as pco
print(pco.limit_by_capacity(paddle.to_tensor([5, 1]), paddle.to_tensor([2, 3]), 1).tolist())
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", "venv", cwd=folder)

    def python(self, *arguments, **options):
        return run(self.folder / "venv/bin/python", *arguments, cwd=self.folder, **options)

    def pip(self, *arguments, **options):
        return self.python("-m", "pip", *arguments, **options)

    def check_install(self, what):
        self.pip("uninstall", "-y", "paddle-custom-ops")
        self.pip("install", what)
        assert "[2, 1]" in self.python("-c", CALL)
        paddles = [line for line in self.pip("freeze").split() if line.startswith("paddlepaddle")]
        assert paddles == ["paddlepaddle==3.3.1"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It starts with no Paddle, and the first install brings one."""
    return Environment(tmp_path_factory.mktemp("environment"))


@pytest.fixture(autouse=True)
def _unoptimized(monkeypatch):
    """Optimizing the kernels for each install would take most of the time."""
    monkeypatch.setenv("PCO_EXTRA_FLAGS", "-O0")


@pytest.fixture
def source(tmp_path):
    return copy_into(tmp_path)


def test_a_second_install_compiles_nothing(environment, source):
    """The first has a temporary Paddle to build against, and the second the one that it brought."""

    def objects():
        return {path: path.stat().st_mtime_ns for path in source.glob("build/objects-*/*.o")}

    for path in source.glob("csrc/**/*.cc"):  # The others would only take time.
        if path.name not in ("limit_op.cc", "limit_cpu.cc"):
            path.unlink()
    assert "paddlepaddle" not in environment.pip("freeze")
    environment.pip("install", source)
    before = objects()
    environment.pip("install", "-e", source)
    assert len(before) == 2
    assert objects() == before


def test_from_git(environment, source):
    """pip clones it, and then installs that folder."""
    drop_ops(source, ONE_OP)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Add the sources"]):
        run("git", *arguments, cwd=source)
    environment.check_install(f"git+file://{source}")


def test_from_a_wheel_made_from_the_sdist(environment, source, tmp_path):
    environment.pip("install", "build", "paddlepaddle==3.3.1")
    environment.python("-m", "build", "--sdist", "--outdir", tmp_path, source)
    shutil.unpack_archive(*tmp_path.glob("*.tar.gz"), tmp_path / "sdist")
    (unpacked,) = (tmp_path / "sdist").iterdir()
    for folder in ("csrc", "builder"):
        given, packed = (
            {p.relative_to(root) for p in (root / folder).rglob("*.*") if p.suffix != ".pyc"}
            for root in (source, unpacked)
        )
        assert given == packed
    environment.pip("wheel", "--no-deps", "-w", tmp_path, drop_ops(unpacked, ONE_OP))
    (wheel,) = tmp_path.glob("*.whl")
    names = [Path(name) for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name]
    assert {name.parts[0] for name in names} == {"paddle_custom_ops"}
    assert {n.name for n in names if n.suffix != ".py"} == {"_lib.so", "_build.json", "py.typed"}
    environment.check_install(wheel)


def test_a_syntax_error_fails_the_build_and_is_shown(environment, source):
    for path in source.glob("csrc/**/*.cc"):  # They would only take time.
        path.unlink()
    (source / "csrc/moe/capacity/limit_cpu.cc").write_text("planted_mistake(\n")
    output = environment.pip("install", source, succeeds=False)
    assert "moe/capacity/limit_cpu.cc" in output
    assert "planted_mistake(" in output

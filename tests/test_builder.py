"""The build's decisions. test_install.py runs real builds."""

import importlib.util
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SUPPORTED = [70, 75, 80, 86, 89, 90]


def load(name):
    """By path: the checkout on sys.path would hide the installed package."""
    spec = importlib.util.spec_from_file_location(name, ROOT / "builder" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


cuda, find_paddle, ninja = map(load, ["cuda", "find_paddle", "ninja"])


@pytest.mark.parametrize(
    ("requested", "visible", "codes"),
    [
        ("", [86], ["sm_86", "compute_86"]),
        ("", [90, 80, 80], ["sm_80", "sm_90", "compute_90"]),
        ("", [], ["sm_75", "sm_80", "sm_90", "compute_90"]),
        ("", [120], ["sm_90", "compute_90"]),
        ("7.5;8.9+PTX", [90], ["sm_75", "sm_89", "compute_89"]),
        ("80, 86", [], ["sm_80", "sm_86", "compute_86"]),
    ],
)
def test_architectures(requested, visible, codes):
    flags = cuda.arch_flags(requested, visible, SUPPORTED)
    assert [flag.rpartition("code=")[2] for flag in flags] == codes


@pytest.mark.parametrize(
    ("requested", "visible"), [("", [70]), ("9.9", []), ("Hopper", []), (";", [])]
)
def test_unusable_architectures(requested, visible):
    with pytest.raises(SystemExit, match="PADDLE_CUDA_ARCH_LIST"):
        cuda.arch_flags(requested, visible, SUPPORTED)


def test_missing_nvcc_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match=r"nvcc was not found.*PCO_CPU_ONLY=1"):
        cuda.find_home()


def install_fake_paddle(site, name, version):
    (site / "paddle").mkdir(exist_ok=True)
    (site / "paddle/__init__.py").touch()
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "RECORD").write_text("paddle/__init__.py,,\n")


def test_the_requirement_is_the_installed_paddle_and_no_other(monkeypatch, tmp_path):
    install_fake_paddle(tmp_path, "paddlepaddle-gpu", "3.1.0")
    monkeypatch.delitem(sys.modules, "paddle")
    monkeypatch.syspath_prepend(tmp_path)
    assert find_paddle.make_importable() == "paddlepaddle-gpu==3.1.0"
    install_fake_paddle(tmp_path, "paddlepaddle", "3.3.1")
    importlib.invalidate_caches()
    with pytest.raises(SystemExit, match="expected one installed Paddle"):
        find_paddle.make_importable()


def test_only_what_changed_is_compiled_again(tmp_path):
    folder = tmp_path / "a $trange name"
    folder.mkdir()
    (folder / "a.h").write_text("int a;")
    (folder / "a.cc").write_text('#include "a.h"')
    (folder / "b.cc").write_text("int b;")

    def build(*b_flags):
        commands = {
            "x/a.cc": ["c++", "-c", str(folder / "a.cc")],
            "x/b.cc": ["c++", "-c", str(folder / "b.cc"), *b_flags],
        }
        return [Path(o).stat().st_mtime_ns for o in ninja.compile_objects(commands, folder / "out")]

    a, b = build()
    assert build() == [a, b]
    (folder / "a.h").write_text("int changed;")
    new_a, same_b = build()
    assert (new_a > a, same_b) == (True, b)
    same_a, new_b = build("-O1")
    assert (same_a, new_b > b) == (new_a, True)

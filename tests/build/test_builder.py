"""The build's decisions. test_install.py runs real builds."""

import contextlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from support.checkout import ROOT

SUPPORTED = [60, 70, 75, 80, 86, 89, 90]


def load(name):
    """By path: the checkout on sys.path would hide the installed package."""
    spec = importlib.util.spec_from_file_location("builder", ROOT / "builder/__init__.py")
    sys.modules.setdefault("builder", importlib.util.module_from_spec(spec))
    return importlib.import_module(f"builder.{name}")


cuda, find_paddle, ninja, rocm = map(load, ["cuda", "find_paddle", "ninja", "rocm"])
cutlass, headers, sources = map(load, ["cutlass", "headers", "sources"])


@pytest.mark.parametrize(
    ("requested", "visible", "codes"),
    [
        ("", [86], ["sm_86", "compute_86"]),
        ("", [90, 80, 80], ["sm_80", "sm_90", "compute_90"]),
        ("", [70], ["sm_70", "compute_70"]),
        ("", [], ["sm_70", "sm_75", "sm_80", "sm_90", "compute_90"]),
        ("", [120], ["sm_90", "compute_90"]),
        ("7.5;8.9+PTX", [90], ["sm_75", "sm_89", "compute_89"]),
        ("8.7;9.0", [], ["sm_86", "sm_90", "compute_86", "compute_90"]),
        ("10.3", [], ["sm_90", "compute_90"]),
        ("80, 86", [], ["sm_80", "sm_86", "compute_86"]),
    ],
)
def test_architectures(requested, visible, codes):
    flags = cuda.arch_flags(cuda.choose_archs(requested, visible, SUPPORTED), SUPPORTED)
    assert [flag.rpartition("code=")[2] for flag in flags] == codes


@pytest.mark.parametrize(
    ("requested", "visible"), [("", [60]), ("6.1", []), ("Hopper", []), (";", [])]
)
def test_unusable_architectures(requested, visible):
    with pytest.raises(SystemExit, match="PADDLE_CUDA_ARCH_LIST"):
        cuda.choose_archs(requested, visible, SUPPORTED)


def test_a_jetsons_code_is_no_stand_in():
    flags = cuda.arch_flags({103}, [90, 100, 101, 120])
    assert [flag.rpartition("code=")[2] for flag in flags] == ["sm_100", "compute_100"]


def test_a_v100_with_a_toolkit_that_has_dropped_it():
    with pytest.raises(SystemExit, match="needs CUDA 12 or older"):
        cuda.choose_archs("", [70], [75, 80])


def test_missing_nvcc_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match=r"nvcc was not found.*PCO_CPU_ONLY=1"):
        cuda.find_toolkit()


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("top", "include", "lib"),
    [
        (".", "include", "lib64"),
        (".", "include", "lib"),
        ("targets/x86_64-linux", "targets/x86_64-linux/include", "targets/x86_64-linux/lib"),
        ("lib/nvidia-cuda-toolkit", "include", "lib/x86_64-linux-gnu"),
    ],
    ids=["NVIDIA", "PyPI", "conda-forge", "Debian"],
)
def test_each_layout_of_the_toolkit(monkeypatch, tmp_path, top, include, lib):
    script(tmp_path / "bin/nvcc", f"echo '#$ TOP={tmp_path / top}' >&2")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    script(tmp_path / include / "cuda_runtime.h", "")
    with pytest.raises(SystemExit, match=r"libcudart_static\.a is not under"):
        cuda.find_toolkit()
    runtime = script(tmp_path / lib / "libcudart_static.a", "")
    assert cuda.find_toolkit() == (tmp_path, tmp_path / include, runtime)


def test_a_wrapper_leads_to_its_toolkit(monkeypatch, tmp_path):
    home = tmp_path / "cuda"
    for name in ("include/cuda_runtime.h", "lib64/libcudart_static.a"):
        script(home / name, "")
    script(tmp_path / "ccache/nvcc", f"echo '#$ _HERE_={home}/bin\n#$ TOP={home}' >&2")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "ccache"))
    assert cuda.find_toolkit().home == home


def test_a_toolkit_from_pypi_needs_no_setting(monkeypatch, tmp_path):
    for name in ("bin/nvcc", "include/cuda_runtime.h", "lib/libcudart_static.a"):
        script(tmp_path / "nvidia/cu13" / name, "")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    assert cuda.find_toolkit().home == tmp_path / "nvidia/cu13"


@pytest.mark.parametrize(
    ("cc", "cxx", "chosen"),
    [
        ("", "", "cc"),
        ("gcc-11", "g++", "gcc-11"),
        ("", "g++-11", "g++-11"),
        ("ccache gcc-11 -B /opt/binutils", "", "gcc-11"),
    ],
)
def test_nvcc_gets_the_users_host_compiler(monkeypatch, cc, cxx, chosen):
    monkeypatch.setenv("CC", cc)
    monkeypatch.setenv("CXX", cxx)
    line = cuda.with_host_compiler(["nvcc", "-ccbin", "cc", "-c", "a.cu"])
    assert line == ["nvcc", "-ccbin", chosen, "-c", "a.cu"]


def test_sources_are_found_at_any_depth_and_hoppers_only_for_hopper(tmp_path):
    plain, hopper = (str(script(tmp_path / name, "")) for name in ("a/b/c_gpu.cu", "a/c_sm90.cu"))
    assert sources.find(tmp_path, ".cu") == [plain]
    assert sources.find(tmp_path, ".cu", with_sm90=True) == [plain, hopper]


def test_only_the_listed_kernels_are_kept_from_fusing():
    assert sources.own_flags("csrc/moe/routing/top_k_gpu.cu", "nvcc") == ["-fmad=false"]
    assert sources.own_flags("build/hipified/moe/routing/top_k_gpu.cu", "hipcc") == [
        "-ffp-contract=off"
    ]
    assert sources.own_flags("csrc/legacy/top_k_op.cc", "cxx") == []
    assert sources.own_flags("csrc/formats/dequantize_gpu.cu", "nvcc") == []
    for pattern in sources._UNFUSED:  # A file that was renamed would silently lose its flag.
        assert {path.suffix for path in ROOT.glob(f"csrc/{pattern}")} >= {".cc", ".cu"}


def test_rocm_architectures_are_the_requested_or_else_the_visible(tmp_path):
    agents = ["AMD EPYC 7763", "gfx90a", "amdgcn-amd-amdhsa--gfx90a:sramecc+", "gfx90a", "gfx1030"]
    script(tmp_path / "bin/rocminfo", "\n".join(f"echo '  Name:    {name}   '" for name in agents))
    visible = rocm.visible_archs(tmp_path)
    assert rocm.arch_flags("", visible) == ["--offload-arch=gfx1030", "--offload-arch=gfx90a"]
    assert rocm.arch_flags("gfx906;gfx942:xnack-", visible) == [
        "--offload-arch=gfx906",
        "--offload-arch=gfx942:xnack-",
    ]


@pytest.mark.parametrize("requested", ["", "9.0", "gfx90a;MI300"])
def test_unusable_rocm_architectures(requested):
    with pytest.raises(SystemExit, match="PADDLE_ROCM_ARCH_LIST"):
        rocm.arch_flags(requested, [])


def test_missing_rocm_tools_say_what_to_install(monkeypatch, tmp_path):
    for variable in ("ROCM_HOME", "PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(SystemExit, match=r"hipcc was not found.*Install ROCm's hip-dev"):
        rocm.find_home()
    script(tmp_path / "bin/hipcc", "")
    with pytest.raises(SystemExit, match=r"hipify-perl was not found.*Install ROCm's hipify-clang"):
        rocm.find_hipify(rocm.find_home())


def test_hipify_follows_the_sources(tmp_path):
    program = script(tmp_path / "bin/hipify-perl", 'sed s/cuda/hip/ "$1"')
    family, out = tmp_path / "csrc/family", tmp_path / "out/family"
    family.mkdir(parents=True)
    for name in ("same.cu", "changed.h", "removed.cu", "host.cc"):
        (family / name).write_text("cudaFree")
    rocm.hipify(program, family.parent, out.parent)
    written = (out / "same.cu").stat().st_mtime_ns
    (family / "removed.cu").unlink()
    (family / "changed.h").write_text("cudaMalloc")
    rocm.hipify(program, family.parent, out.parent)
    texts = {path.name: path.read_text() for path in out.iterdir()}
    assert texts == {"same.cu": "hipFree", "changed.h": "hipMalloc"}
    assert (out / "same.cu").stat().st_mtime_ns == written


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


@pytest.mark.parametrize(
    ("name", "variable", "fetches"),
    [
        ("paddlepaddle", None, False),
        ("paddlepaddle-dcu", None, False),
        ("paddlepaddle-gpu", None, True),
        ("paddlepaddle-gpu", "PCO_CPU_ONLY", False),
        ("paddlepaddle-gpu", "PCO_PORTABLE", False),
        ("paddlepaddle-gpu", "CUTLASS_PATH", False),
    ],
)
def test_only_a_cuda_build_fetches_cutlass(tmp_path, name, variable, fetches):
    install_fake_paddle(tmp_path, name, "3.1.0")
    code = "from builder import backend; print(backend.get_requires_for_build_wheel())"
    variables = {"PYTHONPATH": str(tmp_path)} | ({variable: "1"} if variable else {})
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=variables)
    assert printed.decode().strip() == str([cutlass.REQUIREMENT] * fetches)


def test_missing_python_headers_name_the_package_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(headers.sysconfig, "get_paths", lambda: {"include": str(tmp_path)})
    with pytest.raises(SystemExit, match=r"has no Python.h. Install python3.\d+-dev"):
        headers.of_python()


def test_a_copy_of_cutlass_is_used_or_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"has no include/cute.*pip install"):
        cutlass.flags()
    (tmp_path / "include/cute").mkdir(parents=True)
    assert str(tmp_path / "include") in cutlass.flags()


def test_the_manual_names_the_cutlass_that_the_build_asks_for():
    assert cutlass.REQUIREMENT in (ROOT / "docs/install.md").read_text()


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


def test_a_change_behind_a_precompiled_header_reaches_its_sources(tmp_path):
    (tmp_path / "outer.h").write_text('#pragma once\n#include "inner.h"\n')
    (tmp_path / "a.cc").write_text('#include "outer.h"\nconst char* word = WORD;\n')
    commands = {"x/a.cc": ["c++", "-c", str(tmp_path / "a.cc")]}
    for word in ("before", "afterwards"):
        (tmp_path / "inner.h").write_text(f'#define WORD "{word}"\n')
        headers = {"x/a.cc": tmp_path / "outer.h"}
        (built,) = ninja.compile_objects(commands, tmp_path / "out", headers)
        assert word.encode() in Path(built).read_bytes()
    assert (tmp_path / "out/outer.h.gch").exists()


@pytest.mark.parametrize(("driver", "fits"), [((12, 8), False), ((13, 0), True), ((14, 0), True)])
def test_a_toolkit_that_the_driver_cannot_run_is_refused(tmp_path, driver, fits):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text(
        "#!/bin/sh\necho 'Cuda compilation tools, release 13.1, V13'"
    )
    (tmp_path / "bin/nvcc").chmod(0o755)
    refusal = pytest.raises(SystemExit, match=r"is CUDA 13\.1, .* up to CUDA 12\.8.* CUDA 12\.6")
    with contextlib.nullcontext() if fits else refusal:
        cuda.check_against_driver(tmp_path, driver, "12.6")

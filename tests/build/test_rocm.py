"""Builds for ROCm with a real toolchain and loads the result. Nothing runs on an AMD GPU."""

import collections
import re
import struct
import sys

import pytest

from support.checkout import ROOT, copy_into, planted, run

pytestmark = pytest.mark.rocm

ARCHS = ["gfx90a", "gfx1030"]  # Wavefronts of 64 and of 32 lanes.
LIST_OPS = """
import paddle, paddle_custom_ops as pco
protos = paddle.base.framework.get_all_op_protos()
print(pco._paddle.library.BUILD["backend"], *(proto.type for proto in protos))
"""


def python(source, *arguments, **options):
    # The host's code is tested elsewhere, so it need not be optimized here.
    options |= {"PADDLE_ROCM_ARCH_LIST": ";".join(ARCHS), "PCO_EXTRA_FLAGS": "-O0"}
    return run(
        sys.executable,
        ROOT / "tests/build/as_gpu_paddle.py",
        "rocm",
        *arguments,
        cwd=source,
        **options,
    )


def build(source, **options):
    return python(source, "setup.py", "build_ext", "--inplace", **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = copy_into(tmp_path_factory.mktemp("rocm"))
    build(copy)
    return copy


def test_the_library_loads_and_registers_every_op(source):
    (source / "list_ops.py").write_text(LIST_OPS)
    backend, *registered = python(source, "list_ops.py").splitlines()[-1].split()
    bindings = "".join(path.read_text() for path in ROOT.glob("csrc/**/*.cc"))
    declared = set(re.findall(r"PD_BUILD_OP\((\w+)\)", bindings))
    assert backend == "rocm"
    assert "pco_masked_scatter" in declared
    assert declared <= set(registered)


def code_by_architecture(library):
    """Reads clang's offload bundles. roc-obj-ls stops at one that ends on a page boundary."""
    contents, code = library.read_bytes(), collections.defaultdict(bytes)
    for bundle in re.finditer(b"__CLANG_OFFLOAD_BUNDLE__", contents):
        (n_entry,), at = struct.unpack_from("<Q", contents, bundle.end()), bundle.end() + 8
        for _ in range(n_entry):
            offset, size, name_size = struct.unpack_from("<3Q", contents, at)
            name, at = contents[at + 24 : at + 24 + name_size].decode(), at + 24 + name_size
            if arch := re.search(r"gfx\w+", name):
                code[arch[0]] += contents[bundle.start() + offset :][:size]
    return code


def test_each_architecture_has_every_kernel(source):
    code = code_by_architecture(source / "paddle_custom_ops/_lib.so")
    sources = "".join(path.read_text() for path in ROOT.glob("csrc/**/*.cu*"))
    kernels = re.findall(r"__global__[^{]*?(\w+_kernel)\(", sources)
    assert len(kernels) == sources.count("__global__")
    kernels = set(kernels) - {
        "product_kernel",
        "mma_kernel",
        "wgmma_kernel",
    }  # For NVIDIA's tensor cores.
    assert sorted(code) == sorted(ARCHS)
    assert [(a, k) for a in ARCHS for k in kernels if f"{len(k)}{k}".encode() not in code[a]] == []


def test_the_scan_is_rocprims(source):
    assert b"lookback_scan_kernel" in (source / "paddle_custom_ops/_lib.so").read_bytes()


def test_a_cuda_only_call_fails_the_build(source):
    path, start = source / "csrc/scatter/selection_gpu.cu", "gpu::wait_for_previous_kernel();"
    with planted(path, start, start + "__match_any_sync(~0u, 0);"):
        assert "undeclared identifier '__match_any_sync'" in build(source, succeeds=False)

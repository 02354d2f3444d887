"""Runs the ops' tests on a build with GCC's AddressSanitizer and UndefinedBehaviorSanitizer."""

import sys

import paddle
import pytest

from support import checkout

pytestmark = pytest.mark.sanitizers

FLAGS = [
    "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
    "-fno-sanitize=vptr",  # Paddle's any_cast fails that check.
]
OPTIONS = [
    "detect_leaks=0:alloc_dealloc_mismatch=0",  # Python and Paddle do both at exit.
    "malloc_context_size=0:quarantine_size_mb=32",  # For speed.
]
KERNEL_TESTS = [
    "scatter",
    "moe/test_capacity.py",
    "moe/test_routing.py",
    "moe/test_permute.py",
    "quantization/test_quantize.py",
    "transformer",
    "quantization/test_cpu_product.py",
    "quantization/test_integers.py",
    "models/test_generate.py",
    "penalties",
    "contracts/test_errors.py",
]


def build(source):
    settings = {"PCO_CPU_ONLY": "1", "PCO_EXTRA_FLAGS": " ".join(FLAGS)}
    checkout.run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source, **settings)


def run_tests(source, names, succeeds=True):
    # ASan must be loaded first, and must find the C++ runtime to pass exceptions on.
    runtimes = [
        checkout.run("g++", f"-print-file-name={name}", cwd=source).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return checkout.run(
        *(sys.executable, "-m", "pytest", "-qs", *(f"tests/{name}" for name in names)),
        cwd=source,
        succeeds=succeeds,
        LD_PRELOAD=" ".join(runtimes),
        LD_LIBRARY_PATH=paddle.sysconfig.get_lib(),  # ASan's dlopen forgets Paddle's own path.
        ASAN_OPTIONS=":".join(OPTIONS),
        FLAGS_use_system_allocator="1",  # A memory pool would hide overruns.
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkout.copy_into(tmp_path_factory.mktemp("sanitizers"))


def test_the_kernels_are_clean(source):
    build(source)
    run_tests(source, KERNEL_TESTS)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("granted[row + e + 1] = grant;", "heap-buffer-overflow"),
        ("granted[row + e] = grant << (64 + e);", "shift exponent 64 is too large"),
    ],
)
def test_a_planted_fault_is_caught(source, fault, report):
    with checkout.planted(
        source / "csrc/moe/capacity/limit_cpu.cc", "granted[row + e] = grant;", fault
    ):
        build(source)
    assert report in run_tests(source, ["moe/test_capacity.py"], succeeds=False)

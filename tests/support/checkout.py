"""For tests that read the checkout, build it or start a process."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]

# For a process that runs one of the tests' own scripts.
SCRIPT_PATH = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))


def copy_into(folder):
    """The sources, without anything that was built from them."""
    built = shutil.ignore_patterns(".*", "*.so", "_build.json", "*.egg-info", "__pycache__")

    def ignore(parent, names):
        return built(parent, names) | ({"build"} if Path(parent) == ROOT else set())

    return shutil.copytree(ROOT, folder / "source", ignore=ignore)


def drop_ops(source, keep=()):
    """Leave what the package needs to import, and the ops whose files match these patterns."""
    shared = ("binding/*", "gpu/memory.cu", "cpu/*")
    unused = ("description", "products", "quantized_tensor", "weight", "blas_stream")
    for path in [*source.glob("csrc/**/*.cc"), *source.glob("csrc/**/*.cu")]:
        is_unused = path.stem in unused or path.match("binding/*_op.cc")
        if is_unused or not any(map(path.match, [*shared, *keep])):
            path.unlink()
    return source


def run(*command, cwd, succeeds=True, **variables):
    """What the command prints, with these environment variables added."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout


@contextlib.contextmanager
def planted(path, sound, faulty):
    original = path.read_text()
    assert sound in original
    path.write_text(original.replace(sound, faulty, 1))
    try:
        yield
    finally:
        path.write_text(original)

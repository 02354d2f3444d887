"""Measures how far `load` raises the peak memory of a new process.

python tests/quantization/load_peak.py 1000  # the saved model's size in MB
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

import paddle_custom_ops as pco

WIDTH = 2048
MATRIX_BYTES = WIDTH * WIDTH * (1 + 4 / 128)


def build(megabytes, make_linear):
    """A third is one float tensor, so that a second copy of a single tensor would show."""
    n_row, n_layer = (int(megabytes * 1e6 / 3 / size) for size in (4 * WIDTH, MATRIX_BYTES / 2))
    return nn.Sequential(nn.Embedding(n_row, WIDTH), *(make_linear() for _ in range(n_layer)))


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def rise_of_loading(megabytes, folder):
    before = status("VmRSS")
    with paddle.LazyGuard():
        model = build(megabytes, lambda: nn.Linear(WIDTH, WIDTH))
    pco.quantization.load(model, folder)
    return status("VmHWM") - before


def measure(megabytes):
    """The bytes of the files, and of the rise."""
    q = pco.quantize(paddle.to_tensor(np.ones((WIDTH, WIDTH), np.float32)))

    def make_linear():
        copy = q.to("cpu")
        return pco.quantization.QuantizedLinear.from_quantized(copy, paddle.zeros([WIDTH]))

    with tempfile.TemporaryDirectory() as folder:
        pco.quantization.save(build(megabytes, make_linear), folder)
        size = sum(path.stat().st_size for path in Path(folder).glob("*/*"))
        command = [sys.executable, __file__, str(megabytes), folder]
        return size, int(subprocess.check_output(command).split()[-1])


if __name__ == "__main__":
    paddle.set_device("cpu")
    if sys.argv[2:]:
        print(rise_of_loading(int(sys.argv[1]), sys.argv[2]))
    else:
        size, rise = measure(int(sys.argv[1]))
        print(f"Loading {size / 1e6:.0f} MB raised the peak by {rise / 1e6:.0f} MB.")

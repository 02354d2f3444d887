"""An op that runs out of host memory raises, and the process lives on."""

import sys

from support import checkout

# The address space is capped at what is in use, after a first call has started the threads.
SCRIPT = """
import resource
import numpy as np, paddle, paddle_custom_ops as pco

paddle.set_device("cpu")
n = 2**24
x, ids = paddle.ones([1, n]), paddle.arange(n, dtype="int32").reshape([1, n])
mask, one = ids >= 0, paddle.ones([1], "int64")
pco.sampling_scaling_penalties(x, 2)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**23, resource.RLIM_INFINITY))
for call in (
    lambda: pco.apply_token_penalties_(x, ids, presence=1),
    lambda: pco.apply_token_penalties(x, ids, presence=1),
    lambda: pco.sampling_scaling_penalties(x, 2),
    lambda: pco.masked_scatter(x, mask, x),
    lambda: pco.quantize(x, "fp12_e4m7"),
    lambda: pco.moe.route(x.reshape([-1, 8]), 8),
    lambda: pco.prune_gate_by_capacity(ids, one, 1, 1, validate=False),
):
    try:
        call()
    except MemoryError:
        print("raised")
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print("unchanged" if (x.numpy() == 1).all() else "changed")
"""


def test_out_of_memory(tmp_path):
    words = checkout.run(sys.executable, "-c", SCRIPT, cwd=tmp_path).split()
    assert (words.count("raised"), words[-1]) == (7, "unchanged")

"""`python -m paddle_custom_ops`: what is installed, and does it work?"""

from __future__ import annotations

import platform
import sys
import time

import numpy as np
import paddle

from . import __version__, _native
from ._samples import SAMPLES, Sample

_REPEATS = 20


def _devices() -> dict[str, str]:
    count = paddle.device.cuda.device_count() if _native.BUILD["backend"] != "cpu" else 0
    gpus = {f"gpu:{i}": paddle.device.cuda.get_device_name(i) for i in range(count)}
    return {"cpu": platform.machine(), **gpus}


def _check(sample: Sample, device: str) -> tuple[bool, str]:
    """Whether the op gives the expected result, and its time or what went wrong."""
    try:
        paddle.set_device(device)
        run, expected = sample()
        if not np.array_equal(run().numpy(), expected):
            return False, "wrong result"
        start = time.perf_counter()
        for _ in range(_REPEATS):
            run()
        if device != "cpu":
            paddle.device.synchronize()
        return True, f"{(time.perf_counter() - start) / _REPEATS * 1e6:8.0f} us a call"
    except Exception as error:
        return False, f"{type(error).__name__}: {error}"


def main() -> int:
    print(f"paddle-custom-ops {__version__}, backend {_native.BUILD['backend']}")
    print(f"Paddle {paddle.__version__}, Python {platform.python_version()}")
    failures = 0
    for device, description in _devices().items():
        print(f"\n{device} ({description})")
        for name, sample in SAMPLES.items():
            passed, detail = _check(sample, device)
            failures += not passed
            print(f"  {'ok' if passed else 'FAILED':6} {name:28} {detail}")
    print(f"\n{failures} failed" if failures else "\nAll ops work.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

"""`python -m paddle_custom_ops`: what is installed, and does it work?"""

from __future__ import annotations

import platform
import sys
import time

import numpy as np
import paddle

from . import __version__
from ._paddle import library
from ._samples import SAMPLES, Sample

_REPEATS = 20


def _devices() -> dict[str, str]:
    count = paddle.device.cuda.device_count() if library.BUILD["backend"] != "cpu" else 0
    gpus = {f"gpu:{i}": paddle.device.cuda.get_device_name(i) for i in range(count)}
    return {"cpu": platform.machine(), **gpus}


def _is_right(sample: Sample) -> bool:
    tensors: dict[int, paddle.Tensor] = {}
    call = sample.bind(tensors)
    result = getattr(call(), sample.field) if sample.field else call()
    pairs = [(result, sample.expected)]
    if sample.gradient is not None:
        wrt = tensors[id(sample.differentiable[-1])]
        wrt.stop_gradient = False
        pairs.append((paddle.grad(call(), wrt, result)[0], sample.gradient))
    return all(np.array_equal(actual.numpy(), np.asarray(expected)) for actual, expected in pairs)


def _check(sample: Sample, device: str) -> tuple[bool, str]:
    """Whether the op gives the expected result, and its time or what went wrong."""
    try:
        paddle.set_device(device)
        if not _is_right(sample):
            return False, "wrong result"
        run = sample.bind({})
        start = time.perf_counter()
        for _ in range(_REPEATS):
            run()
        if device != "cpu":
            paddle.device.synchronize()
        return True, f"{(time.perf_counter() - start) / _REPEATS * 1e6:8.0f} us a call"
    except Exception as error:
        return False, f"{type(error).__name__}: {error}"


def main() -> int:
    print(f"paddle-custom-ops {__version__}, backend {library.BUILD['backend']}")
    print(f"Paddle {paddle.__version__}, Python {platform.python_version()}")
    failures = 0
    for device, description in _devices().items():
        print(f"\n{device} ({description})")
        for name, sample in SAMPLES.items():
            if sample.expected is None:
                continue
            passed, detail = _check(sample, device)
            failures += not passed
            print(f"  {'ok' if passed else 'FAILED':6} {name:34} {detail}")
    print(f"\n{failures} failed" if failures else "\nAll ops work.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

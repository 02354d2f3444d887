"""Runs a script with a CPU Paddle that claims to be a GPU build, for those that PyPI lacks.

python as_gpu_paddle.py cuda|rocm SCRIPT [ARGUMENT...]
"""

import importlib
import runpy
import sys
from pathlib import Path

import paddle
from paddle.utils.cpp_extension import extension_utils

_, backend, *sys.argv = sys.argv
setattr(paddle.base.core, f"is_compiled_with_{backend}", lambda: True)
paddle.device.cuda.device_count = lambda: 0
importlib.reload(extension_utils)  # It chooses its flags when it is imported.

sys.path[0] = str(Path(sys.argv[0]).parent.resolve())
runpy.run_path(sys.argv[0], run_name="__main__")

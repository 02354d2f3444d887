"""Runs a script with a CPU Paddle that claims to be a ROCm build, since PyPI has none.

python as_rocm_paddle.py SCRIPT [ARGUMENT...]
"""

import importlib
import runpy
import sys
from pathlib import Path

import paddle
from paddle.utils.cpp_extension import extension_utils

paddle.base.core.is_compiled_with_rocm = lambda: True
importlib.reload(extension_utils)  # It chooses its flags when it is imported.

del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent.resolve())
runpy.run_path(sys.argv[0], run_name="__main__")

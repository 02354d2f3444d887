"""Reads the quantized checkpoints that others publish.

`reader` joins a folder's tensors into weights. `writers` says how each library names and describes
them, and `floats` and `integers` read them.
"""

from .reader import open_checkpoint, read_checkpoint
from .shards import is_published

__all__ = ["is_published", "open_checkpoint", "read_checkpoint"]

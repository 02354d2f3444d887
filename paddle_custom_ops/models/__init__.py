"""Published language models, run on this package's ops. See docs/models.md."""

from .generation import generate, stream
from .loading import load, save

__all__ = ["generate", "load", "save", "stream"]

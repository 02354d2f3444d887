"""For models of PaddleNLP and of its successor, paddleformers. See docs/paddlenlp.md."""

from ._accelerate import accelerate

__all__ = ["accelerate"]

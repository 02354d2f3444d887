"""For models of PaddleNLP and of its successor, paddleformers. See docs/paddlenlp.md."""

from ._accelerate import accelerate
from ._processor import TokenPenaltyProcessor
from ._saving import load_quantized, save_quantized

__all__ = ["TokenPenaltyProcessor", "accelerate", "load_quantized", "save_quantized"]

"""For models of PaddleNLP and of its successor, paddleformers. See docs/paddlenlp.md."""

from ._accelerate import accelerate
from ._processor import TokenPenaltyProcessor

__all__ = ["TokenPenaltyProcessor", "accelerate"]

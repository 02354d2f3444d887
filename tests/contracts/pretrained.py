"""Enough of PaddleNLP's PretrainedModel for the checks of save_quantized and load_quantized."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from paddle import nn

from paddle_custom_ops.integrations import paddlenlp


class Config:
    @classmethod
    def from_dict(cls, settings):
        return cls()

    def save_pretrained(self, folder):
        (Path(folder) / "config.json").write_text("{}")


class PretrainedModel(nn.Linear):
    __module__ = "paddlenlp.transformers.model_utils"
    config_class = Config

    def __init__(self):
        super().__init__(2, 2)
        self.config = Config()

    @classmethod
    def from_config(cls, config):
        return cls()

    def save_pretrained(self, folder):
        raise AssertionError("save_quantized must not write float weights")

    def can_generate(self):
        return False


def saved_in(folder):
    paddlenlp.save_quantized(PretrainedModel(), folder)
    return folder


def load_quantized(model_class, folder, dtype=None):
    package = SimpleNamespace(no_init_weights=contextlib.nullcontext)
    with mock.patch.dict(sys.modules, {PretrainedModel.__module__: package}):
        return paddlenlp.load_quantized(model_class, folder, dtype=dtype)

"""Finds a model's folder, builds the decoder that it describes, and saves one."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import paddle

from .. import _checks
from ..formats.arguments import FP8, check_activations
from ..formats.quantized_layer import QuantizedLayer
from ..formats.schemes import FORMATS
from ..formats.tensor import dtype_name
from ..quantization import _files, _saved_folder, saving
from ..quantization.checkpoints import is_published
from . import weights
from .decoder import Decoder
from .layers import Precision, widen_matrices
from .settings import Settings, read_settings

_OP = "load"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Some repositories hold their weights a second time, under other names.
_HUB_FILES = [
    "*.json",
    "*.jinja",
    "model*.safetensors",
    "gptq_model-*.safetensors",
    "quantized_model-*",
]
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# For attention and the head. On a CPU, 12 bits add no error that shows and 8 gain little speed.
_DENSE_FORMAT_ON_CPU, _DENSE_FORMAT_ON_GPU = "fp12_e4m7", "fp8_e4m3"


def load(
    name_or_folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    dense_format: str | None = None,
    dtype: Any = None,
    activations: str | None = None,
) -> Decoder:
    """Load a published model, or one that `save` wrote, onto the current device.

    It needs the extra `[models]`, and runs no code from the folder. docs/models.md lists the
    architectures. Without a format, every weight stays as it is stored.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face Hub.
        format: As in `quantize`, for the experts and MLPs. They are quantized as they are read.
        dense_format: The same for attention, the embedding and the head. With "float" they stay
            as they are. With `format` alone, those that are floats get a format that loses little.
        dtype: For the float weights and the cache, by default the checkpoint's. A GPU also
            computes in it. A CPU computes in float32.
        activations: "fp8" is as in `quantized_matmul`, for the attention, MLPs and experts that are
            in "fp8_e4m3". Floats that get that format then get it in blocks of 128 x 128.

    Raises:
        ValueError: If the model is not implemented, or its folder is incomplete or damaged.
    """
    _files.check_mode(_OP)
    for name, value in ("format", format), ("dense_format", dense_format):
        if value is not None:
            _checks.one_of(_OP, name, value, (*FORMATS, weights.AS_STORED))
    check_activations(_OP, activations)
    dtype = None if dtype is None else dtype_name(_OP, "dtype", dtype)
    folder = _find_folder(name_or_folder)
    config = _files.read_json(_OP, folder / "config.json")
    settings = read_settings(config)
    path = folder / "generation_config.json"
    generation_config = _files.read_json(_OP, path) if os.path.lexists(path) else {}
    is_on_cpu = paddle.get_device() == "cpu"
    if (folder / _saved_folder.MANIFEST).exists():
        if {format, dense_format} - {None, weights.AS_STORED}:
            raise ValueError(
                f"{_OP}: format and dense_format are for published checkpoints, but save wrote "
                f"{folder}. Load it without them, and then call quantization.quantize_model."
            )
        model = _load_saved(folder, settings, dtype, config.get("dtype"), is_on_cpu)
    else:
        usual = _DENSE_FORMAT_ON_CPU if is_on_cpu and not activations else _DENSE_FORMAT_ON_GPU
        has_format = format not in (None, weights.AS_STORED)
        formats = weights.Formats(format, dense_format, usual if has_format else None, activations)
        model = weights.read_model(folder, settings, formats, dtype, is_on_cpu)
    if activations:
        _round_activations(model, activations)
    model.config, model.generation_config, model.folder = config, generation_config, folder
    model._tokenizer_files = {path.name: path.read_bytes() for path in _tokenizer_files(folder)}
    model._peft_settings = {"task_type": "CAUSAL_LM"}
    if is_published(folder):
        model._peft_settings["base_model_name_or_path"] = os.fspath(name_or_folder)
    model.eval()
    return model


def _round_activations(model: Decoder, activations: str) -> None:
    router = f".{model._settings.architecture.router}"
    layers = [
        layer
        for name, layer in model.model.layers.named_sublayers()
        if isinstance(layer, QuantizedLayer)
        and not name.removesuffix(".base").endswith(router)
        and all(q.format == FP8 for q in layer._weights().values())
    ]
    if not layers:
        raise weights.no_fp8_weights()
    for layer in layers:
        layer._set_activations(_OP, activations)


def _find_folder(name_or_folder: str | os.PathLike[str]) -> Path:
    if not isinstance(name_or_folder, (str, os.PathLike)):
        raise _checks.wrong_type(_OP, "name_or_folder", "a str or a path", name_or_folder)
    folder = Path(name_or_folder).expanduser().absolute()
    if folder.is_dir():
        return folder
    if not (isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name_or_folder)):
        raise ValueError(
            f"{_OP}: name_or_folder must be a folder, or a name on the Hub such as "
            f"'Qwen/Qwen3-0.6B', but is {str(name_or_folder)!r}"
        )
    from huggingface_hub import snapshot_download

    def download(files: list[str]) -> Path:
        try:
            return Path(snapshot_download(name_or_folder, allow_patterns=files))
        except Exception as error:  # Those of the Hub and of its HTTP client share no other base.
            raise ValueError(
                f"{_OP}: {name_or_folder} is no folder, and its download failed: {error}"
            ) from error

    # A model that is not implemented is refused before its weights are fetched.
    read_settings(_files.read_json(_OP, download(["config.json"]) / "config.json"))
    return download(_HUB_FILES)


def _tokenizer_files(folder: Path) -> list[Path]:
    return [folder / name for name in _TOKENIZER_FILES if (folder / name).is_file()]


def _load_saved(
    folder: Path, settings: Settings, dtype: str | None, saved_dtype: Any, is_on_cpu: bool
) -> Decoder:
    model = Decoder(
        settings,
        Precision.of(dtype or dtype_name(_OP, "config.json's dtype", saved_dtype), is_on_cpu),
    )
    if dtype is None:
        with _saved_folder.opened(_OP, folder, _saved_folder.Rank()) as saved:
            stored = {name.replace(".base.", "."): {e.dtype} for name, e in saved.entries.items()}
        widen_matrices(model, lambda name, _: stored.get(name, set()))
    saving.load(model, folder)
    return model


def save(model: Decoder, folder: str | os.PathLike[str]) -> None:
    """Write a model from `load`, with its adapters, configs and tokenizer, for `load` to read.

    The weights are stored as by `quantization.save`. Quantized ones stay so.
    """
    if not isinstance(model, Decoder):
        raise _checks.wrong_type("save", "model", "from models.load", model)
    path = _files.as_folder("save", folder)
    if is_published(path):
        raise ValueError(f"save: folder must not hold a published checkpoint, but {path} does")
    own = {"dtype": model._precision().weights, "tie_word_embeddings": model._settings.is_tied}
    files = {
        "config.json": json.dumps(model.config | own, indent=2).encode(),
        "generation_config.json": json.dumps(model.generation_config, indent=2).encode(),
        **model._tokenizer_files,
    }

    def write_others(to: Path) -> None:
        for name, content in files.items():
            (to / name).write_bytes(content)

    replaces = (path / _saved_folder.MANIFEST).exists()
    saving.save_with("save", model, path, write_others)
    for earlier in _tokenizer_files(path) if replaces and model._tokenizer_files else []:
        if earlier.name not in files:  # Another model's chat template would pass for this one's.
            earlier.unlink()

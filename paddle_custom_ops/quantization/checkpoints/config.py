"""Reads a published checkpoint's JSON files, and hands each scheme to its writer's module.

Each weight's layout shows in its own tensors, so the lists of targets and of ignored layers are not
needed. Only the config can tell a block's size, and that codes mean more than `code * scale`.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .. import _files
from . import shards, writers
from .errors import OP, check_setting
from .layout import Config

# What a weight is dequantized to, by the names that configs have for the model's dtype.
_DTYPES = {
    **dict.fromkeys(("float16", "half", "fp16"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float32", "float", "fp32", "float64", "auto", "float8_e4m3fn"), "float32"),
}


def read_config(folder: Path) -> Config:
    """Raises ValueError for a scheme that cannot be read."""
    config, files = Config(), {"config.json": None, **writers.OWN_FILES}
    if shards.main_file(folder) == shards.MISTRAL_FILE:
        files["params.json"] = "mistral"
    for name, method in files.items():
        path = folder / name
        if path.exists() or path.is_symlink():
            content = _files.read_json(OP, path)
            try:
                _read_file(path, content, method, config)
            except (AttributeError, KeyError, TypeError) as error:
                raise ValueError(f"{OP}: {path} is malformed ({error!r})") from None
    return config


def _read_file(path: Path, content: dict[str, Any], method: str | None, config: Config) -> None:
    """`method` is that of the writer whose own file this is."""
    # A model for images and text may keep these in the config of its text model.
    given = {key: value for key, value in content.items() if value is not None}
    content = {**(content.get("text_config") or {}), **given}
    if named := content.get("dtype") or content.get("torch_dtype"):
        config.dtype = _dtype(path, named)
    config.model_type = str(content.get("model_type", config.model_type))
    scheme = content.get("quantization_config") or content.get("compression_config")
    if method and not scheme:
        scheme = {"quant_method": method, **(content.get("quantization", content) or {})}
    if scheme:
        # Older releases of ModelOpt name only their algorithm.
        method = scheme.get("quant_method", "modelopt" if "quant_algo" in scheme else None)
        check_setting(path, "quant_method", method, writers.BY_METHOD)
        writers.BY_METHOD[str(method).lower()](path, scheme, config)


def _dtype(path: Path, named: str) -> str:
    name = named.rpartition(".")[2].lower()  # Some writers put "torch." first.
    if name not in _DTYPES:
        raise ValueError(f"{OP}: {path} has the unknown dtype {named!r}")
    return _DTYPES[name]

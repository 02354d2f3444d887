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


def read_config(folder: Path, has_qweights: bool) -> Config:
    """Raises ValueError for a scheme that cannot be read."""
    config = Config()
    named = _read_file(folder / "config.json", None, config)
    _read_file(folder / "hf_quant_config.json", "modelopt", config)
    if shards.main_file(folder) == shards.MISTRAL_FILE:
        _read_file(folder / "params.json", "mistral", config)
    # Other tools use these names too, and converters leave such files behind.
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if has_qweights and named in (None, method):
            named = _read_file(folder / name, method, config, is_named=bool(named)) or named
    return config


def _read_file(path: Path, owner: str | None, config: Config, is_named: bool = False) -> str | None:
    """Returns its quant_method, if it has a scheme.

    `owner` is that of the writer whose own file this is. If `is_named`, the file cannot change it.
    """
    if not (path.exists() or path.is_symlink()):
        return None
    content = _files.read_json(OP, path)
    try:
        scheme = _read_model(path, content, config)
        if owner and not scheme:
            scheme = {"quant_method": owner, **(content.get("quantization", content) or {})}
        if not scheme:
            return None
        # Older releases of ModelOpt name only their algorithm.
        method = scheme.get("quant_method", "modelopt" if "quant_algo" in scheme else None)
        method = owner if is_named else method
        check_setting(path, "quant_method", method, writers.BY_METHOD)
        writers.BY_METHOD[str(method).lower()](path, scheme, config)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{OP}: {path} is malformed ({error!r})") from None
    return str(method).lower()


def _read_model(path: Path, content: dict[str, Any], config: Config) -> Any:
    """Returns the scheme. A model for images and text may keep all this in that of its text."""
    given = {key: value for key, value in content.items() if value is not None}
    content = {**(content.get("text_config") or {}), **given}
    if named := content.get("dtype") or content.get("torch_dtype"):
        config.dtype = _dtype(path, named)
    config.model_type = str(content.get("model_type", config.model_type))
    return content.get("quantization_config") or content.get("compression_config")


def _dtype(path: Path, named: str) -> str:
    name = named.rpartition(".")[2].lower()  # Some writers put "torch." first.
    if name not in _DTYPES:
        raise ValueError(f"{OP}: {path} has the unknown dtype {named!r}")
    return _DTYPES[name]

"""Keeps `from_pretrained` from opening a model whose layers this package has replaced.

It would build float layers, find no weights for them, and leave them random. Such a model must
still be saved, since a Trainer loads its checkpoints back into it. So its saved config gets a mark.
"""

from __future__ import annotations

import json
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddle import nn

from ..._paddle import patches
from ...formats.quantized_layer import QuantizedLayer
from ...quantization.adapters import Adapter

_REASON = (
    "a model that paddle_custom_ops has quantized or adapted. Use save_quantized and "
    "load_quantized, from paddle_custom_ops.integrations.paddlenlp."
)
# In any process, the packages raise for an algorithm that they do not know, and quote it.
MARK = {"weight_quantize_algo": _REASON}


def install(model: nn.Layer) -> None:
    """Both `save_pretrained` and a Trainer's own checkpoints write the config through its class."""
    for cls in type(model.config).__mro__:
        if cls.__name__ == "PretrainedConfig":
            patches.wrap(cls, "save_pretrained", _save_config)


def _save_config(
    stock: Callable[..., Any], config: Any, save_directory: str, *arguments: Any, **options: Any
) -> Any:
    result = stock(config, save_directory, *arguments, **options)
    # The config is a copy, so only the caller knows the model.
    callers = (frame.f_locals.get("model_to_save") for frame, _ in traceback.walk_stack(None))
    model = next((value for value in callers if isinstance(value, nn.Layer)), nn.Layer())
    if any(isinstance(layer, (QuantizedLayer, Adapter)) for layer in model.sublayers()):
        warnings.warn(f"save_pretrained: from_pretrained will refuse {_REASON}", stacklevel=4)
        path = Path(save_directory, "config.json")
        marked = json.loads(path.read_text()) | {"quantization_config": MARK}
        path.write_text(json.dumps(marked, indent=2) + "\n")
    return result

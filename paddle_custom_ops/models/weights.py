"""Fills a decoder from a published checkpoint, one matrix at a time."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Union

import paddle
from paddle import Tensor, nn

from .._paddle import dtypes, memory
from ..formats import stacking
from ..formats.arguments import FP8
from ..formats.functions import dequantize, quantize
from ..formats.tensor import DTYPES, QuantizedTensor
from ..moe.gated import GatedExperts
from ..quantization import replacement, sublayers
from ..quantization.checkpoints import open_checkpoint
from . import ops
from .architectures import MLP
from .decoder import Decoder
from .layers import Embedding, Linear, Precision, widen_matrices
from .settings import Settings

AS_STORED = "float"

_OP = "load"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# What transformers ignores too, and what only quantizes activations or the cache.
_IGNORED = re.compile(
    r"(^|\.)mtp|rotary_emb\.inv_freq$|\.qscale_act$"
    r"|[._](input|output|activation|[qkv]|kv|prob)_(global_)?(scale(_ub)?|zero_point|bias)$"
)

Matrix = Union[Tensor, QuantizedTensor]


class Formats(NamedTuple):
    """The arguments of `load`, and the format for dense floats if `dense` is None."""

    mlp: str | None
    dense: str | None
    default_dense: str | None
    activations: str | None


def no_fp8_weights() -> ValueError:
    return ValueError(
        f"{_OP}: activations='fp8' needs weights in {FP8}, but the model has none. "
        f"Pass format='{FP8}' for a published one."
    )


class _Checkpoint:
    """A checkpoint's tensors, under the decoder's names."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder, self._tensors = folder, open_checkpoint(folder)
        self.stored_names: dict[str, str] = {}
        self._renamed: dict[str, str] = {}  # Those of the architecture that this checkpoint needs.
        for stored in self._tensors:
            name = stored
            for old, new in settings.architecture.renamed.items():
                if old in name:
                    name, self._renamed[old] = name.replace(old, new), new
            if self.stored_names.setdefault(name, stored) != stored:
                raise self.error(name, f"is stored a second time, as {stored!r}")
        self.lists_experts = any(".experts.0." in name for name in self.stored_names)
        # As in transformers 5, a stored head that is no copy of the embedding unties the two.
        self.is_tied = settings.is_tied
        if self.is_tied and _HEAD in self.stored_names:
            self.is_tied = _EMBEDDING not in self._tensors or self._tensors.are_copies(
                _HEAD, _EMBEDDING
            )
            if self.is_tied:
                self.stored_names.setdefault(_EMBEDDING, self.stored_names.pop(_HEAD))

    def error(self, name: str, fault: str) -> ValueError:
        usual = name
        for old, new in self._renamed.items():
            usual = usual.replace(new, old)
        return ValueError(f"{_OP}: {self.stored_names.get(name, usual)!r} in {self.folder} {fault}")

    def check_names(self, expected: set[str]) -> None:
        for name in sorted(expected - self.stored_names.keys()):
            raise self.error(name, "is missing")
        for name in sorted(self.stored_names.keys() - expected):
            if not (_IGNORED.search(name) or self._is_idle_bias(name)):
                raise self.error(name, "is left over: the model of config.json has no such tensor")

    def _is_idle_bias(self, name: str) -> bool:
        """AutoGPTQ gives every quantized layer a bias, of zeros if it had none."""
        weight = name.removesuffix(".bias") + ".weight"
        if not (
            name.endswith(".bias") and weight in self.stored_names and self.is_quantized(weight)
        ):
            return False
        bias = self._tensors[self.stored_names[name]]
        return isinstance(bias, Tensor) and not bias.numpy().any()

    def dtype_of(self, name: str) -> str:
        return self._tensors.dtype_of(self.stored_names[name])

    def is_quantized(self, name: str) -> bool:
        return self._tensors.is_quantized(self.stored_names[name])

    def read(self, name: str, shape: list[int]) -> Matrix:
        value = self._tensors[self.stored_names[name]]
        if isinstance(value, Tensor) and len(shape) == 1 and list(value.shape) == [1, *shape]:
            value = value.reshape(shape)
        if list(value.shape) != shape:
            raise self.error(name, f"must have shape {shape}, but has {list(value.shape)}")
        if dtypes.name_of(value.dtype) not in dtypes.UP_TO_FLOAT32:
            raise self.error(name, f"must not be {dtypes.name_of(value.dtype)}")
        return value


def read_model(
    folder: Path, settings: Settings, formats: Formats, dtype: str | None, is_on_cpu: bool
) -> Decoder:
    from tqdm.auto import tqdm

    checkpoint = _Checkpoint(folder, settings)
    settings = settings._replace(is_tied=checkpoint.is_tied)
    if _EMBEDDING not in checkpoint.stored_names:
        raise checkpoint.error(_EMBEDDING, "is missing")
    stored_dtype = checkpoint.dtype_of(_EMBEDDING)
    if stored_dtype not in DTYPES:
        raise checkpoint.error(_EMBEDDING, f"must not be {stored_dtype}")
    may_have_fp8 = FP8 in formats or any(map(checkpoint.is_quantized, checkpoint.stored_names))
    if formats.activations and not may_have_fp8:
        raise no_fp8_weights()
    model = Decoder(settings, Precision.of(dtype or stored_dtype, is_on_cpu))
    reader = _Reader(checkpoint, settings, formats)
    layers = sublayers.by_name(model)
    checkpoint.check_names({n for name, layer in layers.items() for n in reader.names(name, layer)})
    if dtype is None:
        widen_matrices(model, reader.float_dtypes)
    quantized = {}
    with paddle.no_grad():
        # The head is the largest matrix, so it is quantized while most of the memory is free.
        names = sorted(layers, key=lambda name: name != "lm_head")
        for name in tqdm(names, "Loading", leave=False, unit="layer"):
            if weights := reader.fill(name, layers[name]):
                quantized[name] = weights
    if settings.is_tied and "model.embed_tokens" in quantized:
        quantized["lm_head"] = quantized["model.embed_tokens"]
    replacement.install(model, replacement.replacements(_OP, layers, quantized), _OP)
    return model


class _Reader:
    def __init__(self, checkpoint: _Checkpoint, settings: Settings, formats: Formats) -> None:
        self._checkpoint, self._settings, self._formats = checkpoint, settings, formats

    def _parameters(self, name: str, layer: nn.Layer) -> dict[str, Tensor]:
        """By their full names. A tied head has no weight of its own."""
        own = {f"{name}.{key}": p for key, p in layer.named_parameters(include_sublayers=False)}
        return {key: p for key, p in own.items() if key != _HEAD or not self._settings.is_tied}

    def _parts(self, name: str, parameter: Tensor) -> list[list[str]] | None:
        """The names of each expert's matrices, if they are stored one by one."""
        experts, _, role = name.rpartition(".")
        if role not in _PARTS or not self._checkpoint.lists_experts:
            return None
        n_expert = parameter.shape[0]
        return [[f"{experts}.{e}.{part}.weight" for part in _PARTS[role]] for e in range(n_expert)]

    def names(self, name: str, layer: nn.Layer) -> Iterator[str]:
        """Of the tensors that `fill` reads."""
        for key, parameter in self._parameters(name, layer).items():
            for names in self._parts(key, parameter) or [[key]]:
                yield from names

    def float_dtypes(self, name: str, parameter: Tensor) -> set[str]:
        """Of the float tensors that make up a parameter."""
        checkpoint = self._checkpoint
        names = chain(*self._parts(name, parameter) or [[name]])
        stored = [n for n in names if n in checkpoint.stored_names]  # A tied head is not.
        return {checkpoint.dtype_of(n) for n in stored if not checkpoint.is_quantized(n)}

    def fill(self, name: str, layer: nn.Layer) -> dict[str, QuantizedTensor]:
        """Gives the float parameters their values, and returns the quantized ones by role."""
        quantized: dict[str, QuantizedTensor] = {}
        for key, parameter in self._parameters(name, layer).items():
            role, dtype = key.rpartition(".")[2], dtypes.of(parameter)
            if isinstance(layer, GatedExperts) and role in _PARTS:
                value = self._experts(key, parameter)
            elif isinstance(layer, (Linear, Embedding)) and role == "weight":
                stored = self._checkpoint.read(key, list(parameter.shape))
                value = self._in_format(key, stored, self._format_for(name, stored))
            else:
                value = self._checkpoint.read(key, list(parameter.shape))
                if isinstance(value, QuantizedTensor):
                    value = dequantize(value, dtype)
            interleaves = self._settings.architecture.interleaves_experts and "gate_up" in role
            if isinstance(value, QuantizedTensor):
                role = "gate_up_interleaved" if interleaves else role
                quantized[role] = dataclasses.replace(value, dtype=DTYPES[dtype])
            elif interleaves and not quantized:
                turns = ops.convert(value.reshape([-1, value.shape[-1] // 2, 2]), dtype, True)
                memory.assign(parameter, turns.reshape(value.shape))
            else:
                memory.assign(parameter, ops.cast(value, dtype))
        if isinstance(layer, GatedExperts) and len(quantized) == 1:
            raise self._checkpoint.error(name, "must have all its matrices quantized, or none")
        return quantized

    def _format_for(self, name: str, stored: Matrix) -> str | None:
        """A router is left alone: it is tiny, and rounding sends tokens to other experts."""
        key, formats = name.rpartition(".")[2], self._formats
        if key == self._settings.architecture.router:
            return None
        if key in MLP:
            return formats.mlp
        return formats.dense or (formats.default_dense if isinstance(stored, Tensor) else None)

    def _in_format(self, name: str, stored: Matrix, format: str | None) -> Matrix:
        if format in (None, AS_STORED, getattr(stored, "format", None)):
            return stored
        floats = stored if isinstance(stored, Tensor) else dequantize(stored, "float32")
        in_blocks = self._formats.activations and format == FP8 and name not in (_EMBEDDING, _HEAD)
        try:
            return quantize(floats, format, (128, 128)) if in_blocks else quantize(floats, format)
        except ValueError as error:
            raise self._checkpoint.error(name, f"cannot be quantized ({error})") from None

    def _experts(self, name: str, parameter: Tensor) -> Matrix:
        """Float ones as `GatedExperts` holds them, `[n_expert, in, out]`, or quantized ones."""
        checkpoint, format, dtype = self._checkpoint, self._formats.mlp, dtypes.of(parameter)
        n_expert, n_in, n_out = parameter.shape
        if parts := self._parts(name, parameter):
            shape = [n_out // len(parts[0]), n_in]
            experts = (
                [self._in_format(n, checkpoint.read(n, shape), format) for n in names]
                for names in parts
            )
            return self._stacked(name, experts, dtype)
        interleaves = self._settings.architecture.interleaves_experts
        if interleaves and not checkpoint.is_quantized(name):
            stored = checkpoint.read(name, [n_expert, n_in, n_out])
            if format in (None, AS_STORED):
                return stored
            slices = (memory.rows(stored, e, e + 1).reshape([n_in, n_out]) for e in range(n_expert))
            matrices = (ops.convert(matrix, dtypes.of(matrix), True) for matrix in slices)
            experts = ([self._in_format(name, matrix, format)] for matrix in matrices)
            return self._stacked(name, experts, dtype)
        value = self._in_format(name, checkpoint.read(name, [n_expert, n_out, n_in]), format)
        return ops.convert(value, dtype, True) if isinstance(value, Tensor) else value

    def _stacked(self, name: str, experts: Iterator[list[Matrix]], dtype: str) -> Matrix:
        """From each expert's `[out, in]` matrices, which are joined along `out`."""
        floats, quantized = [], []
        for parts in experts:
            if all(isinstance(part, Tensor) for part in parts):
                joined = paddle.concat([ops.cast(part, dtype) for part in parts])
                floats.append(ops.convert(joined, dtype, True))
            else:
                quantized.append(parts)
        if floats and quantized:
            raise self._checkpoint.error(name, "must have all its matrices quantized, or none")
        return paddle.stack(floats) if floats else stacking.stack(_OP, repr(name), quantized)

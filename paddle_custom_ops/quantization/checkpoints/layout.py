"""What the reader knows of a checkpoint, and what it asks of a writer's layouts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ... import _checks
from ...formats.functions import dequantize
from ...formats.tensor import QuantizedTensor
from .._files import Entry
from .errors import OP, bad_tensor

# From these on, a number rounds to infinity.
_OVERFLOWS = {"float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119, "float32": _checks.FLOAT32_MAX}


@dataclasses.dataclass
class IntegerSettings:
    """What a config says of its integers, from all the files that have any.

    A set has a value for each group of layers that the config describes.

    Attributes:
        varies: Whether single layers have settings of their own, which are not read.
        stores_zeros_less_one: As GPTQ's first version does.
        borrows: Whether that 1 was taken from whole words, as GPTQModel does.
    """

    bit_widths: set[int] = dataclasses.field(default_factory=set)
    group_sizes: set[int] = dataclasses.field(default_factory=set)
    symmetries: set[bool] = dataclasses.field(default_factory=set)
    reorderings: set[bool] = dataclasses.field(default_factory=set)
    varies: bool = False
    stores_zeros_less_one: bool = True
    borrows: bool = False


@dataclasses.dataclass
class Config:
    """What the tensors cannot tell. Each writer fills in its part.

    Attributes:
        dtype: The model's, which its weights are dequantized to.
        model_type: Its name in transformers.
        blocks: The (rows, columns) that may share a scale of FP8 codes.
        is_symmetric: Whether the config says that no weight has a zero point.
        layouts: Of a writer of integers. Others use the same names, so the tensors cannot tell.
    """

    dtype: str = "float32"
    model_type: str = ""
    blocks: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    is_symmetric: bool = False
    integers: IntegerSettings = dataclasses.field(default_factory=IntegerSettings)
    layouts: Sequence[Layout] = ()

    def add_block(self, path: Path, size: Any) -> None:
        if not size:
            return
        if len(size) != 2:
            raise ValueError(f"{OP}: a block in {path} must be [rows, columns], but is {size!r}")
        rows, columns = (_checks.integer(OP, f"a block's size in {path}", n, 1) for n in size)
        self.blocks.append((rows, columns))


class Weight(Protocol):
    """A quantized weight whose tensors have been found, but not read. Reading it may raise."""

    def read(self, dtype: str) -> QuantizedTensor: ...


class Layout(Protocol):
    """How a writer stores a weight. The weight's name and its tensors' names share a stem."""

    @property
    def name(self) -> str:
        """What follows the stem in the weight's name."""

    def parts(self) -> dict[str, tuple[str, ...]]:
        """What follows it in each tensor's name, and that tensor's dtypes. The codes come first."""

    def check(self, parts: list[Entry], entries: Mapping[str, Entry], config: Config) -> Weight:
        """`entries` are all of the checkpoint's. Raises ValueError if the parts do not fit."""


def largest_scale(entry: Entry, scales: Any) -> float:
    largest = float(np.abs(scales.astype(np.float32)).max())
    if not np.isfinite(largest):
        raise bad_tensor(entry, "holds a scale that is NaN or infinite")
    return largest


def check_range(q: QuantizedTensor, scales: Entry, bound: float, dtype: str) -> None:
    """It dequantizes only if `bound`, the largest code times the largest scale, would overflow."""
    limit = _OVERFLOWS[dtype]
    # `dequantize` gives the largest float32 for what is larger.
    if bound >= limit and np.abs(dequantize(q, "float32").numpy()).max() >= limit:
        raise bad_tensor(scales, f"makes its weight infinite in {dtype}")

"""Puts `pco.rope` into the attention layers that look their angles up in a table."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from ..._paddle import dtypes
from ...transformer.rope import rope
from ._fingerprints import design_of

_N_PROBE = 16


def turn(
    stock: Any, rotary: nn.Layer, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Any
) -> Any:
    """For the `apply_rotary_pos_emb` of a model's file. `cos` and `sin` come from `rotary`."""
    if (
        design_of(rotary.forward) == "rotary table"
        and not rotary._forward_post_hooks
        and dtypes.of(q) in dtypes.UP_TO_FLOAT32
        and getattr(positions, "shape", None) == q.shape[:2]
        and not q.is_dist()
        and (frequencies := _frequencies(stock, rotary, positions)) is not None
    ):
        positions = positions.contiguous()  # In `generate` it is a slice, which is slower.
        return rope(q, positions, frequencies), rope(k, positions, frequencies)
    return stock(q, k, cos, sin, positions)


def _frequencies(stock: Any, rotary: nn.Layer, positions: Tensor) -> Tensor | None:
    """The layer's, if its table holds just their angles. A scaled or rounded table does not.

    A prompt checks the table at its own positions and at some others. The steps after it, which
    that would slow down, take its answer.
    """
    cos, sin, frequencies = rotary.cos_cached, rotary.sin_cached, rotary.inv_freq
    # `Layer.to` may keep a tensor's object.
    state = [(table.data_ptr(), table.inplace_version) for table in (cos, sin)]
    if positions.shape[1] > 1 or getattr(cos, "_pco_state", None) != state:
        cos._pco_state, cos._pco_frequencies = state, None
        if all(dtypes.of(t) == "float32" for t in (cos, sin, frequencies)):
            _, n_position, _, size = cos.shape
            spread = paddle.arange(_N_PROBE) * (n_position - 1) // (_N_PROBE - 1)
            checked = paddle.concat([positions.flatten().astype("int64"), spread]).unsqueeze(0)
            probe = paddle.ones([*checked.shape, 1, size], "float32")
            expected = stock(probe, probe, cos, sin, checked)[0]
            if paddle.allclose(rope(probe, checked, frequencies), expected, atol=1e-5):
                cos._pco_frequencies = frequencies.clone()
    return cos._pco_frequencies

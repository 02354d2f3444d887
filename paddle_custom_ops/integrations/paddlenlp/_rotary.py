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
    ):
        table = rotary.cos_cached
        state = table.data_ptr(), table.inplace_version  # `Layer.to` may keep the tensor's object.
        if getattr(table, "_pco_state", None) != state:
            table._pco_state, table._pco_frequencies = state, _frequencies(stock, rotary)
        if (frequencies := table._pco_frequencies) is not None:
            positions = positions.contiguous()  # In `generate` it is a slice, which is slower.
            return rope(q, positions, frequencies), rope(k, positions, frequencies)
    return stock(q, k, cos, sin, positions)


def _frequencies(stock: Any, rotary: nn.Layer) -> Tensor | None:
    """The layer's, if its table holds just their angles. A scaled or rounded table does not."""
    cos, sin, frequencies = rotary.cos_cached, rotary.sin_cached, rotary.inv_freq
    if any(dtypes.of(t) != "float32" for t in (cos, sin, frequencies)):
        return None
    _, n_position, _, size = cos.shape
    positions = (paddle.arange(_N_PROBE) * (n_position - 1) // (_N_PROBE - 1)).unsqueeze(0)
    probe = paddle.ones([1, _N_PROBE, 1, size], "float32")
    expected = stock(probe, probe, cos, sin, positions)[0]
    is_same = paddle.allclose(rope(probe, positions, frequencies), expected, atol=1e-5)
    return frequencies.clone() if is_same else None

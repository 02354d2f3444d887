"""Attention with the stock models' dense masks, and with their results for padding too."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from ..._paddle import dtypes, ops, tracing
from ...transformer.attention import attention

_MAX_HEAD_SIZE = 256  # That of `attention`.


class StepMask:
    """For the models that take longer to make one token's mask than to attend with it."""

    def _prepare_decoder_attention_mask(
        self: Any, attention_mask: Any, input_shape: Any, past_key_values_length: int, dtype: Any
    ) -> Tensor:
        if tracing.is_active() or input_shape[1] != 1 or getattr(attention_mask, "ndim", 0) != 2:
            stock = self._stock._prepare_decoder_attention_mask
            return stock(attention_mask, input_shape, past_key_values_length, dtype)
        visible = attention_mask.astype("bool").astype(dtype).unsqueeze([1, 2])
        return paddle.scale(visible, paddle.finfo(dtype).max, -1.0, bias_after_scale=False)


class _Reading:
    """What a mask hides. All layers get the same mask, so a pass through the model reads it once.

    Attributes:
        is_causal: Whether no query sees a later key, so that half of the work can be skipped.
        blind: `[batch, 1, tokens]`. Which queries see no key, as left padding does. None if none.
        is_finite: False if the stock softmax may give such a query NaN.
    """

    def __init__(self, mask: Tensor, reader: int) -> None:
        self.version, self.first_reader = mask.inplace_version, reader
        n_token, n_key = mask.shape[2:]
        lowest = paddle.finfo(mask.dtype).min
        self.is_causal = n_token == 1 or not paddle.triu(mask > lowest, n_key - n_token + 1).any()
        best = mask.max(axis=-1)
        self.blind = best <= lowest if best.min().item() <= lowest else None
        self.is_finite = self.blind is None or mask.min().item() == lowest


def _read(mask: Tensor, layer: object) -> _Reading:
    """If the same layer comes back, this is a new pass, and the mask may have new values."""
    known: _Reading | None = getattr(mask, "_pco_reading", None)
    if known is None or known.first_reader == id(layer) or known.version != mask.inplace_version:
        known = mask._pco_reading = _Reading(mask, id(layer))
    return known


def attend(
    layer: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    causal: bool = False,
    scale: Any = None,
    sinks: Tensor | None = None,
    heads_first: bool = False,
) -> Tensor | None:
    """`softmax(q @ k.T * scale + mask) @ v` as `[batch, tokens, heads * size]`.

    Returns None if the stock code must run instead. `causal` is for a call without a mask.
    """
    if not _serves(q, k, v, [t for t in (mask, sinks) if t is not None]):
        return None
    token_axis = 2 if heads_first else 1
    n_batch, n_token, n_key = q.shape[0], q.shape[token_axis], k.shape[token_axis]
    blind = None
    if mask is not None:
        if mask.shape != [n_batch, 1, n_token, n_key] or n_token > n_key:
            return None
        if dtypes.of(mask) not in ("float32", dtypes.of(q)):
            return None
        reading = _read(mask, layer)
        if not reading.is_finite:
            return None
        causal, blind = reading.is_causal, reading.blind
    result = attention(
        q, k, v, causal=causal, sinks=sinks, mask=mask, scale=scale, heads_first=heads_first
    )
    if heads_first and n_token > 1:
        result = result.transpose([0, 2, 1, 3])
    result = result.reshape([n_batch, n_token, -1])
    if blind is not None and sinks is None:  # A sink takes all of such a query's weight.
        result = _with_mean_values(result, v.mean(axis=token_axis), blind)
    return result


def _serves(q: Tensor, k: Tensor, v: Tensor, others: list[Tensor]) -> bool:
    return (
        q.dtype == k.dtype == v.dtype
        and all(dtypes.of(t) in dtypes.UP_TO_FLOAT32 for t in (q, *others))
        and max(q.shape[3], v.shape[3]) <= _MAX_HEAD_SIZE
        and 0 not in q.shape
        and not q.is_dist()  # The op would gather its shards.
        and not ops.needs_gradient([q, k, v, *others])
    )


def _with_mean_values(result: Tensor, means: Tensor, blind: Tensor) -> Tensor:
    """Where `attention` gives a blind query zeros, the stock softmax weighs all keys equally.

    That reaches the logits of padding, and the tokens that a full expert drops.
    """
    n_batch, n_kv_head, size = means.shape
    by_head = means.repeat_interleave(result.shape[2] // (n_kv_head * size), axis=1)
    share = blind.astype(means.dtype).reshape([n_batch, -1, 1])
    return result + share @ by_head.reshape([n_batch, 1, -1])

"""What a token sees of the others: a cache of them, or its whole sequence at once."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from .._paddle import dtypes, memory, modes, tracing
from .._paddle.ops import needs_gradient
from ..transformer.attention import append_kv_, attention
from ..transformer.rope import rope
from . import ops
from .layers import is_replayable, together
from .settings import Settings

_MAX_FUSED_HEAD_SIZE = 128  # Past this, FlashAttention's backward pass runs on only some GPUs.


class Context:
    """One pass of the decoder. `layer` is always an `Attention`.

    Attributes:
        dtype: Of the activations.
        validates: Whether to check the ids, which waits for the device.
    """

    validates = True

    def __init__(self, settings: Settings, dtype: str, frequencies: Tensor) -> None:
        self.dtype, self._settings, self._frequencies = dtype, settings, frequencies
        self._interleaved = settings.architecture.interleaves_rope

    def attend(self, layer: Any, x: Tensor) -> Tensor:
        """From the layer's input to `[batch, tokens, heads, size]`."""
        raise NotImplementedError

    def run(self, block: Any, x: Tensor, residual: Tensor | None) -> Any:
        return block(x, residual, self)

    def needed(self, layer: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that the rest of the pass needs, after this layer's attention."""
        return x, residual

    def _heads(self, layer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, after any norms and before RoPE."""
        q, k, v = [self._in_heads(own(x)) for own in (layer.q_proj, layer.k_proj, layer.v_proj)]
        return (q, k, v) if layer.q_norm is None else (layer.q_norm(q)[0], layer.k_norm(k)[0], v)

    def _in_heads(self, x: Tensor) -> Tensor:
        size = self._settings.head_size
        return x.reshape([0, 0, x.shape[2] // size, size])


class Cached(Context):
    """New tokens after those in a cache. Only the last one's hidden state comes out.

    Args:
        caches: Each layer's keys and values.
        lengths: As in `attention`. A pass of several tokens must be of one sequence.
    """

    validates = False

    def __init__(
        self,
        settings: Settings,
        dtype: str,
        frequencies: Tensor,
        caches: list[tuple[Tensor, Tensor]],
        lengths: Tensor,
    ) -> None:
        super().__init__(settings, dtype, frequencies)
        self._caches, self._lengths = caches, lengths

    def attend(self, layer: Any, x: Tensor) -> Tensor:
        keys, values = self._caches[layer.index]
        has_norms = layer.q_norm is not None
        if has_norms and not (is_replayable(layer.q_norm) and is_replayable(layer.k_norm)):
            qkv = ops.join([y.reshape([*x.shape[:2], -1]) for y in self._heads(layer, x)])
            has_norms = False
        else:
            qkv = together(x, layer.q_proj, layer.k_proj, layer.v_proj)
        q = append_kv_(
            keys,
            values,
            qkv,
            self._lengths,
            self._frequencies,
            q_weight=layer.q_norm.weight if has_norms else None,
            k_weight=layer.k_norm.weight if has_norms else None,
            epsilon=self._settings.epsilon,
            interleaved=self._interleaved,
            scale=self._settings.rope.scale,
            validate=False,
        )
        options = {"window": layer.window, "sinks": layer.sinks, "scale": layer.scale}
        return attention(q, keys, values, lengths=self._lengths, validate=False, **options)

    def needed(self, layer: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if layer.index < len(self._caches) - 1 or x.shape[1] == 1:
            return x, residual
        return _last_token(x), _last_token(residual)


def _last_token(x: Tensor) -> Tensor:
    _, n_token, width = x.shape
    return memory.rows(x.reshape([n_token, 1, width]), n_token - 1, n_token)


class WholeSequences(Context):
    """Sequences that start at position 0, without a cache. It is differentiable."""

    def __init__(self, settings: Settings, dtype: str, ids: Tensor) -> None:
        super().__init__(settings, dtype, _beside(ids, settings.rope.frequencies))
        self._positions = paddle.ones_like(ids).cumsum(1) - 1

    def attend(self, layer: Any, x: Tensor) -> Tensor:
        q, k, v = self._heads(layer, x)
        q, k = self._turn(q), self._turn(k)
        return _attend(q, k, v, self._positions, layer.window, layer.sinks, layer.scale)

    def _turn(self, x: Tensor) -> Tensor:
        scale = self._settings.rope.scale
        return rope(
            x, self._positions, self._frequencies, interleaved=self._interleaved, scale=scale
        )


@tracing.traced_whole
def _beside(x: Tensor, values: tuple[float, ...]) -> Tensor:
    return paddle.to_tensor(values, "float32", x.place if modes.in_dynamic_mode() else None)


@tracing.traced_whole
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    window: int | None,
    sinks: Tensor | None,
    scale: float,
) -> Tensor:
    inputs = [q, k, v] if sinks is None else [q, k, v, sinks]
    if not (needs_gradient(inputs) or (tracing.is_finding_shapes() and modes.is_grad_enabled())):
        return attention(q, k, v, window=window, sinks=sinks, scale=scale)
    _, n_token, n_head, size = q.shape
    k, v = [x.repeat_interleave(n_head // x.shape[2], axis=2) for x in (k, v)]
    sees_all = window is None or 0 < n_token <= window
    if sees_all and sinks is None and _has_fused_attention(q):
        return functional.scaled_dot_product_attention(
            q * (scale * size**0.5), k, v, is_causal=True
        )

    q, k, v = [x.transpose([0, 2, 1, 3]) for x in (q, k, v)]
    scores = paddle.matmul(q * scale, k, transpose_y=True).astype("float32")
    distances = positions[:1].T - positions[:1]
    is_seen = distances >= 0 if sees_all else (distances >= 0) & (distances < window)
    scores = scores + (is_seen.astype("float32") - 1) * 1e30
    if sinks is None:
        shares = functional.softmax(scores)
    else:
        column = paddle.zeros_like(scores[..., :1]) + sinks.astype("float32").reshape([-1, 1, 1])
        shares = functional.softmax(paddle.concat([scores, column], -1))[..., :-1]
    return paddle.matmul(shares.astype(v.dtype), v).transpose([0, 2, 1, 3])


def _has_fused_attention(q: Tensor) -> bool:
    size, dtype = q.shape[-1], dtypes.of(q)
    fits = dtype != "float32" and size % 8 == 0 and size <= _MAX_FUSED_HEAD_SIZE
    return fits and modes.in_dynamic_mode() and _runs_flash_attention(dtype)


@functools.cache
def _runs_flash_attention(dtype: str) -> bool:
    """That depends on Paddle's build and on the GPU, and Paddle has no way to ask."""
    if not any(Path(paddle.sysconfig.get_lib()).glob("libflashattn*")):
        return False  # Paddle 2.6 would abort.
    x = paddle.zeros([1, 1, 1, 8], dtype)
    try:
        functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    except (RuntimeError, OSError, ValueError):
        return False
    return True

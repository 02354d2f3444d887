"""Attention on a cache, and the op that fills the cache."""

from __future__ import annotations

from paddle import Tensor

from .. import _checks
from .._paddle import dtypes, inplace, ops, tracing

# By the dtype of the queries.
_CACHE_DTYPES = {
    "float32": dtypes.UP_TO_FLOAT32,
    "float16": ("float16",),
    "bfloat16": ("bfloat16",),
}
_MASK_DTYPES = {
    "float32": ("bool", "float32"),
    "float16": ("bool", "float16", "float32"),
    "bfloat16": ("bool", "bfloat16", "float32"),
}


def _check_cache(op: str, k: Tensor, v: Tensor, dtype: str) -> None:
    _checks.tensor(op, "v", v, (_checks.tensor(op, "k", k, _CACHE_DTYPES[dtype]),))


def _check_option(
    op: str, name: str, value: Tensor | None, main: Tensor, allowed: tuple[str, ...]
) -> None:
    if value is not None:
        _checks.tensor(op, name, value, allowed)
        _checks.optional_input(op, name, value, main)
        if not value.shape:  # A static program would take it for no tensor.
            raise ValueError(f"{op}: {name} must have at least one axis, but has shape []")


@tracing.traced_whole
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    lengths: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    heads_first: bool = False,
    validate: bool = True,
) -> Tensor:
    """`softmax(q @ k.T * scale) @ v` for each head, with grouped heads. It has no gradient.

    The queries are each sequence's last tokens. One that sees no key gives zeros. A sequence's
    result has the same bits alone and in any batch, whatever the cache's capacity, for the same
    number of tokens in `q`. Within its length, even hidden values must be finite.

    Args:
        q: `[batch, tokens, heads, size]`, in float32, float16 or bfloat16. The size is at most 256.
        k: `[batch, capacity, kv_heads, size]`, where `kv_heads` divides `heads`. It has the dtype
            of `q`, or a 16-bit one beside float32 queries.
        v: Like `k`, but it may have another size, which the result then has.
        lengths: `[batch]`, int64 or int32. The tokens of each sequence in the cache, including the
            queries. Nothing past them is read. By default, all.
        causal: Whether a query sees only itself and earlier tokens.
        window: The number of tokens that a causal query sees, including itself.
        sinks: `[heads]`. For each head, one more score in the softmax, which has no value.
        mask: It has 4 axes, and broadcasts to `[batch, heads, tokens, capacity]`. In a bool mask,
            False hides a key. A float mask, in float32 or the dtype of `q`, is added to the scores,
            and there `-inf` or the dtype's lowest number hides a key.
        scale: Positive. By default `size ** -0.5`.
        heads_first: Whether `q`, `k`, `v` and the result have their two middle axes swapped.
        validate: Whether a length below 0 or past the capacity raises `ValueError`, which waits for
            the device. If not, it is clamped. Without `lengths`, nothing waits.

    Example:
        >>> v = paddle.to_tensor([1.0, 2.0, 6.0]).reshape([1, 3, 1, 1])
        >>> attention(paddle.zeros([1, 2, 1, 1]), v, v, window=2).flatten().tolist()
        [1.5, 4.0]
    """
    op = "attention"
    dtype = _checks.tensor(op, "q", q, dtypes.UP_TO_FLOAT32)
    _check_cache(op, k, v, dtype)
    _check_option(op, "lengths", lengths, q, dtypes.INDEX)
    _check_option(op, "sinks", sinks, q, dtypes.UP_TO_FLOAT32)
    # A mask may be empty if there are no queries or no keys.
    _check_option(op, "mask", mask, k if all(q.shape) else q, _MASK_DTYPES[dtype])
    _checks.no_gradient(op, q=q, k=k, v=v, sinks=sinks, mask=mask)
    causal = _checks.flag(op, "causal", causal)
    window = 0 if window is None else _checks.integer(op, "window", window, 1)
    if window and not causal:
        raise ValueError(f"{op}: a window needs causal=True")
    scale = 0.0 if scale is None else _checks.float32(op, "scale", scale, _checks.FLOAT32_TINY)
    heads_first = _checks.flag(op, "heads_first", heads_first)
    validate = _checks.flag(op, "validate", validate)
    return ops.call(
        "pco_attention", q, k, v, lengths, sinks, mask, causal, window, scale, heads_first, validate
    )[0]


@tracing.traced_whole
def append_kv_(
    k: Tensor,
    v: Tensor,
    qkv: Tensor,
    lengths: Tensor,
    frequencies: Tensor | None = None,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    epsilon: float = 1e-6,
    interleaved: bool = False,
    scale: float = 1.0,
    heads_first: bool = False,
    validate: bool = True,
) -> Tensor:
    """Write the new tokens' keys and values into a cache, and return their queries.

    Each head of the queries and keys first gets its RMS norm and then RoPE, in float32. It has no
    gradient. If it raises, nothing has changed. A static program copies both caches in each call.

    Args:
        k: The cache of keys, `[batch, capacity, kv_heads, size]`. It has the dtype of `qkv`, or a
            16-bit one beside float32. The size is at most 256.
        v: The cache of values, like `k`.
        qkv: `[batch, tokens, (heads + 2 * kv_heads) * size]`: queries, keys and then values.
        lengths: `[batch]`, int64 or int32, including the new tokens, as `attention` takes them.
            Token `t` has position `lengths - tokens + t`. If that is negative, the token is
            padding: it is not stored, and its query is zero.
        frequencies: As in `rope`. Without them, nothing turns.
        q_weight: `[size]`, the weight of the queries' norm. Without it, they get no norm.
        k_weight: The same for the keys.
        epsilon: As in `rms_norm`.
        interleaved: As in `rope`.
        scale: As in `rope`.
        heads_first: Whether `k`, `v` and the result have their two middle axes swapped.
        validate: Whether a length below 0 or past the capacity raises `ValueError`, which waits for
            the device. If not, the tokens that do not fit are not stored.

    Returns:
        The queries, `[batch, tokens, heads, size]`, in the dtype of `qkv`.

    Example:
        >>> k, v = paddle.zeros([1, 3, 1, 1]), paddle.zeros([1, 3, 1, 1])
        >>> q = append_kv_(k, v, paddle.to_tensor([[[5.0, 6.0, 7.0]]]), paddle.to_tensor([2]))
        >>> q.flatten().tolist(), k.flatten().tolist(), v.flatten().tolist()
        ([5.0], [0.0, 6.0, 0.0], [0.0, 7.0, 0.0])
    """
    op = "append_kv_"
    _check_cache(op, k, v, _checks.tensor(op, "qkv", qkv, dtypes.UP_TO_FLOAT32))
    _checks.tensor(op, "lengths", lengths, dtypes.INDEX)
    _check_option(op, "frequencies", frequencies, qkv, dtypes.FLOAT32)
    _check_option(op, "q_weight", q_weight, qkv, dtypes.UP_TO_FLOAT32)
    _check_option(op, "k_weight", k_weight, qkv, dtypes.UP_TO_FLOAT32)
    _checks.no_gradient(
        op, k=k, v=v, qkv=qkv, frequencies=frequencies, q_weight=q_weight, k_weight=k_weight
    )
    options = (
        _checks.float32(op, "epsilon", epsilon, 0),
        _checks.flag(op, "interleaved", interleaved),
        _checks.float32(op, "scale", scale, 0),
        _checks.flag(op, "heads_first", heads_first),
        _checks.flag(op, "validate", validate),
    )
    arguments = (qkv, lengths, frequencies, q_weight, k_weight, *options)
    return inplace.update_several(op, "pco_append_kv", (k, v), arguments)

"""attention and append_kv_, beside each of torch's fused attention kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

import paddle_custom_ops as pco
from harness import HAS_TORCH, Array, Work, noise, to_paddle, to_torch
from timer import Call, on_gpu

HEADS, KV_HEADS = 32, 4
_ROTATED_BYTES = 256 << 20  # Several times the GPU's L2 cache.
_CHECKED = 64  # The last queries of a sequence, which see the most keys.


def _exact(q: Array, k: Array, v: Array) -> Array:
    """One sequence's last queries in float64, with the heads first."""
    q, k, v = (array.astype(np.float64).swapaxes(0, 1) for array in (q[-_CHECKED:], k, v))
    scores = q.reshape(KV_HEADS, -1, *q.shape[1:]) @ k[:, None].swapaxes(2, 3) / q.shape[2] ** 0.5
    scores[..., ~np.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], np.bool_)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v[:, None]).reshape(q.shape)


def _error(found: Array, exact: Array) -> float:
    difference = found[:, -_CHECKED:].astype(np.float64) - exact
    return float(np.linalg.norm(difference) / np.linalg.norm(exact))


def _torch_attention(backend: Any, q: Any, k: Any, v: Any) -> Any:
    import torch

    with torch.nn.attention.sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True
        )


def _rivals(arrays: list[Array], n_copy: int) -> dict[str, Sequence[Call]]:
    """Torch gets its own layout, with the heads first."""
    from torch.nn.attention import SDPBackend

    first = [to_torch(array).transpose(1, 2).contiguous() for array in arrays]
    copies = [[tensor.clone() for tensor in first] for _ in range(n_copy)]
    backends = {"torch flash": SDPBackend.FLASH_ATTENTION}
    if on_gpu():
        backends["torch cuDNN"] = SDPBackend.CUDNN_ATTENTION
        if arrays[0].dtype == np.float32:
            backends = {}  # Neither takes it.
    return {
        name: [partial(_torch_attention, backend, *copy) for copy in copies]
        for name, backend in backends.items()
    }


def _attention(
    lengths: list[int],
    n_token: int,
    dtype: str,
    size: int = 128,
    cache_dtype: str = "",
    heads_first: bool = False,
) -> Work:
    batch, capacity, is_even = len(lengths), max(lengths), len(set(lengths)) == 1
    arrays = [noise((batch, n_token, HEADS, size), dtype)]
    arrays += [noise((batch, capacity, KV_HEADS, size), cache_dtype or dtype, s) for s in (1, 2)]
    read = 2 * sum(lengths) * arrays[1][0, 0].nbytes
    n_copy = min(-(-_ROTATED_BYTES // read), 128) if on_gpu() and n_token == 1 else 1
    first = [to_paddle(array.swapaxes(1, 2) if heads_first else array) for array in arrays]
    options = {"lengths": paddle.to_tensor(lengths), "heads_first": heads_first, "validate": False}
    calls = [partial(pco.attention, *(t.clone() for t in first), **options) for _ in range(n_copy)]
    rivals = _rivals(arrays, n_copy) if HAS_TORCH and is_even and not cache_dtype else {}

    exact = _exact(*(array[-1] for array in arrays))
    found = calls[0]()[-1].numpy().view(arrays[0].dtype)
    error = _error(found if heads_first else found.swapaxes(0, 1), exact)
    if not error < (2**-8 if dtype == "bf16" else 1e-5):
        raise SystemExit("a result is wrong, so its time would mean nothing")
    shape = f"{batch}x{capacity}" if is_even else f"{batch - 1}x{lengths[0]} and 1x{capacity}"
    name = f"attention {'prompt ' * (n_token > 1)}{shape}, size {size}, {dtype}"
    name += f" on {cache_dtype}" * bool(cache_dtype) + ", heads first" * heads_first
    for rival, (call, *_) in rivals.items():
        ratio = error / _error(call()[-1].float().cpu().numpy(), exact)
        print(f"({name}: the RMS error is {ratio:.2f} times that of {rival})")
    if n_token == 1:
        peers: dict[str, Call] = {}
        if not on_gpu():  # One thread reads less than a copy moves, so time that too.
            peers["reading as many bytes"] = np.ones(read // 4, np.int32).max
        return Work(name, read, calls, peers, torch_rivals=rivals)
    if not on_gpu():
        return Work(name, 0, calls, torch_rivals=rivals)
    # The floor of a causal prompt is one product with as many multiplications.
    left = to_paddle(noise((batch * n_token, HEADS * size), dtype))
    product = partial(paddle.matmul, left, to_paddle(noise((HEADS * size, n_token), dtype)))
    peers = {rival: its_calls[0] for rival, its_calls in rivals.items()}
    return Work(name, 0, calls, peers, products=product)


def _append(batch: int, n_token: int, dtype: str, size: int = 128) -> Work:
    qkv = noise((batch, n_token, (HEADS + 2 * KV_HEADS) * size), dtype)
    k, v = (to_paddle(noise((batch, n_token, KV_HEADS, size), dtype, seed)) for seed in (1, 2))
    weight, frequencies = to_paddle(noise((size,), dtype)), to_paddle(noise((size // 2,), "f32"))
    given = k, v, to_paddle(qkv), paddle.to_tensor([n_token] * batch), frequencies
    call = partial(pco.append_kv_, *given, q_weight=weight, k_weight=weight, validate=False)
    call()
    if v.numpy().tobytes() != qkv[..., -KV_HEADS * size :].tobytes():
        raise SystemExit("a result is wrong, so its time would mean nothing")
    return Work(f"append_kv_ {batch}x{n_token}, norms and RoPE, {dtype}", 2 * qkv.nbytes, [call])


def works() -> Iterator[Work]:
    if not on_gpu():
        yield _attention([1024], 1, "f32")
        yield _attention([32768], 1, "f32")
        yield _attention([32768], 1, "f32", cache_dtype="bf16")
        yield _attention([2048], 2048, "f32")
        yield _attention([2048], 2048, "f32", 64)
        yield _append(1, 2048, "f32")
        return
    for size in (128, 64):
        for lengths in ([1024], [32768], [1024] * 32, [8192] * 32, [1024] * 31 + [16384]):
            yield _attention(lengths, 1, "bf16", size)
            if size == 128:
                yield _attention(lengths, 1, "bf16", heads_first=True)
        for lengths in ([8192], [1024] * 8):
            yield _attention(lengths, lengths[0], "bf16", size)
    yield _attention([1024] * 32, 1, "f32")
    yield _attention([2048], 2048, "f32")
    yield _append(1, 1, "bf16")
    yield _append(1, 16384, "bf16")

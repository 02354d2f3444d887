"""NumPy references for what the examples' models share."""

import numpy as np


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def rms_norm(x, weight, epsilon):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + epsilon) * weight


def attention(q, k, v, scale):
    """Causal, for heads of size 16, with RoPE of base 100 as a product of complex numbers."""
    n_token, hidden = q.shape
    turns = np.exp(1j * np.arange(n_token)[:, None, None] * 100 ** -(np.arange(8) / 8))
    q, k, v = (x.reshape(n_token, -1, 16).repeat(hidden // x.shape[1], 1) for x in (q, k, v))
    q, k = ((x[..., :8] + 1j * x[..., 8:]) * turns for x in (q, k))
    scores = scale * np.einsum("thd,shd->hts", q, k.conj()).real
    shares = np.exp(log_softmax(np.where(np.tri(n_token), scores, -np.inf)))
    return np.einsum("hts,shd->thd", shares, v).reshape(n_token, hidden)

"""Published models' gates in NumPy, after their descriptions in transformers. Each takes logits,
and gives a dense `[tokens, n_expert]` table of weights, with 0 for an expert that is not chosen."""

import numpy as np


def _softmax(logits):
    terms = np.exp(logits - logits.max(1, keepdims=True))
    return terms / terms.sum(1, keepdims=True)


def _is_among_best(values, n):
    return values >= np.sort(values, axis=1)[:, -n, None]


def deepseek_v2(logits, k=6, n_group=8, topk_group=3, scale=16):
    scores = _softmax(logits)
    groups = scores.reshape(len(scores), n_group, -1)
    allowed = groups * _is_among_best(groups.max(2), topk_group)[..., None]
    return scores * _is_among_best(allowed.reshape(scores.shape), k) * scale


def deepseek_v3(logits, bias, k=8, n_group=8, topk_group=4, scale=2.5):
    scores = 1 / (1 + np.exp(-logits))
    groups = (scores + bias).reshape(len(scores), n_group, -1)
    allowed = groups * _is_among_best(np.sort(groups)[..., -2:].sum(2), topk_group)[..., None]
    weights = scores * _is_among_best(allowed.reshape(scores.shape), k)
    return weights / (weights.sum(1, keepdims=True) + 1e-20) * scale


def ernie_4_5(logits, bias, k=6):
    scores = _softmax(logits)
    weights = scores * _is_among_best(scores + bias, k)
    return weights / np.maximum(weights.sum(1, keepdims=True), 1e-12)

"""What each op means, in NumPy and plain Python. These share no code with the package."""

import numpy as np


def _taken(x_shape, mask, n_value):
    """The flat positions of the output that take a value."""
    shape = np.broadcast_shapes(x_shape, mask.shape)
    return shape, np.flatnonzero(np.broadcast_to(mask, shape))[:n_value]


def masked_scatter(x, mask, value):
    shape, taken = _taken(x.shape, mask, value.size)
    out = np.broadcast_to(x, shape).flatten()
    out[taken] = value.ravel()[: taken.size]
    return out.reshape(shape)


def masked_scatter_grad(x_shape, mask, value_shape, grad):
    value_grad = np.zeros(value_shape, grad.dtype).ravel()
    shape, taken = _taken(x_shape, mask, value_grad.size)
    x_grad = grad.flatten()
    value_grad[: taken.size] = x_grad[taken]
    x_grad[taken] = 0
    if np.prod(x_shape) != grad.size:
        padded = (1,) * (len(shape) - len(x_shape)) + tuple(x_shape)
        axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
        x_grad = np.asarray(x_grad.reshape(shape).astype(np.float64).sum(axes)).astype(grad.dtype)
    return x_grad.reshape(x_shape), value_grad.reshape(value_shape)


def limit_by_capacity(expert_count, capacity, n_worker):
    left = np.maximum(capacity.astype(np.int64), 0)
    granted = []
    for asked in expert_count.reshape(n_worker, capacity.size):
        granted.append(np.minimum(np.maximum(asked, 0), left))
        left = left - granted[-1]
    return np.array(granted, expert_count.dtype).reshape(expert_count.shape)


def prune_gate_by_capacity(gate_idx, expert_count):
    left = expert_count.ravel().tolist()
    kept = []
    for expert in gate_idx.ravel().tolist():
        stays = 0 <= expert < len(left) and left[expert] > 0
        if stays:
            left[expert] -= 1
        kept.append(expert if stays else -1)
    return np.array(kept, gate_idx.dtype).reshape(gate_idx.shape)


def top_k(logits, k, score, normalize):
    """The chosen experts, their weights, and their scores before normalizing, in float64."""
    logits = logits.astype(np.float64)
    experts = np.argsort(-logits, axis=1, kind="stable")[:, :k]
    if score == "softmax":
        terms = np.exp(logits - logits.max(axis=1, keepdims=True))
        every = terms / terms.sum(axis=1, keepdims=True)
    else:
        every = 1 / (1 + np.exp(-logits))
    scores = np.take_along_axis(every, experts, axis=1)
    return experts, scores / scores.sum(axis=1, keepdims=True) if normalize else scores, scores


def assign(experts, weights, n_expert, capacity, priority, scores=None):
    """The fields of a Routing, in its order."""
    n_token, k = experts.shape
    queue = [(token, j) for token in range(n_token) for j in range(k)]
    if priority == "choice":
        queue.sort(key=lambda choice: choice[1])
    if priority == "score":
        ranked_by = (weights if scores is None else scores).astype(np.float32)
        queue.sort(key=lambda choice: -ranked_by[choice])
    claims = [[] for _ in range(n_expert)]
    for choice in queue:
        if 0 <= experts[choice] < n_expert:
            claims[experts[choice]].append(choice)
    kept_experts, slots, rows = np.full((3, n_token, k), -1)
    sources = np.full(n_token * k if capacity is None else n_expert * capacity, -1)
    first_row = 0
    for expert, claimants in enumerate(claims):
        for slot, choice in enumerate(claimants[:capacity]):
            kept_experts[choice], slots[choice], rows[choice] = expert, slot, first_row + slot
            sources[first_row + slot] = choice[0] * k + choice[1]
        first_row += len(claimants) if capacity is None else capacity
    return (
        kept_experts,
        np.where(rows >= 0, weights, np.zeros((), weights.dtype)),
        slots,
        np.array([len(claimants[:capacity]) for claimants in claims], np.int64),
        np.array([len(claimants) for claimants in claims], np.int64),
        rows,
        sources if capacity is None else sources.reshape(n_expert, capacity),
    )


def _wide(array, like):
    return array.astype(np.float64 if like.dtype == np.float64 else np.float32)


def dispatch(x, rows, buffer_shape, weights=None):
    out = np.zeros((int(np.prod(buffer_shape)), x.shape[1]), x.dtype)
    for token, j in np.argwhere(rows >= 0):
        scaled = x[token] if weights is None else _wide(weights, x)[token, j] * _wide(x[token], x)
        out[rows[token, j]] = scaled
    return out.reshape(*buffer_shape, x.shape[1])


def combine(y, rows, weights):
    by_row = _wide(y, y).reshape(int(np.prod(y.shape[:-1])), y.shape[-1])
    sums = np.zeros((len(rows), y.shape[-1]), by_row.dtype)
    for token, j in np.argwhere(rows >= 0):
        sums[token] += _wide(weights, y)[token, j] * by_row[rows[token, j]]
    return sums.astype(y.dtype)

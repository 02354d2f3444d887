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

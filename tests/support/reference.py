"""What each op means, in NumPy and plain Python. These share no code with the package."""

import ml_dtypes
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
    scores = np.take_along_axis(gate_scores(logits, score), experts, axis=1)
    return experts, scores / scores.sum(axis=1, keepdims=True) if normalize else scores, scores


def gate_scores(logits, score):
    logits = logits.astype(np.float64)
    if score == "sigmoid":
        return 1 / (1 + np.exp(-logits))
    terms = np.exp(logits - logits.max(axis=1, keepdims=True))
    return terms / terms.sum(axis=1, keepdims=True)


def choose(keys, k, n_group=1, topk_group=None, group_score="top2"):
    """Each row's k largest keys' columns, within its best groups. Ties go to the lower one."""
    if topk_group is not None:
        groups = keys.reshape(len(keys), n_group, keys.shape[1] // n_group).copy()
        merits = np.sort(groups, axis=2)[..., -2 if group_score == "top2" else -1 :].sum(axis=2)
        for row, order in zip(groups, np.argsort(-merits, axis=1, kind="stable")):
            row[order[topk_group:]] = -np.inf
        keys = groups.reshape(keys.shape)
    return np.argsort(-keys, axis=1, kind="stable")[:, :k]


def gate_weights(scores, experts, normalize, scale=1):
    weights = np.take_along_axis(scores, experts, axis=1)
    return scale * (weights / weights.sum(axis=1, keepdims=True) if normalize else weights)


def gate_loss(logits, load, k, score="softmax", balance_weight=1, z_weight=0):
    n_token = max(load.sum(), 1) / k
    scores = gate_scores(logits, score)
    mean_scores = (scores / scores.sum(axis=1, keepdims=True)).sum(axis=0) / n_token
    balance = len(load) * (load / (n_token * k)) @ mean_scores
    z = (np.logaddexp.reduce(logits.astype(np.float64), axis=1) ** 2).sum() / n_token
    return balance_weight * balance + z_weight * z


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


# Exponent bits, mantissa bits and the largest value.
FORMATS = {
    "fp8_e4m3": (4, 3, 448),
    "fp8_e5m2": (5, 2, 57344),
    "fp8_e4m3_full": (4, 3, 480),
    "fp8_e5m2_full": (5, 2, 114688),
    "fp12_e4m7": (4, 7, 510),
    "fp6_e3m2": (3, 2, 28),
    "fp6_e2m3": (2, 3, 7.5),
    "fp4_e2m1": (2, 1, 6),
}


def magnitudes(format):
    """The value of each finite code without its sign."""
    e, m, largest = FORMATS[format]
    exponent, mantissa = np.divmod(np.arange(2 ** (e + m)), 2**m)
    values = ((exponent > 0) + mantissa / 2**m) * 2.0 ** (
        np.maximum(exponent, 1) - 2 ** (e - 1) + 1
    )
    return values[values <= largest]


def nearest_codes(values, format):
    """By comparing the distances to both neighbours. A tie goes to the even code."""
    table, size = magnitudes(format), np.abs(values.astype(np.float64))
    above = np.clip(np.searchsorted(table, size), 1, len(table) - 1)
    gain = np.abs(size - table[above - 1]) - np.abs(table[above] - size)
    codes = above - 1 + ((gain > 0) | ((gain == 0) & (above % 2 == 0)))
    return codes | np.signbit(values).astype(np.int64) << sum(FORMATS[format][:2])


def quantize(x, format, group_size):
    """The stored bytes in each layout, the scales, and the dequantized values in float32."""
    e, m, largest = FORMATS[format]
    width = x.shape[-1] if x.ndim else 1
    rows = x.astype(np.float32).reshape(int(np.prod(x.shape[:-1])), width)
    size = max(min(group_size or width, width), 1)
    group_bytes = -(-size * (1 + e + m) // 8)
    planar, packed, scales, values = [np.zeros((len(rows), 0), np.uint8)], [], [], [rows[:, :0]]
    for start in range(0, width, size):
        group = rows[:, start : start + size]
        amax = np.abs(group).max(axis=1, keepdims=True)
        scale = amax / np.float32(largest)
        codes = nearest_codes(group * (np.float32(largest) / np.where(amax > 0, amax, 1)), format)
        bits = (codes[..., None] >> np.arange(1 + e + m) & 1).reshape(
            len(rows), group.shape[1] * (1 + e + m)
        )
        planar.append(np.packbits(bits, axis=1, bitorder="little"))
        padded = np.pad(planar[-1], [(0, 0), (0, group_bytes - planar[-1].shape[1])])
        packed.append(np.hstack([padded, scale.view(np.uint8)]))
        scales.append(scale)
        size_of_code = magnitudes(format)[codes % 2 ** (e + m)].astype(np.float32)
        values.append(np.copysign(size_of_code, group) * scale)
    planar = np.hstack(planar)
    stored = {
        "planar": planar.reshape(*x.shape[:-1], planar.shape[1]),
        "packed": np.hstack([planar[:, :0], *packed]).reshape(
            len(rows) * len(packed), group_bytes + 4
        ),
    }
    scales = np.hstack([rows[:, :0], *scales]).reshape(-1, 1)
    return stored, scales, np.hstack(values).reshape(x.shape)


def scaling_penalties(logits, penalties, values=None):
    """With `values` an output gradient, this gives the logits' gradient."""
    wide, penalties = (
        (logits if values is None else values).astype(np.float32),
        np.asarray(penalties).astype(np.float32),
    )
    return np.where(logits > 0, wide / penalties, wide * penalties).astype(logits.dtype)


def token_penalties(logits, ids, repetition, frequency, presence, prompt_lengths):
    out = logits.astype(np.float32)
    settings = [np.broadcast_to(np.float32(v), len(out)) for v in (repetition, frequency, presence)]
    for row, history, prompt, scale, each, once in zip(out, ids, prompt_lengths, *settings):
        valid = (history >= 0) & (history < row.size)
        seen = np.unique(history[valid])
        row[seen] = scaling_penalties(row[seen], scale)
        made, counts = np.unique(
            history[valid & (np.arange(history.size) >= prompt)], return_counts=True
        )
        row[made] -= each * counts.astype(np.float32) + once
    return out.astype(logits.dtype)


def ranked(logits, temperature=1.0, top_k=0):
    """What top-k leaves of a row: the ids from the most likely down, and their probabilities."""
    logits = logits.astype(np.float64)
    ids = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[ids] - logits[ids[0]]) / temperature)
    return ids, weights / weights.sum()


def sampling_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Each token's chance to be drawn from a row."""
    ids, shares = ranked(logits, temperature, top_k)
    ahead = np.cumsum(shares) - shares
    is_kept = ((ahead < top_p) | (top_p == 1)) & (shares >= min_p * shares[0])
    chances = np.zeros(logits.size)
    chances[ids] = shares * is_kept
    return chances / chances.sum()


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.astype(np.float64).max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def rms_norm(x, weight, epsilon):
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def rms_norm_grad(x, weight, epsilon, grad):
    """The gradients of `x` and of `weight`."""
    x, weight, grad = (a.astype(np.float64) for a in (x, weight, grad))
    variance = (x * x).mean(-1, keepdims=True) + epsilon
    variance_grad = -0.5 * variance**-1.5 * (grad * weight * x).sum(-1, keepdims=True)
    x_grad = grad * weight * variance**-0.5 + variance_grad * 2 * x / x.shape[-1]
    return x_grad, (grad * x * variance**-0.5).reshape(-1, x.shape[-1]).sum(0)


def rope(x, positions, frequencies, interleaved=False, scale=1):
    """Each pair as a complex number."""
    n, out = len(frequencies), x.astype(np.float64)
    angles = (positions[..., None, None].astype(np.float32) * frequencies).astype(np.float64)
    real, imaginary = (
        (np.s_[0 : 2 * n : 2], np.s_[1 : 2 * n : 2])
        if interleaved
        else (np.s_[:n], np.s_[n : 2 * n])
    )
    turned = (out[..., real] + 1j * out[..., imaginary]) * np.exp(1j * angles) * scale
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out


def attention_weights(
    q, k, lengths=None, causal=True, window=None, sinks=None, mask=None, scale=None
):
    """[batch, heads, tokens, capacity]. It forms every score, and copies k for each head."""
    (n_batch, n_token, n_head, size), capacity = q.shape, k.shape[1]
    k = np.repeat(k.astype(np.float64), n_head // k.shape[2], 2)
    scores = q.astype(np.float64).transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1)
    scores *= scale or size**-0.5
    lengths = np.full(n_batch, capacity) if lengths is None else np.asarray(lengths)
    keys, lengths = np.arange(capacity), lengths[:, None, None, None]
    age = lengths - n_token + np.arange(n_token)[:, None] - keys
    seen = (keys < lengths) & ((age >= 0) | (not causal)) & (age < (window or np.inf))
    if mask is not None and mask.dtype == np.bool_:
        seen = seen & mask
    elif mask is not None:
        seen = seen & (mask > ml_dtypes.finfo(mask.dtype).min)
        scores = scores + np.where(seen, mask.astype(np.float64), 0)
    extra = np.full(n_head, -np.inf) if sinks is None else sinks.astype(np.float64)
    extra = np.broadcast_to(extra[:, None, None], (*scores.shape[:3], 1))
    scores = np.concatenate([np.where(seen, scores, -np.inf), extra], -1)
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    return (weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300))[..., :-1]


def weighted_values(weights, v):
    """[batch, tokens, heads, size]."""
    v = np.repeat(v.astype(np.float64), weights.shape[1] // v.shape[2], 2)
    return (weights @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)

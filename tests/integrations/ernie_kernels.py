"""Plain forms of the ops that ERNIE's stock block calls, which Paddle has only for GPUs."""

import functools
import importlib
from unittest import mock

import numpy as np
import paddle


def dispatch(x, weights, experts, k, capacity, n_expert, use_padding, **_):
    """Each expert gets `capacity` rows, of which its tokens fill the first."""
    slots, counts = np.zeros(experts.shape, np.int32), np.zeros(n_expert, np.int64)
    placement = np.zeros((n_expert * capacity, x.shape[0]), np.float32)
    for (token, choice), expert in np.ndenumerate(experts.numpy()):
        slots[token, choice] = expert * capacity + counts[expert]
        placement[slots[token, choice], token] = 1
        counts[expert] += 1
    assert use_padding and counts.max() <= capacity
    tensors = map(paddle.to_tensor, [slots.T.copy(), placement.argmax(1), counts, counts])
    return paddle.to_tensor(placement) @ x, weights.clone(), *tensors


def combine(rows, weights, slots):
    return (rows[slots.astype("int64")] * weights.unsqueeze(-1)).sum(1)


def balance_loss(scores, counts, mask, _, n_expert, use_group, k, clip_min):
    """As the stock gate computes it itself, for fewer tokens than experts."""
    shares = counts.astype("float32") / scores.shape[0]
    return (scores.mean(0) * shares).sum() * n_expert, None, None


@functools.cache
def install():
    def module(name):
        return vars(importlib.import_module(f"paddleformers.nn.moe.{name}"))

    module("moe_allgather_layer").update(
        expand_modality_expert_id=lambda experts, **_: experts.detach(),
        moe_gate_dispatch_partial_nosoftmaxtopk=dispatch,
        get_async_loader=lambda: None,
        async_offload=lambda tensor, _: (tensor, None),
    )
    module("moe_alltoall_layer").update(combining=combine)
    module("topk_gate").update(
        cal_aux_loss=balance_loss,
        int_bincount=lambda ids, low, high, dtype: paddle.bincount(ids, minlength=high),
        dist=mock.Mock(wraps=paddle.distributed, stream=mock.Mock()),  # One process needs no sum.
    )

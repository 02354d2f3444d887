"""A wrong argument raises TypeError or ValueError, which names the op and the argument."""

import contextlib
import functools
import inspect

import numpy as np
import paddle
import pytest

import paddle_custom_ops as pco
import programs
from support import tensor


def zeros(*shape, dtype=np.int64):
    return np.zeros(shape, dtype)


SCATTER = {"x": zeros(2, 3), "mask": zeros(2, 3, dtype=bool), "value": zeros(6), "validate": True}
IDS, WEIGHTS = zeros(5, 2), zeros(5, 2, dtype=np.float32)
SLOTS = {"capacity": 2, "priority": "token"}


def with_routing(function):
    """`function`, taking the logits to make its routing from."""

    @functools.wraps(function)
    def routed(logits, **arguments):
        return function(**{"routing": pco.moe.route(logits, 2, 3), **arguments})

    return routed


def with_quantized(function):
    """`function`, taking the tensor to quantize."""

    @functools.wraps(function)
    def quantized(original, **arguments):
        return function(**{"q": pco.quantize(original), **arguments})

    return quantized


dequantize, selective, get_scales = map(
    with_quantized, [pco.dequantize, pco.selective_dequantize, pco.get_scales]
)
dispatch, combine = with_routing(pco.moe.dispatch), with_routing(pco.moe.combine)
GOOD = {
    pco.sampling_scaling_penalties: {"logits": WEIGHTS, "scaling_penalties": 2.0, "validate": True},
    pco.apply_token_penalties: {"logits": WEIGHTS, "token_ids": IDS, "validate": True},
    pco.quantize: {
        "x": WEIGHTS,
        "format": "fp4_e2m1",
        "stochastic_rounding": True,
        "layout": "packed",
        "validate": True,
    },
    dequantize: {"original": WEIGHTS},
    get_scales: {"original": WEIGHTS},
    selective: {"original": WEIGHTS, "indexes": IDS, "validate": True},
    pco.moe.route: {"logits": WEIGHTS, "k": 2, "score": "softmax", "normalize": True, **SLOTS},
    pco.moe.assign: {"experts": IDS, "weights": WEIGHTS, "n_expert": 3, "validate": True, **SLOTS},
    dispatch: {"logits": WEIGHTS, "x": WEIGHTS},
    combine: {"logits": WEIGHTS, "y": zeros(2, 3, 4, dtype=np.float32)},
    pco.number_count: {"gate_idx": IDS, "n_expert": 3, "validate": True},
    pco.assign_pos: {"gate_idx": IDS, "cum_count": zeros(3)},
    pco.random_routing: {
        "topk_idx": IDS,
        "topk_value": WEIGHTS,
        "prob": zeros(5, dtype=np.float32),
    },
    pco.masked_scatter: SCATTER,
    pco.masked_scatter_: SCATTER,
    pco.limit_by_capacity: {"expert_count": zeros(2, 3), "capacity": zeros(3), "n_worker": 2},
    pco.prune_gate_by_capacity: {
        "gate_idx": zeros(5),
        "expert_count": zeros(6),
        "n_expert": 3,
        "n_worker": 2,
        "validate": True,
    },
}

# Wrong for every argument of a kind.
BY_KIND = {
    np.ndarray: [(TypeError, v) for v in (None, [0], 1.5, zeros(3, dtype=np.complex64))],
    int: [(TypeError, v) for v in (None, 2.0, "2", True)]
    + [(ValueError, v) for v in (-1, 2**40, 2**63, -(2**70))],
    float: [(TypeError, None), (TypeError, "2"), (ValueError, 10**400), (ValueError, 1e-60)],
    str: [(TypeError, None), (TypeError, 1), (ValueError, "other")],
    bool: [(TypeError, v) for v in (None, "no", 0)],
}

SPECIFIC = [
    (pco.sampling_scaling_penalties, "scaling_penalties", TypeError, np.ones(2, np.float16)),
    *[
        (pco.sampling_scaling_penalties, "scaling_penalties", ValueError, np.ones(s, np.float32))
        for s in (5, 0, (2, 5, 2))
    ],
    (pco.apply_token_penalties, "logits", ValueError, zeros(5, dtype=np.float32)),
    (pco.apply_token_penalties, "token_ids", ValueError, zeros(4, 2)),
    (pco.apply_token_penalties, "presence", ValueError, zeros(4, dtype=np.float32)),
    (pco.apply_token_penalties, "frequency", ValueError, np.nan),
    (pco.apply_token_penalties, "prompt_lengths", TypeError, 3),
    *[(pco.apply_token_penalties, "prompt_lengths", ValueError, zeros(n)) for n in (0, 1, 4)],
    (pco.quantize, "x", TypeError, zeros(3, dtype=np.float64)),
    (pco.quantize, "x", ValueError, zeros(*[1] * 9, dtype=np.float32)),
    *[(pco.quantize, "group_size", ValueError, value) for value in (0, -1, 2**63)],
    *[(pco.quantize, "seed", ValueError, value) for value in (-1, 2**64)],
    *[(pco.quantize, name, TypeError, 2.0) for name in ("seed", "group_size")],
    *[(function, "q", TypeError, WEIGHTS) for function in (dequantize, selective, get_scales)],
    *[(dequantize, "dtype", TypeError, value) for value in ("int8", paddle.float64, [], 5)],
    (selective, "indexes", ValueError, zeros(*[1] * 8)),
    (pco.moe.route, "logits", TypeError, IDS),
    (pco.moe.route, "logits", ValueError, zeros(5, dtype=np.float32)),
    (pco.moe.route, "logits", ValueError, zeros(1, 2049, dtype=np.float32)),
    (pco.moe.route, "k", ValueError, 0),
    (pco.moe.route, "k", ValueError, 3),
    (pco.moe.assign, "experts", ValueError, zeros(5, 33)),
    (pco.moe.assign, "experts", ValueError, zeros()),
    (pco.moe.assign, "weights", ValueError, zeros(2, 5, dtype=np.float32)),
    (dispatch, "x", ValueError, zeros(4, 2, dtype=np.float32)),
    (dispatch, "x", ValueError, zeros(dtype=np.float32)),
    (dispatch, "routing", TypeError, None),
    (combine, "y", ValueError, zeros(6, 4, dtype=np.float32)),
    (combine, "y", ValueError, zeros(3, 2, 4, dtype=np.float32)),
    (combine, "y", ValueError, zeros(dtype=np.float32)),
    (combine, "routing", TypeError, (1, 2)),
    (pco.assign_pos, "cum_count", ValueError, zeros(1, 3)),
    (pco.random_routing, "topk_idx", ValueError, zeros(5, 3)),
    (pco.random_routing, "topk_value", ValueError, zeros(5, dtype=np.float32)),
    (pco.random_routing, "prob", ValueError, zeros(4, dtype=np.float32)),
    (pco.masked_scatter, "mask", TypeError, zeros(2, 3, dtype=np.uint8)),
    (pco.masked_scatter, "value", TypeError, zeros(6, dtype=np.int32)),
    (pco.masked_scatter, "mask", ValueError, zeros(2, dtype=bool)),
    (pco.masked_scatter, "mask", ValueError, zeros(0, 3, dtype=bool)),
    (pco.masked_scatter, "x", ValueError, zeros(*[1] * 9)),
    (pco.masked_scatter, "value", ValueError, zeros(*[1] * 9)),
    (pco.limit_by_capacity, "expert_count", TypeError, zeros(2, 3, dtype=np.float32)),
    (pco.limit_by_capacity, "expert_count", ValueError, zeros(3, 2)),
    (pco.limit_by_capacity, "expert_count", ValueError, zeros(5)),
    (pco.limit_by_capacity, "expert_count", ValueError, zeros()),
    (pco.limit_by_capacity, "capacity", ValueError, zeros(1, 3)),
    (pco.limit_by_capacity, "n_worker", ValueError, 0),
    (pco.prune_gate_by_capacity, "gate_idx", TypeError, zeros(5, dtype=np.int16)),
    (pco.prune_gate_by_capacity, "expert_count", ValueError, zeros(3)),
    (pco.prune_gate_by_capacity, "n_expert", ValueError, 4),
]

CASES = SPECIFIC + [
    (function, name, error, value)
    for function, arguments in GOOD.items()
    for name, good in arguments.items()
    for error, value in BY_KIND[type(good)]
    if name in inspect.signature(function).parameters
    and (name, type(good), type(value)) != ("capacity", int, type(None))
]


def call(function, arguments, static=False):
    def convert(name, value):
        if not isinstance(value, np.ndarray):
            return value
        return paddle.static.data(name, value.shape, value.dtype.name) if static else tensor(value)

    with programs.static_program() if static else contextlib.nullcontext():
        return function(**{name: convert(name, value) for name, value in arguments.items()})


@pytest.mark.parametrize("static", [False, True], ids=["dygraph", "static"])
@pytest.mark.parametrize("function", GOOD)
def test_the_good_arguments_are_good(function, static):
    assert call(function, GOOD[function], static) is not None


@pytest.mark.parametrize("static", [False, True], ids=["dygraph", "static"])
@pytest.mark.parametrize(("function", "name", "error", "value"), CASES)
def test_wrong_argument(device, function, name, error, value, static):
    with pytest.raises(error, match=rf"{function.__name__.rstrip('_')}_?: .*\b{name}\b"):
        call(function, {**GOOD[function], name: value}, static)


@pytest.mark.parametrize("static", [False, True], ids=["dygraph", "static"])
@pytest.mark.parametrize("shape", [(4, 2, 3), (1, 2, 3)])
def test_in_place_cannot_change_the_shape(shape, static):
    with pytest.raises(ValueError, match=r"masked_scatter_: .* shape \[2, 3\]"):
        call(pco.masked_scatter_, {**SCATTER, "mask": np.zeros(shape, bool)}, static)


@pytest.mark.parametrize("function", GOOD)
def test_tensors_on_two_devices(gpu, function):
    *others, name = [n for n, value in GOOD[function].items() if isinstance(value, np.ndarray)]
    if not others:
        pytest.skip("it takes one tensor")
    with pytest.raises(ValueError, match=r"must be on Place\((gpu:0|cpu)\) like"):
        call(function, {**GOOD[function], name: tensor(GOOD[function][name]).cpu()})


def test_a_tensor_whose_data_was_released():
    x = tensor([1.0, 2.0])
    x._clear_data()
    with pytest.raises((TypeError, ValueError), match="x"):
        pco.masked_scatter(x, tensor([True, False]), tensor([1.0]))


def test_a_sparse_tensor():
    x = tensor([1.0, 0.0]).to_sparse_coo(1)
    with pytest.raises(ValueError, match="x must be a dense tensor"):
        pco.masked_scatter(x, tensor([True, False]), tensor([1.0]))


def test_numpy_integers_are_accepted():
    assert pco.limit_by_capacity(tensor([4, 4]), tensor([5]), np.int32(2)).tolist() == [4, 1]

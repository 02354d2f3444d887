"""The one table of sample calls. `python -m paddle_custom_ops` checks each against its result.

The tests in tests/contracts read it too. An op that is listed here is tested in every mode, on
another stream, under `paddle.inference`, and with wrong arguments.
"""

from __future__ import annotations

import dataclasses
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

import paddle_custom_ops as pco

from ._paddle import tracing
from .moe.experts import DOWN, GATE_UP, _fused_experts

Array = NDArray[Any]


@dataclasses.dataclass(eq=False)
class Sample:
    """A call of a public function.

    Attributes:
        function: Its name in the package, such as "moe.route".
        arguments: An array stands for a tensor, and another `Sample` for its result.
        expected: The result, computed with NumPy. A variant of another sample may have none.
        field: If the result is an object, the attribute that `expected` is.
        differentiable: The arrays, also those of nested samples, that the result has a gradient in.
        gradient: The gradient in the last of those, if the result's own gradient is `expected`.
    """

    function: str
    arguments: dict[str, Any]
    expected: Array | None = None
    field: str = ""
    differentiable: tuple[Array, ...] = ()
    gradient: Array | None = None

    def bind(self, tensors: dict[int, Tensor]) -> partial[Any]:
        """The call, on the current device. `tensors` collects each array's tensor, by its id."""

        def convert(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                tensor = paddle.to_tensor(value)
                return tensors.setdefault(id(value), tensor)
            if isinstance(value, list):
                return [convert(item) for item in value]
            return value.bind(tensors)() if isinstance(value, Sample) else value

        arguments = {name: convert(value) for name, value in self.arguments.items()}
        return partial(attrgetter(self.function)(pco), **arguments)


# Enough tokens for several GPU blocks. The tests also run on the first few of them alone.
TOKENS, HIDDEN, EXPERTS, CAPACITY = 1100, 64, 4, 500

_random = np.random.default_rng(0)
_X = _random.standard_normal((TOKENS, HIDDEN), np.float32)
# Smaller than the output, so that masked_scatter has to validate its size.
_VALUE = _random.standard_normal((TOKENS, HIDDEN - 4), np.float32)


def _scatter(function: str, mask: Array) -> Sample:
    selected = np.broadcast_to(mask, _X.shape)
    used = np.arange(_VALUE.size).reshape(_VALUE.shape) < selected.sum()
    expected = _X.copy()
    expected[selected] = _VALUE[used]
    sample = Sample(function, {"x": _X, "mask": mask, "value": _VALUE}, expected)
    if function.endswith("_"):
        return sample
    return dataclasses.replace(sample, differentiable=(_X, _VALUE), gradient=_VALUE * used)


def _moe() -> dict[str, Sample]:
    logits = _random.standard_normal((TOKENS, EXPERTS), np.float32)
    ids = np.argsort(-logits)[:, :2].copy()
    weights, draws = _random.random(ids.shape, np.float32), _random.random(TOKENS, np.float32)
    asked, capacity = _random.integers(0, 100, (2, 3)), np.full(3, 80)
    counts = np.bincount(ids.ravel())
    arrivals = np.cumsum(ids.reshape(-1, 1) == np.arange(EXPERTS), axis=0)
    slots = arrivals[np.arange(ids.size), ids.ravel()].reshape(ids.shape) - 1
    fits = slots < CAPACITY
    buffer = np.zeros((EXPERTS, CAPACITY, HIDDEN), np.float32)
    buffer[ids[fits], slots[fits]] = _X[np.nonzero(fits)[0]]

    by_score = {"logits": logits, "k": 2, "capacity": CAPACITY, "priority": "score"}
    route = Sample("moe.route", by_score, counts, "requested")
    tied = Sample("moe.route", {"logits": np.zeros_like(logits), "k": 2, "score": "sigmoid"})
    given = {"experts": ids, "weights": weights, "n_expert": EXPERTS, "capacity": CAPACITY}
    assign = Sample("moe.assign", given, np.where(fits, slots, -1), "slots")
    dropless = Sample("moe.assign", {**given, "capacity": None})

    def round_trip(routing: Sample, gate: Array, expected: Array | None = None) -> Sample:
        y = Sample("moe.dispatch", {"x": _X, "routing": routing})
        return Sample("moe.combine", {"y": y, "routing": routing}, expected, "", (_X, gate))

    return {
        "limit_by_capacity": Sample(
            "limit_by_capacity",
            {"expert_count": asked, "capacity": capacity, "n_worker": 2},
            np.diff(np.minimum(asked.cumsum(0), capacity), axis=0, prepend=0),
        ),
        "prune_gate_by_capacity": Sample(
            "prune_gate_by_capacity",
            {"gate_idx": ids, "expert_count": np.full(4, CAPACITY), "n_expert": 2, "n_worker": 2},
            np.where(fits, ids, -1),
        ),
        "number_count": Sample("number_count", {"gate_idx": ids, "n_expert": EXPERTS}, counts),
        "assign_pos": Sample(
            "assign_pos",
            {"gate_idx": ids, "cum_count": counts.cumsum()},
            np.argsort(ids, axis=None, kind="stable"),
        ),
        "random_routing": Sample(
            "random_routing",
            {"topk_idx": ids, "topk_value": weights, "prob": draws},
            np.where((2 * weights < draws[:, None]) & [False, True], -1, ids),
        ),
        "route, plain": route,
        "combine after a replayed route": round_trip(
            Sample("moe.route", {"logits": logits, "k": 2, "experts": ids[:, ::-1].copy()}), logits
        ),
        "assign": assign,
        "dispatch": Sample("moe.dispatch", {"x": _X, "routing": assign}, buffer, "", (_X,)),
        "combine": round_trip(assign, weights, ((weights * fits)[..., None] * _X[:, None]).sum(1)),
        "combine after route": round_trip(route, logits),
        "combine after route, no capacity": round_trip(tied, tied.arguments["logits"], _X),
        "combine after assign, no capacity": round_trip(dropless, weights),
    }


@tracing.traced_inside
def _adapted_experts(
    x: Tensor,
    routing: pco.moe.Routing,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor,
    adapters: list[list[Tensor]],
) -> Tensor:
    """What experts call once `add_lora` has adapted them."""
    _, weights, _, counts, _, rows, sources = routing
    (a1, b1), (a2, b2) = adapters
    own = [(GATE_UP, [a1], [b1], 1.0, 0.0), (DOWN, [a2], [b2], 1.0, 0.0)]
    rest = gate_up_bias, None, "swiglu", False, own
    return _fused_experts(x, weights, counts, rows, sources, gate_up, down, *rest)


def _experts() -> dict[str, Sample]:
    """Small integers make every product exact, even in TF32. From 32 on, the sigmoid is 1."""

    def integers(*shape: int) -> Array:
        return _random.integers(-1, 2, shape).astype(np.float32)

    x, counts = integers(TOKENS, HIDDEN), np.resize([2, 0, 1], TOKENS)
    weight = integers(TOKENS, HIDDEN, 8)
    product = np.einsum("rk,rkn->rn", x, weight.repeat(counts, axis=0))

    width, ids = 8, _random.integers(0, EXPERTS, (TOKENS, 2))
    weights = integers(*ids.shape) / 2
    gate_up, down = integers(EXPERTS, HIDDEN, 2 * width), integers(EXPERTS, width, HIDDEN)
    bias = np.tile(np.array([60, 1], np.float32).repeat(width), (EXPERTS, 1))
    down_bias = integers(EXPERTS, HIDDEN)
    gate, up = np.split(np.einsum("th,tjhw->tjw", x, gate_up[ids]) + bias[ids], 2, axis=2)
    outputs = np.einsum("tjw,tjwh->tjh", gate * up, down[ids]) + down_bias[ids]
    # These add each product's first input to all its outputs.
    a1, a2 = (np.tile(np.eye(n, 1, dtype=np.float32), (EXPERTS, 1, 1)) for n in (HIDDEN, width))
    b1, b2 = (np.ones((EXPERTS, 1, n), np.float32) for n in (2 * width, HIDDEN))
    activations = (gate + x[:, None, :1]) * (up + x[:, None, :1])
    adapted = np.einsum("tjw,tjwh->tjh", activations, down[ids]) + activations[..., :1]
    routing = Sample("moe.assign", {"experts": ids, "weights": weights, "n_expert": EXPERTS})
    given = {"x": x, "routing": routing, "gate_up": gate_up, "down": down}
    pairs, bias_pairs = (
        [[half.copy() for half in np.split(own, 2, axis=-1)] for own in stack]
        for stack in (gate_up, bias)
    )
    return {
        "grouped_matmul": Sample(
            "moe.grouped_matmul",
            {"x": x, "weight": weight, "counts": counts},
            product,
            "",
            (x, weight),
        ),
        "fused_experts": Sample(
            "moe.fused_experts",
            {**given, "gate_up_bias": bias, "down_bias": down_bias},
            (weights[..., None] * outputs).sum(1),
            differentiable=(x, weights, gate_up, down, bias, down_bias),
        ),
        "fused_experts, adapters": Sample(
            "_samples._adapted_experts",
            {**given, "gate_up_bias": bias, "adapters": [[a1, b1], [a2, b2]]},
            (weights[..., None] * adapted).sum(1),
            differentiable=(x, weights, a1, b1, a2, b2),
        ),
        "fused_experts, lists": Sample(
            "moe.fused_experts",
            {**given, "gate_up": pairs, "gate_up_bias": bias_pairs},
            differentiable=(x, pairs[1][1]),
        ),
    }


def _gate() -> dict[str, Sample]:
    """With the ops that only `MoELayer` calls."""
    random = np.random.default_rng(1)
    logits = random.standard_normal((TOKENS, EXPERTS), np.float32)
    mask = random.permutation(TOKENS) < 1024  # A power of two, which keeps the loss exact.
    bias = np.array([0, 0.25, 0.5, -0.25], np.float32)
    biased = 1 / (1 + np.exp(-logits)) + bias
    pair = biased.reshape(TOKENS, 2, 2).sum(2).argmax(1)
    load = np.bincount(pair[mask]).repeat(2)
    options = {"score": "sigmoid", "bias": bias, "n_group": 2, "topk_group": 1, "scale": 2.5}
    route = Sample("moe.route", {"logits": logits, "k": 2, **options, "mask": mask}, load, "counts")

    limits = np.array([9, 0, 999, 999])
    third = {"routing": route, "share": (1, 2, 3), "limits": limits, "pad_idle": True}
    compact = Sample("moe.routing.compact", third, np.minimum(load, limits).clip(0, 342), "counts")
    y = Sample("moe.dispatch", {"x": _X, "routing": compact})

    is_best = logits == logits.max(1, keepdims=True)
    wins = is_best[mask].sum(0)
    peaks = is_best * np.float32(200)  # Their scores are exact, and so equal on every device.
    certain = {"logits": peaks, "load": wins, "k": 1, "mask": mask}
    both = {**certain, "score": "sigmoid", "z_weight": 2.0**-16}
    return {
        "route": route,
        "layer's capacity": compact,
        "combine after compact": Sample(
            "moe.combine", {"y": y, "routing": compact}, differentiable=(_X, logits)
        ),
        "gate_loss": Sample("moe.gate_loss", certain, np.array(EXPERTS * (wins @ wins) / 2**20)),
        "gate_loss, with z": Sample("moe.gate_loss", both, differentiable=(peaks,)),
        "gate_loss, no mask": Sample("moe.gate_loss", {**both, "mask": None}, None, "", (peaks,)),
        "layer's padding": Sample(
            "moe.permute.zero_padding", {"x": _X, "mask": mask}, _X * mask[:, None], "", (_X,)
        ),
        "layer's bias step": Sample(
            "moe.balance.step_bias",
            {"bias": bias, "load": load, "rate": 0.5},
            bias + np.sign(load.mean() - load) / 2,
        ),
    }


def _quantization() -> dict[str, Sample]:
    """Its input holds numbers that fp4 has exactly, times a power of two for each row."""
    scales = np.ldexp(np.float32(1), _random.integers(-9, 9, (TOKENS, 1), np.int32))
    x = _random.choice([0, 0.5, -1, 1.5, 2, -3, 4], (TOKENS, HIDDEN)).astype(np.float32)
    x[:, ::16] = 6
    x *= scales
    rows = np.array([5, 0, 5])
    options = {"x": x, "format": "fp4_e2m1", "group_size": 16}
    planar = Sample("quantize", options, scales.repeat(HIDDEN // 16, axis=0), "scales")
    seeded = {"stochastic_rounding": True, "seed": 2**40}
    packed = Sample("quantize", {**options, **seeded, "group_size": None, "layout": "packed"})
    mxfp4, nvfp4 = (Sample("quantize", {"x": x, "format": name}) for name in ("mxfp4", "nvfp4"))
    blocks = Sample("quantize", {"x": x, "group_size": (128, 32)})
    steps = np.resize(np.arange(-3, 13, dtype=np.float32), x.shape) * scales
    uint4 = Sample("quantize", {"x": steps, "format": "uint4", "group_size": 32})
    return {
        "quantize": planar,
        "dequantize, uint4": Sample("dequantize", {"q": uint4}, steps),
        "dequantize, mxfp4": Sample("dequantize", {"q": mxfp4}, x),
        "dequantize, blocks": Sample("dequantize", {"q": blocks}),
        "selective_dequantize, nvfp4": Sample(
            "selective_dequantize", {"q": nvfp4, "indexes": rows}
        ),
        "get_scales, nvfp4": Sample("get_scales", {"q": nvfp4}),
        "dequantize": Sample("dequantize", {"q": planar}, x),
        "dequantize, packed": Sample("dequantize", {"q": packed}, x),
        "dequantize, fp6": Sample(
            "dequantize", {"q": Sample("quantize", {"x": _X, "format": "fp6_e3m2"})}
        ),
        "selective_dequantize": Sample(
            "selective_dequantize",
            {"q": planar, "indexes": rows, "dtype": "float16"},
            x[rows].astype(np.float16),
        ),
        "get_scales": Sample("get_scales", {"q": packed}, scales),
    }


def _products() -> dict[str, Sample]:
    """Its weights are numbers that fp4 has exactly, and as in `_experts` all sums are exact."""
    random = np.random.default_rng(2)

    def quantized(*shape: int, format: str = "fp4_e2m1") -> tuple[Array, Sample]:
        weight = random.choice([0, 0.5, -0.5, 1, -1], shape).astype(np.float32) / 8
        weight[..., 0] = 0.75
        return weight, Sample("quantize", {"x": weight, "format": format})

    x, bias = (random.integers(-1, 2, size).astype(np.float32) for size in [(8, HIDDEN), (24,)])
    weight, q = quantized(24, HIDDEN)
    linear = x @ weight.T + bias
    steps = np.float32(np.arange(24 * HIDDEN).reshape(24, HIDDEN) * 7 % 16 - 3)
    stacked, experts = quantized(EXPERTS, 32, HIDDEN)
    counts = np.array([2, 0, 1, 1])
    grouped = np.einsum("rk,rnk->rn", x[:4], stacked.repeat(counts, axis=0))
    ids = random.integers(0, EXPERTS, (len(x), 2))
    choices = {"experts": ids, "weights": np.full(ids.shape, 0.5, np.float32), "n_expert": EXPERTS}
    block = {"x": x, "routing": Sample("moe.assign", choices), "gate_up": experts}
    block["gate_up_bias"] = np.full((EXPERTS, 32), 48, np.float32)
    block["down"] = [quantized(HIDDEN, 16)[1] for _ in range(EXPERTS)]
    return {
        "quantized_matmul": Sample(
            "quantized_matmul", {"x": x, "q": q, "bias": bias}, linear, "", (x, bias)
        ),
        "quantized_matmul, no bias": Sample(
            "quantized_matmul",
            {"x": x, "q": quantized(24, HIDDEN, format="mxfp4")[1]},
            differentiable=(x,),
        ),
        "quantized_matmul, uint4": Sample(
            "quantized_matmul",
            {"x": x, "q": Sample("quantize", {"x": steps, "format": "uint4"})},
            x @ steps.T,
            differentiable=(x,),
        ),
        "grouped_matmul, quantized": Sample(
            "moe.grouped_matmul",
            {"x": x, "weight": experts, "counts": counts},
            np.pad(grouped, [(0, 4), (0, 0)]),
            differentiable=(x,),
        ),
        "fused_experts, quantized": Sample("moe.fused_experts", block, differentiable=(x,)),
    }


def _transformer() -> dict[str, Sample]:
    """Small integers make the sums of squares exact, and no angle but 0 has an exact cosine."""
    random = np.random.default_rng(2)
    x, residual = (random.integers(-3, 4, _X.shape).astype(np.float32) for _ in range(2))
    weight = random.standard_normal(HIDDEN, np.float32)
    normalized = x * (1 / np.sqrt((x * x).mean(1, keepdims=True) + np.float32(0.25))) * weight
    norm = {"x": x, "weight": weight, "epsilon": 0.25}

    heads, positions = _X.reshape(TOKENS, 1, 2, -1), np.arange(TOKENS)[:, None]
    still = {"x": heads, "positions": positions, "frequencies": np.zeros(8, np.float32), "scale": 2}
    turning = {**still, "frequencies": random.random(16, np.float32), "interleaved": True}
    scaled = np.where(np.arange(heads.shape[3]) < 16, 2 * heads, heads)

    # The first word's logit is 200 above the others, so its probability is exactly 1.
    hidden, head = x.copy(), np.zeros((24, HIDDEN), np.float32)
    hidden[:, 0], head[0, 0], head[:, 1] = 100, 2, 1
    labels = np.where(random.permutation(TOKENS) < 1024, np.arange(TOKENS) % 24, -100)
    by_token = {"x": hidden, "weight": head, "labels": labels, "reduction": "none"}
    return {
        "rms_norm": Sample("rms_norm", norm, normalized, "", (x, weight)),
        "rms_norm, residual": Sample(
            "rms_norm", {**norm, "residual": residual}, differentiable=(x, residual, weight)
        ),
        "linear_cross_entropy": Sample(
            "linear_cross_entropy", by_token, (labels > 0) * np.float32(200), "", (hidden, head)
        ),
        "linear_cross_entropy, mean": Sample(
            "linear_cross_entropy", {**by_token, "reduction": "mean"}, differentiable=(hidden, head)
        ),
        "linear_cross_entropy, quantized": Sample(
            "linear_cross_entropy",
            {**by_token, "weight": Sample("quantize", {"x": head, "format": "mxfp4"})},
            differentiable=(hidden,),
        ),
        "rope": Sample("rope", still, scaled),
        "rope, interleaved": Sample("rope", turning, differentiable=(heads,)),
    }


def _attention() -> dict[str, Sample]:
    """Equal scores make a result the mean of 1, 2 or 4 small integers, which is exact."""
    random = np.random.default_rng(3)
    k, v = (random.integers(-9, 9, (TOKENS, 4, 1, 8)).astype(np.float32) for _ in range(2))
    lengths = random.choice([1, 2, 4], TOKENS)
    weights = (np.arange(4) < lengths[:, None]) / lengths[:, None]
    means = (weights[..., None, None] * v).sum(1, keepdims=True).repeat(2, 2)
    plain = {"q": np.zeros((TOKENS, 1, 2, 8), np.float32), "k": k, "v": v, "lengths": lengths}
    mask, sinks = random.random((TOKENS, 1, 1, 4)) < 0.8, np.arange(2, dtype=np.float32)
    options = {**plain, "q": _X[:, :32].reshape(TOKENS, 2, 2, 8), "mask": mask, "sinks": sinks}

    qkv = _X[:, None, :32].copy()
    new = {"k": k, "v": v, "qkv": qkv, "lengths": lengths}
    weight, frequencies = random.random(8, np.float32), random.random(4, np.float32)
    turned = {**new, "frequencies": frequencies, "q_weight": weight, "k_weight": weight + 1}
    return {
        "attention": Sample("attention", plain, means),
        "attention, masked": Sample("attention", {**options, "window": 3}),
        "append_kv_": Sample("append_kv_", new, qkv[..., :16].reshape(TOKENS, 1, 2, 8)),
        "append_kv_, turned": Sample("append_kv_", turned),
    }


def _penalties() -> dict[str, Sample]:
    factors = 1 + _random.random(HIDDEN, np.float32)
    by_token = {"logits": _X, "scaling_penalties": factors}
    scaled = np.where(_X > 0, _X / factors, _X * factors)
    halved = np.where(_X > 0, _X / 2, _X * 2)

    ids = _random.integers(0, HIDDEN, (TOKENS, 3))
    occurs = ids[..., None] == np.arange(HIDDEN)
    after_prompt = occurs[:, 1:].sum(1, np.float32)
    history = {
        "logits": _X,
        "token_ids": ids,
        "repetition": np.full(TOKENS, 2, np.float32),
        "frequency": np.full(TOKENS, 0.5, np.float32),
        "presence": np.ones(TOKENS, np.float32),
        "prompt_lengths": np.ones(TOKENS, np.int64),
    }
    penalized = np.where(occurs.any(1), halved - (after_prompt / 2 + (after_prompt > 0)), _X)

    scaling, token = "sampling_scaling_penalties", "apply_token_penalties"
    numbers = {"logits": _X, "token_ids": ids, "repetition": 1.3, "frequency": 0.5}
    halve = Sample(f"{scaling}_", {"logits": _X, "scaling_penalties": 2})
    return {
        scaling: Sample(scaling, by_token, scaled, "", (_X,)),
        f"{scaling}, number": Sample(
            scaling, {**by_token, "scaling_penalties": 2}, halved, "", (_X,)
        ),
        f"{scaling}_": Sample(f"{scaling}_", by_token, scaled),
        f"{token}, numbers": Sample(token, numbers),
        token: Sample(token, history, penalized),
        f"{token}_": Sample(f"{token}_", history, penalized),
        "two updates in place": Sample(f"{token}_", {**numbers, "logits": halve}),
    }


def _sampling() -> dict[str, Sample]:
    """Of the two tokens that top-k leaves, top-p leaves only the first."""
    options = {"temperature": 0.75, "top_k": 2, "top_p": 0.5, "min_p": 0.125, "seed": 1, "step": 2}
    for_rows = {
        name: np.full(TOKENS, value, np.float32 if isinstance(value, float) else np.int64)
        for name, value in options.items()
    }
    return {
        "sample": Sample("sample", {"logits": _X, **for_rows}, _X.argmax(1)),
        "sample, numbers": Sample("sample", {"logits": _X, **options, "top_k": 40, "top_p": 0.9}),
        "sample, logprobs": Sample("sample", {"logits": _X, "seed": 3, "return_logprobs": True}),
    }


# Each function has a sample under its own name. Any other entry is a variant.
SAMPLES = {
    "masked_scatter": _scatter("masked_scatter", _X > 0),
    "masked_scatter, rows": _scatter("masked_scatter", _X[:, :1] > 0),
    "masked_scatter_": _scatter("masked_scatter_", _X > 0),
    **_moe(),
    **_experts(),
    **_gate(),
    **_quantization(),
    **_products(),
    **_transformer(),
    **_attention(),
    **_penalties(),
    **_sampling(),
}

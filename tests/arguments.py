"""For each public function, a good value and wrong ones for each of its arguments.

An array stands for a tensor, and a `partial` for what it makes, in the mode of the call. A name
such as "q.codes" is a field of the argument `q`.
"""

import itertools
from functools import partial
from typing import Any, Callable, NamedTuple

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.communication.group import Group

import paddle_custom_ops as pco
from paddle_custom_ops.integrations.paddlenlp import TokenPenaltyProcessor, accelerate
from paddle_custom_ops.quantization import QuantizedLinear, quantize_model


class Argument(NamedTuple):
    good: Any
    type_errors: list
    value_errors: list
    alias: str = ""  # What the messages may call it instead.

    def also(self, *value_errors, types=()):
        return self._replace(
            type_errors=[*self.type_errors, *types],
            value_errors=[*self.value_errors, *value_errors],
        )

    def optional(self):
        return self._replace(type_errors=[v for v in self.type_errors if v is not None])


class Entry(NamedTuple):
    function: Callable
    arguments: dict
    op: str = ""  # What the messages start with, if that is not the function's name.
    static: bool = True


def ones(shape, dtype=np.float32):
    return np.ones(shape, dtype)


NINE_AXES = (1,) * 9
HUGE = 10**5000  # More digits than Python prints.


def tensor_of(dtype, wrong_dtypes, shape, *wrong_shapes):
    others = [ones(shape, other) for other in (np.complex64, *wrong_dtypes)]
    return Argument(
        ones(shape, dtype),
        [None, [1], "1", -1, 2**70, partial(ones, shape, dtype), *others],
        [ones(wrong, dtype) for wrong in (NINE_AXES, *wrong_shapes)],
    )


floats = partial(tensor_of, np.float32, [np.int64, np.bool_])
up_to_float32 = partial(tensor_of, np.float32, [np.int64, np.float64])
ids = partial(tensor_of, np.int64, [np.float32, np.int16, np.bool_])
int64s = partial(tensor_of, np.int64, [np.float32, np.int32])
uint8s = partial(tensor_of, np.uint8, [np.float32, np.int8])


def integer(good, least, most=2**63 - 1):
    return Argument(
        good,
        [None, float(good), str(good), True, [good], ones((), np.int64)],
        [least - 1, most + 1, np.int64(-7), 2**64, -(2**70), HUGE],
    )


def choice(good):
    return Argument(good, [None, 1, [good], good.encode()], ["other", ""])


def penalty(is_scaling, shape, *wrong_shapes):
    """A tensor, where a number would do too."""
    given = floats(shape, (0,), *wrong_shapes)
    not_positive = [0, -1, 1e-60, np.float16(0)] if is_scaling else []
    return given._replace(
        type_errors=[v for v in given.type_errors if type(v) is not int] + [True, 1j]
    ).also(np.nan, np.inf, np.float16("inf"), 1e39, -1e39, HUGE, *not_positive)


FLAG = Argument(True, [None, "no", 0, ones((), np.bool_)], [])
FACTOR = Argument(1.5, [None, "2", True, 1j, ones(())], [0, -1, np.nan, np.inf, 10**400, HUGE])
FORMAT = choice("fp8_e4m3")
GROUP_SIZE = integer(2, 1).optional()
DTYPE = Argument("float16", ["int8", paddle.float64, np.int32, [], -1, HUGE], [])
LINEAR = partial(nn.Linear, 2, 2)
LAYER = Argument(LINEAR, [None, -1, nn.Linear, ones((2, 2))], [])


def scatter(*wrong_masks):
    return {
        "x": tensor_of(np.float32, [], (2, 3), (2, 4)),
        "mask": tensor_of(
            np.bool_, [np.uint8], (2, 3), (2,), (0, 3), (2**45, 0, 1, 1), *wrong_masks
        ),
        "value": tensor_of(np.float32, [np.float64, np.int32], (6,)),
        "validate": FLAG,
    }


SCALING = {
    "logits": up_to_float32((5, 2), (5, 3)),
    "scaling_penalties": penalty(True, (2,), (5,), (2, 5, 2)).also(types=[ones(2, np.float16)]),
    "validate": FLAG,
}
TOKEN_PENALTIES = {
    "logits": up_to_float32((5, 2), (), (5,), (0, 2**31), (2**31, 0)),
    "token_ids": ids((5, 3), (), (5,), (4, 3)),
    "repetition": penalty(True, (5,), (4,), (5, 2)),
    "frequency": penalty(False, (5,), (4,), (5, 2)),
    "presence": penalty(False, (5,), (4,), (5, 2)),
    "prompt_lengths": ids((5,), (), (0,), (1,), (4,)).optional(),
    "validate": FLAG,
}
PROCESSOR = {
    **TOKEN_PENALTIES,
    "input_ids": TOKEN_PENALTIES["token_ids"]._replace(alias="token_ids"),
}
del PROCESSOR["token_ids"]

SLOTS = {"capacity": integer(3, 0, 2**28 // 4).optional(), "priority": choice("token")}
ROUTING = {
    "routing": Argument(None, [None, -1, (1, 2), ones((7, 2))], []),
    "routing.rows": int64s((5, 2), (), (10,), (5, 33)),
    "routing.sources": int64s((4, 3), (), (4, 3, 1)),
}

NOT_QUANTIZED = Argument(None, [None, -1, {}, ones((5, 2))], [])
QUANTIZED = {
    "q": NOT_QUANTIZED,
    "q.codes": uint8s((5, 2), (), (10,), (5, 3)),
    "q.scales": up_to_float32((5, 1), (), (5,), (4, 1)).optional().also(None),
    "q.shape": Argument(
        [5, 2],
        [None, 5, "52", [5.0, 2], [True, 2], [[5], 2], [None, 2]],
        [[5, 3], [-2, 2], [5, -1], list(NINE_AXES), [2**62, 2**62], [0, 2**41], [2**63, 2]],
    ),
    "q.dtype": Argument(paddle.float32, [], []),
    "q.format": FORMAT,
    "q.group_size": integer(2, 1),
    "q.layout": choice("planar"),
}
# Whatever is wrong inside a state is a ValueError.
STATE = {
    "state": Argument(None, [None, -1, [], "state"], []),
    **{
        name.replace("q.", "state."): Argument(
            field.good,
            [],
            [v for v in field.type_errors + field.value_errors if not isinstance(v, partial)],
        )
        for name, field in {
            **QUANTIZED,
            "q.dtype": DTYPE.also(None),
            "q.version": integer(1, 1, 1),
        }.items()
        if name != "q"
    },
}
STATE["state.codes"] = STATE["state.codes"].also(partial(np.array, [None]), partial(np.array, "a"))

MOE_LAYER = {
    "gate": LAYER,
    "experts": Argument(
        partial(lambda: [LINEAR(), LINEAR()]),
        [None, -1, LINEAR, [None], "ab"],
        [[], [nn.Identity()] * 2049, itertools.repeat(nn.Identity())],
    ),
    "k": integer(2, 1, 2),
    "capacity_factor": FACTOR.optional(),
    "score": choice("sigmoid"),
    "normalize": FLAG,
    "group": Argument(None, [-1, [0, 1], "world"], [Group(-1, 1, [1, 2])]),
}
TOKENS = {"x": floats((5, 2))._replace(value_errors=[ones(()), ones((5, 0))])}
QUANTIZED_LINEAR = QuantizedLinear(LINEAR())


def not_finite():
    linear = LINEAR()
    linear.weight.set_value(np.full((2, 2), np.nan, np.float32))
    return linear


def in_float64():
    linear = LINEAR()
    linear.to(dtype="float64")
    return linear


def holding(make):
    return partial(lambda: nn.Sequential(make()))


class Block(nn.Layer):
    """Enough of a model for the integrations' checks."""

    def __init__(self):
        super().__init__()
        self.experts = nn.LayerList()

    def get_logits_processor(self):
        return []


def process(input_ids, logits, **fields):
    return TokenPenaltyProcessor(**fields)(input_ids, logits)


def apply_to(model):
    with TokenPenaltyProcessor().applied_to(model):
        return model


ENTRIES = {
    "masked_scatter": Entry(pco.masked_scatter, scatter()),
    "masked_scatter_": Entry(pco.masked_scatter_, scatter((4, 2, 3), (1, 2, 3))),
    "limit_by_capacity": Entry(
        pco.limit_by_capacity,
        {
            "expert_count": ids((2, 3), (), (5,), (3, 2)),
            "capacity": ids((3,), (), (1, 3)),
            "n_worker": integer(2, 1, (2**31 - 1) // 3).also(3, 2**40, 2**63 - 1),
        },
    ),
    "prune_gate_by_capacity": Entry(
        pco.prune_gate_by_capacity,
        {
            "gate_idx": ids((5,)),
            "expert_count": ids((6,), (), (3,), (3, 2)),
            "n_expert": integer(3, 0, (2**31 - 1) // 2).also(4, 2**40, 2**63 - 1),
            "n_worker": integer(2, 1, (2**31 - 1) // 3).also(3, 2**40, 2**63 - 1),
            "validate": FLAG,
        },
    ),
    "number_count": Entry(
        pco.number_count,
        {
            "gate_idx": ids((5, 2)),
            "n_expert": integer(3, 0, 2**24).also(2**31 - 1, 2**40),
            "validate": FLAG,
        },
    ),
    "assign_pos": Entry(
        pco.assign_pos, {"gate_idx": ids((5, 2)), "cum_count": ids((3,), (), (1, 3))}
    ),
    "random_routing": Entry(
        pco.random_routing,
        {
            "topk_idx": ids((5, 2), (), (10,), (5, 3)),
            "topk_value": floats((5, 2), (), (5,), (4, 2)),
            "prob": floats((5,), (), (4,), (5, 1)),
        },
    ),
    "route": Entry(
        pco.moe.route,
        {
            "logits": floats((5, 4), (), (5,), (5, 0), (1, 2049)),
            "k": integer(2, 1, 4).also(2**32 + 1),
            "score": choice("softmax"),
            "normalize": FLAG,
            **SLOTS,
        },
    ),
    "assign": Entry(
        pco.moe.assign,
        {
            "experts": ids((5, 2), (), (10,), (5, 33)),
            "weights": floats((5, 2), (), (2, 5)),
            "n_expert": integer(4, 0, 2**24).also(2**31 - 1, 2**40),
            "validate": FLAG,
            **SLOTS,
        },
    ),
    "dispatch": Entry(pco.moe.dispatch, {"x": floats((5, 2), (), (5,), (4, 2)), **ROUTING}),
    "combine": Entry(
        pco.moe.combine,
        {
            "y": floats((4, 3, 2), (), (12, 2), (3, 4, 2)),
            "routing.weights": floats((5, 2), (), (10,), (2, 5)),
            **ROUTING,
        },
    ),
    "expert_capacity": Entry(
        pco.moe.expert_capacity,
        {"n_token": integer(5, 0), "n_expert": integer(4, 1), "k": integer(2, 1), "factor": FACTOR},
    ),
    "MoELayer": Entry(pco.moe.MoELayer, MOE_LAYER),
    "MoELayer.forward": Entry(
        lambda x: pco.moe.MoELayer(LINEAR(), [LINEAR(), LINEAR()], 2)(x), TOKENS, "MoELayer"
    ),
    "quantize": Entry(
        pco.quantize,
        {
            "x": up_to_float32((5, 2), (0, 2**41)),
            "format": FORMAT,
            "group_size": GROUP_SIZE,
            "stochastic_rounding": FLAG,
            "seed": integer(1, 0, 2**64 - 1).optional(),
            "layout": choice("packed"),
            "validate": FLAG,
        },
    ),
    "dequantize": Entry(pco.dequantize, {**QUANTIZED, "dtype": DTYPE}),
    "selective_dequantize": Entry(
        pco.selective_dequantize,
        {**QUANTIZED, "indexes": ids((3,), (1,) * 8, (0, 2**40)), "dtype": DTYPE, "validate": FLAG},
    ),
    "get_scales": Entry(
        pco.get_scales,
        {
            "q": NOT_QUANTIZED,
            "q.codes": uint8s((5, 6), (), (30,), (5, 4)),
            "q.scales": Argument(None, [[1], -1, ones((5, 1), np.int64)], []),
        },
    ),
    "QuantizedTensor.from_state_dict": Entry(pco.QuantizedTensor.from_state_dict, STATE),
    "QuantizedTensor.to": Entry(
        lambda device: QUANTIZED_LINEAR.quantized_weight().to(device),
        {"device": Argument("cpu", [None, -1, HUGE, ["cpu"]], ["", "other", "gpu:-1", "gpu:999"])},
        static=False,
    ),
    "QuantizedLinear": Entry(
        QuantizedLinear,
        {
            "linear": LAYER.also(partial(not_finite), types=[nn.ReLU(), partial(in_float64)]),
            "format": FORMAT,
            "group_size": GROUP_SIZE,
        },
        static=False,
    ),
    "QuantizedLinear.forward": Entry(
        lambda x: QUANTIZED_LINEAR(x),
        {"x": up_to_float32((5, 2), (), (5, 3), (2, 0))},
        "QuantizedLinear",
        static=False,
    ),
    "quantize_model": Entry(
        quantize_model,
        {
            "model": LAYER._replace(good=holding(LINEAR)).also(
                LINEAR, holding(not_finite), types=[holding(in_float64)]
            ),
            "format": FORMAT,
            "group_size": GROUP_SIZE,
            "skip": Argument([], [None, -1, "0", [0], [None], LINEAR], [["other"]]),
        },
        static=False,
    ),
    "sampling_scaling_penalties": Entry(pco.sampling_scaling_penalties, SCALING),
    "sampling_scaling_penalties_": Entry(pco.sampling_scaling_penalties_, SCALING),
    "apply_token_penalties": Entry(pco.apply_token_penalties, TOKEN_PENALTIES),
    "apply_token_penalties_": Entry(pco.apply_token_penalties_, TOKEN_PENALTIES),
    "TokenPenaltyProcessor": Entry(process, PROCESSOR, "apply_token_penalties"),
    "TokenPenaltyProcessor.applied_to": Entry(
        apply_to, {"model": Argument(partial(Block), [None, -1, LINEAR], [])}
    ),
    "accelerate": Entry(accelerate, {"model": LAYER._replace(good=partial(Block)).also(LINEAR)}),
}

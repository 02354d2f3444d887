"""For each public function, a good value and wrong ones for each of its arguments.

An op's good values are its sample's, and most of its wrong ones follow from their annotations.
`PARTICULAR` adds those that only this op refuses. A name such as "q.codes" is a field of `q`.
"""

import dataclasses
import itertools
import tempfile
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Callable, NamedTuple

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.communication.group import Group

import paddle_custom_ops as pco
import pretrained
import wrong_values
from paddle_custom_ops._samples import CAPACITY, EXPERTS, HIDDEN, SAMPLES, Sample
from paddle_custom_ops._samples import TOKENS as N
from paddle_custom_ops.integrations.paddlenlp import (
    TokenPenaltyProcessor,
    accelerate,
    save_quantized,
)
from paddle_custom_ops.quantization import QuantizedEmbedding, QuantizedLinear, quantize_model
from sample_functions import signature_of
from support import numpy
from wrong_values import HUGE, NINE_AXES, Argument, choice, flag, integer, number, ones, tensor


class Entry(NamedTuple):
    function: Callable
    arguments: dict
    op: str = ""  # What the messages start with, if that is not the function's name.
    static: bool = True


also = partial(methodcaller, "also")


def shapes(*wrong, dtypes=()):
    return also(shapes=wrong, dtypes=dtypes)


def up_to_float32(*wrong):
    return shapes(*wrong, dtypes=[np.float64])


def omitted(good, extend):
    """For an optional tensor that the sample leaves out."""
    return lambda _: extend(tensor(good)).optional()


def bounds(minimum, maximum=2**63 - 1, *others):
    return also(minimum - 1, maximum + 1, *others)


def penalty(is_scaling, *wrong, dtypes=()):
    not_positive = [0, -1, 1e-60, np.float16(0)] if is_scaling else []
    return also(1e39, -1e39, *not_positive, shapes=[(0,), *wrong], dtypes=dtypes)


def scatter(*wrong_masks):
    return {
        "x": shapes((N, HIDDEN + 1)),
        "mask": shapes((N,), (0, HIDDEN), (2**45, 0, 1, 1), *wrong_masks),
        "value": also(dtypes=[np.int32]),
    }


LENGTHS = shapes((), (0,), (3,), (N, 1))
MISTYPED = [2**40, 2**63 - 1]
DTYPE = also(types=["int8", paddle.float64, np.int32, [], HUGE])
SLOTS = bounds(0, 2**28 // EXPERTS)
ROUTING = {
    "routing.rows": shapes((), (2 * N,), (N, 33), dtypes=[np.int32]),
    "routing.sources": shapes((), (EXPERTS, CAPACITY, 1), dtypes=[np.int32]),
}
BLOCK = also(0, 2**63, (0, 16), (2, -1), (2**63, 16), types=[(), (2, 2, 2), (2.0, 16), (2, None)])
QUANTIZED = {
    "q.codes": shapes((), (N * HIDDEN // 2,), (N, 3)),
    "q.scales": also(None, shapes=[(), (N * HIDDEN // 16,), (4, 1)], dtypes=[np.float64]),
    "q.shape": also(
        *([N, 3], [-2, HIDDEN], [N, -1], list(NINE_AXES), [2**62, 2**62], [0, 2**41], [2**63, 2]),
        types=[None, 5, "52", [float(N), HIDDEN], [True, HIDDEN], [[N], HIDDEN], [None, HIDDEN]],
    ),
    "q.format": also(),
    "q.group_size": BLOCK,
    "q.layout": also(),
}
SCALING = {
    "logits": up_to_float32((N, 3)),
    "scaling_penalties": penalty(True, (N,), (2, N, HIDDEN), dtypes=[np.float16]),
}
TOKEN_PENALTIES = {
    "logits": up_to_float32((), (N,), (0, 2**31), (2**31, 0)),
    "token_ids": shapes((), (N,), (4, 3)),
    "repetition": penalty(True, (3,), (N, 2)),
    "frequency": penalty(False, (3,), (N, 2)),
    "presence": penalty(False, (3,), (N, 2)),
    "prompt_lengths": shapes((), (0,), (1,), (3,)),
}
FOR_EACH_ROW = [(0,), (3,), (N, 2), (1, N)]
REPLAYED = shapes((), (0,), (2 * N,), (N, 3), (3, 2))(tensor(ones((N, 2), np.int64))).optional()
PARTICULAR = {
    "masked_scatter": scatter(),
    "masked_scatter_": scatter((4, N, HIDDEN), (1, N, HIDDEN)),
    "limit_by_capacity": {
        "expert_count": shapes((), (5,), (3, 2)),
        "capacity": shapes((), (1, 3)),
        "n_worker": bounds(1, (2**31 - 1) // 3, 3, *MISTYPED),
    },
    "prune_gate_by_capacity": {
        "expert_count": shapes((), (3,), (4, 1)),
        "n_expert": bounds(0, (2**31 - 1) // 2, 4, *MISTYPED),
        "n_worker": bounds(1, (2**31 - 1) // 2, 3, *MISTYPED),
    },
    "number_count": {"n_expert": bounds(0, 2**24, 2**31 - 1, 2**40)},
    "assign_pos": {"cum_count": shapes((), (1, 3))},
    "random_routing": {
        "topk_idx": shapes((), (2 * N,), (N, 3)),
        "topk_value": shapes((), (N,), (4, 2)),
        "prob": shapes((), (4,), (N, 1)),
    },
    "route": {
        "logits": shapes((), (5,), (5, 0), (1, 2049)),
        "k": bounds(1, EXPERTS, 2**32 + 1),
        "capacity": SLOTS,
        "bias": shapes((), (0,), (3,), (1, EXPERTS), dtypes=[np.float16, np.float64]),
        "n_group": bounds(1, 32, 3, *MISTYPED),
        "topk_group": bounds(1, 2, *MISTYPED),
        "scale": also(0, 1e-60),
        "mask": shapes((), (0,), (3,), (N, 1)),
        "experts": lambda _: REPLAYED._replace(good=None),
    },
    "gate_loss": {
        "logits": shapes((), (5,), (5, 0), (1, 2049)),
        "load": shapes((), (0,), (3,), (1, EXPERTS), dtypes=[np.int32]),
        "k": bounds(1, EXPERTS, 2**32 + 1),
        "mask": shapes((), (0,), (3,), (N, 1)),
    },
    "assign": {
        "experts": shapes((), (2 * N,), (N, 33)),
        "weights": shapes((), (2, N)),
        "n_expert": bounds(0, 2**24, 2**31 - 1, 2**40),
        "capacity": SLOTS,
    },
    "dispatch": {"x": shapes((), (N,), (4, 2)), **ROUTING},
    "combine": {
        "y": shapes((), (EXPERTS * CAPACITY, 2), (CAPACITY, EXPERTS, 2)),
        "routing.weights": shapes((), (2 * N,), (2, N)),
        **ROUTING,
    },
    "grouped_matmul": {
        "x": shapes((), (N,), (0, 2**30 + 1)),
        "weight": shapes((N, 3, 8)),
        "counts": shapes((), (N, 1)),
    },
    "fused_experts": {
        "x": shapes((), (N,), (4, HIDDEN)),
        "routing.weights": shapes((), (2, N)),
        "routing.counts": shapes((), (EXPERTS, 1)),
        "routing.rows": ROUTING["routing.rows"],
        "routing.sources": shapes((), (3, CAPACITY), (EXPERTS, CAPACITY, 1), dtypes=[np.int32]),
        "gate_up": shapes((EXPERTS, 3, 16), (EXPERTS, HIDDEN, 15)),
        "down": shapes((EXPERTS, 7, HIDDEN)),
        "gate_up_bias": shapes((EXPERTS, 8)),
        "down_bias": shapes((EXPERTS, 8)),
    },
    "quantize": {
        "x": up_to_float32((0, 2**41)),
        "group_size": BLOCK,
        "seed": bounds(0, 2**64 - 1),
    },
    "dequantize": {**QUANTIZED, "dtype": DTYPE},
    "selective_dequantize": {**QUANTIZED, "indexes": shapes((1,) * 8, (0, 2**40)), "dtype": DTYPE},
    "quantized_matmul": {
        **QUANTIZED,
        "q.codes": shapes((), (24 * HIDDEN // 2,), (24, 3)),
        "q.scales": also(None, shapes=[(), (24,), (4, 1)], dtypes=[np.float64]),
        "x": up_to_float32((), (8, 3), (2**31, 0, 3)),
        "bias": shapes((), (0,), (3,), (1, 24)),
    },
    "get_scales": {
        "q.codes": shapes((), (30,), (5, 4)),
        "q.scales": also(types=[[1], ones((5, 1), np.int64)]),
    },
    "rms_norm": {
        "x": up_to_float32((), (N, 0), (1, 16385)),
        "weight": up_to_float32((), (0,), (3,), (1, HIDDEN)),
        "residual": omitted(
            ones((N, HIDDEN)), shapes((), (0,), (HIDDEN,), (N, 3), dtypes=[np.float16, np.float64])
        ),
    },
    "rope": {
        "x": up_to_float32((), (N, 1, HIDDEN), (N, 1, 1, 4098)),
        "positions": shapes((), (N,), (N, 2), (1, N)),
        "frequencies": up_to_float32((), (0,), (17,), (1, 8)),
    },
    "linear_cross_entropy": {
        "x": up_to_float32((), (N, 3)),
        "weight": up_to_float32((), (HIDDEN,), (0, HIDDEN), (1, 24, HIDDEN)),
        "labels": shapes((), (0,), (3,), (N, 1)),
        "ignore_index": lambda index: index._replace(value_errors=[2**63, -(2**63), HUGE]),
    },
    "attention": {
        "q": up_to_float32((), (N, 2, 8), (N, 1, 0, 8), (N, 1, 2, 0), (N, 1, 2, 257)),
        "k": up_to_float32((), (3, 4, 1, 8), (N, 4, 3, 8), (N, 4, 0, 8), (N, 4, 1, 7)),
        "v": shapes((), (N, 5, 1, 8), (N, 4, 2, 8), (N, 4, 1, 257), dtypes=[np.float16]),
        "lengths": LENGTHS,
        "window": lambda _: bounds(1)(integer(2)).optional(),
        "sinks": omitted(ones(2), up_to_float32((), (0,), (3,), (1, 2))),
        "mask": omitted(
            ones((N, 1, 1, 4), np.bool_),
            shapes((), (4,), (0, 1, 1, 4), (N, 3, 1, 4), (N, 1, 1, 5), dtypes=[np.float16]),
        ),
        "scale": lambda _: number(0.5).also(0, 1e-60).optional(),
    },
    "append_kv_": {
        "k": up_to_float32((), (N, 4, 8), (N, 4, 0, 8), (N, 4, 1, 257)),
        "v": shapes((), (N, 5, 1, 8), (N, 4, 1, 4), dtypes=[np.float16]),
        "qkv": up_to_float32((), (N, 32), (3, 1, 32), (N, 1, 16), (N, 1, 33)),
        "lengths": LENGTHS,
        "frequencies": omitted(ones(4), up_to_float32((), (0,), (5,), (1, 4))),
        "q_weight": omitted(ones(8), up_to_float32((), (0,), (4,), (1, 8))),
        "k_weight": omitted(ones(8), up_to_float32((), (0,), (4,), (1, 8))),
    },
    "sampling_scaling_penalties": SCALING,
    "sampling_scaling_penalties_": SCALING,
    "apply_token_penalties": TOKEN_PENALTIES,
    "apply_token_penalties_": TOKEN_PENALTIES,
    "sample": {
        "logits": up_to_float32((), (N,), (N, 0), (N, 1, HIDDEN), (0, 2**30 + 1), (2**31, 0)),
        "temperature": also(-1, 1e39, shapes=FOR_EACH_ROW),
        "top_k": lambda top_k: top_k.allowing(-1).also(-2, 2**63, shapes=FOR_EACH_ROW),
        "top_p": also(-0.1, 1.1, shapes=FOR_EACH_ROW),
        "min_p": also(-0.1, 1.1, shapes=FOR_EACH_ROW),
        "seed": shapes(*FOR_EACH_ROW),
        "step": also(2**63, shapes=FOR_EACH_ROW),
    },
}


def _as_array(value):
    return numpy(value) if isinstance(value, paddle.Tensor) else value


def _entry_of(name):
    sample, particular, arguments = SAMPLES[name], PARTICULAR.get(name, {}), {}
    for key, parameter in signature_of(sample).parameters.items():
        good = sample.arguments.get(key, parameter.default)
        good = _as_array(good.bind({})() if isinstance(good, Sample) else good)
        arguments[key] = wrong_values.for_annotation(parameter.annotation, good)
        if type(good) not in RECORDS.values():
            continue
        # An op need not read every field, so only those that PARTICULAR names get wrong values.
        for field, annotation in type(good).__annotations__.items():
            value = _as_array(getattr(good, field))
            annotation = getattr(annotation, "__forward_arg__", annotation)
            arguments[f"{key}.{field}"] = (
                wrong_values.for_annotation("" if value is None else annotation, value)
                if f"{key}.{field}" in particular
                else Argument(value, [], [])
            )
    arguments |= {key: extend(arguments[key]) for key, extend in particular.items()}
    return Entry(sample.bind({}).func, arguments)


# They only hold their fields, which are checked by the functions that take them.
RECORDS = {"routing": pco.moe.Routing, "q": pco.QuantizedTensor}
OPS = {name: _entry_of(name) for name in SAMPLES if SAMPLES[name].function.split(".")[-1] == name}

# The rest of this file is about the public functions that are not ops.

FACTOR = Argument(1.5, [None, "2", True, 1j, ones(())], [0, -1, np.nan, np.inf, 10**400, HUGE])
FORMAT = choice("fp8_e4m3")
ACTIVATIONS = choice("fp8").optional()
GROUP_SIZE = bounds(1)(integer(2)).optional()
LINEAR = partial(nn.Linear, 2, 2)
LAYER = Argument(LINEAR, [None, -1, nn.Linear, ones((2, 2))], [])

PROCESSOR = dict(OPS["apply_token_penalties"].arguments)
PROCESSOR["input_ids"] = PROCESSOR.pop("token_ids")._replace(alias="token_ids")
# One length is right for it: that of a single prompt with many beams.
PROCESSOR["prompt_lengths"] = shapes((), (0,), (3,))(tensor(ones(N, np.int64)).optional())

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
            **OPS["dequantize"].arguments,
            "q.dtype": OPS["selective_dequantize"].arguments["dtype"].also(None),
            "q.version": bounds(1, 3)(integer(1)),
        }.items()
        if name.startswith("q.")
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
    "k": bounds(1, 2)(integer(2)),
    "capacity_factor": FACTOR.optional(),
    "score": choice("sigmoid"),
    "normalize": flag(True).optional(),
    "selection_bias": flag(True),
    "n_group": bounds(1, 32, 3)(integer(2)),
    "topk_group": bounds(2, 2)(integer(2)).optional(),
    "group_score": choice("max"),
    "scale": number(2.5).also(0),
    "shared_expert": LAYER.optional(),
    "balance_weight": number(0.0),
    "z_weight": number(0.5),
    "group": Argument(None, [-1, [0, 1], "world"], [Group(-1, 1, [1, 2])]),
}
TOKENS = {
    "x": tensor(ones((5, 2)))._replace(value_errors=[ones(()), ones((5, 0))]),
    "mask": shapes((), (0,), (4,), (5, 1))(tensor(ones(5, bool))).optional(),
    "experts": shapes((), (0,), (10,), (5, 1))(tensor(np.tile([0, 1], (5, 1)))).optional(),
    "return_experts": flag(True),
}
BIAS_UPDATE = {
    "load": shapes((), (0,), (3,), (1, 2), dtypes=[np.int32])(tensor(ones(2, np.int64))),
    "rate": number(0.5),
    "group": MOE_LAYER["group"],
}
QUANTIZED_LINEAR = QuantizedLinear(LINEAR())
EMBEDDING = partial(nn.Embedding, 2, 2)


def quantized(*shape, **changes):
    return partial(lambda: dataclasses.replace(pco.quantize(paddle.ones(shape)), **changes))


def weight_of(*shape):
    """The argument that is a whole QuantizedTensor."""
    wrong = [quantized(2), quantized(1, *shape), quantized(*shape, format="fp4_e2m1")]
    return Argument(quantized(*shape), [None, -1, "q", ones(shape)], wrong)


def bias_of(*shape):
    return up_to_float32((), (3,), (1, *shape))(tensor(ones(shape))).optional()


def moe_layer():
    return pco.moe.MoELayer(LINEAR(), [LINEAR(), LINEAR()], 2, selection_bias=True)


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


TESTS = Path(__file__).parents[1]
SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Argument(SCRATCH.name, [None, -1, b"folder", ["folder"]], [__file__])
SAVED_MODEL = LAYER._replace(good=holding(LINEAR)).also(QUANTIZED_LINEAR)


def saved_folder():
    pco.quantization.save(nn.Sequential(QUANTIZED_LINEAR), SCRATCH.name)
    return SCRATCH.name


def adapted():
    model = nn.Sequential(LINEAR())
    pco.quantization.add_lora(model, ["0"])
    return model


ADAPTED_MODEL = LAYER._replace(good=partial(adapted)).also(holding(LINEAR))


def adapter_folder():
    pco.quantization.save_adapter(adapted(), SCRATCH.name)
    return SCRATCH.name


def process(input_ids, logits, **fields):
    return TokenPenaltyProcessor(**fields)(input_ids, logits)


def apply_to(model, only_new_tokens):
    with TokenPenaltyProcessor().applied_to(model, only_new_tokens=only_new_tokens):
        return model


ENTRIES = {
    **OPS,
    "expert_capacity": Entry(
        pco.moe.expert_capacity,
        {
            "n_token": bounds(0)(integer(5)),
            "n_expert": bounds(1)(integer(4)),
            "k": bounds(1)(integer(2)),
            "factor": FACTOR,
        },
    ),
    "GatedExperts": Entry(
        pco.moe.GatedExperts,
        {
            "n_expert": bounds(1, 2048)(integer(2)),
            "hidden": bounds(1, 2**29)(integer(2)),
            "width": bounds(1, 2**29)(integer(2)),
            "activation": choice("geglu"),
            "bias": flag(True),
        },
    ),
    "GatedExperts.forward": Entry(
        lambda x, routing: pco.moe.GatedExperts(EXPERTS, HIDDEN, 8)(x, routing),
        {k: v for k, v in OPS["fused_experts"].arguments.items() if k.startswith(("x", "routing"))},
        "fused_experts",
    ),
    "MoELayer": Entry(pco.moe.MoELayer, MOE_LAYER),
    "MoELayer.forward": Entry(lambda **given: moe_layer()(**given), TOKENS, "MoELayer"),
    "MoELayer.update_bias": Entry(
        lambda **given: moe_layer().update_bias(**given) is None, BIAS_UPDATE, static=False
    ),
    "full_state_dict": Entry(pco.moe.full_state_dict, {"model": LAYER}, static=False),
    "set_full_state_dict": Entry(
        pco.moe.set_full_state_dict,
        {
            "model": LAYER,
            "state": Argument(partial(lambda: LINEAR().state_dict()), [None, -1, [], "state"], []),
        },
        static=False,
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
            "activations": ACTIVATIONS,
        },
        static=False,
    ),
    "QuantizedLinear.forward": Entry(
        lambda x: QUANTIZED_LINEAR(x),
        {"x": up_to_float32((), (5, 3), (2, 0))(tensor(ones((5, 2))))},
        "QuantizedLinear",
        static=False,
    ),
    "QuantizedLinear.from_quantized": Entry(
        QuantizedLinear.from_quantized,
        {"q": weight_of(2, 4), "bias": bias_of(2), "activations": ACTIVATIONS},
        static=False,
    ),
    "QuantizedEmbedding": Entry(
        QuantizedEmbedding,
        {
            "embedding": LAYER._replace(good=EMBEDDING).also(types=[LINEAR]),
            "format": FORMAT,
            "group_size": GROUP_SIZE,
        },
        static=False,
    ),
    "QuantizedEmbedding.forward": Entry(
        lambda x: QuantizedEmbedding(EMBEDDING())(x),
        {"x": tensor(ones(5, np.int64))._replace(value_errors=[])},
        "QuantizedEmbedding",
        static=False,
    ),
    "QuantizedEmbedding.from_quantized": Entry(
        QuantizedEmbedding.from_quantized,
        {"q": weight_of(2, 4), "padding_idx": Argument(-1, [1.0, "1", True], [2, -3, HUGE])},
        static=False,
    ),
    "GatedExperts.from_quantized": Entry(
        pco.moe.GatedExperts.from_quantized,
        {
            "gate_up": weight_of(2, 8, 6).also([], quantized(2, 8, 4), types=[[None], [[1, 2]]]),
            "down": weight_of(2, 6, 4).also([], quantized(3, 6, 4), types=[[None]]),
            "activation": choice("geglu"),
            "gate_up_bias": bias_of(2, 8),
            "down_bias": bias_of(2, 6),
            "interleaved": flag(True),
            "activations": ACTIVATIONS,
        },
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
            "layers": choice("linear"),
        },
        static=False,
    ),
    "save": Entry(
        lambda **given: pco.quantization.save(**given) is None,
        {"model": SAVED_MODEL, "folder": FOLDER},
        static=False,
    ),
    "load": Entry(
        lambda **given: pco.quantization.load(**given) is None,
        {"model": SAVED_MODEL, "folder": FOLDER._replace(good=partial(saved_folder)).also(TESTS)},
        static=False,
    ),
    "read_checkpoint": Entry(
        pco.quantization.read_checkpoint,
        {"folder": FOLDER._replace(good=TESTS / "quantization/checkpoints/gpt-oss").also(TESTS)},
    ),
    "add_lora": Entry(
        pco.quantization.add_lora,
        {
            "model": LAYER._replace(good=holding(LINEAR)),
            "targets": Argument(["0"], [None, -1, "0", [0], LINEAR], [[], ["other"]]),
            "rank": bounds(1, 2**16)(integer(2)),
            "alpha": number(2.0).also(0),
            "dropout": number(0.5).also(1),
        },
        static=False,
    ),
    "save_adapter": Entry(
        lambda **given: pco.quantization.save_adapter(**given) is None,
        {"model": ADAPTED_MODEL, "folder": FOLDER},
        static=False,
    ),
    "load_adapter": Entry(
        pco.quantization.load_adapter,
        {
            "model": LAYER._replace(good=holding(LINEAR)),
            "folder": FOLDER._replace(good=partial(adapter_folder)),
        },
        static=False,
    ),
    "merge_lora": Entry(
        lambda model: pco.quantization.merge_lora(model) is None,
        {"model": ADAPTED_MODEL},
        static=False,
    ),
    "TokenPenaltyProcessor": Entry(process, PROCESSOR, "apply_token_penalties"),
    "TokenPenaltyProcessor.applied_to": Entry(
        apply_to,
        {"model": Argument(partial(Block), [None, -1, LINEAR], []), "only_new_tokens": flag(True)},
    ),
    "save_quantized": Entry(
        lambda **given: save_quantized(**given) is None,
        {
            "model": LAYER._replace(good=partial(pretrained.PretrainedModel)).also(types=[LINEAR]),
            "folder": FOLDER,
        },
        static=False,
    ),
    "load_quantized": Entry(
        pretrained.load_quantized,
        {
            "model_class": Argument(pretrained.PretrainedModel, [None, "a", nn.Linear, LINEAR], []),
            "folder": FOLDER._replace(good=partial(pretrained.saved_in, SCRATCH.name)).also(TESTS),
            "dtype": Argument("float32", [1, "int8", np.int32], []),
        },
        static=False,
    ),
    "accelerate": Entry(
        accelerate,
        {
            "model": LAYER._replace(good=partial(Block)).also(LINEAR),
            "sampling": flag(False).also(True),
        },
    ),
}

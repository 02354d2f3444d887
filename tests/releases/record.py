"""`python record.py FOLDER` stores what a user of the installed release could have stored.

Run it once under each Paddle. It leaves out the models that an earlier release has recorded.
What it has written is never written again: test_releases.py opens it with every later release.
Each model is also a program written against the release that added it, so do not change its calls.
Add a new model for a new op.
"""

import contextlib
import functools
import inspect
import json
import pickle
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np

import paddle_custom_ops as pco  # isort: skip
import paddle
from paddle import nn
from paddle.base import framework
from paddle.base.proto import framework_pb2

from paddle_custom_ops.integrations import incubate, paddlenlp, tensor_methods

FORMATS = [
    *("fp8_e4m3", "fp8_e5m2", "fp8_e4m3_full", "fp8_e5m2_full"),
    *("fp12_e4m7", "fp6_e3m2", "fp6_e2m3", "fp4_e2m1"),
]
INTEGERS = ["int8", "int4", "uint8", "uint4"]
PROMPT = [3, 17, 0, 8, 39]
SPECS = {
    "x": paddle.static.InputSpec([-1, 8], "float32", "x"),
    "ids": paddle.static.InputSpec([-1, 2], "int64", "ids"),
    "penalty": paddle.static.InputSpec([-1, 1], "float32", "penalty", stop_gradient=True),
}


class Ops(nn.Layer):
    """Calls every op of the first release. Paddle's own ops here are exact, like the results."""

    def __init__(self):
        super().__init__()
        self.gain = self.create_parameter([8])

    def forward(self, x, ids, penalty):
        scatter = [
            pco.masked_scatter(x, ids[:, :1] > 1, -x),
            pco.masked_scatter_(x * self.gain, x > 0, x) + 0,
        ]

        counts = pco.number_count(ids, 4)
        granted = pco.limit_by_capacity(counts, counts[:2], 2)
        kept = pco.random_routing(ids, x[:, :2], x[:, 2])
        moe = [kept, granted, pco.prune_gate_by_capacity(ids, granted, 2, 2)]
        moe.append(pco.assign_pos(ids, counts.cumsum()))
        for routing in [
            pco.moe.route(x, 2, 3, priority="score"),
            pco.moe.route(x, 3, score="sigmoid", normalize=False),
            pco.moe.assign(ids, x[:, :2], 4, 2, priority="choice"),
        ]:
            moe.extend(list(routing))
            moe.append(pco.moe.combine(pco.moe.dispatch(x, routing), routing))

        quantization = []
        for format in FORMATS:
            q = pco.quantize(x, format, 3)
            quantization.extend([q.codes, pco.dequantize(q)])
        q = pco.quantize(x, "fp4_e2m1", stochastic_rounding=True, seed=2**40, layout="packed")
        selected = pco.selective_dequantize(q, ids, "float16")
        quantization.extend([q.codes, pco.get_scales(q), selected])

        updated = pco.sampling_scaling_penalties_(x * 2, 1.5)
        pco.apply_token_penalties_(updated, ids, repetition=1.3, presence=penalty)
        penalties = [
            updated + 0,
            pco.sampling_scaling_penalties(x, penalty),
            pco.apply_token_penalties(x, ids, frequency=0.5, prompt_lengths=ids[:, 0] % 2),
        ]
        return scatter + moe + quantization + penalties


class Layers(nn.Layer):
    """Holds every layer of the first release."""

    def __init__(self):
        super().__init__()
        experts = [nn.Linear(8, 8) for _ in range(4)]
        self.moe = pco.moe.MoELayer(nn.Linear(8, 4), experts, 2, capacity_factor=0.8)
        pco.quantization.quantize_model(
            self, "fp6_e2m3", 4, skip=["moe.gate", "moe.experts.0"], layers="linear"
        )
        self.heads = nn.LayerList(
            [pco.quantization.QuantizedLinear(nn.Linear(8, 2), format, 5) for format in FORMATS]
        )

    def forward(self, x):
        y, balance, load = self.moe(x)
        results = [y, balance, load]
        for head in self.heads:
            results.append(head(y))
        return results


class Ops2(nn.Layer):
    """The exact ops that came with version 2 of quantized tensors."""

    def __init__(self):
        super().__init__()
        self.bias = self.create_parameter([8])

    def forward(self, x, ids, penalty):
        gate = {"bias": self.bias, "n_group": 4, "topk_group": 2, "scale": 2.5}
        results = list(pco.moe.route(x, 2, score="sigmoid", mask=ids[:, 0] > 0, **gate))
        wide = paddle.concat([x, x * 4, -x, x * x], 1)
        for q in [
            pco.quantize(wide, "mxfp4"),
            pco.quantize(wide, "mxfp8"),
            pco.quantize(wide, "nvfp4"),
            pco.quantize(wide, "fp8_e4m3", (4, 16)),
        ]:
            results.extend([q.codes, q.scales, pco.get_scales(q), pco.dequantize(q)])
            results.append(pco.selective_dequantize(q, ids[:, 0], "float16"))
        results.append(pco.sample(x, temperature=penalty, top_k=5, top_p=0.9, seed=7, step=3))
        results.append(pco.sample(wide, min_p=0.01, seed=ids[:, 0], step=ids[:, 1]))
        return results


class Layers2(nn.Layer):
    """The experts, the products and the quantized layers that came with them."""

    def __init__(self):
        super().__init__()
        self.embed, self.up = nn.Embedding(4, 32), nn.Linear(8, 32)
        self.dense = pco.moe.GatedExperts(4, 8, 4, activation="clamped_swiglu", bias=True)
        gate = {"score": "sigmoid", "selection_bias": True, "n_group": 2, "topk_group": 1}
        experts, shared = pco.moe.GatedExperts(4, 32, 16), nn.Linear(32, 32, bias_attr=False)
        self.moe = pco.moe.MoELayer(
            nn.Linear(32, 4), experts, 2, capacity_factor=0.8, shared_expert=shared, **gate
        )
        quantize = functools.partial(pco.quantization.quantize_model, layers="auto")
        quantize(self.moe, "nvfp4", skip=["shared_expert"])
        quantize(self.moe, "fp8_e4m3", (8, 16))
        quantize(self, "mxfp4", skip=["dense"])

    def forward(self, x, ids):
        y, loss, load = self.moe(self.embed(ids[:, 0]) + self.up(x), ids[:, 1] > 0)
        routing = pco.moe.route(x[:, :4], 2)
        rows, stack = pco.moe.dispatch(x, routing), self.dense.gate_up_proj
        grouped = pco.moe.grouped_matmul(rows, stack, routing.counts)
        from_codes = pco.moe.grouped_matmul(rows, pco.quantize(stack, "mxfp8"), routing.counts)
        return [y, loss, load, self.dense(x, routing), grouped, from_codes]


class Ops3(nn.Layer):
    """The exact ops that came with version 3 of quantized tensors."""

    def __init__(self):
        super().__init__()
        self.frequencies = self.create_parameter([3])
        self.frequencies.stop_gradient = True

    def forward(self, x, ids):
        chosen = pco.moe.route(-x, 2).experts
        results = list(pco.moe.route(x, 2, score="sigmoid", scale=2.5, experts=chosen))
        for format in INTEGERS:
            q = pco.quantize(x, format, 4)
            results.extend([q.codes, q.scales, pco.get_scales(q), pco.dequantize(q)])
            results.append(pco.selective_dequantize(q, ids[:, 0], "float16"))
        heads = x.reshape([-1, 1, 1, 8])
        results.append(pco.rope(heads, ids[:, :1], self.frequencies))
        results.append(pco.rope(heads, ids[:, 1:], self.frequencies, interleaved=True, scale=1.5))
        return results


class Layers3(nn.Layer):
    """Integer layers, adapters, and the ops of a decoder."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(4, 8), nn.Linear(8, 32), nn.Linear(8, 4)
        self.experts = pco.moe.GatedExperts(4, 8, 8)
        self.norm = self.create_parameter([8])
        self.register_buffer("gains", paddle.to_tensor(np.arange(8, dtype=np.float32) / 4))
        quantize = pco.quantization.quantize_model
        quantize(self, "uint4", 4, skip=["embed", "qkv", "head"])
        quantize(self, "int8", skip=["embed", "head"])
        quantize(self, "uint8", skip=["head"])
        pco.quantization.add_lora(self, ["qkv", "experts"], rank=2, alpha=0.25, dropout=0.5)
        self.eval()

    def forward(self, x, ids):
        hidden, total = pco.rms_norm(x, self.norm, residual=self.embed(ids[:, 0]))
        qkv = pco.rms_norm(self.qkv(hidden), self.norm.tile([4])).detach().unsqueeze(1)
        cache = paddle.stack([x, -x, x * x], 1).unsqueeze(2).detach()
        k, v, lengths, gains = cache * 2, cache * 3, ids[:, 1] % 3 + 1, self.gains
        q = pco.append_kv_(k, v, qkv, lengths, gains[:4], q_weight=gains, k_weight=gains)
        attended = pco.attention(q, k, v, lengths=lengths, window=2, sinks=gains[:2])
        y = self.experts(pco.rms_norm(total, gains), pco.moe.route(x[:, :4], 2))
        loss = pco.linear_cross_entropy(
            hidden, self.head.weight, ids[:, 1], ignore_index=0, reduction="none", transposed=True
        )
        return [k + 0, v + 0, attended, y, loss]


class Layers4(nn.Layer):
    """FP8 activations, which came in the same release."""

    def __init__(self):
        super().__init__()
        self.up = pco.quantization.QuantizedLinear(nn.Linear(8, 8), activations="fp8")
        self.experts = pco.moe.GatedExperts(4, 8, 2)
        pco.quantization.quantize_model(self, group_size=(4, 4))
        self.experts.activations = "fp8"

    def forward(self, x):
        routing, q = pco.moe.route(x[:, :4], 2), pco.quantize(x[:8].reshape([4, 2, 8]))
        rows = pco.moe.dispatch(x, routing)
        return [
            self.up(x),
            self.experts(x, routing),
            pco.quantized_matmul(x, self.up.quantized_weight(), activations="fp8"),
            pco.moe.grouped_matmul(rows, q, routing.counts, activations="fp8"),
        ]


MODELS = {kind.__name__: kind for kind in (Ops, Layers, Ops2, Layers2, Ops3, Layers3, Layers4)}


def input_names(kind):
    return list(inspect.signature(kind.forward).parameters)[1:]


def save_program(model, path):
    specs = [SPECS[key] for key in input_names(type(model))]
    paddle.jit.save(paddle.jit.to_static(model, specs, full_graph=True), str(path))


def public_signatures():
    """The parameters of each public function, class and method, as [name, kind, default]."""
    found = {}
    integrations = incubate, paddlenlp, tensor_methods
    for module in (pco, pco.moe, pco.quantization, pco.models, *integrations):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = value
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    found[f"{module.__name__}.{name}.{member}"] = getattr(value, member)
    return {name: _parameters(value) if callable(value) else None for name, value in found.items()}


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def registered_ops():
    """The inputs, outputs and attributes by which a saved program calls each op."""
    return {
        proto.type: {
            "inputs": [slot.name for slot in proto.inputs],
            "outputs": [slot.name for slot in proto.outputs],
            "attributes": [[slot.name, slot.type] for slot in proto.attrs if not _is_paddles(slot)],
        }
        for proto in framework.get_all_op_protos()
        if proto.type.startswith("pco_")
        and not proto.type.startswith("pco_models_")  # Never saved.
    }


def _is_paddles(attribute):
    return attribute.name.startswith("op_") or attribute.name == "with_quant_attr"


def _write_json(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _drop_call_stacks(path):
    """Paddle 2.6 stores one with each op. They are most of the file, and hold local paths."""
    program = framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for attribute in (a for block in program.blocks for op in block.ops for a in op.attrs):
        if attribute.name == "op_callstack":
            del attribute.strings[:]
    path.write_bytes(program.SerializeToString())


def _save_tensors(rng, states_path, values_path):
    """The states of quantized tensors, the tensors as pickles, and their values."""
    weight = paddle.to_tensor(rng.standard_normal((3, 8), np.float32))
    tensors = {format: pco.quantize(weight, format, 4) for format in INTEGERS}
    order = paddle.to_tensor(rng.permutation(8)[None], "int32")
    ordered = tensors["uint4"].state_dict() | {"order": order}
    tensors["ordered"] = pco.QuantizedTensor.from_state_dict(ordered)
    paddle.save({name: q.state_dict() for name, q in tensors.items()}, str(states_path))
    if paddle.__version__ >= "3":  # Before that, no tensor could be pickled.
        states_path.with_suffix(".pickle").write_bytes(pickle.dumps(tensors))
    np.savez(values_path, **{name: pco.dequantize(q).numpy() for name, q in tensors.items()})


def _save_published(rng, folder):
    """A model of `pco.models` with adapters, those again as PEFT's files, and its logits."""
    tiny = runpy.run_path(str(Path(__file__).parents[1] / "models/tiny.py"))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        source = tiny["write_with_words"](Path("tiny"), "qwen3_moe")  # The adapter stores its name.
        model = pco.models.load(source, "uint4", dense_format="int8")
    for adapter in pco.quantization.add_lora(model, ["*.q_proj", "*.experts"], 1, 0.1).values():
        adapter.set_value(rng.standard_normal(adapter.shape, np.float32))
    pco.models.save(model, folder / "published")
    pco.quantization.save_adapter(model, folder / "adapter")
    np.save(folder / "published-logits", model(paddle.to_tensor([PROMPT])).numpy())


def record(root):
    paddle.set_device("cpu")
    folder = root / f"paddle-{paddle.__version__}"
    folder.mkdir(parents=True)
    _write_json(root / "signatures.json", public_signatures())
    _write_json(root / "ops.json", registered_ops())
    rng = np.random.default_rng(0)
    inputs = {
        "x": rng.standard_normal((11, 8), np.float32),
        "ids": rng.integers(0, 4, (11, 2)),
        "penalty": 1 + rng.random((11, 1), np.float32),
    }
    np.savez(folder / "inputs", **inputs)
    for name, kind in MODELS.items():
        if any(root.parent.glob(f"*/{folder.name}/{name}.pdiparams")):
            continue
        model = kind()
        model.eval()
        for parameter in model.parameters():
            parameter.set_value(rng.standard_normal(parameter.shape, np.float32))
        outputs = model(*(paddle.to_tensor(inputs[key]) for key in input_names(kind)))
        np.savez_compressed(folder / f"{name}-outputs", *(output.numpy() for output in outputs))
        paddle.save(model.state_dict(), str(folder / f"{name}-state.pdparams"))
        if kind in (Layers3, Layers4):
            pco.quantization.save(model, folder / f"{name}-quantized")
        if kind is Layers3:
            _save_tensors(rng, folder / "tensors.pdparams", folder / "tensors-values")
            _save_published(rng, folder)
        save_program(model, folder / name)
    for path in folder.glob("*.pdmodel"):
        _drop_call_stacks(path)


if __name__ == "__main__":
    record(Path(sys.argv[1]))

"""One rank of test_expert_parallel.py, run as a script. It pickles what each case returns."""

import contextlib
import os
import pickle
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np

import paddle_custom_ops as pco  # isort: skip
import paddle
from paddle import distributed, nn
from paddle.incubate.distributed.models import moe
from paddle.nn.utils import clip_grad_norm_

from layer_cases import (
    HIDDEN,
    N_EXPERT,
    WIDTH,
    data,
    gated_layer,
    masked_step,
    padded_data,
    parts,
    step,
)
from support import PADDLE_3, keeps_graph, manual, numpy, tensor


class Sharded(NamedTuple):
    tokens: tuple  # of each rank
    factor: float = None
    shunned: tuple = ()
    constant_input: int = None  # the rank whose input needs no gradient


SHARDED = {
    "no dropping": Sharded((9, 14)),
    "dropping": Sharded((9, 14), 0.8),
    "first rank fills every expert": Sharded((60, 2), 0.05),
    "last rank receives nothing": Sharded((9, 14), None, (3, 4, 5)),
    "first rank receives nothing, dropping": Sharded((9, 14), 1.0, (0, 1, 2)),
    "last rank has no tokens": Sharded((11, 0)),
    "first rank has no tokens, dropping": Sharded((0, 11), 0.8),
    "a rank neither has nor receives": Sharded((11, 0), 1.0, (3, 4, 5)),
    "one input needs no gradient": Sharded((9, 14), constant_input=0),
    "three ranks": Sharded((9, 4, 7)),
    "three ranks, dropping, middle one idle": Sharded((9, 0, 7), 0.8, (2, 3)),
}
# Those that also run with GatedExperts, padding and every option of the layer.
GATED = [
    "no dropping",
    "first rank has no tokens, dropping",
    "last rank receives nothing",
    "three ranks, dropping, middle one idle",
]


def spread(group, gate, experts, factor=None):
    """The layer with this rank's share of the experts. Without a group, with all."""
    if group:
        n_local = N_EXPERT // group.nranks
        experts = experts[group.rank * n_local :][:n_local]
    return pco.moe.MoELayer(gate, experts, 2, capacity_factor=factor, group=group)


class Stacked(nn.Layer):
    """Two layers, of which the first must get its gradient through a rank that has no tokens."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        return self.second(self.first(x)[0])


class SideBySide(Stacked):
    def forward(self, x):
        y, *rest = self.first(x)
        return y + 2 * self.second(x * 1.001)[0], *rest


def side_by_side(group):
    """The first layer's experts are deep on the first rank, and the second's on the last."""
    layers = []
    for deep in (0, N_EXPERT - 1):
        gate, experts = parts()
        experts[deep].squash = 6
        layers.append(spread(group, gate, experts))
    return SideBySide(*layers)


def linear_model(group, seed=0):
    """A model whose experts, once quantized, hold buffers."""
    rng = np.random.default_rng(seed)
    gate, *experts = (nn.Linear(HIDDEN, n) for n in (N_EXPERT, *[WIDTH] * N_EXPERT))
    for parameter in (p for layer in (gate, *experts) for p in layer.parameters()):
        parameter.set_value(rng.standard_normal(parameter.shape, np.float32))
    return nn.Sequential(nn.Identity(), spread(group, gate, [nn.Sequential(e) for e in experts]))


def quantized_model(group, seed=0):
    model = linear_model(group, seed)
    pco.quantization.quantize_model(model[1].experts, group_size=None)
    return model


def arrays(state):
    return {name: numpy(value) for name, value in state.items()}


def message_of(error, function, *arguments):
    try:
        function(*arguments)
    except error as raised:
        return str(raised)
    return "no error"


def own_data(world):
    return [a[world.rank] for a in data(world.nranks, 7)]


def run_sharded(group, case):
    start = sum(case.tokens[: group.rank])
    x, seed = (a[start:][: case.tokens[group.rank]] for a in data(sum(case.tokens)))
    layer = spread(group, *parts(case.shunned), case.factor)
    return step(layer, x, seed, x_needs_gradient=group.rank != case.constant_input)


def run_gated(group, case):
    start = sum(case.tokens[: group.rank])
    inputs = (a[start:][: case.tokens[group.rank]] for a in padded_data(sum(case.tokens)))
    return masked_step(gated_layer(group, case.shunned, capacity_factor=case.factor), *inputs)


def waits(world, pair):
    """How often a forward pass reads a tensor on the host."""
    layer, (x, _, mask) = gated_layer(world, capacity_factor=0.8), map(tensor, padded_data(9))
    with contextlib.ExitStack() as stack:
        readers = [
            stack.enter_context(mock.patch.object(paddle.Tensor, name, counted(name)))
            for name in ("numpy", "tolist", "item")
        ]
        layer(x, mask)
    return sum(reader.calls for reader in readers)


def counted(name):
    method = getattr(paddle.Tensor, name)

    def wrapper(*arguments):
        wrapper.calls += 1
        return method(*arguments)

    wrapper.calls = 0
    return wrapper


def stacked_states(world, pair):
    """From three ranks to three, and to two."""
    state, results = pco.moe.full_state_dict(gated_layer(world)), {}
    for group in (g for g in (world, pair) if g.rank >= 0):
        model = gated_layer(group, seed=0)
        leftovers = pco.moe.set_full_state_dict(model, state if group is world else arrays(state))
        results[group.nranks] = leftovers, arrays(pco.moe.full_state_dict(model))
    model = gated_layer(world)
    results["refusals"] = [
        message_of(ValueError, pco.moe.set_full_state_dict, model, wrong)
        for wrong in (model.state_dict(), {})
    ]
    return results


def quantized_gated_layer(group, seed=3):
    layer = gated_layer(group, seed=seed)
    pco.quantization.quantize_model(layer, "nvfp4", layers="auto")
    return layer


def quantized_experts(world, pair):
    """A step on three ranks, from the state of one process, and that state gathered again."""
    layer = quantized_gated_layer(world, seed=0)
    leftovers = pco.moe.set_full_state_dict(layer, quantized_gated_layer(None).state_dict())
    results = masked_step(layer, *(np.split(a, 3)[world.rank] for a in padded_data(12)))
    state = pco.moe.full_state_dict(paddle.DataParallel(layer) if PADDLE_3 else layer)
    return leftovers, results, arrays(state)


def bias_updates(world, pair):
    """With the experts spread over the ranks, and with a copy of them on each."""
    (x, _, mask), biases = (tensor(a[world.rank]) for a in padded_data(world.nranks, 7)), []
    for shares_experts, has_copies in ((world, None), (None, world)):
        layer = gated_layer(shares_experts)
        layer.update_bias(layer(x, mask)[2], 0.125, group=has_copies)
        biases.append(numpy(layer.selection_bias))
    return biases


def data_parallel(world, pair):
    layer = spread(world, *parts())
    return step(layer, *own_data(world), call=paddle.DataParallel(layer))


def copies_under_data_parallel(world, pair):
    return pair.rank < 0 or message_of(ValueError, check_ranks, spread(pair, *parts()), world)


def check_ranks(layer, world):
    """DataParallel's last step alone, since the first rank takes no part in the others."""
    wrapper = paddle.DataParallel.__new__(paddle.DataParallel)
    nn.Layer.__init__(wrapper)
    wrapper._layers, wrapper.group = layer, world
    wrapper.init_reducer()


def buffers_under_data_parallel(world, pair):
    return arrays(pco.moe.full_state_dict(paddle.DataParallel(quantized_model(world))))


def no_grad(world, pair):
    with paddle.no_grad():
        y = spread(world, *parts())(tensor(own_data(world)[0]))[0]
    return numpy(y), y.stop_gradient


def stacked(world, pair):
    model = Stacked(spread(world, *parts(width=HIDDEN)), spread(world, *parts(), 0.8))
    return step(model, *(np.split(a, [4, 4])[world.rank] for a in data(7, 2)))


def beside_each_other(world, pair):
    cuts = [4, 4 if PADDLE_3 else 6]  # Paddle 2.6 cannot differentiate a sum of empty tensors.
    return step(side_by_side(world), *(np.split(a, cuts)[world.rank] for a in data(9)))


def different_graphs(world, pair):
    x = tensor(own_data(world)[0], grad=True)
    outputs = [spread(world, *parts())(x)[0] for _ in range(2)]
    for _ in range(4):
        outputs[world.rank % 2] = outputs[world.rank % 2].tanh()
    return message_of(Exception, (outputs[0] + outputs[1]).sum().backward)


def backward_twice(world, pair):
    x, seed = own_data(world)
    x = tensor(x, grad=True)
    y = spread(world, *parts())(x)[0]
    y.backward(tensor(seed), retain_graph=True)
    once = numpy(x.grad)
    y.backward(tensor(seed))
    return once, numpy(x.grad), message_of(Exception, y.backward, tensor(seed))


def kept_graphs(world, pair):
    x, padded = own_data(world)[0], padded_data(7)
    listed, stacked = spread(world, *parts()), gated_layer(world)
    return [
        keeps_graph(listed, tensor(x, grad=True)),
        keeps_graph(lambda x: listed(x)[0].sum().backward(), tensor(x, grad=True)),
        keeps_graph(lambda x: stacked(x, tensor(padded[2])), tensor(padded[0], grad=True)),
    ]


def no_tokens_at_all(world, pair):
    return step(spread(world, *parts(), 1.0), *data(0))


def states(world, pair):
    """From three ranks through a file to three, and on to two."""
    names = {"paddle": paddle, "pco": pco, "group": world, "path": "full.pdparams"}
    manual.run("moe.md", "full_state_dict(model)", model=quantized_model(world), **names)
    distributed.barrier()
    results = {}
    for group in (g for g in (world, pair) if g.rank >= 0):
        model = quantized_model(group, seed=1)
        leftovers = pco.moe.set_full_state_dict(model, paddle.load("full.pdparams"))
        results[group.nranks] = leftovers, arrays(pco.moe.full_state_dict(model))

    own, model = quantized_model(world).state_dict(), quantized_model(world, seed=1)
    results["refusal"] = message_of(ValueError, pco.moe.set_full_state_dict, model, own)
    model.set_state_dict(own)
    results["own"] = arrays(pco.moe.full_state_dict(model))
    return results


def with_gradients(world):
    model = spread(world, *parts())
    step(model, *own_data(world))
    for parameter in model.gate.parameters():
        distributed.all_reduce(parameter.grad)
    return model


def clipping(world, pair):
    """With the stock clip, with Paddle's for MoE models, and in place."""
    for_moe = moe.ClipGradByGlobalNorm(1.0, lambda p: getattr(p, "no_sync", False), world)
    results = []
    for clip in (nn.ClipGradByGlobalNorm(1.0), for_moe, None):
        model = with_gradients(world)
        if clip is None:
            clip_grad_norm_(model.parameters(), 1.0)
        paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clip).step()
        results.append(arrays(pco.moe.full_state_dict(model)))
    return results


def overflow(world, pair):
    """Whether this rank skips the step, if only the last one's experts have overflowed."""
    model = gated_layer(world)
    with mock.patch("paddle.base.core.Place.is_gpu_place"):  # Paddle scales only on a GPU.
        scaler = paddle.amp.GradScaler(init_loss_scaling=1)
    model(tensor(padded_data(5)[0]))[0].sum().backward()
    if world.rank == world.nranks - 1:
        model.experts.down_proj.grad.set_value(paddle.full_like(model.experts.down_proj, np.inf))
    before = numpy(model.gate.weight)
    scaler.step(paddle.optimizer.SGD(1.0, [{"params": model.parameters()}]))
    return (numpy(model.gate.weight) == before).all()


def one_folder(world, pair):
    """Outputs before and after loading. Then the last rank misses a save, as if it was killed."""
    x, results = tensor(padded_data(5)[0]), []
    for savers in (world.ranks, world.ranks, world.ranks[:-1]):
        model = quantized_gated_layer(world, seed=len(results))
        before = numpy(model(x)[0])
        if world.rank in savers:
            pco.quantization.save(model, "folder")
        distributed.barrier()
        model = gated_layer(world, seed=9)
        pco.quantization.load(model, "folder")
        results.append((before, numpy(model(x)[0]), len(os.listdir("folder"))))
        distributed.barrier()
    return results


def sharded_tensor(world, pair):
    mesh = distributed.ProcessMesh(world.ranks, dim_names=["x"])
    x = distributed.shard_tensor(tensor(data(6)[0], np.float32), mesh, [distributed.Shard(0)])
    penalized = numpy(pco.sampling_scaling_penalties(x, 2)._local_value())
    pco.sampling_scaling_penalties_(x, 2)
    y = distributed.shard_tensor(paddle.zeros(x.shape), mesh, [distributed.Shard(0)])
    pco.masked_scatter_(y, tensor(True), tensor(penalized))
    return penalized, numpy(x._local_value()), numpy(y._local_value())


CASES = [
    no_grad,
    stacked,
    beside_each_other,
    different_graphs,
    backward_twice,
    kept_graphs,
    no_tokens_at_all,
    states,
    stacked_states,
    quantized_experts,
    waits,
    bias_updates,
    clipping,
    overflow,
    one_folder,
    *(
        [data_parallel, copies_under_data_parallel, buffers_under_data_parallel, sharded_tensor]
        if PADDLE_3
        else []
    ),
]


def run_rank():
    """Of three processes, the last two make the pair: there a rank differs from its number."""
    world, pair = distributed.init_parallel_env(), distributed.new_group([1, 2])
    results = {}
    for name, case in SHARDED.items():
        group = world if len(case.tokens) == world.nranks else pair
        if group.rank >= 0:
            results[name] = run_sharded(group, case)
            if name in GATED:
                results[name, "gated"] = run_gated(group, case)
    results.update({case.__name__: case(world, pair) for case in CASES})
    distributed.barrier()
    return results


if __name__ == "__main__":
    with open(sys.argv[1], "wb") as file:
        pickle.dump(run_rank(), file)

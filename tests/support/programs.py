"""Runs a function of tensors in each of Paddle's modes, and gives its results and gradients."""

import contextlib
import gc
import inspect

import numpy as np
import paddle

from support import SOT_TRACES_OBJECTS, numpy, tensor


def _listed(results):
    return list(results) if isinstance(results, (list, tuple)) else [results]


def _eagerly(function, arrays, wrt, seed):
    inputs = [tensor(array, grad=i in wrt) for i, array in enumerate(arrays)]
    results = _listed(function(*inputs))
    if wrt:
        results[0].backward(tensor(seed))
    return [numpy(t) for t in results + [inputs[i].grad for i in wrt]]


def _collect_dropped_programs():
    """Paddle 3 can crash in building a program while a dropped one awaits the collector."""
    gc.collect()
    gc.freeze()  # Paddle leaks a call stack for each op, which every collection would go through.


def _open_shape(array):
    return [-1, *array.shape[1:]] if array.ndim else []


def dygraph(function, arrays, wrt, seed, folder):
    return _eagerly(function, arrays, wrt, seed)


def amp(function, arrays, wrt, seed, folder):
    def cast(*inputs):
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
            return function(*inputs)

    return _eagerly(cast, arrays, wrt, seed)


@contextlib.contextmanager
def counting_sot_graphs():
    """Yields a function that says how many graphs SOT has compiled. A break makes more than one."""
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    OpcodeExecutorCache().clear()
    _collect_dropped_programs()
    yield lambda: OpcodeExecutorCache().translate_count


def sot(function, arrays, wrt, seed, folder):
    with counting_sot_graphs() as count:
        results = _eagerly(paddle.jit.to_static(function, full_graph=False), arrays, wrt, seed)
        if SOT_TRACES_OBJECTS or not getattr(function, "makes_an_object", False):
            assert count() == 1
    return results


def full_graph(function, arrays, wrt, seed, folder):
    _collect_dropped_programs()
    return _eagerly(paddle.jit.to_static(function, full_graph=True), arrays, wrt, seed)


def saved(function, arrays, wrt, seed, folder):
    """With the first axis of each input left open."""
    _collect_dropped_programs()
    names = inspect.signature(function).parameters
    specs = [
        paddle.static.InputSpec(
            _open_shape(array), array.dtype.name, name, stop_gradient=i not in wrt
        )
        for i, (name, array) in enumerate(zip(names, arrays))
    ]
    paddle.jit.save(paddle.jit.to_static(function, specs, full_graph=True), str(folder / "model"))
    return _eagerly(paddle.jit.load(str(folder / "model")), arrays, (), None)


@contextlib.contextmanager
def static_program():
    _collect_dropped_programs()
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            yield
    finally:
        paddle.disable_static()


def static(function, arrays, wrt, seed, folder):
    """With the first axis of each input left open."""
    feed = {f"input{i}": array for i, array in enumerate(arrays)}
    with static_program():
        inputs = [paddle.static.data(n, _open_shape(a), a.dtype.name) for n, a in feed.items()]
        for i in wrt:
            inputs[i].stop_gradient = False
        results = _listed(function(*inputs))
        if wrt:
            feed["seed"] = seed
            given = paddle.static.data("seed", results[0].shape, seed.dtype.name)
            results += paddle.static.gradients(results[0], [inputs[i] for i in wrt], given)
        executor = paddle.static.Executor(paddle.device.get_device())
        return [np.asarray(result) for result in executor.run(feed=feed, fetch_list=results)]


INFERENCE_MODES = [dygraph, amp, sot, full_graph, static, saved]
TRAINING_MODES = [dygraph, amp, sot, full_graph, static]

"""Calls a registered op in any of Paddle's modes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core, framework
from paddle.base.layer_helper import LayerHelper

from . import dist_tensors
from .dtypes import is_float
from .library import NATIVE
from .modes import PADDLE_3, TRACER, in_dynamic_mode, is_grad_enabled

# Paddle's own call, which copies its whole table of custom ops.
run_in_paddle = paddle._C_ops._run_custom_op if PADDLE_3 else core.eager._run_custom_op
# Ours, for dygraph. It returns None if the call needs Paddle: see csrc/binding/direct_call.h.
run_directly = NATIVE.call_directly

_stops_gradient = attrgetter("stop_gradient")


def call(*arguments: Any) -> list[Tensor]:
    """Run or record an op. Give its name, its inputs and then its attributes, none left out.

    An input may be a list of tensors, of which only floats may need a gradient.
    """
    if framework._dygraph_tracer_ is None:  # `not in_dynamic_mode()`, without the cost of a call.
        return _record(arguments[0], arguments[1:])
    return run_directly(arguments, TRACER._has_grad) or _call_through_paddle(arguments)


def _call_through_paddle(arguments: tuple[Any, ...]) -> list[Tensor]:
    tracked = False
    for given in arguments:
        if issubclass(type(given), Tensor):
            if given.is_dist():
                return _call_on_copies(arguments, given)
            tracked = tracked or not given.stop_gradient
        elif type(given) is list and given and issubclass(type(given[0]), Tensor):
            for distributed in filter(Tensor.is_dist, given):  # A list may hold hundreds.
                return _call_on_copies(arguments, distributed)
            tracked = tracked or not all(map(_stops_gradient, given))
    return _run_tracked(arguments) if tracked else run_in_paddle(*arguments)


def _call_on_copies(arguments: tuple[Any, ...], distributed: Tensor) -> list[Tensor]:
    outputs = call(*_mapped(dist_tensors.to_local, arguments))
    return [dist_tensors.from_local(output, distributed) for output in outputs]


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return is_grad_enabled() and not all(map(_stops_gradient, tensors))


def any_float_is_tracked(arguments: Sequence[Any]) -> bool:
    """An `InputSpec` asks for a gradient by default, even of integers, which have none."""
    values = paddle.utils.flatten(arguments)
    return any(not getattr(value, "stop_gradient", True) and is_float(value) for value in values)


def may_need_gradients(lists: Sequence[Sequence[Tensor]]) -> list[int]:
    """1 or 0 for each list. A static program can be saved, and then be asked for any gradient."""
    is_static = not in_dynamic_mode()
    if is_static or not is_grad_enabled():
        return [int(is_static)] * len(lists)
    return [0 if all(map(_stops_gradient, tensors)) else 1 for tensors in lists]


def detached(x: Tensor) -> Tensor:
    if x.stop_gradient:
        return x
    result = x.detach()
    if isinstance(result, framework.Variable):
        result.persistable = False  # It copies a parameter's flag, and `jit.save` would then fail.
    return result


def _mapped(function: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
    return [_mapped(function, v) if type(v) is list else function(v) for v in values]


def not_constant() -> Tensor:
    """A small tensor of a static program, which the predictor does not take for a constant.

    Paddle 3 never folds a random op, and 2.6 no tensor that is written twice. With a seed of its
    own, the op leaves the global generator alone.
    """
    return paddle.increment(paddle.uniform([1], "float32", seed=1))


def _record(name: str, arguments: tuple[Any, ...]) -> list[Tensor]:
    NATIVE.take_deferred_error()
    if PADDLE_3 and framework.in_pir_mode():
        outputs = _stop_integer_gradients(run_in_paddle(name, *arguments))
        if not any_float_is_tracked(arguments):
            for output in outputs:
                output.stop_gradient = True
    else:
        outputs = _append_to_legacy_program(name, arguments)
    if error := NATIVE.take_deferred_error():
        raise ValueError(error.strip())
    return outputs


def _run_tracked(arguments: tuple[Any, ...]) -> list[Tensor]:
    """Paddle records a custom op even under `no_grad`. And it waits for a gradient for each input
    that asks for one, so an integer that does would silently stall the backward pass."""
    enabled = is_grad_enabled()

    def as_recorded(a: Any) -> Any:
        if type(a) is list and a and issubclass(type(a[0]), Tensor):
            return a if enabled else list(map(Tensor.detach, a))
        return a if getattr(a, "stop_gradient", True) or (enabled and is_float(a)) else a.detach()

    kept = list(map(as_recorded, arguments))
    if not PADDLE_3:
        # Under `recompute` it crashes on saving an absent input. An empty one arrives as absent.
        kept = [paddle.empty([0]) if a is None else a for a in kept]
    outputs = run_in_paddle(*kept)
    return _stop_integer_gradients(outputs) if enabled else outputs


def _stop_integer_gradients(outputs: list[Tensor]) -> list[Tensor]:
    for output in outputs:
        if not is_float(output):
            output.stop_gradient = True
    return outputs


def _append_to_legacy_program(name: str, arguments: tuple[Any, ...]) -> list[Tensor]:
    if not PADDLE_3:
        # SOT would translate the program to PIR, which in 2.6 aborts the process on a custom op.
        paddle.set_flags({"FLAGS_enable_pir_with_pt_in_dy2st": False})
    protos = framework.OpProtoHolder.instance().op_proto_map
    if name not in protos:
        protos.update({proto.type: proto for proto in framework.get_all_op_protos()})
    proto = protos[name]
    given = iter(arguments)
    inputs = {slot.name: value for slot, value in zip(proto.inputs, given) if value is not None}
    tracked = any_float_is_tracked(arguments)
    if tracked:
        inputs = dict(zip(inputs, _mapped(_with_gradient, list(inputs.values()))))
    attributes = {slot.name: value for slot, value in zip(proto.attrs, given)}
    helper = LayerHelper(name)
    outputs = {slot.name: helper.create_variable(dtype="float32") for slot in proto.outputs}
    helper.append_op(type=name, inputs=inputs, outputs=outputs, attrs=attributes)
    for output in outputs.values():
        output.stop_gradient = not (tracked and is_float(output))
    if core.has_grad_op_maker(name):
        return list(outputs.values())
    # to_static asks the last op before each result for its grad op, even if nothing needs it.
    return [paddle.assign(output) for output in outputs.values()]


def _with_gradient(value: Tensor) -> Tensor:
    """A legacy program cannot leave out any output of a grad op, so ask for every gradient."""
    if not value.stop_gradient or not is_float(value):
        return value
    copy = paddle.assign(value)
    copy.stop_gradient = False
    return copy

"""Gives an op's in-place form the same meaning in each of Paddle's modes.

An op `name` that updates its first input is registered twice, as `name` and `name_inplace`. Only
dygraph calls the second. A static program computes a new tensor and assigns it. Paddle's static
autograd gets that silently wrong (it adds the gradients of both versions), so it is made to raise.
"""

from __future__ import annotations

import traceback
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import framework
from paddle.base.dygraph.base import in_to_static_mode

from . import autograd, dist_tensors, modes, ops, saving, tracing

_UPDATES_WEIGHT = (
    "a saved program cannot update a buffer or a parameter from one run to the next. Make that "
    "tensor an input, and return its new value."
)

# Those whose result shares its input's memory in dygraph. Paddle 2 ends some names in "2".
_VIEW_OPS = {
    name + end
    for name in (
        "slice",
        "strided_slice",
        "reshape",
        "flatten",
        "squeeze",
        "unsqueeze",
        "transpose",
        "unbind",
        "split",
        "diagonal",
        "as_strided",
        "view_shape",
        "view_dtype",
    )
    for end in ("", "2")
} | {"flatten_contiguous_range", "split_with_num", "share_data", "share_data_"}


def update(
    op: str, name: str, x: Tensor, arguments: tuple[Any, ...], has_gradient: bool = True
) -> Tensor:
    """Store in `x` what the registered op `name` makes of `x` and `arguments`.

    `has_gradient` is false if `name_inplace` has no grad op, because that would need the old `x`.
    """
    if not modes.in_dynamic_mode():
        return _update_in_program(op, name, x, arguments)
    tracked = is_distributed = False
    for value in (x, *arguments):
        if issubclass(type(value), Tensor):
            is_distributed = is_distributed or value.is_dist()
        tracked = tracked or not getattr(value, "stop_gradient", True)
    # The op would update a copy of any other view, and 2.6 refuses an empty tensor.
    is_writable = not is_distributed and x.is_contiguous() and all(x.shape)
    if is_writable and not tracked:
        ops.call(name + "_inplace", x, *arguments)
        return x
    tracked = tracked and paddle.is_grad_enabled()
    if tracked and x.is_leaf and not x.stop_gradient:
        # Paddle raises this too, but only after the kernel has run.
        raise ValueError(f"{op}: cannot update a leaf tensor that needs a gradient")
    if tracked and not has_gradient:
        result = _compute(op, name, x.clone(), arguments)
    elif is_writable:
        result = ops.call(name + "_inplace", x, *arguments)[0]
        if tracked:
            autograd.take_history(x, result)  # They share memory, but only `result` has a history.
        return x
    else:
        result = _compute(op, name, x, arguments)
    _assign(result, x)
    return x


def update_several(
    op: str, name: str, targets: tuple[Tensor, ...], arguments: tuple[Any, ...]
) -> Tensor:
    """The same for an op without a gradient, whose first outputs are the new `targets`.

    Returns its one other output.
    """
    inputs = (*targets, *arguments)
    if not modes.in_dynamic_mode():
        if len(set(map(id, targets))) < len(targets) and not tracing.is_finding_shapes():
            raise _shared_memory_error(op)
        for x in targets:
            _check_program_can_update(op, x, "Give each cache as a tensor of its own.")
        *results, other = ops.call(name, *inputs)
        for x, result in zip(targets, results):
            saving.keep_update(op, x, _store_in_program(op, result, x))
        return other
    is_local = not any(issubclass(type(value), Tensor) and value.is_dist() for value in inputs)
    if is_local and all(x.is_contiguous() and all(x.shape) for x in targets):
        return ops.call(name + "_inplace", *inputs)[-1]
    *results, other = ops.call(name, *inputs)
    # The op has seen only copies.
    if is_local and all(targets[0].shape) and len({x.data_ptr() for x in targets}) < len(targets):
        raise _shared_memory_error(op)
    for x, result in zip(targets, results):
        _assign(result, x)
    return other


def _shared_memory_error(op: str) -> ValueError:
    return ValueError(f"{op}: the tensors that it updates must not share memory")


def _assign(result: Tensor, x: Tensor) -> None:
    if result.is_dist():
        result = (
            dist_tensors.placed_like(result, x) if x.is_dist() else dist_tensors.to_local(result)
        )
    paddle.assign(result, x)


def _update_in_program(op: str, name: str, x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
    tracked = ops.any_float_is_tracked((x, *arguments))
    # Gradients stop at such an x, so the backward pass would never reach pco_forward_only's error.
    if tracked and x.stop_gradient and modes.is_grad_enabled():
        raise ValueError(
            f"{op}: a static program cannot differentiate an in-place update. "
            "Call the plain form, or run under paddle.no_grad()."
        )
    _check_program_can_update(op, x, f"Write x = {op[:-1]}(x, ...).")
    result = _compute(op, name, x, arguments)
    if tracked:
        (result,) = ops.call("pco_forward_only", result, op)
    return _store_in_program(op, result, x)


def _check_program_can_update(op: str, x: Tensor, advice: str) -> None:
    if modes.in_control_flow():
        raise ValueError(
            f"{op}: a static program loses in-place updates inside a branch or loop. {advice}"
        )
    if _has_views(x):
        raise ValueError(
            f"{op}: in a static program, an update would not reach the tensors that share this "
            f"one's memory through a slice, a reshape or a transpose. {advice}"
        )


def _store_in_program(op: str, result: Tensor, x: Tensor) -> Tensor:
    if _is_weight(x):
        saving.refuse(op, _UPDATES_WEIGHT)
    result = _assign_in_program(result, x)
    if in_to_static_mode():
        _redirect_reads(x, result)  # Or jit.save would prune the assignment.
    return result


def _assign_in_program(result: Tensor, x: Tensor) -> Tensor:
    """Store `result` in `x`. Return what stands for `x` from here on, also in a later update."""
    # Pairs of an update's result and a tensor that it was assigned to.
    earlier = vars(paddle.static.default_main_program()).setdefault("_pco_assigned", [])
    targets = [x, *(target for stand_in, target in earlier if stand_in is x)]
    for target in targets:
        paddle.assign(result, target)
        earlier.append((result, target))
    return result


def _is_weight(x: Tensor) -> bool:
    if isinstance(x, paddle.pir.Value):
        return x.get_defining_op().name() == "builtin.parameter"
    return x.persistable or isinstance(x, Tensor)


def _has_views(x: Tensor) -> bool:
    """Whether `x` is a view in dygraph, or the program has taken one of it."""
    if tracing.is_finding_shapes():
        return False
    if isinstance(x, Tensor):  # A buffer, which to_static has yet to convert.
        return False
    if isinstance(x, paddle.pir.Value):
        users = [op for op in x.all_used_ops() if op.operand_source(0).is_same(x)]
        maker = x.get_defining_op()
        if maker.name() == "builtin.split":  # It only unpacks an op's list of results.
            maker = maker.operand_source(0).get_defining_op()
        names = [op.name().removeprefix("pd_op.") for op in (maker, *users)]
    else:
        names = [
            op.type
            for op in paddle.static.default_main_program().current_block().ops
            if op.type in _VIEW_OPS and x.name in (*op.input_arg_names, *op.output_arg_names)
        ]
    return not _VIEW_OPS.isdisjoint(names)


def _compute(op: str, name: str, x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
    result = ops.call(name, x, *arguments)[0]
    old, new = list(x.shape), list(result.shape)
    if not modes.may_equal(old, new):
        # Of the ops that come here, only masked_scatter can give another shape.
        raise ValueError(f"{op}: mask must broadcast to x's shape {old}, but widens it to {new}")
    return result


def _redirect_reads(old: Tensor, new: Tensor) -> None:
    """Make later reads of `old` see `new`, as `x[i] = y` does. Otherwise Paddle would merge equal
    ops from before and after the update."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "run_sir":  # SOT, which keeps a table of its own.
            symbols = frame.f_locals["state"]
            symbols.update({name: new for name, value in symbols.items() if value is old})
    program = paddle.static.default_main_program()
    if isinstance(old, framework.Variable):
        paddle.jit.api.ProgramTranslator.get_instance()._inplace_map.add(
            program, old.desc.id(), new
        )
    else:
        try:
            from paddle.jit.dy2static.parameter_recorder import _global_inplace_map
        except ImportError:  # Where Paddle 3.0 to 3.2 keep it.
            from paddle.jit.pir_dy2static.parameter_recorder import _global_inplace_map

        _global_inplace_map.add(program, old, new)

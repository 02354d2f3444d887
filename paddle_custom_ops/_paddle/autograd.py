"""Adds nodes to dygraph's backward graph, and measures it.

The package uses no `PyLayer`: its node crashes in a second pass, even after `retain_graph=True`.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from . import dist_tensors, ops


def _link(source: Tensor, value: Tensor) -> Tensor:
    """`value`, not copied, behind a node that hands its gradient on to `source`, in that dtype."""
    like = paddle.empty([1], source.dtype)
    return ops.call("pco_link", source, value.detach(), like, list(source.shape))[0]


def add_node(x: Tensor) -> Tensor:
    """`x` again, behind one more node."""
    return _link(x, x)


def with_gradient(
    x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
) -> Tensor:
    """`forward(x)`, behind two nodes that keep no tensor.

    `backward` maps the result's gradient to that of `x`, but keeps its dtype.
    """
    if x.is_dist():
        return dist_tensors.from_local(
            with_gradient(dist_tensors.to_local(x), forward, backward), x
        )
    result = forward(x.detach())
    if x.stop_gradient or not paddle.is_grad_enabled():
        return result
    inner = _link(x, result)
    inner.register_hook(backward)
    return add_node(inner)


def last_derivative(op: str, operands: list[Tensor]) -> Tensor:
    """Called by csrc/binding/last_derivative_op.cc, in the backward pass of a double grad op."""
    with paddle.enable_grad():
        return ops.call("pco_last_derivative", operands, op)[0]


def take_history(x: Tensor, source: Tensor) -> None:
    """Make `x` the tensor `source`, but with its own name and retained gradient."""
    name, before = x.name, Tensor()
    before._inplace_assign(x)
    x._inplace_assign(source)
    x.name = name
    if before.is_leaf:
        return
    # Paddle does not say whether `retain_grads` was called. If so, it fills in `before.grad`.
    references = weakref.ref(x), weakref.ref(before)  # Or the graph would keep itself alive.

    def pass_on(_: Tensor) -> None:
        now, earlier = (reference() for reference in references)
        if now is not None and earlier is not None and earlier.grad is not None:
            now._copy_gradient_from(earlier.grad)

    before.register_hook(pass_on)
    before._clear_dataptr()
    x.register_hook(lambda _, kept=before: None)  # It lives as long as the update's node.


def _node_of(x: Tensor) -> Any:
    """`x.grad_fn`, without the reference that Paddle leaks on every read of it.

    That reference would keep the whole graph before `x` alive for ever. This reads `grad_fn` twice
    more to measure the leak of one read, and then releases what all three reads leaked. So it
    releases nothing on a Paddle that does not leak.
    """
    node = x.grad_fn
    # On one line, because a debugger that stopped between the two would add a reference.
    before, after = sys.getrefcount(x.grad_fn), sys.getrefcount(x.grad_fn)
    for _ in range(3 * (after - before)):
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


def depth(output: Tensor, source: Tensor) -> int:
    """The nodes on the longest path of the backward graph from `output` to `source`, or 0."""
    if output.stop_gradient or source.stop_gradient or output.is_leaf:
        return 0
    unreachable, last = -(2**62), _node_of(output)
    depths = {_node_of(source).node_ptr(): 0}
    pending = [last]
    while pending:  # Not by recursion: a graph may be deeper than Python's stack.
        node = pending[-1]
        if node.node_ptr() in depths:
            pending.pop()
            continue
        children = [child for child in node.next_functions if child]
        if unknown := [child for child in children if child.node_ptr() not in depths]:
            pending += unknown
        else:
            below = max((depths[child.node_ptr()] for child in children), default=unreachable)
            depths[node.node_ptr()] = below + 1
    return max(depths[last.node_ptr()], 0)

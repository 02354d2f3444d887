"""Refuses to save a static program that would then silently lose an in-place update.

Saving prunes every assignment, and the predictor computes an update of a weight only once. Every
way of saving first clones the program, so that is where the checks run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.dygraph.base import in_to_static_mode

from . import patches


def refuse(op: str, reason: str, unless_returned: tuple[Tensor, ...] = ()) -> None:
    """Make saving the current program raise, unless it returns one of these tensors."""
    program = paddle.static.default_main_program()
    vars(program).setdefault("_pco_refusals", []).append((f"{op}: {reason}", unless_returned))
    patches.wrap(type(program), "clone", _clone)


def keep_update(op: str, x: Tensor, result: Tensor) -> None:
    """For an update that exists for the next call to see, and whose `result` the caller lacks."""
    if not in_to_static_mode():  # Later ops read `x`, not `result`.
        refuse(op, "saving would drop its updates. Save the function with paddle.jit.save.")
    elif _is_input(x):
        reason = "a saved program cannot change its inputs. Return the caches that it updates."
        refuse(op, reason, (x, result))


def _is_input(x: Tensor) -> bool:
    if isinstance(x, paddle.pir.Value):
        return x.get_defining_op().name() == "pd_op.data"
    return getattr(x, "is_data", False)


def _clone(stock: Callable[..., Any], program: Any, *arguments: Any, **options: Any) -> Any:
    refusals = vars(program).get("_pco_refusals", ())
    jit = patches.frame_of("paddle.jit.api.save") if refusals else None
    if jit or (refusals and patches.frame_of("paddle.static.io.save_inference_model")):
        outputs = paddle.utils.flatten(jit.f_locals["concrete_program"].outputs) if jit else []
        # A tensor that is updated again is returned as its last result.
        assigned = vars(program).get("_pco_assigned", ())
        outputs += [x for result, x in assigned if any(result is output for output in outputs)]
        for message, allowed in refusals:
            if not any(tensor is output for tensor in allowed for output in outputs):
                raise ValueError(message)
    return stock(program, *arguments, **options)

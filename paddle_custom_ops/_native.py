"""Loads the operator library, and calls its ops in any of Paddle's modes.

Whatever differs between Paddle's versions stands here.
"""

from __future__ import annotations

import ctypes
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import paddle
from paddle import Tensor
from paddle.base import core, framework
from paddle.base.layer_helper import LayerHelper

from . import _dtypes

_Function = TypeVar("_Function", bound=Callable[..., Any])

_FOLDER = Path(__file__).parent
_LIBRARY = _FOLDER / "_lib.so"
_REBUILD = (
    "Rebuild it from its source folder with: "
    "python -m pip install --force-reinstall --no-deps --no-cache-dir ."
)
_PADDLE_3 = hasattr(paddle._C_ops, "_run_custom_op")
_run_op = paddle._C_ops._run_custom_op if _PADDLE_3 else core.eager._run_custom_op
_tracer = core.Tracer()
in_dynamic_mode: Callable[[], bool] = framework.in_dygraph_mode

TENSOR_TYPES = (Tensor, framework.Variable, paddle.pir.Value)


def _describe(build: dict[str, str]) -> str:
    return f"Paddle {build['paddle']} ({build['paddle_backend']}, commit {build['commit'][:8]})"


def _load() -> dict[str, str]:
    """Load the library, unless it was built for another Paddle: that would kill the process."""
    record = _FOLDER / "_build.json"
    if not (_LIBRARY.exists() and record.exists()):
        raise ImportError(
            f"paddle_custom_ops has no compiled library in {_FOLDER}. If that is a source folder, "
            "run Python from another one, or install with: python -m pip install -e ."
        )
    build: dict[str, str] = json.loads(record.read_text())
    running = {
        "paddle": paddle.__version__,
        "commit": paddle.version.commit,
        "paddle_backend": "cuda" if paddle.is_compiled_with_cuda() else "cpu",
    }
    if _describe(build) != _describe(running):
        raise ImportError(
            f"paddle_custom_ops was built for {_describe(build)}, "
            f"but {_describe(running)} is installed. {_REBUILD}"
        )
    core.load_op_meta_info_and_register_op(str(_LIBRARY))
    return build


BUILD = _load()
_take_deferred_error = ctypes.CDLL(str(_LIBRARY)).pco_take_deferred_error
_take_deferred_error.restype = ctypes.c_char_p


def is_grad_enabled() -> bool:
    """Paddle 2.6's own says no whenever a program is being built. All tracers share the flag."""
    return _tracer._has_grad


def in_control_flow() -> bool:
    """Whether ops are being added to a branch or loop of a static program."""
    program = paddle.static.default_main_program()
    if isinstance(program, framework.Program):
        return program.current_block().idx != 0
    return paddle.pir.get_current_insertion_point().block() != program.global_block()


def is_left_over(value: Tensor) -> bool:
    """Whether a program's value has reached dygraph, where even reading its dtype can crash."""
    return in_dynamic_mode() and type(value) in TENSOR_TYPES[1:]


def needs_gradient(argument: Any) -> bool:
    return not getattr(argument, "stop_gradient", True)


def call(name: str, *arguments: Any) -> list[Tensor]:
    """Run or record an op. Its inputs come first and then its attributes, none left out."""
    if in_dynamic_mode():
        for argument in arguments:
            if not getattr(argument, "stop_gradient", True):
                return _run_tracked(name, arguments)
        return _run_op(name, *arguments)
    _take_deferred_error()
    if _PADDLE_3 and framework.in_pir_mode():
        outputs = _stop_integer_gradients(_run_op(name, *arguments))
    else:
        outputs = _append_to_legacy_program(name, arguments)
    if error := _take_deferred_error():
        raise ValueError(error.decode().strip())
    return outputs


def _run_tracked(name: str, arguments: tuple[Any, ...]) -> list[Tensor]:
    """Paddle records a custom op even under `no_grad`. And it waits for a gradient for each input
    that asks for one, so an integer that does would silently stall the backward pass."""
    enabled = is_grad_enabled()
    kept = [
        a.detach() if needs_gradient(a) and not (enabled and a.dtype in _dtypes.FLOAT) else a
        for a in arguments
    ]
    return _stop_integer_gradients(_run_op(name, *kept))


def _stop_integer_gradients(outputs: list[Tensor]) -> list[Tensor]:
    for output in outputs:
        if output.dtype not in _dtypes.FLOAT:
            output.stop_gradient = True
    return outputs


def _append_to_legacy_program(name: str, arguments: tuple[Any, ...]) -> list[Tensor]:
    if not _PADDLE_3:
        # SOT would translate the program to PIR, which in 2.6 aborts the process on a custom op.
        paddle.set_flags({"FLAGS_enable_pir_with_pt_in_dy2st": False})
    protos = framework.OpProtoHolder.instance().op_proto_map
    if name not in protos:
        protos.update({proto.type: proto for proto in framework.get_all_op_protos()})
    proto = protos[name]
    given = iter(arguments)
    inputs = {slot.name: value for slot, value in zip(proto.inputs, given) if value is not None}
    tracked = any(v.dtype in _dtypes.FLOAT and not v.stop_gradient for v in inputs.values())
    if tracked:
        inputs = {slot: _with_gradient(value) for slot, value in inputs.items()}
    attributes = {slot.name: value for slot, value in zip(proto.attrs, given)}
    helper = LayerHelper(name)
    outputs = {slot.name: helper.create_variable(dtype="float32") for slot in proto.outputs}
    helper.append_op(type=name, inputs=inputs, outputs=outputs, attrs=attributes)
    for output in outputs.values():
        output.stop_gradient = not (tracked and output.dtype in _dtypes.FLOAT)
    if core.has_grad_op_maker(name):
        return list(outputs.values())
    # to_static asks the last op before each result for its grad op, even if nothing needs it.
    return [paddle.assign(output) for output in outputs.values()]


def _with_gradient(value: Tensor) -> Tensor:
    """A legacy program cannot leave out one of a grad op's outputs, so give it a place to go."""
    if not value.stop_gradient or value.dtype not in _dtypes.FLOAT:
        return value
    copy = paddle.assign(value)
    copy.stop_gradient = False
    return copy


def redirect_reads(old: Tensor, new: Tensor) -> None:
    """Under `full_graph=True`, make later reads of `old` see `new`, as `x[i] = y` does."""
    program = paddle.static.default_main_program()
    if isinstance(old, framework.Variable):
        paddle.jit.api.ProgramTranslator.get_instance()._inplace_map.add(
            program, old.desc.id(), new
        )
    else:
        from paddle.jit.dy2static.parameter_recorder import _global_inplace_map

        _global_inplace_map.add(program, old, new)


def traced_whole(function: _Function) -> _Function:
    """Make `to_static` treat a function like one of Paddle's own: one node, and no graph break."""
    if hasattr(paddle.jit, "marker"):
        return paddle.jit.marker.unified(function)
    from paddle.jit.sot.utils import paddle_api_config

    paddle_api_config.paddle_api_list.append(function)
    return paddle.jit.not_to_static(function)


def traced_inside(function: _Function) -> _Function:
    """For a function that takes or returns an object, around one that is `traced_whole`.

    SOT steps into it. In 2.6 SOT fails on such objects, so there it breaks the graph at the call.
    """
    if hasattr(paddle.jit, "marker"):
        return paddle.jit.marker.unified(function, for_sot=False)
    if _PADDLE_3 or sys.version_info >= (3, 12):  # 3.0 has no marker, and 2.6 no SOT on 3.12.
        return paddle.jit.not_to_static(function)
    from paddle.jit.sot.utils import paddle_api_config

    @functools.wraps(function)
    def untraced(*arguments: Any, **options: Any) -> Any:
        tracer = core.set_eval_frame(None)
        try:
            return function(*arguments, **options)
        finally:
            core.set_eval_frame(tracer)

    paddle_api_config.add_break_graph_apis([untraced])
    core.eval_frame_skip_file_prefix((__file__,))
    return traced_whole(cast(_Function, untraced))


def traced_forward(function: _Function) -> _Function:
    """For `forward`: SOT in 2.6 skips files whose paths start like Paddle's, as ours do."""
    if not _PADDLE_3 and sys.version_info < (3, 12):
        core.eval_frame_no_skip_codes((function.__code__,))
    return function

"""Keeps Paddle's training tools right when each rank has only some of the experts.

Every rank must come to the same decision about a step, and the experts' gradients must have the
scale of all others. Otherwise the ranks' copies of the gate drift apart, with no error.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, distributed, nn
from paddle.distributed.communication.group import Group

from .._paddle import patches
from . import parallel

_Pairs = list[tuple[Tensor, Tensor]]  # Parameters and their gradients.


def mark(experts: nn.Layer, group: Group) -> None:
    """Say of these parameters that each rank of the group has its own."""
    for parameter in experts.parameters():
        parameter.no_sync = True  # `DataParallel` neither overwrites nor averages them.
        parameter._expert_group = group.id
    patches.wrap(paddle.DataParallel, "init_reducer", _start_averaging)
    patches.wrap(nn.ClipGradByGlobalNorm, "_dygraph_clip", _clip)
    patches.wrap_function(nn.utils.clip_grad_norm_, _clip_in_place)
    patches.wrap(paddle.amp.AmpScaler, "_unscale", _unscale)


def _is_expert(parameter: Tensor) -> bool:
    return hasattr(parameter, "_expert_group")


def _by_group(parameters: Iterable[Tensor]) -> list[tuple[Group, list[Tensor]]]:
    found: dict[int, list[Tensor]] = {}
    for parameter in filter(_is_expert, parameters):
        found.setdefault(parameter._expert_group, []).append(parameter)
    return [(distributed.get_group(number), own) for number, own in found.items()]


def _start_averaging(stock: Callable[..., None], model: paddle.DataParallel) -> None:
    """An expert's gradient sums over all ranks' losses, where `DataParallel` takes their mean."""
    n_rank = model.group.nranks
    for group, parameters in _by_group(p for p in model.parameters() if not p.stop_gradient):
        if sorted(group.ranks) != sorted(model.group.ranks):
            raise ValueError(
                f"MoELayer: DataParallel runs on the ranks {model.group.ranks}, but the experts "
                f"are spread over {group.ranks}, and it cannot keep copies of them alike. "
                "Leave DataParallel out, and reduce the gradients yourself."
            )
        for parameter in parameters:
            if not hasattr(parameter, "_is_averaged"):
                parameter._is_averaged = True
                parameter.register_hook(lambda gradient: gradient / n_rank)
    stock(model)


def _norm_of_experts(pairs: _Pairs, order: float) -> float:
    """Over all ranks, with the same bits on each."""
    gradients = {id(parameter): gradient for parameter, gradient in pairs}
    norms = []
    for group, parameters in _by_group(parameter for parameter, _ in pairs):
        own = [_norm(gradients[id(parameter)], order) for parameter in parameters]
        bits = np.float64(np.linalg.norm(paddle.stack(own).tolist(), order)).view(np.int64)
        norms += parallel.gather(bits, group).view(np.float64).tolist()
    return float(np.linalg.norm(norms, order))


def _norm(gradient: Tensor, order: float) -> Tensor:
    wide = gradient if gradient.dtype == paddle.float64 else gradient.astype("float32")
    return paddle.linalg.norm(wide.detach().flatten(), order).astype("float64")


def _stand_in(norm: float, dtype: Any) -> Tensor:
    """A parameter whose gradient has this norm. Clipping it shows the factor for the experts."""
    parameter = paddle.to_tensor([1.0], dtype, stop_gradient=False)
    parameter.grad = paddle.to_tensor([norm], dtype)
    return parameter


def _clip(stock: Callable[..., _Pairs], clip: Any, pairs: _Pairs) -> _Pairs:
    experts = [(p, g) for p, g in pairs if _is_expert(p) and g is not None and p.need_clip]
    if not experts:
        return stock(clip, pairs)
    ids = {id(parameter) for parameter, _ in experts}
    is_double = experts[0][1].dtype == paddle.float64
    stand_in = _stand_in(_norm_of_experts(experts, 2), "float64" if is_double else "float32")
    before = stand_in.grad.item()
    others = [pair for pair in pairs if id(pair[0]) not in ids]
    *others, (_, after) = stock(clip, [*others, (stand_in, stand_in.grad)])
    factor = after.item() / before if before else 1.0
    clipped = {id(p): g for p, g in others} | {id(p): g * factor for p, g in experts}
    return [(p, clipped[id(p)]) for p, _ in pairs if id(p) in clipped]


def _clip_in_place(
    stock: Callable[..., Tensor],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    *arguments: Any,
    **options: Any,
) -> Tensor:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    experts = [(p, p.grad) for p in parameters if _is_expert(p) and p.grad is not None]
    if not experts:
        return stock(parameters, max_norm, norm_type, *arguments, **options)
    stand_in = _stand_in(_norm_of_experts(experts, float(norm_type)), experts[0][1].dtype)
    before = stand_in.grad.item()
    others = [parameter for parameter in parameters if not _is_expert(parameter)]
    norm = stock([*others, stand_in], max_norm, norm_type, *arguments, **options)
    factor = stand_in.grad.item() / before if before else 1.0
    with paddle.no_grad():
        for _, gradient in experts:
            gradient.scale_(factor)
    return norm


def _unscale(stock: Callable[..., None], scaler: Any, optimizer: Any) -> None:
    """If one rank's experts have overflowed, all ranks skip the step."""
    stock(scaler, optimizer)
    if not scaler._enable:
        return
    lists = (own["params"] if isinstance(own, dict) else [own] for own in optimizer._parameter_list)
    for group, _ in _by_group(itertools.chain(*lists)):
        has_overflowed = parallel.gather(bool(scaler._found_inf), group).any()
        scaler._found_inf = paddle.to_tensor([has_overflowed])

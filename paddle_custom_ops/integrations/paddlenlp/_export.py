"""Stand-ins that change nothing in dygraph, but let blocks become static programs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import paddle
from paddle import Tensor, nn

from ..._paddle import modes


class Exportable(nn.Layer):
    """Lets a block's stock `forward` call `view`, which static programs do not have."""

    def forward(self, hidden_states: Tensor) -> Any:
        stock: Any = super(Exportable, self)  # noqa: UP008  (to_static gets a bare super() wrong)
        with contextlib.nullcontext() if modes.in_dynamic_mode() else _view_as_reshape():
            return stock.forward(hidden_states)


class GroupRouter(nn.Layer):
    """DeepSeek's and GLM's routers. In a static program, the stock mask of the best groups either
    fails on open sizes or silently stays empty."""

    def get_topk_indices(self, scores: Tensor) -> Tensor:
        if modes.in_dynamic_mode():
            return super().get_topk_indices(scores)
        n_expert, n_group = self.n_routed_experts, self.n_group
        groups = (scores + self.e_score_correction_bias).reshape([-1, n_group, n_expert // n_group])
        best = groups.topk(2)[0].sum(axis=2).topk(self.topk_group, sorted=False)[1]
        is_best = (best.unsqueeze(2) == paddle.arange(n_group)).any(axis=1).unsqueeze(2)
        masked = groups * is_best.astype(groups.dtype)
        return masked.reshape([-1, n_expert]).topk(self.top_k, sorted=False)[1].detach()


@paddle.jit.not_to_static  # type: ignore[untyped-decorator]
def _view(x: Tensor, first: Any, *rest: Any) -> Tensor:
    return x.reshape(first if isinstance(first, (list, tuple)) else [first, *rest])


@contextlib.contextmanager
def _view_as_reshape() -> Iterator[None]:
    with (
        mock.patch.object(paddle.pir.Value, "view", _view),
        mock.patch.object(paddle, "view", _view),
    ):
        yield

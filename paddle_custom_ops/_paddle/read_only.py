"""A temporary tensor that refuses writes, because they would be lost."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from paddle import Tensor, nn

from . import patches

_VIEWS = ("__getitem__", "detach", "flatten", "reshape", "squeeze", "t", "transpose", "unsqueeze")


class ReadOnly(Tensor):
    """Shares the memory of `source`. Writing to it or to a view of it raises `ValueError(message)`.

    Paddle's functions, such as `assign`, cannot be stopped. If one has written to this tensor,
    `on_write` is called when it is dropped.
    """

    def __init__(self, source: Tensor, message: str, on_write: Callable[[], None]) -> None:
        super().__init__(source)
        self._message, self._on_write, self._first = message, on_write, self.inplace_version
        patches.wrap(nn.initializer.Initializer, "__call__", _initialize)

    def __del__(self) -> None:
        if self.inplace_version != self._first:
            self._on_write()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return tuple, ((self.name, self.numpy()),)  # As `paddle.save` stores a tensor.

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(self._message)

    data = property(lambda self: self, _refuse)
    T = property(lambda self: self.transpose(list(range(self.ndim))[::-1]))
    __setitem__ = set_value = get_tensor = _refuse


def _initialize(
    stock: Callable[..., Any], initializer: Any, param: Any, *rest: Any, **options: Any
) -> Any:
    if isinstance(param, ReadOnly):
        param._refuse()
    return stock(initializer, param, *rest, **options)


def _guarding_views(name: str) -> Callable[..., Tensor]:
    def method(self: ReadOnly, *arguments: Any, **options: Any) -> Tensor:
        result = getattr(Tensor, name)(self, *arguments, **options)
        is_view = result._is_initialized() and result._is_shared_buffer_with(self)
        return ReadOnly(result, self._message, self._on_write) if is_view else result

    return method


for _name in dir(Tensor):
    if _name in _VIEWS:
        setattr(ReadOnly, _name, _guarding_views(_name))
    elif _name.endswith("_") and not _name.startswith("_") and callable(getattr(Tensor, _name)):
        setattr(ReadOnly, _name, ReadOnly._refuse)

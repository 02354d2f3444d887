"""A temporary tensor that refuses writes, because they would be lost."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from paddle import Tensor


class ReadOnly(Tensor):
    """Shares the memory of `source`. Its in-place methods raise `ValueError(message)`.

    A write through a view or one of Paddle's functions cannot be stopped. If there was one,
    `on_write` is called when this tensor is dropped.
    """

    def __init__(self, source: Tensor, message: str, on_write: Callable[[], None]) -> None:
        super().__init__(source)
        self._message, self._on_write, self._first = message, on_write, self.inplace_version

    def __del__(self) -> None:
        if self.inplace_version != self._first:
            self._on_write()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(self._message)

    data = property(lambda self: self, _refuse)
    __setitem__ = set_value = _refuse


for _name in dir(Tensor):
    if _name.endswith("_") and not _name.startswith("_") and callable(getattr(Tensor, _name)):
        setattr(ReadOnly, _name, ReadOnly._refuse)

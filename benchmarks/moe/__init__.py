"""Expert capacity and routing."""

from __future__ import annotations

from collections.abc import Iterator

from harness import Work

from . import capacity, routing


def works() -> Iterator[Work]:
    yield from capacity.works()
    yield from routing.works()

"""Each op on the few tokens of one step of decoding, where launches are all that costs."""

from __future__ import annotations

from collections.abc import Iterator

from calls import FAMILIES
from harness import Work

_TOKENS = 32


def works() -> Iterator[Work]:
    for family in FAMILIES:
        for name, call in family(_TOKENS):
            yield Work(f"{name}, {_TOKENS} tokens", 0, [call])

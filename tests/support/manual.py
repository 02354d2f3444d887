"""Finds and runs the manual's Python blocks that are no doctests."""

import re

from support.checkout import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def plain_blocks(page):
    blocks = re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)
    return [block for block in blocks if not block.startswith(">>>")]


def find(page, words):
    (block,) = [block for block in plain_blocks(page) if words in block]
    return block


def run(page, words, **names):
    """Runs the one block that has these words, given these names, and returns all its names."""
    exec(compile(find(page, words), page, "exec"), names)
    return names

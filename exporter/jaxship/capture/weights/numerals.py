"""Checkpoints spell list positions and integer keys as text, and JAX and Flax order a dict by sorting its keys."""

import re
from typing import Any


class Numeral(str):
    """A key such as "10". It is that text in every way but one: it sorts after "9"."""

    __slots__ = ()

    def __lt__(self, other: str) -> bool:
        return int(self) < int(other) if isinstance(other, Numeral) else str(self) < other

    def __gt__(self, other: str) -> bool:
        return int(self) > int(other) if isinstance(other, Numeral) else str(self) > other


def in_order(tree: Any) -> Any:
    """The tree with each dict of numbered entries in the order of its numbers, however it is walked."""
    if isinstance(tree, list | tuple):
        return type(tree)(map(in_order, tree))
    if not isinstance(tree, dict):
        return tree
    numbered = all(isinstance(key, str) and re.fullmatch(r"0|[1-9][0-9]{0,17}", key) for key in tree)
    return {key: in_order(tree[key]) for key in (sorted(map(Numeral, tree)) if numbered else tree)}

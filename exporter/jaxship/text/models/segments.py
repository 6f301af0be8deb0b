"""Cutting a text that has no word boundaries, between characters that are side by side in no token."""

import itertools
from collections.abc import Collection

from jaxship.formats.graph import INT, Tensor
from jaxship.text import arrays
from jaxship.text.models.words import CODE_LIMIT, Characters

_REPLACEMENT = 0xFFFD
"""What each byte of an added token's stand-in reads as."""


class Segmenter:
    """Cuts texts into segments whose tokens are the same as in the whole text."""

    def __init__(self, entries: Collection[bytes], keeps_unknowns_together: bool) -> None:
        names = [entry.decode() for entry in entries]
        pairs = {pair for name in names for pair in itertools.pairwise(name)}
        self._neighbours = {-1: 1} | {ord(first) * CODE_LIMIT + ord(second): 1 for first, second in sorted(pairs)}
        self._known = None
        if keeps_unknowns_together:
            self._known = {-1: 1} | {ord(name): 1 for name in names if len(name) == 1}

    def cut(self, texts: Tensor) -> tuple[Tensor, Tensor]:
        """The segments, and the place of the text that each is from."""
        text = Characters(texts)
        starts = self._starts_segment(text).nonzero()
        return text.between(starts, arrays.successors(starts, text.count)), text.word[starts]

    def reach(self, text: Characters) -> Tensor:
        """For each character, how many its segment has from there on."""
        starts_segment = self._starts_segment(text)
        ends = arrays.successors(starts_segment.nonzero(), text.count)
        return ends[starts_segment.cast(INT).running_sum() - 1] - text.count.graph.range(text.count)

    def _starts_segment(self, text: Characters) -> Tensor:
        pairs = arrays.predecessors(text.codes) * CODE_LIMIT + text.codes
        is_cut = arrays.look_up(pairs, self._neighbours, default=0).equals(0) & ~text.codes.equals(_REPLACEMENT)
        if self._known is not None:
            is_cut = is_cut & (arrays.look_up(text.codes, self._known, default=0) > 0)
        return is_cut | text.place.equals(0)

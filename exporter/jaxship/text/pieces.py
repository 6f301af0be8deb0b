"""Texts that have been cut into pieces, and the cutting out of added tokens.

The text is valid UTF-8 by now, so bytes that are never valid can mark things in it, and no pattern matches them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxship.formats.graph import BOOL, INT, STRING, Tensor
from jaxship.formats.tokenizer.library import Part
from jaxship.text import arrays
from jaxship.text.characters import SPACE, Unsupported, any_of, literal

CUT = b"\xff"
"""Marks a place where a piece is to be cut."""
ISOLATED = CUT + rb"\0" + CUT
"""A rewrite that makes the match a piece of its own."""

_MATCH = b"\xc0"  # It marks the start of a piece that is a match.
_STAND_IN_ZERO = 0xF5  # The ten bytes from here, up to that of CUT, are the digits of a stand-in.


@dataclass(frozen=True)
class Pieces:
    """The pieces of all the texts of a request, in one vector."""

    values: Tensor
    rows: Tensor
    """Which text each is from, in ascending order."""

    def holding(self, values: Tensor) -> "Pieces":
        """The same pieces, with other contents."""
        return Pieces(values, self.rows)

    def replaced(self, pattern: str, rewrite: bytes) -> "Pieces":
        """The pieces, with `rewrite` in place of each match of an RE2 pattern."""
        return self.holding(self.values.replaced(pattern, rewrite))

    def cut(self, marks: bytes = CUT) -> "Pieces":
        """Cut the pieces at each of these bytes. Empty pieces are dropped."""
        values, owners = split(self.values, marks)
        return Pieces(values, self.rows[owners])


def split(texts: Tensor, marks: bytes = CUT) -> tuple[Tensor, Tensor]:
    """The parts between these bytes, and the place of the text that each is from."""
    places, parts = texts.graph.calls("StringSplit", [texts, marks], [INT, STRING], skip_empty=True)
    first_column = places.window([0, 0], [-1, 1])
    return parts, first_column.reshape(-1)


def rewritten(texts: Tensor, pattern: str, rewrite: Callable[[Tensor], Tensor]) -> Tensor:
    """The texts, with the matches of a pattern replaced by what `rewrite` makes of the vector of them."""
    parts, owners = split(texts.replaced(pattern, CUT + _MATCH + rb"\0" + CUT))
    places = parts.substrings(0, len(_MATCH)).equals(_MATCH).nonzero()
    matches = parts[places].substrings(len(_MATCH), -1)
    return arrays.updated(parts, places, rewrite(matches)).by_segment("Join", owners, texts.size())


def rewrite_to(text: str) -> bytes:
    """An RE2 rewrite that gives exactly this text."""
    return text.replace("\\", "\\\\").encode()


def is_match(texts: Tensor, pattern: str) -> Tensor:
    """For each text, whether the whole of it matches an RE2 pattern."""
    return texts.graph.call("StaticRegexFullMatch", [texts], BOOL, pattern=pattern)


def joined(first: Tensor, second: Tensor) -> Tensor:
    """Each string of `first`, followed by its counterpart in `second`. Either may be a scalar."""
    return first.graph.call("StringJoin", [first, second], STRING, N=2)


def prefixed(texts: Tensor, prefix: str) -> Tensor:
    """The texts, each after `prefix`."""
    return joined(texts.graph.constant(prefix.encode()), texts)


def numbers_among(texts: Tensor, keys: Iterable[bytes]) -> Tensor:
    """For each text, its number among the keys, counted from 1, or 0 if it is none of them."""
    numbers = {key: number for number, key in enumerate(keys, 1)}
    return arrays.look_up(texts, numbers, default=0)


def mapped(texts: Tensor, mapping: Mapping[bytes, bytes]) -> Tensor:
    """The texts, with its value in place of each one that is a key."""
    numbers = numbers_among(texts, mapping)
    values = texts.graph.constant([b"", *mapping.values()])
    return (numbers > 0).where(values[numbers], texts)


def stand_in(token_id: int) -> bytes:
    """What is left of an added token once it has been found. Normalizers and pre-tokenizers leave it alone."""
    return bytes(_STAND_IN_ZERO + int(digit) for digit in str(token_id))


def is_stand_in(pieces: Tensor) -> Tensor:
    """For each piece, whether it is the stand-in of an added token."""
    return numbers_among(pieces.substrings(0, 1), [stand_in(digit) for digit in range(10)]) > 0


def with_added_tokens(pieces: Pieces, tokens: Sequence[tuple[str, Part]]) -> Pieces:
    """Make each added token a piece of its own, which holds its stand-in.

    Each token comes with the text to look for. The leftmost match wins, and then the longest.
    """
    texts = []
    options = []
    for text, token in tokens:
        if not text:
            continue
        for option in ("single_word", "control"):
            if token.get(option):
                raise Unsupported(f"{option} on the added token {text!r}")
        texts.append(text)
        options.append(token)
    if not texts:
        return pieces

    longest_first = sorted(texts, key=len, reverse=True)
    pieces = pieces.replaced("|".join(map(literal, longest_first)), ISOLATED).cut()
    numbers = numbers_among(pieces.values, [text.encode() for text in texts])

    # A token may swallow the spaces on its left, which end the piece before it, and those on its right.
    spaces = f"{any_of(SPACE)}+"
    values = pieces.values
    for option, offset, pattern in (("lstrip", 1, f"{spaces}$"), ("rstrip", -1, f"^{spaces}")):
        swallows = [token[option] for token in options]
        if any(swallows):
            is_beside = _has_neighbour(pieces, numbers, swallows, offset)
            values = is_beside.where(values.replaced(pattern, b""), values)

    stand_ins = values.graph.constant([b"", *(stand_in(token["id"]) for token in options)])
    return pieces.holding((numbers > 0).where(stand_ins[numbers], values))


def _has_neighbour(pieces: Pieces, numbers: Tensor, chosen: Sequence[bool], offset: int) -> Tensor:
    """For each piece, whether the next (`offset` 1) or the previous (-1) of the same text is a `chosen` token."""
    graph = numbers.graph
    is_chosen = graph.constant(np.array([False, *chosen]))[numbers]
    rows_of_chosen = graph.concat([[-1], is_chosen.where(pieces.rows, -1), [-1]])
    return rows_of_chosen.window([1 + offset], [numbers.size()]).equals(pieces.rows)

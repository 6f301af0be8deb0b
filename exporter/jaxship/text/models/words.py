"""What the models share: the limit on a word, the characters of words, and the tokens that they become."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxship.formats.graph import INT, INT32, Tensor, Type
from jaxship.text import arrays
from jaxship.text.characters import Unsupported

MAX_WORD_BYTES = 2**14
NEVER = 2**40
"""Larger than any id, rank or length."""
CODE_LIMIT = 2**21
"""Larger than the code of any character."""
UTF8_BYTES = frozenset(range(0xF5)) - {0xC0, 0xC1}
"""The bytes that valid text can have."""

_BYTE = np.dtype(np.uint8)
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_ASCII_LIMIT = 128


class Tokens(NamedTuple):
    """The tokens of a vector of words, end to end."""

    ids: Tensor
    words: Tensor
    """Which word each is from, in ascending order."""


class Spans(NamedTuple):
    """Runs of characters inside words. Their starts and lengths are counted in characters."""

    start: Tensor
    length: Tensor
    text: Tensor


class Characters:
    """The characters of a vector of words, end to end."""

    def __init__(self, words: Tensor) -> None:
        graph = words.graph
        types: list[Type] = [INT, INT32, INT]
        edges, codes, offsets = graph.calls("UnicodeDecodeWithOffsets", [words], types, input_encoding="UTF-8")
        self.codes = codes.cast(INT)
        """For each character, its code. That is U+FFFD for bytes that are not UTF-8."""
        self.starts = edges.window([0], [words.size()])
        """For each word, the place of its first character."""
        self.sizes = edges.window([1], [-1]) - self.starts
        """For each word, its number of characters."""

        members = arrays.members(self.sizes)
        self.word = members.groups
        """For each character, its word."""
        self.place = members.places
        """For each character, its place in its word."""
        self.left = self.sizes[self.word] - self.place
        """For each character, how many its word has from there on."""
        self.count = self.word.size()

        self._joined = words.reduce("ReduceJoin").reshape(1)
        word_offsets = words.lengths().running_sum(exclusive=True)
        self._byte_offsets = graph.concat([word_offsets[self.word] + offsets, self._joined.lengths()])

    def between(self, starts: Tensor, ends: Tensor) -> Tensor:
        """The text from each of `starts` up to its end. Both are places of characters."""
        first_byte = self._byte_offsets[starts]
        return self._joined.substrings(first_byte, self._byte_offsets[ends] - first_byte)

    def spans(self, longest: int, reach: Tensor | None = None) -> Spans:
        """Every run of up to `longest` characters inside a word, or inside each character's `reach`."""
        start, further = arrays.members((self.left if reach is None else reach).at_most(longest))
        length = further + 1
        return Spans(start, length, self.between(start, start + length))


def character_counts(words: Tensor) -> Tensor:
    """The number of characters in each word."""
    return words.graph.call("StringLength", [words], INT32, unit="UTF8_CHAR").cast(INT)


def longest_entry(entries: Iterable[bytes]) -> int:
    """The most characters that an entry of a vocabulary has."""
    return max((len(entry.decode()) for entry in entries), default=1)


def within_limit(words: Tensor, limit: int = MAX_WORD_BYTES, what: str = "a word") -> Tensor:
    """The words, unless one is so long that the request fails."""
    message = f"a text has {what} of over {limit} bytes, which this model's tokenizer does not take"
    return words.checked(words.lengths().largest() <= limit, message)


def bytes_of(strings: Tensor) -> Tensor:
    """The bytes of a vector of strings, end to end, as integers."""
    return strings.graph.call("DecodeRaw", [strings.reduce("ReduceJoin")], _BYTE, out_type=_BYTE).cast(INT)


def byte_of_token(name: str) -> int | None:
    """The byte that a token such as `<0x0A>` stands for."""
    found = _BYTE_TOKEN.fullmatch(name)
    return int(found[1], 16) if found else None


def fallback_ids(ids_by_name: Mapping[str, int], known_codes: Container[int]) -> list[int]:
    """The id of each byte's token, or -1 for a byte that no unknown character can have."""
    ids = [ids_by_name.get(f"<0x{byte:02X}>", -1) for byte in range(256)]
    for byte, token_id in enumerate(ids):
        is_needless = byte not in UTF8_BYTES or (byte < _ASCII_LIMIT and byte in known_codes)
        if token_id < 0 and not is_needless:
            raise Unsupported(f"byte_fallback without the token <0x{byte:02X}>")
    return ids


def with_bytes_for_unknowns(tokens: Tokens, places: Tensor, text: Characters, byte_ids: Sequence[int]) -> Tokens:
    """The tokens, with those of its bytes in place of each whose id is -1. `places` has the character of each."""
    graph = places.graph
    count = tokens.ids.size()
    unknown = (tokens.ids < 0).nonzero()
    spelled = text.between(places[unknown], places[unknown] + 1)
    pool = graph.concat([tokens.ids, graph.constant(list(byte_ids))[bytes_of(spelled)]])
    starts = arrays.updated(graph.range(count), unknown, spelled.lengths().running_sum(exclusive=True) + count)
    origin, place = arrays.members(arrays.updated(graph.full([count], 1), unknown, spelled.lengths()))
    return Tokens(pool[starts[origin] + place], tokens.words[origin])


def with_unknowns_fused(tokens: Tokens, unknown: int) -> Tokens:
    """A run of unknown characters in a word is one token."""
    ids, words = tokens
    follows_unknown = ids.equals(unknown) & arrays.predecessors(ids).equals(unknown)
    is_repeat = follows_unknown & arrays.predecessors(words).equals(words)
    kept = (~is_repeat).nonzero()
    return Tokens(ids[kept], words[kept])

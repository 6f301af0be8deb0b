"""What the `tokenizers` library does with each character. It is asked, since its Unicode tables are its own."""

import functools
import itertools
import json
import sys
from collections.abc import Iterable, Sequence

from jaxship.formats.tokenizer.hugging_face import HuggingFace
from jaxship.formats.tokenizer.library import Part

SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
"""Unicode's white space."""

# The library is asked about each of these characters. The first gap is the surrogates.
_ASKED = (range(0xD800), range(0xE000, 0x34000), range(0xE0000, 0xE1000))
# The characters of each of these ranges are all treated alike, so it is asked only about the first.
_ALIKE = (
    range(0x34000, 0xE0000),  # Unassigned.
    range(0xE1000, 0xF0000),
    range(0xF0000, 0xFFFFE),  # Two planes for private use, each of which ends with two noncharacters.
    range(0xFFFFE, 0x100000),
    range(0x100000, 0x10FFFE),
    range(0x10FFFE, 0x110000),
)
_STANDS_FOR = {chr(alike.start): alike for alike in _ALIKE}


class Unsupported(Exception):
    """A tokenizer cannot be reproduced in a graph. `part` names the component that is the reason."""

    def __init__(self, part: str) -> None:
        super().__init__(part)
        self.part = part


@functools.cache
def every() -> list[str]:
    """The characters that the library is asked about. A few of them stand for a whole range."""
    return [*map(chr, itertools.chain(*_ASKED)), *_STANDS_FOR]


def stands_for_many(character: str) -> bool:
    """Whether this one of `every()` stands for a range."""
    return character in _STANDS_FOR


def any_of(characters: Iterable[str], *, negated: bool = False) -> str:
    """An RE2 class that matches any of these characters or, if `negated`, any other."""
    runs: list[list[int]] = []
    for character in sorted(set(characters)):
        first = ord(character)
        last = _STANDS_FOR[character][-1] if character in _STANDS_FOR else first
        if runs and runs[-1][1] == first - 1:
            runs[-1][1] = last
        else:
            runs.append([first, last])
    if not runs:  # A class cannot be empty, so this one is the opposite of all characters.
        runs = [[0, sys.maxunicode]]
        negated = not negated

    parts = ["^"] if negated else []
    for first, last in runs:
        parts.append(literal(chr(first)))
        if first < last:
            parts.append(f"-{literal(chr(last))}")
    return f"[{''.join(parts)}]"


def literal(text: str) -> str:
    """An RE2 pattern that matches exactly this text."""
    return "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    return f"\\x{{{ord(character):x}}}"


@functools.cache
def _bytes_by_name() -> dict[str, int]:
    """A byte-level vocabulary writes a byte as itself if it is visible, or else as the next character from 256."""
    spare = itertools.count(256)
    by_name = {}
    for byte in range(256):
        is_visible = chr(byte).isprintable() and chr(byte) != " "
        by_name[chr(byte if is_visible else next(spare))] = byte
    return by_name


def named_bytes(name: str) -> bytes | None:
    """The bytes that an entry of a byte-level vocabulary stands for. None if it has a character that names no byte."""
    try:
        return bytes(map(_bytes_by_name().__getitem__, name))
    except KeyError:
        return None


def normalized(normalizer: Part, texts: Sequence[str]) -> list[str]:
    """What a normalizer makes of each text. It is read from a model whose ids are the bytes themselves."""
    model = {"type": "BPE", "byte_level": True, "vocab": _bytes_by_name(), "merges": []}
    return [bytes(ids).decode() for ids in HuggingFace.of_parts({"model": model, "normalizer": normalizer}).ids(texts)]


@functools.lru_cache(128)
def matching(pattern: str, syntax: str | None) -> frozenset[str]:
    """The characters of `every()` that a pattern for one character matches."""
    if len(pattern) == 1 and pattern != ".":
        return frozenset(pattern)
    (left,) = normalized(_removing(pattern, syntax), ["".join(every())])
    return frozenset(every()).difference(left)


def matches(pattern: str, syntax: str | None, text: str) -> bool:
    """Whether the library finds a pattern in a text."""
    return normalized(_removing(pattern, syntax), [text]) != [text]


def _removing(pattern: str, syntax: str | None) -> Part:
    regex = {"pattern": pattern, "syntax": syntax} if syntax else {"pattern": pattern}
    return {"type": "Replace", "pattern": {"Regex": regex}, "content": ""}


def changes(normalizer: Part) -> dict[str, str]:
    """What a normalizer makes of each character that it does not leave alone."""
    return _changes(json.dumps(normalizer))


@functools.lru_cache(8)
def _changes(normalizer_json: str) -> dict[str, str]:
    results = normalized(json.loads(normalizer_json), every())
    return {old: new for old, new in zip(every(), results) if old != new}


def by_count_of_words(pre_tokenizer: Part, before: str, after: str = "") -> dict[int, str]:
    """The characters that make one, two or three words when they stand between `before` and `after`."""
    return _by_count_of_words(json.dumps(pre_tokenizer), before, after)


@functools.lru_cache(16)
def _by_count_of_words(pre_tokenizer_json: str, before: str, after: str) -> dict[int, str]:
    one_id_per_word = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    texts = [before + character + after for character in every()]
    found = HuggingFace.of_parts({"model": one_id_per_word, "pre_tokenizer": json.loads(pre_tokenizer_json)}).ids(texts)
    groups: dict[int, list[str]] = {1: [], 2: [], 3: []}
    for character, ids in zip(every(), found):
        if len(ids) in groups:
            groups[len(ids)].append(character)
    return {count: "".join(group) for count, group in groups.items()}

"""SentencePiece's precompiled normalizer, as the `tokenizers` library applies it.

It goes by grapheme. One of under six bytes that starts with a key is replaced whole by the shortest such key's value.
Any other goes character by character.
"""

import base64
import functools
from collections.abc import Callable

from jaxship.formats.graph import Tensor
from jaxship.formats.tokenizer.library import Part
from jaxship.text import character_maps, characters, pieces
from jaxship.text.characters import any_of
from jaxship.text.substitution import substitute

_SHORT = 5
"""The most bytes of a grapheme that is replaced whole."""
_GRAPHEME = b"\xc0"
"""Marks the start of a piece that is one grapheme of several characters."""


def normalize(texts: Tensor, part: Part) -> Tensor:
    """Apply a `Precompiled` normalizer to a vector of texts."""
    keys = _short_keys(base64.b64decode(part["precompiled_charsmap"] or ""))
    marked = texts.replaced(_several_characters(), pieces.CUT + _GRAPHEME + rb"\0" + pieces.CUT)
    parts, owners = pieces.split(marked)

    # No key starts with another, so at most one of a grapheme's prefixes is a key. Each prefix includes the mark.
    prefix_lengths = list(range(2, 2 + _SHORT))
    prefixes = parts.reshape(-1, 1).substrings([0] * _SHORT, prefix_lengths)
    numbers = pieces.numbers_among(prefixes, [_GRAPHEME + key for key in keys]).reduce("Max", 1)
    is_replaced_whole = (numbers > 0) & (parts.lengths() <= len(_GRAPHEME) + _SHORT)

    whole = texts.graph.constant([b"", *keys.values()])[numbers]
    by_character = substitute(parts, characters.changes(part), pieces.CUT + _GRAPHEME)
    return is_replaced_whole.where(whole, by_character).by_segment("Join", owners, texts.size())


def _short_keys(charsmap: bytes) -> dict[bytes, bytes]:
    """The map's keys of at most `_SHORT` bytes that start with no other key, with their values."""
    entries = character_maps.entries(charsmap)
    keys = {}
    for key, value in entries.items():
        if len(key) <= _SHORT and not any(key[:length] in entries for length in range(1, len(key))):
            keys[key] = value
    return keys


@functools.cache
def _several_characters() -> str:
    """A pattern for the graphemes of several characters, by Unicode's annex 29.

    Hangul and flags, which are never short, are left out.
    """
    # Marks are added with each version of Unicode, so the library is asked which characters join an "a".
    mark = _class_by_trial("a{}", lambda left: not left)
    lead = _class_by_trial("{}a\u0301", lambda left: len(left) == 2)
    base = any_of([*_having("GCB=Control"), "\r", "\n"], negated=True)

    picture = any_of(_having("Extended_Pictographic"))
    extend = any_of(_having("GCB=Extend"))
    joined_pictures = rf"{picture}(?:{extend}*\x{{200d}}{picture})+"

    consonant = any_of(_having("InCB=Consonant"))
    linker = any_of(_having("InCB=Linker"))
    between = any_of([*_having("InCB=Extend"), *_having("InCB=Linker")])
    conjunct = f"{consonant}(?:{between}*{linker}{between}*{consonant})+"

    return rf"\r\n|{lead}*(?:(?:{joined_pictures}|{conjunct}){mark}*|{base}{mark}+)|{lead}+{base}"


def _having(unicode_property: str) -> list[str]:
    import regex

    return list(regex.findall(rf"\p{{{unicode_property}}}", "".join(characters.every())))


def _class_by_trial(form: str, accepts: Callable[[str], bool]) -> str:
    """The characters for which `accepts` takes what is left of `form`, once graphemes that start with "a" are gone."""
    texts = [form.format(character) for character in characters.every()]
    results = characters.normalized(_normalizer_that_drops_a(), texts)
    accepted = [character for character, left in zip(characters.every(), results) if accepts(left)]
    return any_of(character for character in accepted if character != "a")


def _normalizer_that_drops_a() -> Part:
    """A precompiled normalizer whose one key is "a", with an empty value."""
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(character_maps.that_drops_a()).decode()}

"""A tokenizer's normalizers, on a vector of texts."""

import itertools
import unicodedata
from collections.abc import Mapping

from jaxship.formats.graph import Tensor
from jaxship.formats.tokenizer.library import Part, flattened
from jaxship.text import characters, graphemes, sentencepiece_normalizer, unicode_forms
from jaxship.text.characters import SPACE, Unsupported, any_of
from jaxship.text.patterns import pattern_of
from jaxship.text.pieces import rewrite_to
from jaxship.text.substitution import substitute

# What these make of a character does not depend on its neighbours.
_BY_CHARACTER = ("BertNormalizer", "Lowercase", "StripAccents", "Nmt", "NFD", "NFKD")


def normalize(texts: Tensor, normalizer: Part | None, model: Part) -> Tensor:
    """Apply a normalizer. Those of its parts that go by character, and follow each other, are applied as one."""
    for by_character, group in itertools.groupby(flattened(normalizer, "normalizers"), _goes_by_character):
        parts = list(group)
        if by_character:
            changes = characters.changes({"type": "Sequence", "normalizers": parts})
            _require_no_reordering(parts, changes, model)
            texts = substitute(texts, changes)
        else:
            for part in parts:
                texts = _apply(texts, part)
    return texts


def _goes_by_character(part: Part) -> bool:
    return part["type"] in _BY_CHARACTER


def _apply(texts: Tensor, part: Part) -> Tensor:
    match part["type"]:
        case "Precompiled":
            return graphemes.normalize(texts, part)
        case "NFC" | "NFKC":
            return unicode_forms.normalize(texts, part["type"])
        case "SentencePiece":
            return sentencepiece_normalizer.normalize(texts, part)
        case "Strip":
            return _stripped(texts, part)
        case "Prepend":
            return texts.replaced("(?s)^.", rewrite_to(part["prepend"]) + rb"\0")
        case "Replace":
            return texts.replaced(pattern_of(part).re2, rewrite_to(part["content"]))
    raise Unsupported(f"the normalizer {part['type']}")


def _stripped(texts: Tensor, part: Part) -> Tensor:
    patterns = []
    if part["strip_left"]:
        patterns.append(f"^{any_of(SPACE)}+")
    if part["strip_right"]:
        patterns.append(f"{any_of(SPACE)}+$")
    if not patterns:
        return texts
    return texts.replaced("|".join(patterns), b"")


def _require_no_reordering(parts: list[Part], changes: Mapping[str, str], model: Part) -> None:
    """Decomposing also sorts the marks after a letter, by class. That cannot show if they are removed or unknown."""
    decomposes = changes.get("\u00e9", "").startswith(("e", "E"))
    if not decomposes:
        return
    marks = {mark for mark in characters.every() if unicodedata.combining(mark) and changes.get(mark, mark)}
    if model["type"] != "BPE" and not model.get("byte_fallback"):  # BPE may spell any character in bytes.
        entries = (entry if isinstance(entry, str) else entry[0] for entry in model["vocab"])
        marks = marks.intersection("".join(entries))
    classes = {unicodedata.combining(mark) for mark in marks}
    # To WordPiece, a word with an unknown mark is unknown in any order. Another model shows where that mark stands.
    harmless_classes = 1 if model["type"] == "WordPiece" else 0
    if len(classes) > harmless_classes:
        raise Unsupported(f"the order of the combining marks that the normalizer {parts[0]['type']} leaves")

"""SentencePiece's own normalizer. From left to right it replaces the longest key of its map, and then marks spaces."""

from collections.abc import Mapping

from jaxship.formats.graph import Tensor
from jaxship.formats.tokenizer.library import Part
from jaxship.text import arrays, character_maps, pieces
from jaxship.text.characters import Unsupported, any_of, literal
from jaxship.text.models.words import NEVER, Characters, longest_entry

_SPACE_MARK = "\u2581"


def normalize(texts: Tensor, part: Part) -> Tensor:
    """Apply the normalizer of a `.model` to a vector of texts."""
    replacements = _replacements(part)
    if part["remove_extra_whitespaces"] and any(b"  " in value for value in (*replacements.values(), *_symbols(part))):
        raise Unsupported("a SentencePiece normalizer that both makes and removes runs of spaces")
    is_text = pieces.is_match(texts, "(?s).+")  # An added token's stand-in is not.
    if replacements:
        texts = pieces.rewritten(texts, _stretch(replacements), lambda found: _replaced(found, replacements))

    if part["remove_extra_whitespaces"]:
        texts = texts.replaced("^ +", b"").replaced("  +", b" ")
    texts = texts.replaced(" ", _SPACE_MARK.encode())
    if part["add_dummy_prefix"]:
        texts = is_text.where(pieces.prefixed(texts, _SPACE_MARK), texts)
    if part["remove_extra_whitespaces"]:
        texts = texts.replaced(f"{literal(_SPACE_MARK)}+$", b"")
    return texts


def _symbols(part: Part) -> tuple[bytes, ...]:
    return tuple(symbol.encode() for symbol in part["symbols"])


def _replacements(part: Part) -> dict[bytes, bytes]:
    """A symbol of the user's stays as it is, even where a longer key starts with it."""
    symbols = _symbols(part)
    entries = character_maps.entries(part["map"])
    if not entries:
        return {}
    kept = {key: value for key, value in entries.items() if not key.startswith(symbols)}
    return kept | dict(zip(symbols, symbols))


def _stretch(replacements: Mapping[bytes, bytes]) -> str:
    """A pattern for the stretches in which keys can lie. No key reaches over the edge of one."""
    keys = [key.decode() for key in replacements]
    first = any_of(key[0] for key in keys if len(key) > 1)
    later = any_of("".join(key[1:] for key in keys))
    single = any_of(key for key in keys if len(key) == 1)
    return f"{first}{later}+|{single}"


def _replaced(stretches: Tensor, replacements: Mapping[bytes, bytes]) -> Tensor:
    graph = stretches.graph
    text = Characters(stretches)
    spans = text.spans(longest_entry(replacements))
    numbers = pieces.numbers_among(spans.text, replacements)
    # A character that is in no key stays, as a span of its own.
    is_possible = (numbers > 0) | spans.length.equals(1)
    negated_places = is_possible.where(graph.range(numbers.size()) * -1, NEVER)
    longest = negated_places.by_segment("Min", spans.start, text.count) * -1

    length = spans.length[longest]
    following = (length < text.left).where(graph.range(text.count) + length, -1)
    used = arrays.followed(text.starts, following)
    chosen = longest[used]
    values = graph.constant([b"", *replacements.values()])[numbers[chosen]]
    results = (numbers[chosen] > 0).where(values, spans.text[chosen])
    return results.by_segment("Join", text.word[used], stretches.size())

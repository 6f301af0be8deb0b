"""From texts to the words that the model sees: added tokens, normalizers and pre-tokenizers, in the library's order."""

from collections.abc import Sequence

from jaxship.formats.graph import Tensor
from jaxship.formats.tokenizer.library import Part, flattened
from jaxship.text import arrays, characters, normalizers
from jaxship.text.characters import SPACE, Unsupported, any_of, literal
from jaxship.text.patterns import pattern_of
from jaxship.text.pieces import CUT, ISOLATED, Pieces, is_match, is_stand_in, prefixed, rewrite_to, with_added_tokens

_VALID_UTF8 = r"[\x00-\x{d7ff}\x{e000}-\x{10ffff}]*"
# What a `Split` pre-tokenizer does with a match, as a rewrite.
_REWRITES = {
    "Removed": CUT,
    "Isolated": ISOLATED,
    "MergedWithNext": CUT + rb"\0",
    "MergedWithPrevious": rb"\0" + CUT,
}
SPACE_MARKERS = ("PrefixSpace", "Metaspace")


def steps_of(tokenizer: Part) -> list[Part]:
    """The piece normalizer and the pre-tokenizers, in order."""
    return flattened(tokenizer["piece_normalizer"], "") + flattened(tokenizer["pre_tokenizer"], "pretokenizers")


def pieces_of(texts: Tensor, tokenizer: Part) -> Pieces:
    """A vector of texts, normalized. An added token is a piece of its own, which holds its stand-in."""
    normalizer = tokenizer["normalizer"]
    pieces = Pieces(_made_valid(texts), texts.graph.range(texts.size()))

    # Some added tokens are looked for in the text as it came, and the others once both have been normalized.
    raw_tokens = [token for token in tokenizer["added_tokens"] if not token["normalized"]]
    pieces = with_added_tokens(pieces, [(token["content"], token) for token in raw_tokens])
    pieces = pieces.holding(normalizers.normalize(pieces.values, normalizer, tokenizer["model"]))
    later_tokens = [token for token in tokenizer["added_tokens"] if token["normalized"]]
    contents = [token["content"] for token in later_tokens]
    if normalizer and contents:
        contents = characters.normalized(normalizer, contents)
    pieces = with_added_tokens(pieces, list(zip(contents, later_tokens)))

    # The symbols of a SentencePiece model are looked for as they stand, once spaces have been marked.
    symbols = tokenizer["model"].get("symbols", ())
    return with_added_tokens(pieces, [(token["content"], token) for token in symbols])


def split(pieces: Pieces, steps: Sequence[Part]) -> Pieces:
    """The words that these steps make of the pieces."""
    if _mark_and_cut_at_spaces(steps[:2]):
        pieces = _marked_words(pieces, steps[0]["replacement"])
        return split(pieces, steps[2:]) if steps[2:] else pieces
    for part in steps:
        pieces = with_spaces_marked(pieces, part) if part["type"] in SPACE_MARKERS else _split(pieces, part)
    if not steps or steps[-1]["type"] in SPACE_MARKERS:
        return pieces.cut()  # This drops the empty ones.
    return pieces


def _mark_and_cut_at_spaces(steps: Sequence[Part]) -> bool:
    """Whether these are T5's two steps, which put a mark in place of white space and then cut before each mark."""
    if [step["type"] for step in steps] != ["Metaspace", "Split"]:
        return False
    marking, cutting = steps
    marks_every_word = marking.get("whitespace_match") == "any_unicode" and marking["prepend"] == "always"
    cuts_before = cutting.get("behavior") == "MergedWithNext" and not cutting.get("invert")
    return marks_every_word and cuts_before and cutting["pattern"] == {"String": marking["replacement"]}


def _marked_words(pieces: Pieces, mark: str) -> Pieces:
    """What those two steps give. It costs far less to cut first, and to mark afterward."""
    words = _cut_at(pieces.replaced(literal(mark), CUT + rb"\0"), SPACE)
    is_marked = words.values.substrings(0, len(mark.encode())).equals(mark.encode())
    return words.holding((is_marked | is_stand_in(words.values)).where(words.values, prefixed(words.values, mark)))


def _made_valid(texts: Tensor) -> Tensor:
    """The texts, with U+FFFD in place of what is not UTF-8. To see that there is none costs far less."""
    is_valid = is_match(texts, _VALID_UTF8)
    return is_valid.where(texts, is_valid.where(b"", texts).valid_utf8())


def with_spaces_marked(pieces: Pieces, part: Part) -> Pieces:
    """Apply a piece normalizer, which starts pieces with a space, and may write spaces as another character."""
    if part["type"] == "PrefixSpace":
        return pieces.replaced("^[^ ]", rb" \0")
    merges_runs = part.get("whitespace_match") == "any_unicode"
    if merges_runs and part["prepend"] != "always":
        raise Unsupported(f"{part['type']} with prepend {part['prepend']!r}")

    mark = part["replacement"]
    if merges_runs:
        spaces = f"{any_of(SPACE)}+"
        pieces = pieces.replaced(f"{spaces}$", b"")
        pieces = pieces.replaced(f"{spaces}{literal(mark)}?", rewrite_to(mark))
    else:
        pieces = pieces.replaced(" ", rewrite_to(mark))
    if part["prepend"] == "never":
        return pieces
    marked = pieces.replaced(f"^[^{literal(mark)}]", rewrite_to(mark) + rb"\0")
    if part["prepend"] == "always":
        return marked
    follows_another = arrays.predecessors(pieces.rows).equals(pieces.rows)
    return pieces.holding(follows_another.where(pieces.values, marked.values))


def _split(pieces: Pieces, part: Part) -> Pieces:
    """Apply one pre-tokenizer."""
    match part["type"]:
        case "BertPreTokenizer" | "WhitespaceSplit" | "Whitespace":
            return _split_at_spaces(pieces, part)
        case "Digits":
            digit = _class_of_word_starters(part)
            return pieces.replaced(digit if part["individual_digits"] else f"{digit}+", ISOLATED).cut()
        case "Punctuation" if part["behavior"] == "Isolated":
            return pieces.replaced(_class_of_word_starters(part), ISOLATED).cut()
        case "Split":
            return _split_at_matches(pieces, part)
    raise Unsupported(f"the pre-tokenizer {part['type']}")


def _split_at_matches(pieces: Pieces, part: Part) -> Pieces:
    pattern = pattern_of(part)
    behavior = part.get("behavior", "Isolated")
    # To remove what does not match is to isolate the matches, if there is nothing else.
    if part.get("invert") and behavior == "Removed" and pattern.matches_everything:
        behavior = "Isolated"
    is_plain = behavior in _REWRITES and not part.get("invert") and not pattern.last_space
    if behavior != "Isolated" and not is_plain:
        raise Unsupported(f"the pre-tokenizer Split with the behavior {behavior}")

    if pattern.last_space:
        pieces = pieces.replaced(pattern.last_space, rb"\1" + CUT + rb"\2")
    if behavior == "Isolated" and pattern.matches_everything:
        behavior = "MergedWithPrevious"  # It is the same with half as many marks.
    return pieces.replaced(pattern.re2, _REWRITES[behavior]).cut()


def _class_of_word_starters(part: Part) -> str:
    """The characters that start a new word after a letter."""
    return any_of(characters.by_count_of_words(part, "a")[2])


def _split_at_spaces(pieces: Pieces, part: Part) -> Pieces:
    # Between two letters, a space makes two words, and a punctuation mark three.
    by_count = characters.by_count_of_words(part, "a", "a")
    spaces = by_count[2]
    punctuation = any_of(by_count[3])
    if part["type"] == "Whitespace":
        punctuation += "+"
    return _cut_at(pieces.replaced(punctuation, ISOLATED), spaces)


def _cut_at(pieces: Pieces, spaces: str) -> Pieces:
    """Cut the pieces at their marks, and at these characters, which are dropped."""
    # A space of one byte can be cut at as it is.
    narrow_spaces = bytes(ord(space) for space in spaces if space <= " ")
    wide_spaces = any_of(space for space in spaces if space > " ")
    return pieces.replaced(wide_spaces, CUT).cut(CUT + narrow_spaces)

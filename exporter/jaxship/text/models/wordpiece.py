"""WordPiece: the longest entry at each place, followed from the start of the word. One gap makes it all unknown."""

from collections.abc import Mapping

from jaxship.formats.graph import Tensor
from jaxship.formats.tokenizer.library import Part
from jaxship.text import arrays
from jaxship.text.characters import Unsupported
from jaxship.text.models.words import (
    MAX_WORD_BYTES,
    NEVER,
    Characters,
    Tokens,
    character_counts,
    longest_entry,
    within_limit,
)

_ONE_CHARACTER = "\ufffd".encode()


def tokenize(words: Tensor, model: Part, vocabulary: Mapping[bytes, int]) -> Tokens:
    """The tokens of a vector of words. `vocabulary` has the model's ids, by their bytes."""
    unknown = model["vocab"].get(model["unk_token"])
    if unknown is None:
        raise Unsupported(f"the unk_token {model['unk_token']!r}, which is not in the vocabulary,")

    # A word that is too long is unknown, so it is not worked on.
    most_characters = model["max_input_chars_per_word"]
    too_long = character_counts(words) > (NEVER if most_characters is None else most_characters)
    words = too_long.where(_ONE_CHARACTER, words)
    needs_our_limit = most_characters is None or most_characters > MAX_WORD_BYTES
    text = Characters(within_limit(words) if needs_our_limit else words)

    ids, length = _longest_entries(text, vocabulary, model["continuing_subword_prefix"].encode())
    goes_on = (length > 0) & (length < text.left)
    following = goes_on.where(words.graph.range(text.count) + length, -1)
    used = arrays.followed(text.starts, following)

    # A word that has failed keeps its first token alone, which becomes the unknown one.
    has_gap = length[used].by_segment("Min", text.word[used], words.size()).equals(0)
    failed = too_long | has_gap
    is_kept = ~failed[text.word[used]] | text.place[used].equals(0)
    kept = used[is_kept.nonzero()]
    word = text.word[kept]
    return Tokens(failed[word].where(unknown, ids[kept]), word)


def _longest_entries(text: Characters, vocabulary: Mapping[bytes, int], prefix: bytes) -> tuple[Tensor, Tensor]:
    """For each character, the id and length of the longest entry that starts there. With none, the length is 0.

    Inside a word, only the entries that start with `prefix` count.
    """
    continuations = {entry.removeprefix(prefix): id_ for entry, id_ in vocabulary.items() if entry.startswith(prefix)}
    spans = text.spans(longest_entry(vocabulary))
    id_at_start = arrays.look_up(spans.text, vocabulary, default=-1)
    id_inside = arrays.look_up(spans.text, continuations, default=-1)
    ids = text.place[spans.start].equals(0).where(id_at_start, id_inside)
    # The length goes above the id, so that the least of their negation is the longest entry.
    negated = (ids < 0).where(0, (spans.length * NEVER + ids) * -1)
    best = negated.by_segment("Min", spans.start, text.count) * -1
    return best % NEVER, best // NEVER

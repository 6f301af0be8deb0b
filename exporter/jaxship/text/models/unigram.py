"""Unigram: the entries whose scores have the highest sum, found by Viterbi's search a character at a time.

The search uses tables with a row for each character, and a column for each length of an entry that ends there, from the
longest to the shortest. So of equal scores, the path with the longer last entry wins.
"""

from collections.abc import Mapping

import numpy as np

from jaxship.formats.graph import INT, Tensor
from jaxship.formats.tokenizer.library import Part
from jaxship.text import arrays
from jaxship.text.characters import Unsupported
from jaxship.text.models.segments import Segmenter
from jaxship.text.models.words import (
    Characters,
    Tokens,
    fallback_ids,
    longest_entry,
    with_bytes_for_unknowns,
    with_unknowns_fused,
    within_limit,
)

MAX_WHOLE_TEXT_BYTES = 2**17
"""SentencePiece's own search takes a round for each character of a text, up to where it is truncated."""

_RESET_SCORE = 100_000.0
"""SentencePiece counts from zero again when the score of a path is past this."""
_FLOAT32 = np.dtype(np.float32)
_UNKNOWN_PENALTY = 10.0
"""An unknown character scores this much under the worst entry, as in the library."""


def tokenize(words: Tensor, model: Part, vocabulary: Mapping[bytes, int], segmenter: Segmenter | None = None) -> Tokens:
    """The tokens of a vector of words. `vocabulary` has the model's ids, by their bytes.

    SentencePiece's own search is given whole texts, and a `segmenter` that knows how far an entry can reach in them.
    """
    graph = words.graph
    unknown = model["unk_id"]
    if unknown is None:
        raise Unsupported("the model Unigram without an unk_id")
    is_sentencepiece = segmenter is not None
    text = Characters(
        within_limit(words, MAX_WHOLE_TEXT_BYTES, "a stretch") if is_sentencepiece else within_limit(words)
    )
    longest = longest_entry(vocabulary)
    width = text.sizes.largest(1).at_most(longest)

    spans = text.spans(longest, segmenter.reach(text) if segmenter else None)
    found = arrays.look_up(spans.text, vocabulary, default=-1)
    # A single character that is no entry is unknown. A longer span is impossible.
    possible = ((found >= 0) | spans.length.equals(1)).nonzero()
    span_starts = spans.start[possible]
    span_lengths = spans.length[possible]
    scores = _scores(found[possible], model)
    cell_count = text.count * width
    if is_sentencepiece:
        cells_by_start = span_starts * width + span_lengths - 1
        table = arrays.updated(graph.full([cell_count], np.float32(-np.inf)), cells_by_start, scores.cast(_FLOAT32))
        best_column = width - _best_lengths_in_float32(text, table.reshape(-1, width), width, words.size())
    else:
        cells = (span_starts + span_lengths) * width - span_lengths
        table = arrays.updated(graph.full([cell_count], -np.inf), cells, scores)
        best_column = _best_columns(text, table.reshape(-1, width), width, words.size())

    # The best paths are followed backward, from each word's last character.
    length = width - best_column
    previous = (length <= text.place).where(graph.range(text.count) - length, -1)
    used = arrays.followed(text.starts + text.sizes - 1, previous)
    first_spans = spans.length.equals(1).nonzero()
    used_lengths = length[used]
    tokens = Tokens(found[first_spans[used + 1 - used_lengths] + used_lengths - 1], text.word[used])
    if model.get("byte_fallback"):
        return with_bytes_for_unknowns(tokens, used, text, _byte_ids(model, vocabulary))
    return with_unknowns_fused(Tokens((tokens.ids < 0).where(unknown, tokens.ids), tokens.words), unknown)


def _byte_ids(model: Part, vocabulary: Mapping[bytes, int]) -> list[int]:
    ids_by_name = model.get("byte_tokens") or {entry.decode(): index for entry, index in vocabulary.items()}
    return fallback_ids(ids_by_name, {entry[0] for entry in vocabulary if len(entry) == 1})


def _scores(ids: Tensor, model: Part) -> Tensor:
    """The score of each id. That of an unknown character is -1."""
    of_entries = np.array([score for _, score in model["vocab"]], np.float64)
    of_unknown = model.get("unk_score", of_entries.min() - _UNKNOWN_PENALTY)
    return ids.graph.constant(np.append(of_unknown, of_entries))[ids + 1]


def _best_columns(text: Characters, scores: Tensor, width: Tensor, word_count: Tensor) -> Tensor:
    """For each character, the column of the last entry on the best path that ends there.

    Each round moves on by a character in every word that has one left. `recent` holds, for each such word, the scores
    of the best paths to its last `width` places.
    """
    graph = scores.graph

    def words_are_left(at: Tensor, *_: Tensor) -> Tensor:
        return at.size() > 0

    def advance(at: Tensor, recent: Tensor, places: Tensor, columns: Tensor) -> list[Tensor]:
        totals = recent + scores[at]
        column = graph.call("ArgMax", [totals, np.int32(1)], INT, T=totals.dtype, output_type=INT)
        best = totals.reduce("Max", 1).reshape(-1, 1)
        recent = graph.concat([recent.window([0, 1], [-1, -1]), best], axis=1)
        unfinished = (text.left[at] > 1).nonzero()
        return [at[unfinished] + 1, recent[unfinished], graph.concat([places, at]), graph.concat([columns, column])]

    nothing = np.zeros(0, INT)
    initial = [text.starts, graph.full([word_count, width], 0.0), nothing, nothing]
    _, _, places, columns = graph.while_loop(initial, words_are_left, advance)
    return columns.by_segment("Sum", places, text.count)  # Each place occurs once, so this puts them in order.


def _best_lengths_in_float32(text: Characters, scores: Tensor, width: Tensor, text_count: Tensor) -> Tensor:
    """For each character, the length of the last entry on the best path that ends there, as SentencePiece finds it.

    Its sums run over the whole text in float32, and their rounding decides between paths that are equally good, as in
    "...". So they are made here in its order. `scores` has a column for each length of an entry that starts at a
    character. `ahead` holds the best scores so far for each text's next `width` places, and `lengths` their entries'.
    """
    graph = scores.graph
    entry_lengths = graph.range(width + 1, 1)
    shift = graph.constant([[0, 0], [0, 1]])

    def moved_on(window: Tensor, filling: np.generic) -> Tensor:
        operands = [window.window([0, 1], [-1, -1]), shift, filling]
        return graph.call("PadV2", operands, window.dtype, T=window.dtype, Tpaddings=INT)

    def texts_are_left(at: Tensor, *_: Tensor) -> Tensor:
        return at.size() > 0

    def advance(at: Tensor, here: Tensor, ahead: Tensor, lengths: Tensor, best: Tensor) -> list[Tensor]:
        offset = (graph.call("Abs", [here], _FLOAT32, T=_FLOAT32) > _RESET_SCORE).where(here, 0)
        ahead = ahead - offset
        totals = scores[at] + (here - offset)
        lengths = (totals > ahead).where(entry_lengths, lengths)
        ahead = ahead.at_least(totals)
        best = arrays.updated(best, at, lengths.window([0, 0], [-1, 1]).reshape(-1))

        unfinished = (text.left[at] > 1).nonzero()
        ahead = ahead[unfinished]
        here = ahead.window([0, 0], [-1, 1])
        lengths = moved_on(lengths[unfinished], np.int64(0))
        return [at[unfinished] + 1, here, moved_on(ahead, np.float32(-np.inf)), lengths, best]

    initial = [
        text.starts,
        graph.full([text_count, 1], np.float32(0)),
        graph.full([text_count, width], np.float32(-np.inf)),
        graph.full([text_count, width], 0),
        graph.full([text.count], 0),
    ]
    return graph.while_loop(initial, texts_are_left, advance)[-1]

"""From texts to their tokens, with no more work than the tokens that are kept need."""

from typing import NamedTuple

from jaxship.formats.graph import Tensor
from jaxship.formats.tokenizer.library import Part
from jaxship.text import arrays, chunks, runs, words
from jaxship.text.models import Model
from jaxship.text.pieces import Pieces
from jaxship.text.runs import Runs


class Needed(NamedTuple):
    """Which tokens of each text must be found: so many of the first, or of the last."""

    tokens: int
    from_the_end: bool


class Encoder:
    """A tokenizer without its template, prepared for a graph."""

    def __init__(self, tokenizer: Part) -> None:
        self._tokenizer = tokenizer
        self._model = Model(tokenizer)
        self._steps = words.steps_of(tokenizer)
        self._chunk_steps: list[Part] = []
        """The last steps, if they can be applied to each distinct chunk that needs them."""
        marking = sum(step["type"] in words.SPACE_MARKERS for step in self._steps[:1])
        if chunks.are_independent(self._steps[marking:]) and not self._model.cuts_words:
            self._chunk_steps = self._steps[marking:]
            self._steps = self._steps[:marking]
            self._whole_chunks = chunks.single_tokens(self._model.whole_words, self._chunk_steps)

    def tokens(self, texts: Tensor, needed: Needed | None) -> Runs:
        """The tokens of a vector of texts: those that are `needed` and perhaps more, or else all."""
        if self._model.drops_text or (self._model.needs_whole_texts and needed and needed.from_the_end):
            needed = None
        pieces = words.pieces_of(texts, self._tokenizer)
        if not self._chunk_steps:
            return self._of_words(words.split(pieces, self._steps), texts.size(), needed)

        def work_out(distinct: Tensor) -> Runs:
            each = Pieces(distinct, distinct.graph.range(distinct.size()))
            return self._of_words(words.split(each, self._chunk_steps), distinct.size(), needed)

        for step in self._steps:
            pieces = words.with_spaces_marked(pieces, step)
        cut = chunks.chunks_of(pieces)
        found = runs.tokens_of(cut.values, self._whole_chunks, work_out, self._is_needed(cut, texts.size(), needed))
        return Runs(found.ids, found.sizes.by_segment("Sum", cut.rows, texts.size()))

    def _of_words(self, pieces: Pieces, text_count: Tensor, needed: Needed | None) -> Runs:
        """The tokens of the texts that have these words."""
        model = self._model
        is_needed = None
        if not model.needs_whole_texts:
            pieces = model.segments(pieces)[0] if model.cuts_words else pieces
            is_needed = self._is_needed(pieces, text_count, needed)
        elif needed:
            pieces = self._needed_start(pieces, text_count, needed)
        found = runs.tokens_of(pieces.values, model.whole_words, model.work_out, is_needed)
        return Runs(found.ids, found.sizes.by_segment("Sum", pieces.rows, text_count))

    def _needed_start(self, pieces: Pieces, text_count: Tensor, needed: Needed) -> Pieces:
        """The pieces, without the segments that are not needed."""
        segments, origins = self._model.segments(pieces)
        kept = self._within(segments, text_count, needed).nonzero()
        return pieces.holding(segments.values[kept].by_segment("Join", origins[kept], pieces.rows.size())).cut()

    def _is_needed(self, pieces: Pieces, text_count: Tensor, needed: Needed | None) -> Tensor | None:
        return self._within(pieces, text_count, needed) if needed else None

    def _within(self, pieces: Pieces, text_count: Tensor, needed: Needed) -> Tensor:
        """Whether each piece may hold a needed token. Each is a token at least, and a long one may be several."""
        graph = text_count.graph
        longest = self._model.most_bytes_per_token
        if longest:
            least = (pieces.values.lengths() - 1) // longest + 1
            tokens_before = graph.concat([[0], least.running_sum()])
        else:
            tokens_before = graph.range(pieces.rows.size() + 1)
        pieces_before = arrays.how_many_reached(pieces.rows.reshape(1, -1), graph.range(text_count, -1).reshape(1, -1))
        edges = tokens_before[pieces_before.reshape(-1)]
        if needed.from_the_end:
            return tokens_before.window([1], [-1]) > (edges.window([1], [-1]) - needed.tokens)[pieces.rows]
        return tokens_before.window([0], [pieces.rows.size()]) < (edges + needed.tokens)[pieces.rows]

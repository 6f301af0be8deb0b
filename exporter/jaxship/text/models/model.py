"""A tokenizer's model, which turns words into ids."""

import functools
from collections.abc import Callable

from jaxship.formats.graph import Tensor
from jaxship.formats.tokenizer.hugging_face import HuggingFace
from jaxship.formats.tokenizer.library import Part
from jaxship.text import arrays, characters
from jaxship.text.characters import Unsupported
from jaxship.text.models import unigram, wordpiece
from jaxship.text.models.bpe import BPE
from jaxship.text.models.segments import Segmenter
from jaxship.text.models.words import Tokens
from jaxship.text.pieces import Pieces, stand_in
from jaxship.text.runs import Runs

_WHOLE_TEXTS = "SentencePieceUnigram"
_ALGORITHMS = {"WordPiece": wordpiece.tokenize, "Unigram": unigram.tokenize}
_NOT_IN_BPE = ("dropout", "end_of_word_suffix", "continuing_subword_prefix")


class Model:
    """The model of a tokenizer, with its vocabulary prepared for a graph."""

    def __init__(self, tokenizer: Part) -> None:
        part = tokenizer["model"]
        _require_supported(part)
        ids = _ids_by_bytes(part)
        self.needs_whole_texts = part["type"] == _WHOLE_TEXTS
        """Whether a segment's tokens depend on those before it, through the rounding of their scores."""
        self.drops_text = False
        """Whether a word can come to no token at all."""
        self.most_bytes_per_token: int | None = None
        """Known where words can be long and no token stands for more than its own text."""
        self.whole_words: dict[bytes, int] = {}
        """The words that are one token, with the stand-ins of added tokens."""
        self._segmenter: Segmenter | None = None
        self._tokenize: Callable[[Tensor], Tokens]

        if part["type"] == "BPE":
            self._prepare_bpe(part, ids)
        elif self.needs_whole_texts:
            self._segmenter = Segmenter(ids, keeps_unknowns_together=True)
            self._tokenize = functools.partial(unigram.tokenize, model=part, vocabulary=ids, segmenter=self._segmenter)
        else:
            self._tokenize = functools.partial(_ALGORITHMS[part["type"]], model=part, vocabulary=ids)
            self.whole_words = _single_tokens(part, ids)
        for token in (*tokenizer["added_tokens"], *part.get("symbols", ())):
            self.whole_words[stand_in(token["id"])] = token["id"]

    def _prepare_bpe(self, part: Part, ids: dict[bytes, int]) -> None:
        bpe = BPE(part, ids)
        self._tokenize = bpe.tokenize
        self.whole_words = dict(bpe.whole_words)
        self.drops_text = bpe.drops_text
        if bpe.byte_level or bpe.drops_text or part.get("ignore_merges"):
            return
        self._segmenter = Segmenter(bpe.whole_words, keeps_unknowns_together=bpe.fuses_unknowns)
        if not bpe.fuses_unknowns:
            longest_stand_in = len(stand_in(2**32))
            self.most_bytes_per_token = max([longest_stand_in, *map(len, bpe.whole_words)])

    @property
    def cuts_words(self) -> bool:
        """Whether its words may be whole texts, which it has a way to cut."""
        return self._segmenter is not None

    def segments(self, words: Pieces) -> tuple[Pieces, Tensor]:
        """The words, cut where no token can reach across, and the word that each segment is from."""
        assert self._segmenter
        values, origins = self._segmenter.cut(words.values)
        return Pieces(values, words.rows[origins]), origins

    def work_out(self, words: Tensor) -> Runs:
        """The tokens of a vector of words, by the model's own algorithm."""
        tokens = self._tokenize(words)
        return Runs(tokens.ids, arrays.group_sizes(tokens.words, words.size(), items=tokens.ids.size()))


def _require_supported(model: Part) -> None:
    kind = model["type"]
    if kind == "BPE":
        for option in _NOT_IN_BPE:
            if model.get(option):
                raise Unsupported(f"{option} in the model {kind}")
    elif kind not in (*_ALGORITHMS, _WHOLE_TEXTS):
        raise Unsupported(f"the model {kind}")


def _ids_by_bytes(model: Part) -> dict[bytes, int]:
    """The id of each entry, by the bytes of the text that it matches."""
    ids_by_name = model["vocab"]
    if isinstance(ids_by_name, list):
        ids_by_name = {name: index for index, (name, _) in enumerate(ids_by_name)}
    ids = {}
    for name, index in ids_by_name.items():
        entry = characters.named_bytes(name) if model.get("byte_level") else name.encode()
        if entry:
            ids[entry] = index
    return ids


def _single_tokens(model: Part, ids: dict[bytes, int]) -> dict[bytes, int]:
    """The entries that the library tokenizes as themselves. A model may prefer two others."""
    bare = {key: value for key, value in model.items() if key != "byte_level"}
    found = HuggingFace.of_parts({"model": bare}).ids([entry.decode() for entry in ids])
    return {entry: index for (entry, index), tokens in zip(ids.items(), found) if tokens == [index]}

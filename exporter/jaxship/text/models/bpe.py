"""BPE, which starts from the bytes of a word or from its characters."""

from collections.abc import Mapping, Sequence

from jaxship.formats.graph import Tensor
from jaxship.formats.tokenizer.library import Part
from jaxship.text import arrays
from jaxship.text.characters import Unsupported
from jaxship.text.models import merging
from jaxship.text.models.merges import Merge, Merges
from jaxship.text.models.words import (
    UTF8_BYTES,
    Characters,
    Tokens,
    bytes_of,
    fallback_ids,
    with_bytes_for_unknowns,
    with_unknowns_fused,
    within_limit,
)


class BPE:
    """A BPE model. `vocabulary` has its ids, by their bytes."""

    def __init__(self, model: Part, vocabulary: Mapping[bytes, int]) -> None:
        self._model = model
        self.byte_level = bool(model.get("byte_level"))
        if max(model["vocab"].values(), default=0) >= 2**merging.FIELD_BITS - 1:
            raise Unsupported(f"a BPE model with ids of over {merging.FIELD_BITS} bits")
        self.units = _units(vocabulary, self.byte_level)
        """The id of each byte, or of each character by its code, that the model has."""
        self._byte_ids = None
        if model.get("byte_fallback") and not self.byte_level:
            self._byte_ids = fallback_ids(model["vocab"], self.units)

        may_lack = not UTF8_BYTES.issubset(self.units) if self.byte_level else self._byte_ids is None
        self._unknown = self._unknown_id() if may_lack else None
        self.drops_text = may_lack and self._unknown is None
        """Whether what the vocabulary lacks comes to no token at all."""
        self.fuses_unknowns = self._unknown is not None and bool(model.get("fuse_unk"))

        listed = self._listed_merges()
        self._merges = Merges(listed, self._spellings(vocabulary))
        self._table = merging.table_of(self._merges)
        self.whole_words = dict(vocabulary)
        """The words that are one token."""
        if not model.get("ignore_merges"):
            self.whole_words = {entry: id_ for entry, id_ in vocabulary.items() if id_ in self._merges.whole}

    def _unknown_id(self) -> int | None:
        name = self._model.get("unk_token")
        if not name:
            return None
        if self.byte_level:
            raise Unsupported("unk_token in a byte-level model that lacks some bytes")
        if name not in self._model["vocab"]:
            raise Unsupported(f"the unk_token {name!r}, which is not in the vocabulary,")
        return int(self._model["vocab"][name])

    def _listed_merges(self) -> list[Merge]:
        ids = self._model["vocab"]
        pairs = self._model["merges"]
        stand_for_others = {self._unknown, *(self._byte_ids or ())}
        merges = []
        for rank, (first, second) in zip(self._model.get("ranks") or range(len(pairs)), pairs):
            if ids[first] in stand_for_others or ids[second] in stand_for_others:
                raise Unsupported(f"the merge of {first!r} and {second!r}, of which one stands for unknown text,")
            merges.append(Merge(rank, ids[first], ids[second], ids[first + second]))
        return merges

    def _spellings(self, vocabulary: Mapping[bytes, int]) -> dict[int, Sequence[int]]:
        """For each entry, the ids of its bytes or characters, if the model has them all."""
        spellings: dict[int, Sequence[int]] = {}
        for entry, entry_id in vocabulary.items():
            codes = entry if self.byte_level else map(ord, entry.decode())
            spelling = [self.units.get(code, -1) for code in codes]
            if -1 not in spelling:
                spellings[entry_id] = spelling
        return spellings

    def tokenize(self, words: Tensor) -> Tokens:
        """The tokens of a vector of words."""
        start = self._bytes(within_limit(words)) if self.byte_level else self._characters(words)
        if self.drops_text:
            known = (start.ids >= 0).nonzero()
            start = Tokens(start.ids[known], start.words[known])
        return merging.merged(start, words.size(), self._merges, self._table, limits_work=not self.byte_level)

    def _bytes(self, words: Tensor) -> Tokens:
        id_of_byte = words.graph.constant([self.units.get(byte, -1) for byte in range(256)])
        return Tokens(id_of_byte[bytes_of(words)], arrays.members(words.lengths()).groups)

    def _characters(self, words: Tensor) -> Tokens:
        text = Characters(words)
        ids = arrays.look_up(text.codes, self.units or {-1: -1}, default=-1)
        tokens = Tokens(ids, text.word)
        if self._byte_ids is not None:
            return with_bytes_for_unknowns(tokens, words.graph.range(text.count), text, self._byte_ids)
        if self._unknown is None:
            return tokens
        if self.fuses_unknowns:
            tokens = with_unknowns_fused(tokens, -1)
        return Tokens((tokens.ids < 0).where(self._unknown, tokens.ids), tokens.words)


def _units(vocabulary: Mapping[bytes, int], byte_level: bool) -> dict[int, int]:
    units = {}
    for entry, entry_id in vocabulary.items():
        codes = entry if byte_level else list(map(ord, entry.decode()))
        if len(codes) == 1:
            units[codes[0]] = entry_id
    return units

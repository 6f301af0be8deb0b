"""From rows of ids to texts. Each id has a spelling, and the few steps that need the whole text come after."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxship.formats.graph import INT, Tensor
from jaxship.formats.tokenizer.library import Part, TokenizerFile, flattened
from jaxship.text import arrays, pieces
from jaxship.text.characters import Unsupported, literal, named_bytes
from jaxship.text.models.words import Characters, byte_of_token
from jaxship.text.pieces import rewrite_to

_REPLACEMENT = "\ufffd".encode()
_SPACES_TO_CLEAN_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass
class _Spellings:
    """What each id of a vocabulary adds to a decoded text."""

    first: list[bytes]
    """At the start of the text."""
    later: list[bytes]
    """After another token."""
    shown: list[bool]
    """Whether it counts as a token of the text. Special ones do not."""
    byte_ids: Sequence[int] = ()
    """The ids that stand for one byte, in a vocabulary of characters."""
    whole_text: list[tuple[str, bytes]] = field(default_factory=list)
    """The patterns and rewrites that are then applied to the text."""


class Decoder:
    """A tokenizer's decoder, prepared for a graph."""

    def __init__(self, file: TokenizerFile) -> None:
        self._cleaned_up = cleaned_up(file)
        self._is_sentencepiece = (file.parts["decoder"] or {}).get("type") == "SentencePiece"
        self._spellings = _of_sentencepiece(file) if self._is_sentencepiece else _of_tokenizers(file)
        self.nothing = len(self._spellings.shown)
        """An id that gives nothing. Every table has an entry for it."""

    def texts(self, ids: Tensor) -> Tensor:
        """One string for each row of ids, which are at most `nothing`."""
        graph = ids.graph
        spellings = self._spellings
        shown = graph.constant([*spellings.shown, False])[ids]
        spelled = graph.constant([*spellings.later, b""])[ids]
        if spellings.first != spellings.later:
            is_first = shown.cast(INT).running_sum(-1, exclusive=True).equals(0)
            spelled = is_first.where(graph.constant([*spellings.first, b""])[ids], spelled)
        if spellings.byte_ids:
            spelled = self._with_bytes_read(spelled, ids, shown)
        texts = spelled.reduce("ReduceJoin", -1).valid_utf8()
        for pattern, rewrite in spellings.whole_text:
            texts = texts.replaced(pattern, rewrite)
        for spaced in self._cleaned_up:
            texts = texts.replaced(literal(spaced), rewrite_to(spaced.strip()))
        return texts

    def _with_bytes_read(self, spelled: Tensor, ids: Tensor, shown: Tensor) -> Tensor:
        """The spellings, with the text of each run of byte tokens in the place of its first token."""
        graph = ids.graph
        is_byte = arrays.look_up(ids, dict.fromkeys(self._spellings.byte_ids, 1), default=0) > 0
        # SentencePiece ends a run at a control token too, whereas `tokenizers` has dropped those by now.
        ends_run = ~is_byte & (ids < self.nothing if self._is_sentencepiece else shown)
        is_row_start = (ids * 0 + 1).running_sum(-1).equals(1)
        starts_run = (ends_run | is_row_start).reshape(-1)
        starts = starts_run.nonzero()
        run = starts_run.cast(INT).running_sum() - 1
        raw = is_byte.where(spelled, b"").reshape(-1).by_segment("Join", run, starts.size())

        if self._is_sentencepiece:
            text = Characters(raw)
            places = graph.range(text.count)
            read = _valid_or_replaced(text.between(places, places + 1)).by_segment("Join", text.word, raw.size())
        else:
            read = _valid_or_replaced(raw)
        others = is_byte.where(b"", spelled).reshape(-1)
        placed = arrays.updated(others, starts, pieces.joined(others[starts], read))
        shape = graph.call("Shape", [ids], INT, T=INT, out_type=INT)
        return graph.call("Reshape", [placed, shape], placed.dtype, T=placed.dtype, Tshape=INT)


def cleaned_up(file: TokenizerFile) -> Sequence[str]:
    """What loses its spaces in a decoded text, in order. `transformers` takes this setting for all models but BPE."""
    if file.config.get("clean_up_tokenization_spaces") and file.parts["model"]["type"] != "BPE":
        return _SPACES_TO_CLEAN_UP
    return ()


def _valid_or_replaced(strings: Tensor) -> Tensor:
    """Each string if it is UTF-8, and otherwise U+FFFD for each of its bytes."""
    is_valid = strings.valid_utf8().equals(strings)
    owners = arrays.members(is_valid.where(0, strings.lengths())).groups
    replaced = strings.graph.full([owners.size()], _REPLACEMENT).by_segment("Join", owners, strings.size())
    return is_valid.where(strings, replaced)


def _tokens_by_id(file: TokenizerFile, hidden: set[int]) -> list[str | None]:
    every_id = range(max(file.library.vocabulary.values()) + 1)
    return [None if index in hidden else file.library.token(index) for index in every_id]


def _of_sentencepiece(file: TokenizerFile) -> _Spellings:
    decoder = file.parts["decoder"]
    tokens = _tokens_by_id(file, set(decoder["control"]))
    # SentencePiece knows nothing of added tokens, so they are as ids that have no token.
    for token in file.parts["added_tokens"]:
        if not token["special"]:
            raise Unsupported(f"decoding the token {token['content']!r}, which is added to a SentencePiece model,")
    while tokens and file.library.token(len(tokens) - 1) is None:
        tokens.pop()
    spellings = _by_trial(file, tokens)
    if decoder["remove_extra_whitespaces"]:  # Then a text starts only with its first character.
        spellings.shown = [bool(first) for first in spellings.first]
    _spell_bytes(spellings, tokens, decoder["bytes"])
    return spellings


def _of_tokenizers(file: TokenizerFile) -> _Spellings:
    tokens = _tokens_by_id(file, {token["id"] for token in file.parts["added_tokens"] if token["special"]})
    steps = flattened(file.parts["decoder"], "decoders")
    kinds = [step["type"] for step in steps]
    if kinds == ["ByteLevel"]:
        spelled = _byte_level_spellings(file, tokens)
        return _Spellings(spelled, spelled, [token is not None for token in tokens])
    if kinds in ([], ["WordPiece"], ["Metaspace"]):
        return _by_trial(file, tokens)
    return _by_steps(steps, tokens)


def _by_trial(file: TokenizerFile, tokens: Sequence[str | None]) -> _Spellings:
    """What a token adds after another is found by decoding it after an ordinary word."""
    decode = file.library.decode
    anchor = next((index for index, token in enumerate(tokens) if token and token.isalpha()), None)
    if anchor is None:
        raise Unsupported("the decoder of a vocabulary that has no word")
    first = [decode([index]).encode() for index in range(len(tokens))]
    anchor_length = len(first[anchor])
    later = [decode([anchor, index]).encode()[anchor_length:] for index in range(len(tokens))]
    return _Spellings(first, later, [token is not None for token in tokens])


def _by_steps(steps: Sequence[Part], tokens: Sequence[str | None]) -> _Spellings:
    """For a sequence such as Llama's: replacements in each token, bytes, fusing, and then steps on the whole text."""
    rest = list(steps)
    names = [token or "" for token in tokens]
    while rest and rest[0]["type"] == "Replace" and rest[0]["pattern"].get("String"):
        step = rest.pop(0)
        names = [name.replace(step["pattern"]["String"], step["content"]) for name in names]
    spelled = [name.encode() for name in names]
    spellings = _Spellings(spelled, spelled, [token is not None for token in tokens])

    if rest and rest[0]["type"] == "ByteFallback":
        rest.pop(0)
        _spell_bytes(spellings, names, [index for index, name in enumerate(names) if byte_of_token(name) is not None])
    if rest and rest[0]["type"] != "Fuse":
        raise Unsupported(f"the decoder {rest[0]['type']}")
    for step in rest[1:]:
        if step["type"] == "Strip" and not step["stop"]:
            spellings.whole_text.append((f"^{literal(step['content'])}{{0,{step['start']}}}", b""))
        elif step["type"] == "Replace" and step["pattern"].get("String"):
            spellings.whole_text.append((literal(step["pattern"]["String"]), rewrite_to(step["content"])))
        else:
            raise Unsupported(f"the decoder {step['type']}")
    return spellings


def _spell_bytes(spellings: _Spellings, tokens: Sequence[str | None], byte_ids: Sequence[int]) -> None:
    spellings.byte_ids = byte_ids
    for index in byte_ids:
        spellings.first[index] = spellings.later[index] = bytes([byte_of_token(tokens[index] or "") or 0])


def _byte_level_spellings(file: TokenizerFile, tokens: Sequence[str | None]) -> list[bytes]:
    """A token can be part of a character, which the library would not decode alone. So its name gives its bytes."""
    added = {token["id"] for token in file.parts["added_tokens"]}
    spelled = []
    for index, token in enumerate(tokens):
        raw = None if index in added else named_bytes(token or "")
        if raw is None:
            raw = file.library.decode([index]).encode()
        spelled.append(raw)
    return spelled

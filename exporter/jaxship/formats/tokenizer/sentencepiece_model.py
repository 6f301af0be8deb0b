"""A SentencePiece `.model`: described as parts for the graph, and answered by the `sentencepiece` library."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxship.formats.tokenizer import config as configs
from jaxship.formats.tokenizer.config import Config
from jaxship.formats.tokenizer.keys import setting
from jaxship.formats.tokenizer.library import Encoded, Part, TokenizerFile, added_token, template

# SentencePiece's numbers for types of model, and for types of piece.
_UNIGRAM = 1
_BPE = 2
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5
_BYTE = 6

_UNKNOWN_PENALTY = 10.0
_USER_DEFINED_SCORE_PER_BYTE = 0.1


def read(content: bytes, config: Config) -> TokenizerFile:
    """The tokenizer of a model. Only its configuration can add tokens to it, or put one at either end of a text."""
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    processor = SentencePieceProcessor(model_proto=content)
    model = sentencepiece_model_pb2.ModelProto.FromString(content)
    pieces = {piece.piece: index for index, piece in enumerate(model.pieces)}
    added = _added_tokens(config, pieces)
    vocabulary = pieces | {token["content"]: token["id"] for token in added}

    config = dict(config)
    for role, token_id in (("bos", processor.bos_id()), ("eos", processor.eos_id()), ("pad", processor.pad_id())):
        if token_id >= 0:
            config.setdefault(f"{role}_token", model.pieces[token_id].piece)
    post_processor = configs.with_start_and_end(template([], [], []), config, vocabulary)

    spec = model.normalizer_spec
    symbols = _pieces_of_type(model, _USER_DEFINED)
    spacing = {"add_dummy_prefix": spec.add_dummy_prefix, "remove_extra_whitespaces": spec.remove_extra_whitespaces}
    parts = {
        "truncation": None,
        "padding": None,
        "added_tokens": added,
        "normalizer": {"type": "SentencePiece", "map": spec.precompiled_charsmap, "symbols": list(symbols), **spacing},
        "piece_normalizer": None,
        "pre_tokenizer": None,
        "post_processor": post_processor,
        "decoder": {
            "type": "SentencePiece",
            "control": list(_pieces_of_type(model, _CONTROL).values()),
            "bytes": list(_pieces_of_type(model, _BYTE).values()),
            **spacing,
        },
        "model": _bpe(model) if model.trainer_spec.model_type == _BPE else _unigram(model),
    }
    library = SentencePiece(processor, vocabulary, added, post_processor)
    return TokenizerFile(parts, library, config, list(_unfollowed(model, config, added)))


def _pieces_of_type(model: Any, *types: int) -> dict[str, int]:
    return {piece.piece: index for index, piece in enumerate(model.pieces) if piece.type in types}


def _added_tokens(config: Config, pieces: Mapping[str, int]) -> list[Part]:
    """The tokens that the configuration has beyond the model's own. T5's `extra_ids` count down from the last id."""
    tokens = {token["content"]: token for token in configs.added_tokens(config, pieces)}
    extra_ids = config.get("extra_ids", 0)
    for number in range(extra_ids):
        text = f"<extra_id_{number}>"
        tokens.setdefault(text, added_token(text, len(pieces) + extra_ids - 1 - number, {}))
    return [token for text, token in tokens.items() if text not in pieces]


def _unigram(model: Any) -> Part:
    """Pieces that a text cannot match have no name."""
    scored = []
    for piece in model.pieces:
        if piece.type == _NORMAL:
            scored.append((piece.piece, piece.score))
        elif piece.type == _USER_DEFINED:
            scored.append((piece.piece, _USER_DEFINED_SCORE_PER_BYTE * (len(piece.piece.encode()) - 1)))
        else:
            scored.append(("", 0.0))
    lowest = min((piece.score for piece in model.pieces if piece.type == _NORMAL), default=0.0)
    (unknown,) = _pieces_of_type(model, _UNKNOWN).values()
    return {
        "type": "SentencePieceUnigram",
        "vocab": scored,
        "unk_id": unknown,
        "unk_score": lowest - _UNKNOWN_PENALTY,
        "byte_fallback": model.trainer_spec.byte_fallback,
        "byte_tokens": _pieces_of_type(model, _BYTE),
    }


def _bpe(model: Any) -> Part:
    """Any two pieces merge if they make a third, and the higher its score, the sooner. Equal scores share a rank."""
    normal = _pieces_of_type(model, _NORMAL)
    merges = []
    ranks = []
    for name, index in sorted(normal.items(), key=lambda entry: -model.pieces[entry[1]].score):
        for cut in range(1, len(name)):
            if name[:cut] in normal and name[cut:] in normal:
                merges.append((name[:cut], name[cut:]))
                ranks.append(-model.pieces[index].score)
    (unknown,) = _pieces_of_type(model, _UNKNOWN)
    symbols = _pieces_of_type(model, _USER_DEFINED)
    return {
        "type": "BPE",
        "vocab": _pieces_of_type(model, _NORMAL, _UNKNOWN, _BYTE),
        "merges": merges,
        "ranks": ranks,
        "symbols": [added_token(text, index, {}) for text, index in symbols.items()],
        "unk_token": unknown,
        "fuse_unk": True,
        "byte_fallback": model.trainer_spec.byte_fallback,
    }


def _unfollowed(model: Any, config: Config, added: Sequence[Part]) -> Iterator[str]:
    trainer = model.trainer_spec
    if trainer.model_type not in (_UNIGRAM, _BPE):
        yield "a SentencePiece model of words or of characters"
    if trainer.treat_whitespace_as_suffix:
        yield "SentencePiece's treat_whitespace_as_suffix"
    if not model.normalizer_spec.escape_whitespaces:
        yield "a SentencePiece model without escape_whitespaces"
    if model.denormalizer_spec.precompiled_charsmap:
        yield "SentencePiece's denormalizer"
    if trainer.model_type == _BPE:
        yield from _unfollowed_in_bpe(model)

    for key in ("do_lower_case", "strip_accents", "tokenize_chinese_chars"):
        if config.get(key):
            yield setting(key, config[key])
    if added and config.get("legacy") is False and model.normalizer_spec.add_dummy_prefix:
        yield setting("legacy", False)
    for token in added:
        if token["normalized"]:
            yield f"the normalized token {token['content']!r} that the configuration adds to a SentencePiece model"


def _unfollowed_in_bpe(model: Any) -> Iterator[str]:
    """SentencePiece also merges through unused pieces, and through characters that are no piece."""
    known = _pieces_of_type(model, _NORMAL, _UNUSED, _USER_DEFINED)
    for name in _pieces_of_type(model, _UNUSED):
        if any(name[:cut] in known and name[cut:] in known for cut in range(1, len(name))):
            yield f"the unused piece {name!r} of a BPE model"
            return
    for name in _pieces_of_type(model, _NORMAL):
        if not all(character in known for character in name):
            yield f"the piece {name!r}, which has a character that is no piece,"
            return


class SentencePiece:
    """A `Library` for a model. SentencePiece encodes what lies between the tokens that the configuration adds."""

    def __init__(self, processor: Any, vocabulary: Mapping[str, int], added: Sequence[Part], ends: Part) -> None:
        self.vocabulary = vocabulary
        self._processor = processor
        self._template = ends
        self._added = sorted(added, key=lambda token: -len(token["content"]))
        self._added_pattern = "|".join(f"({re.escape(token['content'])})" for token in self._added)

    def token(self, token_id: int) -> str | None:
        if token_id >= self._processor.get_piece_size():
            return None
        return str(self._processor.id_to_piece(token_id))

    def encode(self, rows: Sequence[Sequence[str]], limit: int, from_the_left: bool = False) -> list[Encoded]:
        return [self._encode_row(row, limit, from_the_left) for row in rows]

    def _encode_row(self, row: Sequence[str], limit: int, from_the_left: bool) -> Encoded:
        items = self._template["single" if len(row) == 1 else "pair"]
        texts = dict(zip("AB", map(self._ids, row)))
        room = limit - sum(len(item.get("ids", ())) for item in items)

        # The longer text gives way. Of two that have become equal, the one that was shorter does, or else the first.
        lengths = {name: min(len(texts[name]), room) for name in sorted(texts, key=lambda name: len(texts[name]))}
        while sum(lengths.values()) > room:
            lengths[max(lengths, key=lengths.__getitem__)] -= 1

        encoded = Encoded([], [])
        for item in items:
            ids = item.get("ids")
            if ids is None:
                ids = texts[item["seq"]]
                length = lengths[item["seq"]]
                ids = ids[len(ids) - length :] if from_the_left else ids[:length]
            encoded.ids.extend(ids)
            encoded.types.extend([item.get("type_id", 0)] * len(ids))
        return encoded

    def _ids(self, text: str) -> list[int]:
        ids = []
        while self._added and (found := re.search(self._added_pattern, text)):
            token = self._added[(found.lastindex or 1) - 1]
            before = text[: found.start()]
            after = text[found.end() :]
            ids += self._processor.encode(before.rstrip() if token["lstrip"] else before)
            ids.append(token["id"])
            text = after.lstrip() if token["rstrip"] else after
        return [*ids, *self._processor.encode(text)]

    def decode(self, ids: Sequence[int]) -> str:
        count = self._processor.get_piece_size()
        return str(self._processor.decode([index for index in ids if 0 <= index < count]))

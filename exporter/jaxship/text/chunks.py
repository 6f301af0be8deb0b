"""Cutting text at its spaces before a pre-tokenizer's patterns see it.

A pattern costs far more for each match than a cut at a byte does. If no word can reach over a space that follows a
visible character, the chunks between such spaces are independent. Most are then one token, and need no pattern at all.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxship.formats.tokenizer.hugging_face import HuggingFace
from jaxship.formats.tokenizer.library import Part
from jaxship.text import arrays, patterns
from jaxship.text.pieces import Pieces

_SIGNED_BYTE = np.dtype(np.int8)
"""As this type, only the visible ASCII characters and DEL are larger than a space."""


def are_independent(steps: Sequence[Part]) -> bool:
    """Whether these pre-tokenizers make the same words of a text's chunks as of the whole text."""
    if not steps or steps[-1]["type"] != "Split":
        return False
    for step in steps:
        if step["type"] == "Digits":
            continue
        if step["type"] != "Split" or step.get("behavior", "Isolated") != "Isolated":
            return False
        if not patterns.pattern_of(step).stops_before_spaces:
            return False
    return patterns.pattern_of(steps[-1]).matches_a_space


def single_tokens(whole_words: Mapping[bytes, int], steps: Sequence[Part]) -> dict[bytes, int]:
    """Those of the words that are one token which the pre-tokenizers leave whole. Stand-ins are among them."""
    texts = {word: word.decode() for word in whole_words if word.decode(errors="ignore").encode() == word}
    one_id_per_word = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    pre_tokenizer = {"type": "Sequence", "pretokenizers": list(steps)}
    found = HuggingFace.of_parts({"model": one_id_per_word, "pre_tokenizer": pre_tokenizer}).ids(list(texts.values()))
    cut_up = {word for word, ids in zip(texts, found) if len(ids) != 1}
    return {word: token for word, token in whole_words.items() if word not in cut_up}


def chunks_of(pieces: Pieces) -> Pieces:
    """The pieces, cut before each space that follows a visible ASCII character. Empty pieces are dropped."""
    graph = pieces.values.graph
    lengths = pieces.values.lengths()
    filled = (lengths > 0).nonzero()
    piece_starts = lengths.running_sum(exclusive=True)[filled]
    joined = pieces.values.reduce("ReduceJoin")

    raw = graph.call("DecodeRaw", [joined], _SIGNED_BYTE, out_type=_SIGNED_BYTE)
    is_cut = raw.equals(ord(" ")) & (arrays.predecessors(raw) > ord(" "))
    starts = arrays.updated(is_cut, piece_starts, graph.full([filled.size()], True)).nonzero()
    values = joined.reshape(1).substrings(starts, arrays.successors(starts, raw.size()) - starts)

    firsts = arrays.how_many_reached(starts.reshape(1, -1), piece_starts.reshape(1, -1)).reshape(-1) - 1
    row_of_piece = pieces.rows[filled]
    row_steps = row_of_piece - arrays.predecessors(row_of_piece)
    rows = arrays.updated(graph.full([starts.size()], 0), firsts, row_steps).running_sum() - 1
    return Pieces(values, rows)

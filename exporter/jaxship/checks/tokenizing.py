"""Stops an export whose tokenizer or decoder, run in the target's real TensorFlow, differs from the library's."""

import copy
import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxship.core import Array, JaxshipError, TensorSpec, dtypes, samples
from jaxship.core.problems import Refusal, problem
from jaxship.formats import layout
from jaxship.formats.meta_graph import MetaGraph
from jaxship.lower.compiled import Entry
from jaxship.reference.sample_texts import as_text_inputs
from jaxship.runtime.process import Runtime, TensorFlow
from jaxship.text.inputs import Tokenizing
from jaxship.text.outputs import Naming
from jaxship_versions import Target

_HARD_TEXTS = [
    # Spaces, contractions and digits.
    "",
    " ",
    "a",
    "  two  spaces,\ttab\r\nand lines \n\n",
    "It's I'LL we've 'd ''s don\u2019t",
    "1234567 3.14 \u0663\u00b2\u216b",
    # Combining marks, and letters whose case is irregular.
    "e\u0301 a\u0323\u0302 \u0301x \u00aa\u0301 \ufb01\u0301",
    "\u0130stanbul STRA\u1e9eE \u039f\u0394\u039f\u03a3 \u01c5",
    "a\u0302\u0323 \u212b\u0344 o\u0338\u031b\u0301\u0301 \u0b47\u0b3e \u0f73\u0f72",
    "\uac00\u11a8 \u3131\u314f \u1e9b\u0323",
    # Code, and runs that can be cut in several equally good ways.
    "def f(x):\n\treturn  x[0] // 2  \r\n\n    # HTMLParser's \u017f'\u017f\n",
    "so... 000 !!!!! --- 1000000 www",
    # Other scripts.
    "\u65e5\u672c\u8a9e\u3001\uff76\uff9e\uff21\u3000\ud55c\uad6d\uc5b4 \u1112\u1161\u11ab \U00020000",
    "\u0e20\u0e32\u0e29\u0e33",
    "\u0915\u094d\u0958\u0301 \u0627\u0644\u0639\u0631\u0628\u064a\u0629 \u0600\u00aa \u05e9\u05c1\u05b8",
    "\u041f\u0440\u0438\u0432\u0435\u0442 \u0439",
    # Emoji, and the characters that tokenizers use as marks of their own.
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1eb\U0001f1f7 \u2764\ufe0f\u200d\u2122\u0301",
    "\u2581a\u2581\u2581 ##ing \u0120",
    # Control characters, and the syntax of patterns.
    "\x00a\x01\x1f\x7f\x85b\xa0c\xadd\u200b\u2028\ufeff\ufffd\uffff\ue000\U000e0001\U0010ffff",
    "\\0\\1 $^.*[](){}|?+",
    # Long words, on both sides of WordPiece's usual limit, and long texts.
    "a" * 99,
    "a" * 101,
    "ab" * 300,
    "!" * 77,
    " " * 70 + "x",
    "unbelievably antidisestablishmentarian " * 300,
]
_INVALID_UTF8 = [b"\xff\xfe", b"a\xc3", b"\xe2\x82 b \xed\xa0\x80 \xc0\xaf \xf5\xf6"]
_ADDED_TOKENS_AT_EACH_END = 8
_RANDOM_ROWS = 200
_IDS_PER_ROW = 16
_CHARACTERS_SHOWN = 60
_SIGNATURE = "trial"


class _Answers(NamedTuple):
    """What the graph and the tokenizer's own library make of one request."""

    graph: dict[str, Array]
    library: dict[str, Array]


def require_exact(entry: Entry, examples: Sequence[Mapping[str, Array]], target: Target, runtime: Runtime) -> None:
    """Raise `Refusal`, with the first text or row of ids on which the graph and the library differ."""
    if not isinstance(entry.pre, Tokenizing):
        return
    with runtime.start() as process:
        difference = _encoding_difference(entry.pre, examples, target, process)
        if difference is None and isinstance(entry.post, Naming) and entry.post.decoded:
            difference = _decoding_difference(entry.post, entry.pre, target, process)
    if difference is not None:
        raise Refusal(target.name, [problem("tokenizer", difference)])


def _encoding_difference(
    stage: Tokenizing, examples: Sequence[Mapping[str, Array]], target: Target, process: TensorFlow
) -> str | None:
    # A generator would fail the request for the long texts, whose tokens are to be compared all the same.
    stage = copy.copy(stage)
    stage.layout = dataclasses.replace(stage.layout, may_truncate=True)
    requests = [_hard_request(stage), *examples]
    for request, answers in zip(requests, _answers(stage, requests, target, process)):
        texts = [request[name] for name in stage.texts]
        for name in stage.roles:
            for row in range(len(texts[0])):
                if not np.array_equal(answers.graph[name][row], answers.library[name][row]):
                    shown = " with ".join(_shown(each[row]) for each in texts)
                    return f"what the {stage.file.parts['model']['type']} tokenizer makes of {shown}"
    return None


def _hard_request(stage: Tokenizing) -> dict[str, Array]:
    """The hard texts, and some that hold the tokenizer's own added tokens: alone, repeated and cut short."""
    parts = stage.file.parts
    added = [token["content"] for token in parts["added_tokens"]] + list((parts["normalizer"] or {}).get("symbols", ()))
    texts = list(_HARD_TEXTS)
    for token in added[:_ADDED_TOKENS_AT_EACH_END] + added[-_ADDED_TOKENS_AT_EACH_END:]:
        texts.append(f"{token} a  {token}{token}  b{token[:-1]}")
    encoded = [text.encode() for text in texts] + _INVALID_UTF8
    other_inputs = samples.ones(stage.request, next(stage.request.sizes({})))
    return {**other_inputs, **as_text_inputs(np.array(encoded, dtypes.STRING), stage)}


def _shown(text: bytes) -> str:
    return ascii(text.decode(errors="replace")[:_CHARACTERS_SHOWN])


def _decoding_difference(stage: Naming, encoder: Tokenizing, target: Target, process: TensorFlow) -> str | None:
    """Tries the ids of the hard texts, and random ones."""
    library = encoder.file.library
    rows = []
    for encoding in library.encode([[text] for text in _HARD_TEXTS], _IDS_PER_ROW):
        row = encoding.ids
        rows.append(row + [encoder.layout.pad_id] * (_IDS_PER_ROW - len(row)))
    rng = np.random.default_rng(0)
    rows += rng.integers(0, len(library.vocabulary), (_RANDOM_ROWS, _IDS_PER_ROW)).tolist()

    name = stage.decoded[0]
    ids = np.array(rows, stage.request.inputs[name].dtype)
    decoder = Naming({name: TensorSpec(ids.dtype, ids.shape)}, {}, [name], encoder.file, None)
    (answers,) = _answers(decoder, [{name: ids}], target, process)
    wrong_rows = ids[answers.graph[name] != answers.library[name]]
    if len(wrong_rows):
        return f"what the decoder makes of {wrong_rows[0].tolist()}"
    return None


def _answers(
    stage: Tokenizing | Naming, requests: Sequence[Mapping[str, Array]], target: Target, process: TensorFlow
) -> list[_Answers]:
    """Run the stage as a model of its own, and ask the library too."""
    meta = MetaGraph(target.graph_def_version)
    fed = {name: meta.add_input(_SIGNATURE, name, spec) for name, spec in stage.request.inputs.items()}
    results = stage.add_to(meta, fed, [])
    for name, spec in stage.outputs.items():
        meta.add_output(_SIGNATURE, name, spec, results[name])
    with tempfile.TemporaryDirectory(prefix="jaxship-") as folder:
        Path(folder, layout.GRAPH).write_bytes(meta.serialize())
        with process.load(Path(folder)) as session:
            from_graph = [session.call(meta.proto.signature_def[_SIGNATURE], request) for request in requests]
    try:
        return [_Answers(answer, stage.call(request)) for answer, request in zip(from_graph, requests)]
    except JaxshipError:
        raise
    except Exception as error:  # The library raises plain exceptions.
        raise JaxshipError(f"the tokenizer's own library fails with it: {str(error)[:300]}") from None

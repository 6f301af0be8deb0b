"""The graph's ids are the `tokenizers` library's, on real tokenizers of each family and on hard text."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

import jaxship
from helpers import NEWEST, OLDEST, export, long, runtime
from jaxship.formats import SavedModel
from jaxship.runtime.process import RuntimeFailure
from jaxship.text import models, rows

pytestmark = pytest.mark.slow
INPUTS = dict.fromkeys(["ids", "mask", "token_type_ids"], "i32[b,s]")
FRAGMENTS = [
    *"abAB1 .,'\n\r\t\x00\x1f\x85\xa0\u3000\u200d\ufeff\ufffd\u0301\u0323\u0600\u2581\u00aa\ufb01\u2122\u03a3\u0130",
    *"\u4e2d\ud55c\uff76\uff9e\u0958\U0001f600\U000e0100\U0001d165",
    *(
        "  ",
        "'s",
        "'re",
        "the ",
        "ing",
        "##",
        "aaaa",
        "\u0915\u094d",
        "</s>",
        "<mask>",
        "[MASK]",
        "[SEP]",
        "<|endoftext|>",
    ),
]
TEXT = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=30).map("".join)


def strings(texts):
    return np.array([text if isinstance(text, bytes) else text.encode() for text in texts], object)


def encoder(file, bound=24, target="tf-2.18", **options):
    """From texts to each row's ids and types, without their padding."""

    def echo(ids, mask, token_type_ids):
        return {"ids": ids, "mask": mask, "types": token_type_ids}

    options |= {"constraints": [f"s <= {bound}"], "buckets": {"b": [8], "s": [bound]}, "target": target}
    model = SavedModel(export(echo, INPUTS, tokenizer=file, **options))
    session = runtime(target).load(model.folder)

    def encode(*texts):
        found = session.call(
            model.meta.signature_def["serving_default"], dict(zip(("text", "text_pair"), map(strings, texts)))
        )
        return [(ids[mask > 0].tolist(), types[mask > 0].tolist()) for ids, mask, types in zip(*found.values())]

    return encode


def library(file, bound=24, direction="right"):
    compiled, truncation = (
        tokenizers.Tokenizer.from_file(file).compile(),
        tokenizers.Truncation(bound, direction=direction),
    )

    def encode(*texts):
        found = compiled.encode_batch(list(zip(*texts)) if texts[1:] else texts[0], padding=None, truncation=truncation)
        return [(each.ids, each.type_ids) for each in found]

    return encode


@functools.cache
def hub(name, file="tokenizer.json"):
    return hf_hub_download(name, file)


def changed(name, **parts):
    described = json.loads(tokenizers.Tokenizer.from_file(hub(name)).to_str())
    Path("tokenizer.json").write_text(
        json.dumps(described | {k: v(described) if callable(v) else v for k, v in parts.items()})
    )
    return "tokenizer.json"


def assert_same_on_hard_text(ours, theirs, texts=1):
    @given(st.lists(st.tuples(*[TEXT] * texts), min_size=8, max_size=24))
    def agree(each):
        assert ours(*zip(*each)) == theirs(*map(list, zip(*each)))

    agree()


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("google-bert/bert-base-uncased", OLDEST),
        ("google-bert/bert-base-cased", NEWEST),
        long("google-bert/bert-base-multilingual-cased", "tf-2.18"),
        ("openai-community/gpt2", OLDEST),
        ("FacebookAI/roberta-base", NEWEST),
        ("google/flan-t5-small", OLDEST),
        long("FacebookAI/xlm-roberta-base", NEWEST),
    ],
)
def test_the_ids_are_the_librarys(name, target):
    ours, theirs = encoder(hub(name), target=target), library(hub(name))
    assert_same_on_hard_text(ours, theirs)
    lengthy = [
        "word " * 200_000,
        "a" * models.MAX_WORD_BYTES * ("bert-" in name) * 8 + "xy" * 1000,
        "\u4e2d\u6587" * 500,
        "",
    ]
    assert ours(lengthy) == theirs(lengthy)
    assert ours([b"a\xff\xe2\x82 b"]) == theirs(["a\ufffd\ufffd b"])
    with pytest.raises(RuntimeFailure, match=f"over {rows.MAX_TEXT_BYTES} bytes"):
        ours(["a " * rows.MAX_TEXT_BYTES])
    if "bert-" not in name:
        with pytest.raises(RuntimeFailure, match=f"a word of over {models.MAX_WORD_BYTES} bytes"):
            ours(["a" * (models.MAX_WORD_BYTES + 1)])


@pytest.mark.parametrize(("bound", "direction"), [(12, "Right"), (11, "Left")])
def test_pairs_have_the_librarys_types_and_truncation(bound, direction):
    truncation = {"direction": direction, "max_length": 99, "strategy": "LongestFirst", "stride": 0}
    file = changed("google-bert/bert-base-cased", truncation=truncation)
    ours, theirs = encoder(file, bound, pairs=True), library(file, bound, direction.lower())
    assert_same_on_hard_text(ours, theirs, 2)
    first, second = zip(
        *((" ".join("abcdefghijkl"[:i]), " ".join("mnopqrstuvwx"[:j])) for i in range(12) for j in range(12))
    )
    assert ours(first, second) == theirs(first, second)


def test_other_parts_and_merges_out_of_order():
    def added(described):
        flags = {"single_word": False, "lstrip": False, "rstrip": True, "normalized": True, "special": False}
        return [*described["added_tokens"], {"id": 50257, "content": "[SEP]", **flags}]

    file = changed(
        "openai-community/gpt2",
        added_tokens=added,
        truncation={"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0},
        normalizer={
            "type": "Sequence",
            "normalizers": [{"type": "Lowercase"}, {"type": "Strip", "strip_left": True, "strip_right": False}],
        },
        piece_normalizer={"type": "PrefixSpace"},
        pre_tokenizer=lambda d: {
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, d["pre_tokenizer"]],
        },
        model=lambda d: d["model"] | {"merges": d["model"]["merges"][::-1]},
    )
    assert_same_on_hard_text(encoder(file), library(file, direction="left"))


def test_a_vocabulary_and_a_sentencepiece_model():
    texts = ["Hello,  W\u00f6rld! ", "", "\ufb01ne \u4e2d\u6587 unbelievableness"]
    Path("vocab.txt").write_bytes(
        Path(hub("google-bert/bert-base-uncased", "vocab.txt")).read_bytes().replace(b"\n", b"\r\n")
    )
    assert encoder(".")(texts) == library(hub("google-bert/bert-base-uncased"))(texts)
    file = hub("google-t5/t5-small", "spiece.model")
    assert [ids for ids, _ in encoder(file)(texts)] == sentencepiece.SentencePieceProcessor(file).encode(texts)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"normalizer": {"type": "ByteLevel"}}, "the normalizer ByteLevel"),
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, "the pre-tokenizer UnicodeScripts"),
        ({"model": lambda d: d["model"] | {"type": "WordLevel"}}, "the model WordLevel"),
    ],
)
def test_a_part_that_cannot_be_reproduced_is_named(parts, words):
    with pytest.raises(jaxship.Refusal, match=f"{words} cannot be reproduced"):
        encoder(changed("google-bert/bert-base-cased", **parts))


def test_every_export_compares_with_the_library(monkeypatch):
    monkeypatch.setattr("jaxship.text.normalizers.normalize", lambda texts, *_: texts)
    with pytest.raises(jaxship.Refusal, match="what the WordPiece tokenizer makes of"):
        encoder(hub("google-bert/bert-base-uncased"))
    assert not Path("m/1").exists()

"""Today's tokenizers give their own library's ids and texts. `tokenizer_families` says which files are real."""

import io
import json
import random
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import jaxship
from benchmarks import tokenizer_families
from helpers import NEWEST, OLDEST, ROOT, export, runtime
from jaxship.formats import SavedModel
from jaxship.runtime.process import RuntimeFailure

pytestmark = pytest.mark.slow
BOUND = 48
FRAGMENTS = [
    *"abAB19 .,'!-_(\n\r\t\x00\x85\xa0\u3000\u200d\ufffd\u2581\u017f\u212a\ufb01\u2122\u00e9\u1ea1",
    *"\u0301\u0302\u0323\u0327\u0338\u0345\u0958\u0b47\u0b3e\u0f73\U0001d165\uff76\uff9e",  # Marks, and what they join.
    *"\u1100\u1161\u11a8\uac00\ud55c\u3131\u314f",  # Hangul.
    *("  ", " " * 19, "\n\n    ", "1234567", "000", "...", "aaaa", "'s", "'RE", " the", "Hello", "tion"),
    *("def f(x):\n\treturn x[0]", "</s>", "<s>", "<unk>", "<0x41>", "<table>", "[MASK]", "<|endoftext|>"),
]
TEXTS = st.lists(st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=16).map("".join))
ASSIGNED = [chr(code) for code in range(sys.maxunicode) if unicodedata.category(chr(code)) not in ("Cn", "Co", "Cs")]


class Served:
    """A model that returns the ids of its texts, and the text of the ids that it is given."""

    def __init__(self, file, bound=BOUND, target="tf-2.18"):
        inputs = dict.fromkeys(("ids", "mask"), f"i32[b,{bound}]")
        decoding = jaxship.Signature(lambda ids, given: {"text": given}, {"ids": "i32[1,8]", "given": "i32[b,12]"})
        model = jaxship.Model(lambda ids, mask: {"ids": ids, "mask": mask}, None, inputs, signatures={"back": decoding})
        options = {"decode": "text", "target": target, "buckets": False}
        self.saved = SavedModel(jaxship.export(model, "m", tokenizer=file, **options))
        self.session = runtime(target).load(self.saved.folder)

    def call(self, name, texts, **arrays):
        request = {"text": np.array([text.encode() for text in texts], object), **arrays}
        return self.session.call(self.saved.meta.signature_def[name], request)

    def encode(self, texts):
        found = self.call("serving_default", texts)
        return [ids[mask > 0].tolist() for ids, mask in zip(found["ids"], found["mask"])]

    def decode(self, rows):
        return [text.decode() for text in self.call("back", [""], given=np.int32(rows))["text"]]


class Library:
    """The library that owns the file's format, with none of our code."""

    def __init__(self, file, bound=BOUND):
        self.bound = bound
        self.is_model = file.suffix == ".model"
        if self.is_model:
            self.own = sentencepiece.SentencePieceProcessor(str(file))
        else:
            self.own = tokenizers.Tokenizer.from_file(str(file)).compile()

    def encode(self, texts):
        if self.is_model:
            return [ids[: self.bound] for ids in self.own.encode(texts)]
        return [each.ids for each in self.own.encode_batch(texts, truncation=tokenizers.Truncation(self.bound))]


def assert_same_ids(served, library):
    @given(TEXTS.filter(len))
    def agree(texts):
        assert served.encode(texts) == library.encode(texts)

    agree()
    rng = random.Random(0)
    texts = ["".join(rng.choices(FRAGMENTS, k=rng.randrange(14))) for _ in range(3000)]
    source = (ROOT / "exporter/jaxship/formats/graph.py").read_text()
    for start in range(0, len(source), 100):
        texts += [source[start : start + 100], source[start : start + 100].replace(" ", "")]
    # Every character of every script, beside a letter, a digit, a space and a sign.
    texts += [f"a{one}1{one} {one}!{one}" for one in ASSIGNED if unicodedata.name(one, "CJK")[:3] != "CJK"]
    wrong = [text for text, ours, theirs in zip(texts, served.encode(texts), library.encode(texts)) if ours != theirs]
    assert not wrong


def assert_same_texts(served, library, end):
    rows = np.random.default_rng(0).integers(3, [[40], [400]] * 200, (400, 12))
    rows = rows[(rows != end).all(1)]
    assert served.decode(rows) == [library.own.decode(row) for row in rows.tolist()]


@pytest.mark.parametrize("family", ["ModernBERT", "SmolLM2", "T5 .model", *tokenizer_families.BUILT])
def test_the_ids_and_the_texts_are_the_librarys(family):
    file = tokenizer_families.write(family, Path("tokenizer"))
    served = Served(file, target={"ModernBERT": OLDEST, "T5 .model": OLDEST, "Mistral": NEWEST}.get(family, "tf-2.18"))
    library = Library(file)
    assert_same_ids(served, library)
    assert_same_texts(served, library, end=-1)
    (ids,) = library.encode(["Ship \u00e9  it"])
    assert served.decode([ids + [-1] * (12 - len(ids))]) == [
        "Ship \u00e9  it" if family != "T5 .model" else "Ship \u00e9 it"
    ]


def variant(family, **parts):
    file = tokenizer_families.write(family, Path("tokenizer"))
    document = json.loads(file.read_bytes())
    model = document["model"] | parts.pop("model", {})
    file.write_text(json.dumps(document | parts | {"model": model}))
    return file


def split(pattern, behavior="Isolated", invert=False):
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
    ]
    return {"type": "Sequence", "pretokenizers": steps}


@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("Qwen", {"normalizer": {"type": "NFKC"}}),
        ("Qwen", {"pre_tokenizer": split(r"\p{Lu}?\p{Ll}+(?i:'s)?|\d{2}|\s+$|[^a]", "Isolated")}),
        ("Qwen", {"pre_tokenizer": split(r"\w+ ?|\S|\s+(?!\S)|\s+", "Removed", invert=True)}),
        ("Llama 2", {"model": {"byte_fallback": False}}),
        ("Gemma", {"model": {"byte_fallback": False, "fuse_unk": False}}),
        ("Gemma", {"model": {"byte_fallback": False, "unk_token": None}}),
    ],
)
def test_other_options_of_those_families(family, parts):
    file = variant(family, **parts)
    assert_same_ids(Served(file), Library(file))


@pytest.mark.parametrize(
    "pattern", [r"\w+(?=\s)", r"(a)\1", r"\bab", r"a*", r"\p{L}++", r"(?i:ss)", r"a\s+b|\s+(?!\S)|\s+", r"^a"]
)
def test_a_pattern_that_tensorflow_cannot_match_exactly_is_refused(pattern):
    model = {"vocab": {"a": 0}, "merges": []}
    file = variant("Qwen", pre_tokenizer=split(pattern), model=model, added_tokens=[], normalizer=None)
    with pytest.raises(jaxship.Refusal, match="Split with the pattern"):
        export(lambda ids: ids, {"ids": "i32[b,8]"}, tokenizer=file)


@pytest.mark.parametrize(
    "options",
    [
        {"user_defined_symbols": ["(", "<table>", "\ufb01"]},
        {"byte_fallback": True, "remove_extra_whitespaces": False, "split_by_whitespace": False},
        {"model_type": "bpe", "add_dummy_prefix": False, "user_defined_symbols": ["tion", "<table>"]},
    ],
)
def test_trained_sentencepiece_models(options):
    corpus = [*(ROOT / "LICENSE").read_text().splitlines(), "Vi\u1ec7t \ud55c\uad6d \u30ac ... 000 aaaa"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus), model_writer=model, vocab_size=550, minloglevel=2, num_threads=1, **options
    )
    file = Path("sp.model")
    file.write_bytes(model.getvalue())
    served = Served(file)
    assert_same_ids(served, Library(file))
    assert_same_texts(served, Library(file), end=2)


@pytest.mark.parametrize("family", ["Mistral", "Gemma .model"])
def test_long_texts_without_word_boundaries(family):
    """A word fails once its rounds times its length pass a fixed budget, so these took few rounds."""
    file = tokenizer_families.write(family, Path("tokenizer"))
    served = Served(file, bound=2**16)
    prose = (ROOT / "LICENSE").read_text()
    letters = "".join(random.Random(0).choices("etaoin", k=2**17))
    texts = [
        prose * 90,
        "".join(filter(str.isalpha, prose.lower())) * 20,
        letters,
        "ab" * 2**16,
        "\u4e2d\u6587" * 2**15,
    ]
    assert served.encode(texts) == Library(file, 2**16).encode(texts)
    with pytest.raises(RuntimeFailure, match="a text has over"):
        served.encode([prose * 100])

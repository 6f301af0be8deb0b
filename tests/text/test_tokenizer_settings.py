"""Each text gets its own answer, and each setting in a tokenizer's files is followed or refused."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from uv import find_uv_bin

import jaxship
from benchmarks import tokenizer_families
from helpers import ROOT, assert_close, cli, export, quick, write
from jaxship.core import RequestSpec, TensorSpec
from jaxship.formats import tokenizer_files
from jaxship.text.inputs import Tokenizing

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "q", ":", "<s>", "</s>", "<pad>", "A"]
ROWS = {"ids": "i32[b,s]", "mask": "i32[b,s]"}


def vocabulary(**config):
    Path("t").mkdir(exist_ok=True)
    write("t/tokenizer_config.json", json.dumps(config))
    return write("t/vocab.txt", "\n".join(WORDS))


def tokenizer_json(**parts):
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 100, "vocab": {word: index for index, word in enumerate(WORDS)}}
    document = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "BertPreTokenizer"}, "model": model}
    return write("tokenizer.json", json.dumps(document | parts))


def library_rows(file, *texts, pairs=False):
    """What the export compares the graph with."""
    wanted = RequestSpec({"ids": TensorSpec(np.dtype(np.int32), ("b", 8))})
    stage = Tokenizing(tokenizer_files.load(file), wanted, pairs)
    return stage.call({name: np.array([text.encode()], object) for name, text in zip(stage.texts, texts)})["ids"][0]


def test_a_text_gets_its_own_answer_beside_a_longer_one():
    def answer(ids):
        return {"last": ids[:, -2], "mean": jnp.arange(12.0)[ids].mean(1), "echo": ids}

    result = export(answer, {"ids": "i32[b,s]"}, None, ["s <= 16"], tokenizer=vocabulary(), decode="echo", verify=True)
    found = jaxship.run(result, {"text": ["a", "b a b a b"]})
    assert found["last"].tolist() == [4, 5] and found["echo"].tolist() == [b"a", b"b a b a b"]
    assert_close(found["mean"], np.float32([9 / 3, 28 / 7]))
    assert jaxship.run(result, {"text": ["a " * 14]})["last"].tolist() == [4]
    with pytest.raises(jaxship.JaxshipError, match="more than the 16 tokens"):
        jaxship.run(result, {"text": ["a", "a " * 15]})


@pytest.mark.long
def test_left_padding_and_left_truncation():
    file = vocabulary(padding_side="left", truncation_side="left", pad_to_multiple_of=4, pad_token="<pad>")

    def answer(ids, mask):
        return {"first": ids[:, 0], "last": ids[:, -2], "count": mask.sum(1), "reply": ids[:, -2:]}

    result = export(answer, ROWS, None, ["s >= 2", "s <= 8"], tokenizer=file, decode="reply", verify=True)
    found = jaxship.run(result, {"text": ["a", "a a a b", "a " * 20 + "q"]})
    assert found["first"].tolist() == [10, 10, 2] and found["count"].tolist() == [3, 6, 8]
    assert found["last"].tolist() == [4, 5, 6] and found["reply"].tolist() == [b"a", b"b", b"q"]
    fixed = export(lambda ids: ids, {"ids": "i32[b,5]"}, tokenizer=file)
    assert jaxship.run(fixed, ["a", "a b"])["output_0"].tolist() == [[10, 10, 2, 4, 3], [10, 2, 4, 5, 3]]


@quick
def test_left_padding_is_refused_where_it_would_show():
    with pytest.raises(jaxship.UsageError, match="pads on the left"):
        export(lambda ids, mask: ids, ROWS, None, ["s <= 8"], tokenizer=vocabulary(padding_side="left"))


@pytest.mark.long
def test_a_fixed_length_is_kept_where_no_mask_hides_it():
    padding = {"strategy": {"Fixed": 6}, "direction": "Right", "pad_id": 10, "pad_type_id": 0, "pad_token": "<pad>"}
    file = tokenizer_json(padding=padding | {"pad_to_multiple_of": None})
    result = export(lambda ids: ids, {"ids": "i32[b,s]"}, None, ["s <= 8"], tokenizer=file)
    assert jaxship.run(result, ["a"])["output_0"].tolist() == [[4, 10, 10, 10, 10, 10]]


def test_every_signature_that_takes_ids_has_the_tokenizer_and_its_own_prefix():
    def echo(ids):
        return {"seen": ids}

    others = {"query": jaxship.Signature(echo, {"ids": "i32[b,6]"}), "plain": jaxship.Signature(abs, {"x": "f32[2]"})}
    model = jaxship.Model(echo, inputs={"ids": "i32[b,5]"}, signatures=others)
    jaxship.export(model, "m", tokenizer=vocabulary(), prefix=["query=q: ", "b "], buckets=False)
    assert jaxship.run("m", {"text": ["a"]})["seen"].tolist() == [[2, 5, 4, 3, 0]]
    assert jaxship.run("m", {"text": ["a"]}, signature="query")["seen"].tolist() == [[2, 6, 7, 4, 3, 0]]
    assert jaxship.run("m", {"ids": [[1] * 6]}, signature="query_ids")["seen"].tolist() == [[1] * 6]
    assert jaxship.run("m", {"x": [-1, 2]}, signature="plain")["output_0"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("prefix", "words"),
    [("qurey=q: ", "no such signature"), (["a", "b"], "two prefixes"), ({"serving_default": 1}, "a prefix is a text")],
)
@quick
def test_mistaken_prefixes(prefix, words):
    with pytest.raises(jaxship.UsageError, match=words):
        export(lambda ids: ids, {"ids": "i32[b,8]"}, tokenizer=vocabulary(), prefix=prefix)


@quick
def test_a_prefix_that_fills_the_row_is_refused():
    with pytest.raises(jaxship.UsageError, match="no room for text"):
        export(lambda ids: ids, {"ids": "i32[b,4]"}, tokenizer=vocabulary(), prefix="q: ")


@pytest.mark.long
def test_a_row_may_start_with_the_end_token():
    file = vocabulary(eos_token="</s>")
    write("reply.py", "def reply(ids, given):\n    return {'reply': given}")
    inputs = ["--input", "ids=i32[b,4]", "--input", "given=i32[b,5]"]
    cli(
        "export",
        "reply.py:reply",
        "-o",
        "m",
        *inputs,
        "--tokenizer",
        file,
        "--decode",
        "reply",
        "--prefix",
        "q ",
        "--verify",
    )
    rows = [[9, 4, 5, 9, 6], [9, 9, 4, 5, 6], [4, 9, 5, 5, 5]]
    assert jaxship.run("m", {"text": [""] * 3, "given": rows})["reply"].tolist() == [b"a b", b"", b"a"]


@quick
def test_the_configuration_is_followed():
    named = {"cls_token": "<s>", "sep_token": {"content": "</s>"}, "pad_token": "<pad>"}
    assert library_rows(vocabulary(**named), "A</s>").tolist() == [8, 11, 9, 9, 10, 10, 10, 10]
    mpnet = vocabulary(tokenizer_class="MPNetTokenizer", do_lower_case=True)
    assert library_rows(mpnet, "A", "b", pairs=True).tolist() == [8, 4, 9, 9, 5, 9, 10, 10]
    added = vocabulary(added_tokens_decoder={"12": {"content": "zz", "special": False}})
    assert library_rows(added, "azzb").tolist() == [2, 4, 12, 5, 3, 0, 0, 0]
    write("tokenizer_config.json", json.dumps({"add_bos_token": True, "bos_token": "<s>"}))
    assert library_rows(tokenizer_json(), "a").tolist() == [8, 4, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (lambda: vocabulary(reverse_words=True), "'reverse_words'"),
        (lambda: vocabulary(never_split=["a:b"]), "never_split"),
        (lambda: vocabulary(padding_side="both"), "padding_side"),
        (lambda: vocabulary(pad_to_multiple_of="8"), "pad_to_multiple_of"),
        (lambda: vocabulary(truncation_strategy="only_second"), "OnlySecond"),
        (lambda: vocabulary(mask_token="<mask>"), "'<mask>'"),
        (lambda: vocabulary(added_tokens_decoder={"3": {"content": "a"}}), "the id 3"),
        (lambda: vocabulary(tokenizer_class="BertJapaneseTokenizer"), "BertJapaneseTokenizer"),
        (lambda: tokenizer_json(spelling="british"), "spelling"),
        (lambda: tokenizer_json(normalizer={"type": "Lowercase", "locale": "tr"}), "locale"),
    ],
)
@quick
def test_a_setting_that_is_not_followed_is_refused(file, words):
    with pytest.raises(jaxship.JaxshipError, match=words):
        export(lambda ids: ids, {"ids": "i32[b,8]"}, tokenizer=file())


@pytest.mark.long
def test_the_extra_works_beside_transformers():
    """`transformers` pins a `tokenizers` from before 1.0, with another interface and another file format."""
    subprocess.run([find_uv_bin(), "venv", "--quiet", "--python", sys.executable, "venv"], check=True)
    install = [find_uv_bin(), "pip", "install", "--quiet", "--python", "venv/bin/python"]
    subprocess.run([*install, f"{ROOT}[text]", "transformers>=5"], check=True)
    files = [tokenizer_families.write(family, Path(family)) for family in ("ModernBERT", "T5", "Llama 3", "Mistral")]
    code = """if True:
        import sys, jaxship, transformers
        texts = ["Ship the cafe\\u0301's  12345 orders!", "</s> a\\n\\n  b"]
        model = jaxship.Model(lambda ids, mask: (ids, mask), inputs=dict.fromkeys(("ids", "mask"), "i32[b,32]"))
        for file in sys.argv[1:]:
            ids, mask = jaxship.run(jaxship.export(model, "m", tokenizer=file, buckets=False), texts).values()
            jaxship.export(model, "pairs", tokenizer=file, buckets=False, pairs=True, decode="output_0")
            if file.endswith(".json"):
                tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file)
            else:
                tokenizer = transformers.BertTokenizer.from_pretrained(file)
            assert [row[kept > 0].tolist() for row, kept in zip(ids, mask)] == tokenizer(texts)["input_ids"], file
    """
    vocabulary(do_lower_case=True, cls_token="<s>", sep_token="</s>")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(["venv/bin/python", "-c", code, *files, "t"], env=environment, check=True)

"""Whole models that take or give strings."""

import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

import jaxship
from helpers import OLDEST, assert_close, cli, export, python, quick, randn, write
from jaxship.formats import SavedModel, label_files, layout, stored
from jaxship.formats.graph import HOST

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "ship", "it", "##s", "."]
TOKENS = {"input_ids": "i64[b,s]", "attention_mask": "f32[b,s]"}


@pytest.fixture
def vocabulary():
    return write("vocab.txt", "\n".join(WORDS))


def pooled(table, input_ids, attention_mask, scale):
    sums = (table[input_ids] * attention_mask[..., None]).sum(1) * scale
    return {"sums": sums, "label": sums.argmax(1), "seen": input_ids}


def test_text_is_padded_batched_and_warmed_and_the_ids_signature_stays(vocabulary):
    import tensorflow as tf

    table = randn(8, 3)
    model = jaxship.Model(pooled, table, TOKENS | {"scale": "f32[]"}, ["s <= 16"], defaults={"scale": 2})
    options = {"buckets": {"b": [1, 4], "s": [8, 16]}, "labels": {"label": ["x", "y", "\u00e9"]}, "verify": True}
    saved = SavedModel(jaxship.export(model, "m", tokenizer=vocabulary, target="tf-2.17", **options))
    found = jaxship.run("m", {"text": ["Ships it.", "no"]})
    assert found["seen"].tolist() == [[2, 4, 6, 5, 7, 3], [2, 0, 3, 0, 0, 0]]
    mask = np.float32([[1] * 6, [1, 1, 1, 0, 0, 0]])
    expected = pooled(table, found["seen"], mask, 2)
    assert_close(found["sums"], expected["sums"])
    assert found["label"].tolist() == [[b"x", b"y", "\u00e9".encode()][index] for index in expected["label"]]
    bare = jaxship.run("m", {"input_ids": found["seen"], "attention_mask": mask}, signature="ids")
    assert_close(bare, expected)
    assert jaxship.run("m", {"text": ["it " * 99], "scale": 1})["seen"].shape == (1, 16)
    warmups = list(saved.records(layout.WARMUP))
    shapes = {each.inputs["input_ids"].shape for each in warmups if "input_ids" in each.inputs}
    assert warmups[0].signature == "serving_default" and len(shapes) == 4
    assert saved.manifest.batching == "enabled" and len(saved.call_modules()) == 1 and jaxship.check("m", target="max")
    unpinned = {
        node.op for owner, node in stored.reachable(saved, ["serving_default"]) if not owner and node.device != HOST
    }
    assert unpinned == {"BatchFunction", "StatefulPartitionedCall", "VarHandleOp"}
    assert (
        jaxship.retarget("m", "moved", target="max", verify=True).verification.ok
        and not jaxship.diff("m", "moved").breaking
    )
    loaded = tf.saved_model.load(str(saved.folder))
    assert_close(loaded.signatures["serving_default"](text=["Ships it.", "no"], scale=2.0)["sums"], expected["sums"])
    assert json.loads(cli("bench", "m", "--clients", 2, "--seconds", 0.1, "--json").stdout)["shapes"] > 4


@pytest.mark.parametrize(("length", "constraints", "width"), [("8", [], 8), ("s", ["mod(s, 4) == 0", "s <= 12"], 4)])
@pytest.mark.long
def test_rows_take_a_length_that_the_function_allows(length, constraints, width, vocabulary):
    result = export(lambda ids: ids, {"ids": f"i32[b,{length}]"}, None, constraints, tokenizer=vocabulary, verify=True)
    assert jaxship.run(result, ["it"])["output_0"].tolist() == [[2, 5, 3] + [1] * (width - 3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end"), [("openai-community/gpt2", 50256), ("google-bert/bert-base-cased", 102), ("google-t5/t5-small", 1)]
)
def test_ids_come_back_as_the_librarys_text_up_to_the_end_token(name, end):
    file = hf_hub_download(name, "tokenizer.json")
    compiled = tokenizers.Tokenizer.from_file(file).compile()
    inputs = {"ids": "i32[b,4]", "given": "i32[b,12]"}
    result = export(lambda ids, given: {"reply": given}, inputs, tokenizer=file, decode="reply", target=OLDEST)
    rows = np.random.default_rng(1).integers(0, [[400], [28000]] * 50, (100, 12))
    rows[::3, 7], rows[1, 0], rows[2, 3] = end, -1, 10**6
    expected = [
        compiled.decode([n for n in (row[: row.index(end)] if end in row else row) if n >= 0]) for row in rows.tolist()
    ]
    assert [text.decode() for text in jaxship.run(result, {"text": [""] * 100, "given": rows})["reply"]] == expected


def test_labels_need_no_tokenizer_and_no_tensorflow_in_python():
    Path("config.json").write_text(json.dumps({"id2label": {"1": "yes", "0": "no"}}))
    code = """
        import sys, jaxship
        model = jaxship.Model(lambda x: {"top": x}, inputs={"x": "i32[b,2]"})
        jaxship.export(model, "m", labels={"top": "config.json"}, verify=True)
        print({"tensorflow", "tokenizers"} & set(sys.modules))
    """
    assert python(code).strip() == "set()"
    assert jaxship.run("m", [[1, 0], [-1, 2]])["top"].tolist() == [[b"yes", b"no"], [b"", b""]]


@quick
def test_labels_as_people_write_them():
    Path("labels.txt").write_bytes(b"\xef\xbb\xbfcat\r\nbig, dog \r\n\r\n")
    Path("list.json").write_text('["cat", "big, dog"]')
    for given in ('cat, "big, dog",', "labels.txt", Path("list.json"), {1: "big, dog", 0: "cat"}, ("cat", "big, dog")):
        assert label_files.parse(given) == ["cat", "big, dog"]
    for given, words in (
        (write("gap.txt", "a\n\nb"), "empty line"),
        ("absent.json", "does not exist"),
        ([1], "strings"),
    ):
        with pytest.raises(jaxship.UsageError, match=words):
            label_files.parse(given)


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ({"x": "i32[b,s]"}, {}, "the function takes x=i32"),
        ({"ids": "i32[b,s]"}, {}, "--constraint 's <= 512'"),
        ({"ids": "i32[b,2]"}, {}, "no room for text"),
        ({"ids": "f32[b,8]"}, {}, "cannot hold ids"),
        ({"ids": "i32[b,s]", "weights": "f32[s]"}, {}, "'weights'"),
        ({"ids": "i32[b,8]"}, {"decode": "output0"}, "did you mean 'output_0'"),
        ({"ids": "i32[b,8]"}, {"decode": "output_0", "end_token": "<end>"}, "no token '<end>'"),
        ({"ids": "i32[b,8]"}, {"tokenizer": None, "pairs": True}, "need a --tokenizer"),
        ({"ids": "i32[b,8]"}, {"tokenizer": "pyproject.json"}, "cannot read the tokenizer"),
    ],
)
@quick
def test_mistakes(inputs, options, words, vocabulary):
    write("pyproject.json", "{}")
    with pytest.raises(jaxship.JaxshipError, match=words):
        export(lambda *x: jnp.int32(x[0]), inputs, **{"tokenizer": vocabulary} | options)


@quick
def test_without_the_extra_the_error_says_what_to_install(vocabulary, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(jaxship.UsageError, match=r"pip install 'jaxship\[text\]'"):
        export(lambda ids: ids, {"ids": "i32[b,8]"}, tokenizer=vocabulary)

import codecs
from pathlib import Path

import numpy as np
import pytest

import jaxship
from helpers import SPREAD, call, cli_json, export, files, long, python, quick
from jaxship.features.fingerprint import fingerprint
from jaxship.features.vocabulary import Vocabulary

WORDS = ["paris", "new york", "\u6771\u4eac", " spaced ", "a\tb", "[x]"]


def strings(values):
    return np.vectorize(str.encode, [object])(np.array(values, object))


def words(name="words.txt", entries=WORDS):
    Path(name).write_text("\n".join(entries) + "\n", encoding="utf-8")
    return name


@pytest.mark.parametrize("release", SPREAD)
@pytest.mark.parametrize("buckets", [long(None), 5])
def test_ids_are_those_of_keras_at_any_rank(release, buckets):
    import keras

    inputs = {"one": "string[]", "many": "i64[b,2,2]"}
    vocabulary = {"one": words(), "many": words("copy.txt")}
    options = {"vocabulary": vocabulary, "unknown_buckets": buckets, "target": release, "verify": True}
    result = export(lambda one, many: {"first": one, "rest": many}, inputs, **options)
    sent = strings([*WORDS, "", "Paris", "paris\r", "x" * 200, "[UNK]", "spaced"]).reshape(3, 2, 2)
    answer = call(result, one=np.array(b"new york", object), many=sent)
    layer = keras.layers.StringLookup(vocabulary=WORDS, num_oov_indices=buckets or 1)
    assert answer["rest"].tolist() == np.asarray(layer(sent.tolist())).tolist()
    assert answer["first"] == (buckets or 1) + 1
    assert len([name for name in files(result) if name.startswith("assets/")]) == 1


def test_the_fingerprint_is_tensorflows_at_every_length():
    import tensorflow as tf

    texts = [np.random.default_rng(size).bytes(size) for size in range(300)]
    assert list(map(fingerprint, texts)) == tf.fingerprint(texts).numpy().view("<u8").ravel().tolist()


@quick
@pytest.mark.parametrize(
    "content", [b"a\r\nb\r\n", codecs.BOM_UTF8 + b"a\nb", "a\r\nb".encode("utf-16"), b"a\rb\r", b"a\nb\n\n\n"]
)
def test_a_file_reads_the_same_however_it_was_saved(content):
    Path("v.txt").write_bytes(content)
    assert Vocabulary.read("v.txt").content == b"a\nb\n"


@quick
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb\nc\r\nb\na", "line 4 .* repeats 'b', which is on line 2"),
        (b"a\n\nb", "line 2 .* empty"),
        (b"", "no entr"),
    ],
)
def test_a_fault_in_a_file_names_its_line(content, message):
    Path("v.txt").write_bytes(content)
    with pytest.raises(jaxship.JaxshipError, match=message):
        Vocabulary.read("v.txt")


@quick
@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("i32[b]", {"vocabulary": {"xx": "words.txt"}}, "vocabulary for 'xx', but no such input"),
        ("f32[b]", {"vocabulary": {"x": "words.txt"}}, "cannot hold ids"),
        ("i8[b]", {"vocabulary": {"x": "words.txt"}, "unknown_buckets": 125}, "cannot hold ids up to 130"),
        ("i32[b]", {"vocabulary": {"x": "words.txt"}, "unknown_buckets": 0}, "whole number from 1"),
        ("i32[b]", {"unknown_buckets": 2}, "needs a --vocabulary"),
        ("i32[b]", {"pass_through": {"x": "string[b]"}}, "clients send it as i32"),
        ("i32[b]", {"pass_through": {"output_0": "string[b]"}}, "an output has that name"),
    ],
)
def test_options_that_do_not_fit_are_refused(spec, options, message):
    words()
    with pytest.raises(jaxship.JaxshipError, match=message):
        export(lambda x: x, {"x": spec}, **options)


@pytest.mark.long
def test_ten_million_entries_export_without_tensorflow_and_load():
    with open("large.txt", "w") as file:
        file.writelines(f"item-{number}\n" for number in range(10**7))
    python("""
        import sys, jaxship
        model = jaxship.Model(lambda x: x, inputs={"x": "i32[b]"})
        jaxship.export(model, "m", vocabulary={"x": "large.txt"}, unknown_buckets=2, tf_example=True)
        assert "tensorflow" not in sys.modules
    """)
    assert call("m", x=strings(["item-9999999", "item-0"]))["output_0"].tolist() == [10**7 + 1, 2]


@pytest.mark.long
def test_one_changed_entry_is_drift():
    def publish(base, entries, **options):
        table = np.arange(5001, dtype=np.float32)
        vocabulary = {"x": words(entries=entries)}
        return export(lambda p, x: p[x], {"x": "i32[b]"}, table, base=base, vocabulary=vocabulary, **options)

    entries = [f"item {number}" for number in range(5000)]
    publish("m", entries)
    entries[1234] = "another"
    with pytest.raises(jaxship.JaxshipError, match=r"(?s)moved by 1.24e\+03.*vocabulary of input 'x' has changed"):
        publish("m", entries, max_drift=1)
    publish("other", entries)
    assert [change["subject"] for change in cli_json("diff", "m", "other", "--no-run")["changes"]] == ["vocabulary"]

"""The ops that TF Serving links: allowed by the gate, and run from their own wheels."""

import importlib
import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from uv import find_uv_bin

import jaxship
from helpers import call, export
from jaxship.formats import SavedModel, layout
from jaxship.formats.wire_pb2 import NodeDef
from jaxship.hlo.gate import tensorflow_ops
from jaxship.runtime.process import Runtime
from jaxship_versions import all_targets, find_target

TEXTS = ["the quick fox", "Lazy DOGS sleep", ""]


def accepted_by(op):
    return [target.name for target in all_targets() if not tensorflow_ops.problems([NodeDef(op=op)], (), target)]


@pytest.mark.quick
def test_the_gate_follows_the_versions_that_each_image_links():
    every = [target.name for target in all_targets()]
    assert accepted_by("SentencepieceOp") == accepted_by("SimpleMLCreateModelResource") == every
    node = NodeDef(op="TFText>RoundRobinTrim", attr={"N": {"i": 1}, "T": {"type": 3}, "Tsplits": {"type": 9}})
    assert tensorflow_ops.problems([node], (), find_target("2.19"))
    assert not tensorflow_ops.problems([node], (), find_target("2.20"))
    assert accepted_by("SimpleMLModelTrainer") == []


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """TF Text's Python package, for the TensorFlow that is installed."""
    import tensorflow as tf

    folder = tmp_path_factory.mktemp("text")
    requirement = "tensorflow-text==" + find_target(tf.__version__).op_wheels["tensorflow-text"]
    command = [find_uv_bin(), "pip", "install", "--no-deps", "--python", sys.executable, "--target", folder]
    subprocess.run([*command, requirement], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("tensorflow_text")


def tokenizing(tokenize, **options):
    """Export a model that returns the ids of `tokenize`, plus one."""
    import tensorflow as tf

    from jaxship.tf import Processor

    def preprocess(texts):
        return {"ids": tf.cast(tokenize(texts).to_tensor(-1, shape=[None, 16]), tf.int32)}

    processor = Processor(preprocess, inputs={"text": "string[b]"})
    model = jaxship.Model(lambda ids: {"next": ids + 1}, inputs={"ids": "i32[b,16]"}, preprocess=processor)
    return jaxship.export(model, "m", verify=True, **options)


def ids_from(path):
    rows = call(path, {"text": np.array([each.encode() for each in TEXTS], object)})["next"] - 1
    return [row[row >= 0].tolist() for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["tf-2.14", "tf-2.18", "tf-2.22"])
def test_a_processor_tokenizes_with_sentencepiece(text, release):
    import sentencepiece

    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS * 9), model_writer=stored, vocab_size=30, hard_vocab_limit=False, minloglevel=2
    )
    path = tokenizing(text.SentencepieceTokenizer(stored.getvalue()).tokenize, target=release)
    assert ids_from(path) == sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue()).encode(TEXTS)


@pytest.mark.slow
def test_an_op_whose_library_does_not_load_is_exported_but_cannot_be_verified(text):
    tokenizer = text.FastWordpieceTokenizer(["[UNK]", "the", "fox", "sleep"])
    assert ids_from(tokenizing(tokenizer.tokenize, target="tf-2.18")) == [[1, 0, 2], [0, 0, 3], []]
    assert jaxship.check("m", target="tf-2.19").ok
    with pytest.raises(jaxship.JaxshipError, match="FastWordpieceTokenizeWithOffsets") as raised:
        jaxship.verify("m", targets=["tf-2.19"])
    assert "--url" in raised.value.fix


@pytest.mark.slow
def test_a_decision_forests_op_loads():
    shutil.copytree(export(lambda x: x + 1, {"x": "f32[2]"}), "theirs")
    model = SavedModel("theirs")
    model.meta.graph_def.node.add(name="forest", op="SimpleMLCreateModelResource")
    Path("theirs", layout.GRAPH).write_bytes(model.proto.SerializeToString())
    with Runtime().for_model(model).start() as process:
        answer = process.load(model.folder).call(model.meta.signature_def["serving_default"], {"x": np.ones(2, "f4")})
    assert answer["output_0"].tolist() == [2, 2]

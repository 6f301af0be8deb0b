"""What the rest of TensorFlow's world does with an export."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jaxship
from benchmarks import exporters, models
from helpers import assert_close, export, long, randn
from jaxship.formats import SavedModel

W, X = randn(4, 3), randn(2, 4)


def network(w, x):
    return {"scores": jnp.tanh(x @ w), "best": (x @ w).max(1)}


def lite(result, **inputs):
    flat = tf.lite.TFLiteConverter.from_saved_model(str(result.path)).convert()
    return tf.lite.Interpreter(model_content=flat).get_signature_runner()(**inputs)


def test_tflite_converts_a_batch_of_any_size():
    assert_close(lite(export(network, {"x": "f32[b,4]"}, W, buckets=False), x=X), network(W, X))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MiniLM", "ResNet-18", long("DistilGPT-2")])
def test_tflite_converts_the_examples(name, tmp_path):
    model = exporters.jaxship_model(models.benchmark(name), models.weights_file(name, tmp_path))
    request = {"x": randn(1, 224, 224, 3)}
    if "ids" in model.inputs:
        request = {"ids": np.int32([[464, 3139, 286, 4881, 318]]), "mask": np.ones((1, 5), np.int32)}
    expected = jax.jit(model.fn)(jax.tree.map(np.asarray, model.params), *request.values())
    assert_close(lite(export(model.fn, request, model.params), **request), expected, 1e-4)


def test_tensors_have_the_names_that_tensorflow_gives_them():
    def names(path):
        signature = SavedModel(path).meta.signature_def["serving_default"]
        return {key: info.name for infos in (signature.inputs, signature.outputs) for key, info in infos.items()}

    module = tf.Module()
    module.w = tf.Variable(W)
    own = tf.function(lambda x: {"scores": x @ module.w, "best": x}, input_signature=[tf.TensorSpec([2, 4], name="x")])
    tf.saved_model.save(module, "own", signatures=own)
    another = {"a": jaxship.Signature(network, {"x": "f32[1,4]"})}
    result = jaxship.export(jaxship.Model(network, W, {"x": "f32[b,4]"}, signatures=another), "m", buckets={"b": [4]})
    assert names(result) == names("own")
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        tf.compat.v1.saved_model.load(session, ["serve"], str(result.path))
        assert_close(session.run("StatefulPartitionedCall:1", {"serving_default_x:0": X}), network(W, X)["scores"])


@pytest.mark.long
def test_saved_model_cli_shows_and_runs_it():
    def tool(*arguments):
        command = [Path(sys.executable).with_name("saved_model_cli"), *arguments, "--dir", "m/1"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    export(network, {"x": "f32[b,4]"}, W)
    np.save("x.npy", X)
    assert "name: serving_default_x:0" in tool("show", "--all")
    tool("run", "--tag_set", "serve", "--signature_def", "serving_default", "--inputs", "x=x.npy", "--outdir", "out")
    assert_close(np.load("out/scores.npy"), network(W, X)["scores"])


def test_python_loads_a_model_that_draws_keys():
    result = export(lambda key: jax.random.normal(key, (4,)), {"key": "key[]"}, fresh_key="key")
    draw = tf.saved_model.load(result).signatures["serving_default"]
    assert not np.array_equal(draw()["output_0"], draw()["output_0"])

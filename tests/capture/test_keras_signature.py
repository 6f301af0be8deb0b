"""A built Keras model brings its own inputs, and its outputs keep their layers' names."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import jaxship
from helpers import assert_close, call, cli, randn, write
from jaxship.capture import boundary, frameworks

X = randn(3, 4)


def inputs_of(model):
    return frameworks.own_inputs(model, None, lambda _: None)


def outputs_of(model, **inputs):
    callee = frameworks.bind(model, None, lambda _: None)
    return boundary.name_outputs(callee.call(callee.weights, inputs))


def test_a_ranker_needs_no_declared_inputs():
    ids = keras.Input((None,), name="ids", dtype="int32")
    dense = keras.Input((4,), name="dense")
    hidden = layers.Concatenate()([ops.sum(layers.Embedding(8, 2)(ids), axis=1), dense])
    model = keras.Model([ids, dense], [layers.Dense(1, name="price")(hidden), layers.Dense(3, name="kind")(hidden)])
    result = jaxship.export(jaxship.Model(model), "m")
    history = np.int32([[1, 2], [3, 4], [5, 7]])
    price, kind = model([history, X])
    assert_close(call(result, ids=history, dense=X), {"price": price, "kind": kind})
    assert inputs_of(model) == {"ids": "int32[b,s]", "dense": "float32[b,4]"}


def test_the_command_line_needs_no_input():
    code = """
        import keras
        model = keras.Sequential([keras.Input((4,), name="x"), keras.layers.ReLU(name="positive")])
    """
    cli("export", write("net.py", code) + ":model", "-o", "m")
    assert_close(call("m", x=X), {"positive": np.maximum(X, 0)})


def test_open_axes_share_a_size_only_where_the_model_needs_it():
    a, b, a_mask, b_mask, alone = (keras.Input((None,), name=name) for name in ("a", "b", "a_mask", "b_mask", "alone"))
    score = ops.sum(a * a_mask, 1) + ops.sum(b * b_mask, 1) + ops.sum(alone, 1)
    specs = inputs_of(keras.Model([a, b, a_mask, b_mask, alone], score))
    assert list(specs.values()) == [f"float32[b,{name}]" for name in ("s", "s2", "s", "s2", "s3")]


def test_keys_name_the_inputs_and_generated_names_are_not_used():
    first, second, third = keras.Input((4,)), keras.Input((4,)), keras.Input((4,), batch_size=3)
    total = first - 2 * second + 5 * third
    assert list(inputs_of(keras.Model({"user": {"age": first}, "items": [second, third]}, total))) == [
        "user.age",
        "items.0",
        "items.1",
    ]
    nested = keras.Model([[first, second], third], total)
    assert inputs_of(nested) == {"input_0": "float32[b,4]", "input_1": "float32[b,4]", "input_2": "float32[3,4]"}
    assert_close(outputs_of(nested, input_0=X, input_1=X * X, input_2=-X), {"output_0": -4 * X - 2 * X * X})


def test_output_names():
    x = keras.Input((2, 2), name="x")
    sequence, state = layers.GRU(2, return_state=True, return_sequences=True, name="memory")(x)
    listed = keras.Model(x, [layers.Dense(1)(state), sequence, state, layers.Dense(1, name="score")(state)])
    rows = randn(3, 2, 2)
    expected = dict(zip(["output_0", "memory_0", "memory_1", "score"], listed(rows)))
    assert_close(outputs_of(listed, x=rows), expected)
    assert list(outputs_of(keras.Model(x, {"key": layers.Dense(1, name="layer")(x)}), x=rows)) == ["key"]


class Subclassed(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, features):
        return self.layer(features["x"])


def test_a_subclassed_model_takes_what_it_was_built_on_unless_that_may_be_ids():
    model = Subclassed(layers.Dense(2))
    model({"x": X})
    assert inputs_of(model) == {"features": {"x": "float32[b,4]"}}
    embedding = Subclassed(layers.Embedding(8, 2))
    embedding({"x": np.int32([[1]])})
    with pytest.raises(jaxship.UsageError, match="--input 'features="):
        inputs_of(embedding)

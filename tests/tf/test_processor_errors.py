"""An error in a processor shows its cause and the user's line."""

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jaxship
from helpers import line_of
from jaxship.tf import Processor


def wrong_names(text):
    return {"value": tf.strings.to_number(text)}


def wrong_type(text):
    return tf.strings.length(text)


def bad_operation(text):
    return tf.strings.to_number(text) + tf.strings.length(text)


class Unready(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} is {why}")


@tf.function
def nested(text):
    raise Unready("the table", "missing")


def missing_key(outputs):
    return outputs["logits"]


def parse(text):
    return tf.strings.to_number(text)


def failure(options=None, **processors):
    with pytest.raises(jaxship.JaxshipError) as caught:
        jaxship.export(jaxship.Model(jnp.sin, inputs={"x": "f32[b]"}, **processors), "m", **(options or {}))
    assert "in user code" not in str(caught.value)
    return caught.value


@pytest.mark.parametrize(
    ("function", "cause", "line"),
    [
        (wrong_names, "it returns ['value']", line_of(wrong_names, 0)),
        (wrong_type, "returns i32[b] for 'x'", line_of(wrong_type, 0)),
        (bad_operation, "TypeError: Input 'y' of 'AddV2' Op has type int32", line_of(bad_operation)),
        (lambda text: nested(text), "Unready: the table is missing", line_of(nested.python_function, 2)),
    ],
)
def test_a_preprocessor(function, cause, line):
    error = failure(preprocess=Processor(function, {"text": "string[b]"}))
    assert cause in str(error) and error.location.endswith(line)


def test_a_postprocessor():
    error = failure(postprocess=Processor(missing_key))
    assert error.detail == "KeyError: 'logits'" and error.location.endswith(line_of(missing_key))


def test_an_op_that_fails_on_an_example():
    examples = [{"text": np.array([b"twelve"], object)}]
    error = failure({"examples": examples}, preprocess=Processor(parse, {"text": "string[b]"}))
    assert "twelve" in str(error) and line_of(parse) in str(error)

import numpy as np
import pytest

import jaxship
from helpers import assert_close, call


def strings(*values):
    return np.array([[value.encode()] for value in values], object)


@pytest.mark.long
def test_lookup_layers_at_the_inputs_give_their_own_ids():
    import keras
    from keras import layers

    city = keras.Input((1,), dtype="string", name="city")
    user = keras.Input((1,), dtype="int64", name="user")
    age = keras.Input((1,), name="age")
    lookups = {
        "plain": (layers.StringLookup(vocabulary=["rome", "", "a\nb"]), city),
        "masked": (layers.StringLookup(vocabulary=["oslo", "rome"], mask_token="", num_oov_indices=3), city),
        "hashed": (layers.Hashing(50, mask_value="oslo"), city),
        "salted": (layers.Hashing(50, salt=[3, 4]), city),
        "number": (layers.IntegerLookup(vocabulary=[2**40, -5], num_oov_indices=3, mask_token=0), user),
        "digits": (layers.Hashing(50), user),
    }
    embedding = layers.Embedding(50, 2)
    outputs = {name: embedding(layer(x)) for name, (layer, x) in lookups.items()}
    model = keras.Model([city, user, age], outputs | {"twice": age * 2})
    result = jaxship.export(jaxship.Model(model), "m", buckets={"b": [8]}, tf_example=True)

    inputs = jaxship.inspect(result.path)["signatures"]["serving_default"]["inputs"]
    assert inputs == {"city": "string[b,1]", "user": "i64[b,1]", "age": "f32[b,1]"}
    sent = {"city": strings("rome", "", "oslo", "a\nb", "?"), "user": np.array([[2**40], [-5], [0], [-7], [2**40 + 1]])}
    expected = {name: embedding(np.asarray(layer(sent[x.name]))) for name, (layer, x) in lookups.items()}
    ages = np.ones((5, 1), np.float32)
    assert_close(call(result, sent, age=ages), expected | {"twice": 2 * ages})


@pytest.mark.long
def test_a_sequential_model_without_unknown_ids_takes_ragged_records():
    import keras
    from keras import layers

    lookup = layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=0)
    total = layers.Lambda(lambda x: x.sum(1), output_shape=(3,), name="total")
    model = keras.Sequential(
        [keras.Input((None,), dtype="string", name="words"), lookup, layers.Embedding(2, 3), total]
    )
    result = jaxship.export(jaxship.Model(model), "m", tf_example=True, verify=True)
    table = np.asarray(model.layers[1].embeddings)
    answer = jaxship.run(result.path, {"examples": [{"words": ["b", "a"]}, {}]}, signature="examples")
    assert_close(answer["total"], np.stack([table.sum(0), 0 * table[0]]))
    with pytest.raises(jaxship.JaxshipError, match="not in its vocabulary"):
        jaxship.run(result.path, {"words": [["c"]]})


def test_a_lookup_layer_elsewhere_is_refused():
    import keras

    x = keras.Input((1,), dtype="int32")
    model = keras.Model(x, keras.layers.Hashing(4, name="late")(x + 1))
    with pytest.raises(jaxship.JaxshipError, match="'late' is a Hashing that is not at the model's inputs"):
        jaxship.export(jaxship.Model(model), "m")

import equinox as eqx
import flax.linen as linen
import haiku as hk
import jax
import keras
import numpy as np
import pytest
from flax import nnx

import jaxship
from helpers import assert_close, call, export, randn, variables

X, INPUTS, KEY = randn(5, 4), {"x": "f32[b,4]"}, jax.random.key(0)


def notice(result, text):
    return any(text in item for item in result.notices)


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])
        self.tied = self.layers[0]

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.tied(x)

    def encode(self, x):
        return self.layers[0](x)


def test_nnx_in_training_mode_is_exported_for_inference_and_left_untouched():
    model = Nnx()
    model(X)
    before = jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey))))
    result = jaxship.export(
        jaxship.Model(model, inputs=INPUTS, signatures={"encode": jaxship.Signature(model.encode, INPUTS)}),
        "m",
        fold=False,
    )
    assert result.notices == ("the model was in training mode and is exported for inference; your object is unchanged",)
    assert not model.layers[2].deterministic
    assert_close(nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey))), before, 0)
    assert set(variables(result)) == {
        "layers/0/kernel",
        "layers/0/bias",
        *(f"layers/1/{n}" for n in ("mean", "var", "scale", "bias")),
    }
    model.eval()
    assert_close(call(result, x=X), model(X))
    assert_close(call(result, x=X, signature="encode"), model.encode(X))
    nested = export(
        lambda p, x: p["net"](x) * p["scale"], INPUTS, {"net": model, "scale": np.float32(2)}, base="nested"
    )
    assert not nested.notices and "net/layers/0/kernel" in variables(nested)
    assert_close(call(nested, x=X), 2 * model(X))


def test_nnx_state_that_the_answer_depends_on_is_refused():
    class Counting(nnx.Module):
        def __init__(self):
            self.calls, self.rngs = nnx.Variable(jax.numpy.zeros(())), nnx.Rngs(noise=0)

        def __call__(self, x):
            self.calls[...] += 1
            return x * self.calls[...] + jax.random.normal(self.rngs.noise(), x.shape)

    model = Counting()
    with pytest.raises(jaxship.JaxshipError, match="each call updates: 'calls', 'rngs/noise/count'"):
        export(model, INPUTS)
    assert model.calls[...] == 0


def test_a_closed_over_nnx_model_that_trains_is_refused_with_a_remedy():
    model = Nnx()
    with pytest.raises(jaxship.JaxshipError, match="pass it as the function"):
        export(lambda x: model(x), INPUTS)


def test_linen():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train=True):
            return linen.Dropout(0.5, deterministic=not train)(
                linen.BatchNorm(use_running_average=not train)(linen.Dense(3)(x))
            )

    state = Net().init(KEY, X, train=False)
    for result in (export(Net(), INPUTS, state), export(Net().apply, INPUTS, state), export(Net().bind(state), INPUTS)):
        assert result.notices == ("the model is called for inference, with train=False",)
        assert "params/Dense_0/kernel" in variables(result)
        assert_close(call(result, x=X), Net().apply(state, X, train=False))


def test_equinox_takes_one_example_or_a_batch():
    model = eqx.nn.Sequential([eqx.nn.MLP(4, 3, 8, 1, key=KEY), eqx.nn.Dropout(0.5)])
    result = export(model, INPUTS, verify=True, platforms="cpu")
    assert notice(result, "training mode") and notice(result, "mapped over") and not model[1].inference
    assert any(name.startswith("layers/0/layers/1/weight") for name in variables(result))
    assert_close(call(result, x=X), jax.vmap(model[0])(X))
    assert_close(call(export(model[0], {"x": "f32[4]"}), x=X[0]), model[0](X[0]))


def test_equinox_with_state():
    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="ema")
    _, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(X, state)
    result = export(model, {"x": "f32[4]"}, state)
    assert_close(call(result, x=X[0]), eqx.nn.inference_mode(model)(X[0], state)[0])


def test_haiku():
    def net(x, is_training=True):
        return hk.BatchNorm(True, True, 0.9)(hk.Linear(3)(x), is_training)

    stateful, plain = hk.transform_with_state(net), hk.without_apply_rng(hk.transform(lambda x: hk.Linear(3)(x)))
    params, state = stateful.init(KEY, X)
    state = stateful.apply(params, state, None, X)[1]
    result = export(stateful, INPUTS, (params, state))
    assert result.notices == ("the model is called for inference, with is_training=False",)
    assert_close(call(result, x=X), stateful.apply(params, state, None, X, False)[0], 1e-4)
    result = export(plain, INPUTS, plain.init(KEY, X))
    assert set(variables(result)) == {"linear/w", "linear/b"}
    assert_close(call(result, x=X), plain.apply(plain.init(KEY, X), X))


def test_keras():
    first, second = keras.Input((4,)), keras.Input((4,))
    hidden = keras.layers.Dropout(0.5)(
        keras.layers.BatchNormalization()(keras.layers.Dense(3, name="head")(first - second))
    )
    model = keras.Model([first, second], {"score": hidden})
    result = export(model, {"a": "f32[b,4]", "b": "f32[b,4]"}, verify=True, platforms="cpu")
    assert "head/kernel" in variables(result) and not result.notices
    assert_close(call(result, a=X, b=X * X), model([X, X * X]))


def test_keras_inputs_with_names_are_matched_by_name():
    inputs = {name: keras.Input((4,), name=name) for name in "ab"}
    result = export(keras.Model(inputs, inputs["a"] - inputs["b"]), {"b": "f32[n,4]", "a": "f32[n,4]"})
    assert_close(call(result, a=X, b=3 * X), -2 * X)


def test_linen_modules_in_fields_are_set_for_inference_too():
    net = linen.Sequential([linen.BatchNorm(use_running_average=False)])
    result = export(net, INPUTS, net.init(KEY, X))
    assert notice(result, "training mode")
    assert_close(call(result, x=X), X, 1e-4)


def test_equinox_with_a_fixed_batch_of_the_feature_size_and_a_scalar():
    class Scaled(eqx.Module):
        w: jax.Array

        def __call__(self, x, scale):
            return self.w @ x * scale

    result = export(Scaled(randn(4, 4, seed=1)), {"x": "f32[4,4]", "scale": "f32[]"})
    assert_close(call(result, x=X[:4], scale=np.float32(2)), 2 * X[:4] @ randn(4, 4, seed=1).T)


def test_the_arrays_of_a_partitioned_equinox_model_with_dropout_are_parameters():
    model = eqx.nn.inference_mode(eqx.nn.MultiheadAttention(2, 4, dropout_p=0.5, key=jax.random.key(0)))
    arrays, rest = eqx.partition(model, eqx.is_array)
    x = randn(3, 4)
    result = export(lambda arrays, x: eqx.combine(arrays, rest)(x, x, x), {"x": "f32[3,4]"}, arrays)
    assert_close(call(result, x=x), model(x, x, x))

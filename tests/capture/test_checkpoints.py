"""Save with the framework, export from the file, and compare with the live model."""

import json
import os
from pathlib import Path

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization, traverse_util
from flax.training import checkpoints
from safetensors.numpy import save_file

import jaxship
from helpers import assert_close, call, export, randn

X, INPUTS, KEY = randn(3, 4), {"x": "f32[b,4]"}, jax.random.key(0)


def with_orbax(tree):
    with ocp.StandardCheckpointer() as saver:
        saver.save(Path("saved").absolute(), tree)
    return "saved"


def with_msgpack(tree):
    Path("saved.msgpack").write_bytes(serialization.to_bytes(tree))
    return "saved.msgpack"


def with_flax_checkpoints(tree):
    for step, saved in ((9, jax.tree.map(jnp.zeros_like, tree)), (10, tree)):
        checkpoints.save_checkpoint(os.path.abspath("run"), saved, step, keep=2)
    return "run"


def with_msgpack_shards(tree):
    flat, places = traverse_util.flatten_dict(serialization.to_state_dict(tree), sep="/"), {}
    for index in range(2):
        part = {name: flat[name] for name in list(flat)[index::2]}
        places |= dict.fromkeys(part, shard := f"flax_model-{index}.msgpack")
        Path(shard).write_bytes(serialization.to_bytes(traverse_util.unflatten_dict(part, sep="/")))
    Path("flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": places}))
    return "."


def served(fn, path):
    return call(export(fn, INPUTS, jaxship.load_params(path)), x=X)


class Deep(nnx.Module):
    def __init__(self, rngs, noisy):
        split = nnx.with_partitioning(nnx.initializers.normal(1), (None, None))
        with jax.set_mesh(jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))):
            self.first = nnx.Linear(4, 4, rngs=rngs, kernel_init=split)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(12)])
        self.norm, self.tied = nnx.BatchNorm(4, momentum=0.5, rngs=rngs), self.layers[10]
        self.key = nnx.Variable(KEY) if noisy else None

    def __call__(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + jnp.tanh(layer(x))
        return self.tied(self.norm(x)) + (0 if self.key is None else jax.random.normal(self.key[...], (4,)))


@pytest.mark.parametrize(
    ("save", "pure"), [(with_orbax, False), (with_orbax, True), (with_msgpack, True), (with_msgpack_shards, True)]
)
def test_nnx(save, pure):
    model = Deep(nnx.Rngs(0), noisy=save is with_orbax)
    model(X)
    model.eval()
    graph, state = nnx.split(model)
    path = save(nnx.to_pure_dict(state) if pure else state)

    def replaced(weights, x):
        abstract = jax.eval_shape(lambda: state)
        nnx.replace_by_pure_dict(abstract, weights)
        return nnx.merge(graph, abstract)(x)

    for fn in (lambda weights, x: nnx.merge(graph, weights)(x), *[replaced] * pure):
        assert_close(served(fn, path), model(X), 1e-4)


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        tied = linen.Dense(4, kernel_init=linen.with_partitioning(linen.initializers.normal(1), (None, "model")))
        for _ in range(12):
            x = x + jnp.tanh(linen.Dense(4)(tied(x)))
        return linen.BatchNorm(use_running_average=not train, momentum=0.5)(x)


@pytest.mark.parametrize("save", [with_orbax, with_msgpack, with_flax_checkpoints, with_msgpack_shards])
def test_linen(save):
    variables = Linen().init(KEY, X)
    variables |= Linen().apply(variables, X, train=True, mutable="batch_stats")[1]
    path = save(variables)
    for fn in (Linen(), lambda weights, x: Linen().apply(weights, x)):
        assert_close(served(fn, path), Linen().apply(variables, X), 1e-4)


@pytest.mark.parametrize("save", [with_orbax, with_msgpack])
def test_haiku(save):
    def net(x, is_training=True):
        return hk.BatchNorm(True, True, 0.5)(hk.nets.MLP([4] * 12, activation=jnp.sin)(x), is_training)

    transformed = hk.transform_with_state(net)
    params, state = transformed.init(KEY, X)
    state = transformed.apply(params, state, None, X)[1]
    loaded = jaxship.load_params(save({"params": params, "state": state}))
    result = export(transformed, INPUTS, (loaded["params"], loaded["state"]))
    assert_close(call(result, x=X), transformed.apply(params, state, None, X, False)[0], 1e-3)


@pytest.mark.parametrize("save", [with_orbax, with_msgpack])
def test_equinox_as_a_list_of_leaves(save):
    model = eqx.nn.MLP(4, 4, 4, 12, jnp.sin, key=KEY)
    arrays, static = eqx.partition(model, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    def fn(weights, x):
        return jax.vmap(eqx.combine(structure.unflatten(jax.tree.leaves(weights)), static))(x)

    assert_close(served(fn, save(leaves)), jax.vmap(model)(X))


def test_keras_from_its_own_file():
    layers = [keras.layers.Dense(4, "tanh") for _ in range(12)]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.BatchNormalization(momentum=0.5)])
    model(X, training=True)
    model.save("saved.keras")
    assert_close(call(export(keras.saving.load_model("saved.keras"), INPUTS), x=X), model(X))


def test_numbered_keys_are_still_text():
    loaded = jaxship.load_params(with_msgpack([np.int32([n]) for n in range(12)]))
    assert np.asarray(loaded["10"]) == 10 and json.dumps(sorted(loaded)[-2:]) == '["10", "11"]'


def manager(**options):
    return ocp.CheckpointManager(Path("run").absolute(), options=ocp.CheckpointManagerOptions(**options))


@pytest.mark.parametrize(
    "options",
    [
        {"step_prefix": "checkpoint"},
        {"step_format_fixed_length": 6},
        {"temporary_path_class": ocp.path.atomicity.CommitFileTemporaryPath},
    ],
)
def test_the_step_is_the_one_that_orbax_calls_the_latest(options):
    with manager(**options) as saver:
        for step in (9, 10, 11):
            saver.save(step, args=ocp.args.StandardSave({"w": np.full(1, step)}))
    (last,) = Path("run").glob("*11")
    if "temporary_path_class" in options:
        (last / "commit_success.txt").unlink()
    else:
        last.rename(f"{last}.orbax-checkpoint-tmp")
    with manager(**options) as reader:
        assert np.asarray(jaxship.load_params("run")["w"]) == reader.latest_step() == 10


def skipped(kind):
    entry = {
        "key_metadata": [{"key": "w", "key_type": 2}],
        "value_metadata": {"value_type": kind, "skip_deserialize": True},
    }
    Path("_METADATA").write_text(json.dumps({"tree_metadata": {"('w',)": entry}}))


def test_an_aggregated_weight_is_read_or_refused_and_is_never_none():
    skipped("jax.Array")
    with pytest.raises(jaxship.JaxshipError, match="cannot read"):
        jaxship.load_params(".")
    Path("checkpoint").write_bytes(serialization.to_bytes({"w": X}))
    np.testing.assert_array_equal(jaxship.load_params(".")["w"], X)


@pytest.mark.parametrize(
    ("file", "marker", "folder"),
    [("old/checkpoint", "PLACEHOLDER://", "old"), ("checkpoint_3", "//GDAPlaceholder:", "checkpoint_3_gda")],
)
def test_a_placeholder_stands_for_an_array_beside_the_file(file, marker, folder):
    import tensorstore

    store = {"driver": "zarr", "kvstore": {"driver": "file", "path": os.path.abspath(f"{folder}/a.w")}}
    tensorstore.open(store, create=True, shape=X.shape, dtype=X.dtype).result().write(X).result()
    Path(file).write_bytes(serialization.to_bytes({"a": {"w": f"{marker}a.w", "b": X[0]}}))
    assert_close(served(lambda p, x: x * p["a"]["w"][1] + p["a"]["b"], "."), X * X[1] + X[0])


@pytest.mark.parametrize("kind", ["e4m3fnuz", "e5m2fnuz"])
def test_fnuz_floats(kind):
    w = np.float32([0.5, -2, 3, 16]).astype(getattr(ml_dtypes, f"float8_{kind}"))
    save_file({"w": w}, "w.safetensors")
    assert_close(served(lambda p, x: x * p["w"].astype(x.dtype), "w.safetensors"), X * w.astype(np.float32))

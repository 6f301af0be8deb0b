"""However a loop takes its layers from a stack, each becomes a variable, and the answers are JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import SPREAD, assert_close, call, export, long, module_of, quick, randn
from jaxship import passes
from jaxship.capture.weights import memory
from jaxship.core import Source, regrouped
from jaxship.formats import SavedModel, joined_weights, tensors
from jaxship.passes import stacks, unstacking
from jaxship.release import weight_changes

WIDTH = 72
X = randn(3, WIDTH)
INPUTS = {"x": f"f32[b,{WIDTH}]"}
ON_ONE_DEVICE = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), jax.P())


def stack(*turns):
    matrices = {name: randn(*turns, WIDTH, WIDTH, seed=seed) / 12 for seed, name in enumerate("qk")}
    return matrices | {"b": randn(*turns, WIDTH)}


def layer(x, own):
    return jnp.tanh((x @ own["q"].T) * jnp.cos(x @ own["k"].T) + own["b"]), x.sum(1)


def each(change, params):
    return jax.tree.map(change, params)


def scanned(p, x, body=layer):
    return lax.scan(body, x, p)[0]


def indexed(p, x, index=lambda i: i, first=0):
    return lax.fori_loop(first, len(p["b"]), lambda i, x: layer(x, each(lambda w: w[index(i)], p))[0], x)


def taken(p, x):
    def body(x, i):
        return layer(x, each(lambda w: jnp.take(w, i, axis=0), p))

    return lax.scan(body, x, jnp.arange(4), reverse=True)


def in_blocks(p, x):
    return lax.scan(lambda x, block: lax.scan(layer, x, block, reverse=True), x, p)


def indexed_twice(p, x):
    return lax.fori_loop(0, 2, lambda i, x: indexed(each(lambda w: w[i], p), x), x)


def generating(p, x):
    wide = each(lambda w: w.astype(np.float32), p)
    return lax.while_loop(lambda state: state[0] < 2, lambda state: (state[0] + 1, scanned(wide, state[1])), (0, x))[1]


def first_apart(p, x):
    return scanned(each(lambda w: w[1:], p), layer(x, each(lambda w: w[0], p))[0])


def skipping(p, x):
    def body(x, own):
        return lax.cond(own["b"][0] > 0, lambda: layer(x, own)[0], lambda: -x), None

    return scanned(p, x, body)


def sharded(p, x):
    return scanned(p, x, lambda x, own: layer(*lax.with_sharding_constraint((x, own), ON_ONE_DEVICE)))


NARROW = each(lambda w: w.astype(jnp.bfloat16), stack(4))
FORMS = {
    "indexed": (indexed, stack(4)),
    "indexed from the end": (lambda p, x: indexed(p, x, lambda i: -1 - i), stack(4)),
    "indexed in part": (lambda p, x: indexed(p, x, lambda i: 4 - i, first=1), stack(5)),
    "taken": (taken, stack(4)),
    "indexed twice": (indexed_twice, stack(2, 2)),
    "in blocks": (in_blocks, stack(2, 2)),
    "in blocks of blocks": (lambda p, x: scanned(p, x, lambda x, own: in_blocks(own, x)), stack(2, 1, 2)),
    "reshaped to blocks": (lambda p, x: in_blocks(each(lambda w: w.reshape(2, 2, *w.shape[1:]), p), x), stack(4)),
    "cast before a loop": (generating, NARROW),
    "along the second axis": (
        lambda p, x: scanned(each(lambda w: jnp.moveaxis(w, 1, 0), p), x),
        each(lambda w: np.moveaxis(w, 0, 1), stack(4)),
    ),
    "first apart": (first_apart, stack(4)),
    "in a branch": (skipping, stack(4)),
    "sharded": (sharded, stack(4)),
}


def matrices(result):
    """The shape of each stored weight that is no smaller than a layer."""
    saved = SavedModel(result)
    joined = joined_weights.read(saved)
    found = [part.shape for parts in joined.values() for part in parts]
    found += [tensors.shape_of(entry.shape) for name, entry in saved.variables.items() if name not in joined]
    shapes = [tuple(size for size in shape if size > 1) for shape in found]
    return [shape for shape in shapes if np.prod(shape) >= WIDTH**2]


@pytest.mark.parametrize("form", FORMS)
@quick
def test_each_layer_is_stored_on_its_own(form, monkeypatch):
    monkeypatch.setattr("jaxship.passes.folding._MAX_WORKING_BYTES", 3 * 4 * WIDTH**2)  # As for a large model.
    fn, params = FORMS[form]
    assert matrices(export(fn, INPUTS, params)) == [(WIDTH, WIDTH)] * 8


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize("form", [form if form in ("taken", "reshaped to blocks") else long(form) for form in FORMS])
def test_the_answers_are_those_of_jax(form, target):
    fn, params = FORMS[form]
    result = export(fn, INPUTS, params, target=target)
    assert_close(call(result, x=X), fn(each(jnp.asarray, params), X), 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("form", ["indexed", "in blocks", "cast before a loop", "sharded"])
def test_layers_are_stored_in_8_bits(form):
    fn, params = FORMS[form]
    result = export(fn, INPUTS, params, weights_dtype="int8", buckets={"b": [4]})
    assert matrices(result) == [(WIDTH, WIDTH)] * 8 and "int8_weights" in result.passes
    assert_close(call(result, x=X), fn(each(jnp.asarray, params), X), 0.2)


@pytest.mark.long
@pytest.mark.parametrize(("turns", "loops"), [((2, 3), 2), ((4, 2), 1)])
def test_blocks_of_many_layers_stay_loops(turns, loops, monkeypatch):
    monkeypatch.setattr(stacks, "_MAX_UNROLLED_TURNS", 3)
    monkeypatch.setattr(unstacking, "_MIN_SWITCHED_BYTES", 0)
    result = export(in_blocks, INPUTS, stack(*turns))
    assert len(module_of(result).ops("stablehlo.while")) == loops
    assert matrices(result) == [(WIDTH, WIDTH)] * 2 * np.prod(turns)
    assert_close(call(result, x=X), in_blocks(stack(*turns), X), 1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, x: indexed(p, x, lambda i: i + 1),
        long(lambda p, x: indexed(p, x, lambda i: i - 1)),
        long(lambda p, x: indexed(p, x, lambda i: 2 * i)),
        long(lambda p, x: indexed(p, x, lambda i: i * (x[0, 0] > 9))),
        long(lambda p, x: scanned(each(lambda w: w[1:], p), scanned(each(lambda w: w[:3], p), x))),
    ],
)
def test_a_stack_stays_whole_if_its_layers_are_not_taken_once_each(fn):
    result = export(fn, INPUTS, stack(4))
    assert matrices(result) == [(4, WIDTH, WIDTH)] * 2
    assert_close(call(result, x=X), fn(each(jnp.asarray, stack(4)), X), 1e-4)


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x, n: lax.fori_loop(0, n, lambda i, x: jnp.tanh(x @ w[i].T), x),
        long(lambda w, x, n: x @ jnp.take(w, n, axis=0, mode="clip")),
    ],
)
def test_a_layer_that_the_request_chooses_is_copied_apart_from_its_product(fn, target):
    weights = stack(4)["q"]
    result = export(fn, INPUTS | {"n": "i32[]"}, weights, target=target, buckets={"b": [4]})
    module = module_of(result)
    assert {op.parent.name for op in module.ops("stablehlo.dot_general")} == {"stablehlo.case"}
    assert result.padding == {"b": "proved"}
    assert_close(call(result, x=X, n=np.int32(3)), fn(jnp.asarray(weights), X, 3), 1e-4)


@quick
def test_blocks_are_compared_with_a_version_that_keeps_their_stack_whole():
    def fn(w, x):
        return scanned(w, x, lambda x, block: lax.scan(lambda x, own: (jnp.tanh(x @ own), None), x, block))

    weights = stack(2, 3)["q"]
    changed = weights.copy()
    changed[1, 2] *= 2
    whole = SavedModel(export(fn, INPUTS, weights, fold=False))
    assert not weight_changes.summary(whole, SavedModel(export(fn, INPUTS, weights)))
    ((_, share),) = weight_changes.largest(whole, SavedModel(export(fn, INPUTS, changed)))
    assert share == pytest.approx(np.linalg.norm(weights[1, 2]) / np.linalg.norm(changed), rel=1e-4)


@pytest.mark.parametrize("limit", [8, 100, 2**20])
@quick
def test_a_rearranged_stack_is_read_in_pieces(limit, monkeypatch):
    monkeypatch.setattr(regrouped, "CHUNK_BYTES", limit)
    monkeypatch.setattr(regrouped, "_GATHERED_BYTES", 2 * limit)
    array = randn(5, 3, 4)
    source = memory.source_of(array, "")
    for axis in range(3):
        moved = np.moveaxis(array, axis, 0)
        np.testing.assert_array_equal(regrouped.Restacked("", source, axis=axis).read(), moved)
        np.testing.assert_array_equal(regrouped.Restacked("", source, axis=axis, reverse=True).read(), moved[::-1])
    in_chunks = regrouped.Restacked("", source, axis=0)
    spans = [range(3, 4), range(2), range(1, 3)]
    slices = regrouped.slices(in_chunks, "", spans)
    for span in spans * 2:
        np.testing.assert_array_equal(slices[span].read(), array[span])


class Counting(Source):
    """A weight that counts how often it is read, and how often to its end."""

    def __init__(self, array):
        super().__init__("w", array.shape, array.dtype)
        self.array = array
        self.begun = 0
        self.finished = 0

    def chunks(self):
        self.begun += 1
        yield from self.array
        self.finished += 1


@quick
def test_the_slices_of_a_stack_are_read_in_one_go():
    source = Counting(randn(40, 3))
    slices = regrouped.slices(source, "", [range(first, first + 2) for first in range(1, 36, 3)])
    for span, part in slices.items():
        found = [layer.read() for layer in regrouped.layers(part, "")]
        np.testing.assert_array_equal(found, source.array[span])
    assert source.begun == source.finished == 1


@quick
def test_a_reversed_stack_is_not_read_once_for_each_layer(monkeypatch):
    monkeypatch.setattr(regrouped, "_GATHERED_BYTES", 1)
    source = Counting(randn(100, 3))
    np.testing.assert_array_equal(regrouped.Restacked("", source, axis=0, reverse=True).read(), source.array[::-1])
    assert source.begun == 8


def plain(w, x):
    return scanned(w, x, lambda x, own: (jnp.tanh(x @ own), None))


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: plain(w[:2], x) @ w[2] + plain(w[3:], x),
        lambda w, x: scanned(w.reshape(2, 3, WIDTH, WIDTH), x, lambda x, block: (plain(block, x), None)),
    ],
)
@quick
def test_a_version_that_has_no_layers_has_the_same_weights(fn, monkeypatch):
    weights = stack(6)["q"]
    new = SavedModel(export(fn, INPUTS, weights))
    later = {"restack_layers", "unroll_blocks", "flatten_weights", "unstack_layers"}
    monkeypatch.setattr(passes, "PASSES", [each for each in passes.PASSES if each.name not in later])
    old = SavedModel(export(fn, INPUTS, weights))
    assert len(old.variables) < len(new.variables) == 6
    assert not weight_changes.summary(old, new) and not weight_changes.summary(new, old)


@pytest.mark.parametrize("other", [{"index": lambda i: 3 - i}, long({"first": 1})])
@quick
def test_no_request_copies_a_whole_stack_that_two_loops_take_in_different_ways(other):
    result = export(lambda p, x: indexed(p, indexed(p, x), **other), INPUTS, stack(4))
    module = module_of(result)
    copies = [op.results[0].type.shape for name in ("reverse", "slice") for op in module.ops(f"stablehlo.{name}")]
    assert not [shape for shape in copies if shape[1:] == [WIDTH, WIDTH]]
    assert matrices(result) == [(4, WIDTH, WIDTH)] * 2

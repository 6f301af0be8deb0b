"""Weights that are packed, merged and unstacked give the same answers, and keep their names."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxship
from helpers import SPREAD, assert_close, call, cli, export, long, module_of, quick, randn, variables
from jaxship import passes
from jaxship.capture.weights import memory
from jaxship.core import regrouped
from jaxship.formats import SavedModel, joined_weights
from jaxship.hlo import branches
from jaxship.passes import stacks, unstacking
from jaxship.passes.folded import Folded
from jaxship.release import weight_changes

WIDTH = 80
X = randn(3, WIDTH)
INPUTS = {"x": f"f32[b,{WIDTH}]"}
LAYER = {name: randn(WIDTH, WIDTH, seed=seed) / 9 for seed, name in enumerate("qkv")}
MODEL = LAYER | {f"bias{index}": randn(WIDTH, seed=index) for index in range(40)} | {"var": randn(3) ** 2}


def projections(p, x):
    q, k, v = (x @ p[name].T for name in "qkv")
    return jnp.tanh(q * k + v)


def model(p, x):
    return projections(p, x + sum(x * p[f"bias{index}"] for index in range(40)) / 9) * lax.rsqrt(p["var"]).sum()


def products(result):
    module = module_of(result)
    on_cuda = branches.reachable(module, ("cuda", "cpu"), "cuda")
    return sorted(op.results[0].type.shape[-1] for op in module.ops("stablehlo.dot_general") if op in on_cuda)


def names(result):
    return {part["name"] for weight in jaxship.inspect(result)["weights"] for part in weight["parts"] or [weight]}


@pytest.mark.parametrize(
    "options",
    [{}, long({"weights_dtype": "int8"}), long({"weights_dtype": "bfloat16"}), long({"precision": "bfloat16"})],
    ids=str,
)
def test_a_model_is_packed_and_merged(options):
    result = export(model, INPUTS, MODEL, **options)
    assert len(SavedModel(result).variables) == 2 and products(result) == [3 * WIDTH]
    expected = model(MODEL, X)
    assert_close(call(result, x=X), expected, 0.03 * np.abs(expected).max() if options else 1e-4)


@quick
def test_weights_are_listed_and_compared_by_name_also_with_a_version_that_has_a_variable_for_each(monkeypatch):
    changed = MODEL | {"k": MODEL["k"] * 2, "bias7": MODEL["bias7"] * 1.25}
    same, new = (export(model, INPUTS, params) for params in (MODEL, changed))
    monkeypatch.setattr(passes, "PASSES", [each for each in passes.PASSES if not each.regroups_weights])
    apart = SavedModel(export(model, INPUTS, MODEL))
    assert names(same) == set(apart.variables) and len(apart.variables) == len(MODEL)
    assert not weight_changes.summary(apart, SavedModel(same))
    for old in (apart, SavedModel(same)):
        found = weight_changes.largest(old, SavedModel(new))
        assert found == [("k:transpose", pytest.approx(0.5)), ("bias7", pytest.approx(0.2))]
    assert "2 changed: bias7, k:transpose" in str(weight_changes.summary(apart, SavedModel(new)))


@pytest.mark.long
def test_inspect_prints_the_names_and_a_retargeted_copy_keeps_them():
    result = export(model, INPUTS, MODEL)
    printed = cli("inspect", jaxship.retarget(result, "copy", target="tf-2.17").path, "--all").stdout
    assert "bias39" in printed and "v:transpose" in printed and "in 2 variables" in printed


@pytest.mark.parametrize("damage", [{"start": 10**9}, {"run": 0}, {"bytes": 4}, {"shape": "x"}])
@quick
def test_a_damaged_list_of_parts_is_refused(damage):
    saved = SavedModel(export(projections, INPUTS, LAYER))
    content = json.loads(saved.file(joined_weights.FILE).read_text())
    next(iter(content.values()))[0] |= damage
    saved.file(joined_weights.FILE).write_text(json.dumps(content))
    with pytest.raises(jaxship.JaxshipError, match="is corrupt"):
        weight_changes.summary(saved, saved)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"bias3": MODEL["bias3"] * np.nan}, {}, "NaN in weight 'bias3'"),
        ({"var": -MODEL["var"]}, {}, "'var:reduce_sum', which is computed from weights alone"),
        long({"v": MODEL["v"] * np.nan}, {"allow_non_finite": False}, "NaN in weight 'v'"),
        ({"bias3": MODEL["bias3"] * 1e6}, {"weights_dtype": "float16"}, "'bias3' holds values that do not fit"),
    ],
)
@quick
def test_a_fault_in_a_part_is_found_and_named(change, options, message):
    with pytest.raises(jaxship.JaxshipError, match=message):
        export(model, INPUTS, MODEL | change, **options)


@pytest.mark.parametrize(
    ("fn", "count"),
    [
        (lambda p, x: jax.vmap(lambda row: (p["q"] @ row) * (p["k"][:8] @ row).sum())(x), 1),
        long(lambda p, x: [x.astype(np.float16) @ p[name].astype(np.float16) for name in "qk"], 1),
        long(lambda p, x: projections({"q": p["a"], "k": p["b"], "v": p["c"]}, projections(p, x)), 2),
        long(lambda p, x: [jnp.einsum("bi,ihd->bhd", x, p[name]) for name in ("four", "two")], 1),
        long(lambda p, x: [jnp.einsum("bi,ihd->bhd", x, p[name].reshape(WIDTH, -1, 8)) for name in "qk"], 1),
        long(lambda p, x: [x @ p[name].reshape(2 * WIDTH, -1)[:WIDTH] for name in "qk"], 1),
        long(lambda p, x: [x[:, :40] @ p[name].reshape(40, -1) for name in "qk"], 2),
        # A weight that is needed alone too would be stored twice.
        (lambda p, x: projections(p, x) @ p["q"], 3),
        long(lambda p, x: (x @ p["q"]) * (x @ p["q"]), 2),
        long(lambda p, x: x @ p["q"] + jnp.dot(x, p["k"], precision="highest") + x[:, ::-1] @ p["v"], 3),
    ],
)
def test_which_products_are_merged(fn, count):
    params = LAYER | dict(zip("abc", -np.stack(list(LAYER.values()))))
    params |= {"four": randn(WIDTH, 4, 8), "two": randn(WIDTH, 2, 8)}
    result = export(fn, INPUTS, params)
    assert len(products(result)) == count
    assert_close(call(result, x=X), jax.tree.map(np.float32, jax.jit(fn)(params, X)), 2e-3)


def stack(turns):
    return {name: randn(turns, WIDTH, WIDTH, seed=seed) / 9 for seed, name in enumerate("qkv")} | {"b": randn(turns, 1)}


def scanned(p, x, **options):
    return lax.scan(lambda x, own: (projections(own, x) + own["b"], x.sum(1)), x, p, **options)


def generating(p, x):
    return lax.fori_loop(0, 2, lambda _, x: scanned(p, x, reverse=True)[0], x)


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize(("fn", "loops"), [(scanned, 0), long(generating, 1)])
def test_a_shallow_scan_is_unrolled_with_a_variable_for_each_layer(fn, loops, target):
    result = export(fn, INPUTS, stack(3), target=target, buckets={"b": [4]})
    assert products(result) == [3 * WIDTH] * 3 and len(module_of(result).ops("stablehlo.while")) == loops
    assert len(variables(result)) == 4 and result.padding == {"b": "proved"}
    assert_close(call(result, x=X), fn(stack(3), X), 1e-4)


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize(
    ("large", "options"),
    [(True, {}), long(False, {}), long(True, {"weights_dtype": "int8"}), long(True, {"fold": False})],
)
def test_a_deep_scan_stays_a_loop(large, options, target, monkeypatch):
    monkeypatch.setattr(stacks, "_MAX_UNROLLED_TURNS", 2)
    if large:
        monkeypatch.setattr(unstacking, "_MIN_SWITCHED_BYTES", 0)
    result = export(lambda p, x: scanned(p, x, reverse=True), INPUTS, stack(3), target=target, **options)
    module = module_of(result)
    assert len(module.ops("stablehlo.while")) == len(module.ops("stablehlo.tanh")) == 1
    matrices = [x.ndim for x in variables(result).values() if x.size >= WIDTH**2]
    assert matrices == ([3] * 3 if "fold" in options else [2] * 3 if large else [3])
    for branch in ("cpu", "cuda"):
        tolerance = 0.3 if "weights_dtype" in options else 1e-4
        assert_close(call(result, x=X, branch=branch), scanned(stack(3), X, reverse=True), tolerance)


@quick
def test_layers_are_compared_with_a_version_that_keeps_their_stack_whole(monkeypatch):
    changed = stack(12)
    changed["k"][10] *= 2
    same, new = (SavedModel(export(scanned, INPUTS, params)) for params in (stack(12), changed))
    monkeypatch.setattr(passes, "PASSES", [each for each in passes.PASSES if not each.regroups_weights])
    whole = SavedModel(export(scanned, INPUTS, stack(12)))
    assert "k:transpose[10]" in names(same.folder) and not weight_changes.summary(whole, same)
    share = np.linalg.norm(changed["k"][10] / 2) / np.linalg.norm(changed["k"])
    for first, second in ((whole, new), (new, whole)):
        assert [change.description for change in weight_changes.summary(first, second)] == ["1 changed: k:transpose"]
        assert weight_changes.largest(first, second) == [("k:transpose", pytest.approx(share, rel=1e-4))]


@pytest.mark.long
def test_a_stack_that_is_needed_whole_is_stored_once():
    def fn(w, x):
        return lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), x, w)[0] * (w * x[0]).mean()

    result = export(fn, INPUTS, stack(3)["q"])
    assert [x.shape for x in variables(result).values()] == [(3, WIDTH, WIDTH)]
    assert_close(call(result, x=X), fn(stack(3)["q"], X))


@pytest.mark.parametrize("chunk_bytes", [16, 100, 2**20])
@pytest.mark.parametrize("axis", [0, 1, 2])
@quick
def test_joined_weights_and_layers_are_read_in_bounded_pieces_and_in_any_order(axis, chunk_bytes, monkeypatch):
    monkeypatch.setattr(regrouped, "CHUNK_BYTES", chunk_bytes)
    arrays = [randn(3, 4, 5), randn(3, 4, 5, seed=1).take([0, 1], axis)]
    joined = regrouped.Joined("both", [memory.source_of(x, "") for x in arrays], axis)
    whole = np.concatenate(arrays, axis)
    np.testing.assert_array_equal(joined.read(), whole)
    layers = regrouped.layers(joined, "both")
    for index in (0, 1, 1, 2, 0, 2):
        assert next(layers[index].chunks()).nbytes <= chunk_bytes
        np.testing.assert_array_equal(layers[index].read(), whole[index])


@quick
def test_writing_the_layers_reads_their_stack_once(monkeypatch):
    reads = []
    chunks = Folded.chunks
    monkeypatch.setattr(Folded, "chunks", lambda source: reads.append(source.shape) or chunks(source))
    export(scanned, INPUTS, stack(12))
    assert reads.count((12, WIDTH, WIDTH)) == 3

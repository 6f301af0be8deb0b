"""A product reads its weight as a matrix, with no reshape in between."""

import jax.numpy as jnp
import pytest
from jax import lax

from helpers import SPREAD, assert_close, call, export, long, module_of, quick, randn, variables
from jaxship.formats import SavedModel
from jaxship.release import weight_changes

X = randn(3, 8, 10)
INPUTS = {"x": "f32[b,8,10]"}


def rows(x):
    return x.reshape(-1, 80)


def attention_like(w, x):
    return jnp.einsum("bhd,ohd->bo", jnp.einsum("bi,ihd->bhd", rows(x), w[0]), w[1]).reshape(x.shape)


CASES = {
    "heads": (attention_like, [(80, 8, 10), (80, 8, 10)], [(80, 80)] * 2),
    "summed in another order": (lambda w, x: jnp.einsum("bhd,dho->bo", x, w[0]), [(10, 8, 60)], [(80, 60)]),
    "on the left": (lambda w, x: lax.dot_general(w[0], x, (((3, 2), (2, 1)), ((), ()))), [(6, 9, 8, 10)], [(54, 80)]),
    "heads first": (lambda w, x: jnp.einsum("bi,hid->bhd", rows(x), w[0]), [(6, 80, 10)], [(80, 60)]),
    "summed at both ends": (lambda w, x: jnp.einsum("doh,bhd->bo", w[0], x), [(10, 60, 8)], [(80, 60)]),
    "indexed": (lambda w, x: rows(x) @ w[0][0] @ w[0][1], [(2, 80, 80)], [(80, 80)] * 2),
    "scanned": (
        lambda w, x: lax.scan(lambda x, own: (attention_like(own, x), None), x, w)[0],
        [(2, 80, 8, 10)] * 2,
        [(80, 80)] * 4,
    ),
    "in a loop": (
        lambda w, x: lax.fori_loop(0, 2, lambda _, x: attention_like(w, x), x),
        [(80, 8, 10)] * 2,
        [(80, 80)] * 2,
    ),
}


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize("case", [case if case == "scanned" else long(case) for case in CASES])
def test_a_weight_is_stored_as_a_matrix(case, target):
    fn, given, stored = CASES[case]
    weights = [randn(*shape, seed=seed) / 9 for seed, shape in enumerate(given)]
    result = export(fn, INPUTS, weights, target=target, buckets={"b": [4]})
    assert [x.shape for x in variables(result).values()] == stored
    module = module_of(result)
    reshaped = [op.operands[0].type.shape for op in module.ops("stablehlo.reshape")]
    assert not set(map(tuple, reshaped)) & set(stored)
    assert_close(call(result, x=X), fn(weights, X), 1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: jnp.einsum("bhd,hdo->bo", x, w)[..., None] + jnp.einsum("bh,hdo->bod", x[..., 0], w),
        long(lambda w, x: jnp.einsum("bhd,hdo->bo", x, w) + (w * x[0, 0, 0]).sum()),
    ],
)
def test_a_weight_that_is_needed_in_two_shapes_is_stored_once(fn):
    weight = randn(8, 10, 60) / 9
    result = export(fn, INPUTS, weight)
    assert [x.shape for x in variables(result).values()] == [weight.shape]
    assert_close(call(result, x=X), fn(weight, X), 1e-4)


@pytest.mark.parametrize("case", ["heads", long("scanned")])
@quick
def test_a_matrix_is_compared_with_a_version_that_keeps_the_axes_of_its_heads(case):
    fn, given, _ = CASES[case]
    weights = [randn(*shape, seed=seed) for seed, shape in enumerate(given)]
    old = SavedModel(export(fn, INPUTS, weights, fold=False))
    assert not weight_changes.summary(old, SavedModel(export(fn, INPUTS, weights)))
    new = SavedModel(export(fn, INPUTS, [2 * weights[0], weights[1]]))
    assert [change.description for change in weight_changes.summary(old, new)] == ["1 changed: 0"]
    assert weight_changes.largest(old, new) == [("0", pytest.approx(0.5))]


@pytest.mark.parametrize(("before", "after"), [((4,), (2, 2)), long((80, 60), (60, 80))])
@quick
def test_a_weight_that_the_user_has_reshaped_is_reported(before, after):
    old, new = (SavedModel(export(lambda w, x: x.sum() * w, INPUTS, randn(*shape))) for shape in (before, after))
    (change,) = weight_changes.summary(old, new)
    assert change.description.startswith("1 reshaped")

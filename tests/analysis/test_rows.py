"""The proof that rows are independent: on programs whose answer is known, and against JAX on generated ones."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxship
from analysis import generated
from helpers import line_of, quick, randn
from jaxship.analysis import rows
from jaxship.capture.trace import capture

W = randn(4, 4)
INPUTS = {"x": "f32[b,s,4]", "i": "i32[b]"}


def mixing(fn, inputs=INPUTS, constraints=()):
    traced = capture({"": jaxship.Signature(fn, inputs, constraints)}, None, print, half_io=False).traces[""]
    return rows.mixing(traced.expanded, [True] * len(inputs))


def independent_in_jax(fn, *arrays):
    """Whether each row's answer is the same alone, in a batch, and in that batch reversed."""
    call = jax.jit(lambda *each: jax.tree.leaves(fn(*each)))
    together, backward = call(*arrays), call(*(x[::-1] for x in arrays))
    alone = [call(*(x[row : row + 1] for x in arrays)) for row in range(len(arrays[0]))]
    for whole, other, *own in zip(together, backward, *alone):
        for found in (other[::-1], np.concatenate(own)):
            if not np.allclose(whole, found, rtol=1e-4, atol=1e-4, equal_nan=True):
                return False
    return True


def each(x):
    return jnp.arange(x.shape[0])


def drawn(generator):
    return jax.vmap(lambda seed: jax.random.uniform(jax.random.split(jax.random.key(seed, impl=generator))[1], (2,)))


def through_a_ref(x, i):
    total = jax.new_ref(jnp.zeros(4))
    total[...] += x.sum((0, 1))
    return x + total[...]


INDEPENDENT = {
    "own row": lambda x, i: x[each(x), i],
    "own row, filled": lambda x, i: x.at[each(x), i + 3].get(mode="fill"),
    "own row, several": lambda x, i: x[each(x)[:, None], i[:, None] + jnp.arange(2)],
    "own row, second": lambda x, i: x.swapaxes(0, 1)[i, each(x)],
    "own row, alone": lambda x, i: x[each(x)],
    "own row, set": lambda x, i: x.at[each(x), i].set(0),
    "own row, counts": lambda x, i: jnp.zeros((x.shape[0], 5)).at[each(x), i].add(1),
    "own row, in a loop": lambda x, i: lax.fori_loop(0, 2, lambda n, y: y.at[each(x), n].add(y[each(x), i]), x),
    "own row, folded": lambda x, i: x.reshape(-1, 4)[each(x.reshape(-1, 4)), x.argmax(-1).ravel()].reshape(x.shape[:2]),
    "take_along_axis": lambda x, i: jnp.take_along_axis(x, i[:, None, None], 1),
    "mapped gather": jax.vmap(lambda x, i: x[i]),
    "mapped scatter": jax.vmap(lambda x, i: x.at[i].add(1)),
    "mapped segment_sum": jax.vmap(lambda x, i: jax.ops.segment_sum(x, x.argmax(1), 3)),
    "mapped slices": jax.vmap(lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (i, 0), (1, 4)), (0, 0))),
    "mapped loop": jax.vmap(lambda x, i: lax.while_loop(lambda c: c[0] < i, lambda c: (c[0] + 1, c[1] * 2), (0, x))),
    "cache update": lambda x, i: lax.dynamic_update_slice(x, x[:, :1], (jnp.int32(0), 1, 0)),
    "folded": lambda x, i: (x.reshape(-1, 4) @ W + W[0]).reshape(x.shape),
    "folded behind": lambda x, i: (x.swapaxes(0, 1).reshape(-1, 4) @ W).reshape(x.shape[1], -1, 4).swapaxes(0, 1),
    "folded heads": lambda x, i: x.mT.reshape(-1, x.shape[1]).cumsum(1).reshape(x.shape[0], 4, -1),
    "repeated for beams": lambda x, i: jnp.repeat(x, 3, 0).max(1).reshape(-1, 3, 4),
    "attention": lambda x, i: jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True),
    "recurrent": lambda x, i: lax.scan(lambda h, y: (jnp.tanh(h @ W + y), h), 0 * x[:, 0], x.swapaxes(0, 1))[0],
    "one at a time": lambda x, i: lax.map(lambda pair: pair[0].sum(0) * pair[1], (x, i)),
    "padded with its edge": lambda x, i: jnp.pad(x, ((0, 0), (1, 2), (0, 0)), mode="edge"),
    "table": lambda x, i: jnp.asarray(W)[i] + jax.nn.one_hot(i, 4),
    "searched": lambda x, i: jnp.searchsorted(jnp.arange(5.0), x),
    "solved": lambda x, i: jnp.linalg.solve(x.mT @ x + jnp.eye(4), x.mT),
    "factorized": lambda x, i: jnp.linalg.qr(x.mT @ x + jnp.eye(4))[1],
    "the same for all": lambda x, i: jnp.ones_like(x) * x.shape[1],
    "threefry keys": lambda x, i: drawn("threefry2x32")(i),
}
MIXING = [
    (lambda x, i: jax.ops.segment_sum(x, i, 9)[i], "indexed"),
    (lambda x, i: jnp.concatenate([i[:1], i[:-1]]), "indexed"),
    (lambda x, i: x[i], "used as a number"),
    (lambda x, i: x[each(x) // 2], "counted"),
    (lambda x, i: x[each(x).astype(jnp.int8) // 2], "counted"),
    (lambda x, i: x[each(x), each(x)], "counted"),
    (lambda x, i: jnp.asarray(W)[each(x)], "counted"),
    (lambda x, i: i + each(x), "counted"),
    (lambda x, i: each(x), "counted"),
    (lambda x, i: i * x.shape[0], "used as a number"),
    (lambda x, i: i + jnp.ones_like(i).sum(), "reduced"),
    (lambda x, i: x.swapaxes(0, 1).reshape(x.shape), "reshaped"),
    (lambda x, i: jnp.broadcast_to(jnp.arange(2)[:, None], (2, x.shape[0])).reshape(-1, 2), "reshaped"),
    (lambda x, i: lax.scan(lambda c, y: (y, c), 0, i)[1], "scanned"),
    (lambda x, i: lax.map(lambda y: y + i.sum(), i), "scanned"),
    (lambda x, i: lax.map(lambda y: y + i[y], i), "scanned"),
    (lambda x, i: lax.while_loop(lambda y: (y < 5).any(), lambda y: y + 1, i), "reduced"),
    (lambda x, i: lax.cond(i[0] > 0, jnp.sin, jnp.cos, x), "used as a number"),
    (lambda x, i: x + jax.random.normal(jax.random.key(0), x.shape), "used by random_bits"),
]
ARRAYS = randn(5, 3, 4), np.int32([2, 0, 1, 1, 0])


@pytest.mark.parametrize("name", INDEPENDENT)
@quick
def test_ordinary_models_are_proved(name):
    assert mixing(INDEPENDENT[name]) is None and independent_in_jax(INDEPENDENT[name], *ARRAYS)


@pytest.mark.parametrize(("fn", "verb"), MIXING)
@quick
def test_each_way_to_mix_is_found_with_its_line(fn, verb):
    found = mixing(fn)
    assert found.verb == verb and not independent_in_jax(fn, *ARRAYS)
    assert os.path.basename(found.operation.location) == (line_of(each) if verb == "counted" else line_of(fn, 0))


@pytest.mark.parametrize("fn", [lambda x, i: drawn("rbg")(i), lambda x, i: drawn("unsafe_rbg")(i), through_a_ref])
@quick
def test_keys_that_draw_together_and_mutable_arrays_mix(fn):
    assert mixing(fn) and not independent_in_jax(fn, *ARRAYS)


@quick
def test_the_batch_is_followed_under_the_name_that_a_constraint_gives_it():
    assert mixing(lambda x: x.reshape(-1, 2)[:, ::-1].ravel(), {"x": "f32[b]"}, ["b == 2*k"]).verb == "reshaped"


def check_generated(seeds):
    proved = 0
    for seed in seeds:
        fn, x = generated.program(seed), randn(4, *generated.ROW, seed=seed)
        if mixing(fn, {"x": f"f32[b,{','.join(map(str, generated.ROW))}]"}) is None:
            proved += 1
            changed = np.concatenate([x[:1] * -3 + 1, x[1:]])
            assert np.array_equal(jax.jit(fn)(x)[1:], jax.jit(fn)(changed)[1:], equal_nan=True), seed
            assert independent_in_jax(fn, x), seed
    assert len(seeds) / 4 < proved < len(seeds)


@quick
def test_a_generated_program_that_is_proved_answers_a_row_alike_in_any_batch():
    check_generated(range(40))


@pytest.mark.long
def test_many_more_generated_programs():
    check_generated(range(40, 400))

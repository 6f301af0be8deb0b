"""Python that depends on a symbolic size gives JAX's answer at every size, or is refused, by every way out."""

import collections
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.export.shape_poly import _DimExpr

import jaxship
from helpers import assert_close, call, export, line_of, quick, randn
from jaxship.capture.trace import capture
from jaxship.formats import SavedModel


def fills_the_last_window(x):
    if x.shape[0] % 8:
        x = jnp.pad(x, (0, 8 - x.shape[0] % 8))
    return x.mean()


@functools.cache
def remembered_factor(size):
    return 5 if size == 3 else 1


@jax.jit
def inner(x):
    return -x if x.shape[0] == 2 else x


BRANCHING = {
    "truth": fills_the_last_window,
    "not": lambda x: -x if not x.shape[0] - 1 else x,
    "equal": lambda x: x * 100 if x.shape[0] == 1 else x + 1,
    "unequal": lambda x: x if x.shape[0] % 2 != 0 else -x,
    "far": lambda x: -x if (x.shape[0] + 3) // 5 == 201 else x,
    "other kinds of number": lambda x: x + (x.shape[0] == np.int64(2)) + 2 * (x.shape[0] == 3.0),
    "only for large values": lambda x: jnp.minimum(x * 1e3, 500) if x.shape[0] == 8 else x * 1e3,
    "shape": lambda x: -x if x.shape == (16,) else x,
    "the twelfth of a tuple": lambda x: -x if x.shape[0] in (*range(40, 51), 16) else x,
    "both at once": lambda x: -x if (x.shape[0] % 2 == 0) & (x.shape[0] % 3 == 0) else x,
    "relies on the size": lambda x: 2 * x.squeeze(0) if x.shape[0] == 1 else x.sum(),
    "cached": lambda x: x * remembered_factor(x.shape[0]),
    "in a jit": lambda x: inner(x) + 1,
    "in a loop": lambda x: jax.lax.fori_loop(0, 3, lambda _, y: y * (2 if y.shape[0] == 3 else 1), x),
}
SIZES = (1, 2, 3, 6, 8, 16, 1003)


@pytest.mark.parametrize("name", BRANCHING)
def test_each_size_takes_its_own_path(name):
    result = export(BRANCHING[name], {"x": "f32[n]"}, platforms="cpu")
    for size in SIZES:
        assert_close(call(result, x=randn(size)), BRANCHING[name](jnp.asarray(randn(size))))


def test_a_remainder_that_a_framework_or_jax_tests_takes_its_own_path():
    import equinox as eqx

    def fn(x):
        pooled = eqx.nn.MaxPool1d(3, 2, use_ceil=True)(x[None])
        slope = jax.grad(lambda y: jnp.abs(jnp.fft.rfft(y)).sum())(x)
        return pooled, jnp.packbits(x > 0), slope

    result = export(fn, {"x": "f32[n]"}, constraints=["n >= 6", "n <= 9"], platforms="cpu")
    for size in (7, 8):
        assert_close(call(result, x=randn(size)), fn(jnp.asarray(randn(size))), 1e-4)


@quick
def test_with_no_bound_a_remainder_that_changes_a_shape_is_refused():
    with pytest.raises(jaxship.JaxshipError, match=r"Python takes another path where mod\(n, 8\) == 0"):
        export(lambda x: jnp.packbits(x > 0), {"x": "f32[n]"})


def test_two_sizes_are_compared_with_each_other():
    def fn(x, y):
        return (x @ y if x.shape == y.shape else x.sum()) * len({x.shape[0], y.shape[0]})

    result = export(fn, {"x": "f32[n]", "y": "f32[m]"})
    for x, y in ((randn(3), randn(3, seed=1)), (randn(3), randn(2))):
        assert_close(call(result, x=x, y=y), fn(x, y))


def test_an_empty_input_takes_its_own_path():
    result = export(lambda x: x.mean() if x.shape[0] else jnp.float32(7), {"x": "f32[n]"}, constraints=["n >= 0"])
    assert [call(result, x=np.ones(size, np.float32))["output_0"] for size in (0, 2)] == [7, 1]


def test_a_single_file_and_convert_take_the_same_paths():
    fn = BRANCHING["equal"]
    export(fn, {"x": "f32[n]"}, base="f.jax", format="jax-export")
    stored = jax.export.deserialize(bytearray(Path("f.jax").read_bytes()))
    for size in (1, 2):
        assert_close(stored.call(randn(size)), fn(randn(size)))
        assert_close(jaxship.tf.convert(fn, polymorphic_shapes=["n"])(randn(size)).numpy(), fn(randn(size)))


FACTORS = {4: 0.5}
LOOKUPS = [
    lambda x: x * {4: 0.5, 256: 0.25}.get(x.shape[0], 1.0),
    lambda x: x * FACTORS.get(x.shape[0] // 1, 1.0),
    lambda x: x * {(4,): 0.5}.get(x.shape, 1.0),
    lambda x: x * (0.5 if x.shape[0] in {4, 256} else 1.0),
    lambda x: x * collections.defaultdict(lambda: 1.0, FACTORS)[x.shape[0]],
    lambda x: x * (next(map(FACTORS.get, x.shape)) or 1.0),
    lambda x: x * (0.5 if set(x.shape) & {4} else 1.0),
    lambda x: x * (0.5 if 4 in set(x.shape) else 1.0),
]


@pytest.mark.parametrize("fn", LOOKUPS)
def test_a_lookup_is_refused_with_its_line_unless_the_size_has_a_bound(fn):
    for options in ({}, {"format": "stablehlo"}):
        with pytest.raises(jaxship.JaxshipError, match="is looked up in a dict or a set") as caught:
            export(fn, {"x": "f32[n]"}, **options)
        assert caught.value.location.endswith(line_of(fn, 0)) and "give a bound" in caught.value.fix
    result = export(fn, {"x": "f32[n]"}, constraints=["n <= 5"], platforms="cpu")
    assert [call(result, x=np.ones(size, np.float32))["output_0"][0] for size in (3, 4)] == [1, 0.5]


@quick
def test_a_path_whose_outputs_have_another_shape_is_refused():
    def fn(x):
        return x[:1] if x.shape[0] % 3 == 0 else x

    with pytest.raises(jaxship.JaxshipError, match=r"another path where mod\(n, 3\) == 0") as caught:
        export(fn, {"x": "f32[n]"})
    assert caught.value.location.endswith(line_of(fn))


def checks(x):
    assert x.shape[0] != 7
    if len({x.shape[0], (x + 1).shape[0]}) != 1 or not x.shape[0] or x.shape[0] == 9:
        raise ValueError("not that size")
    return x


def caches(x, known={}):  # noqa: B006
    if x.shape[0] not in known:
        known[x.shape[0]] = 2.0
    return x * known[x.shape[0]]


def reports(x):
    if x.shape[0] == 1:
        print("a lone row")
    return jax.nn.relu(jnp.roll(x, 0))


@quick
@pytest.mark.parametrize("fn", [checks, caches, reports, lambda x: x * remembered_factor(2 * x.shape[0])])
def test_a_question_that_changes_no_answer_leaves_the_program_as_it_is(fn):
    traced = capture({"": jaxship.Signature(fn, {"x": "f32[n]"})}, None, print, half_io=False).traces[""]
    assert "cond" not in [step.primitive.name for step in traced.expanded.operations] and not traced.plan
    assert not hasattr(_DimExpr, "__bool__")


@quick
def test_a_function_that_branches_on_the_batch_is_not_batched():
    result = export(lambda x: -x if x.shape[0] == 100 else x, {"x": "f32[b]"}, buckets={"b": [4]})
    assert "b is used as a number" in SavedModel(result).manifest.batching


def test_padding_does_not_take_a_request_to_another_path():
    def fn(x):
        return -x if x.shape[1] == 100 else x

    result = export(fn, {"x": "f32[b,n]"}, buckets={"n": [100, 128]})
    for length in (99, 100, 101):
        assert_close(call(result, x=randn(1, length)), fn(randn(1, length)))

"""Functions that ask for a concrete size."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxship
from helpers import OLDEST, assert_close, call, export, line_of, quick, randn, variables
from jaxship.runtime.process import RuntimeFailure

W = randn(4, 4)


def rows_in_python(w, x):
    state, outputs = jnp.zeros(4), []
    for row in range(x.shape[0]):
        outputs.append(state := jnp.tanh(state @ w.T + x[row]))
    return {"all": jnp.stack(outputs), "last": state}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (jnp.tanh(x), x), reverse=True),
        lambda x: (jnp.searchsorted(jnp.sort(x), x / 2, "right"), jnp.interp(x / 2, jnp.sort(x), x)),
        lambda x: lax.scan(lambda total, y: (total + y, total), 0.0, x, unroll=4),
        lambda x: [jnp.pad(x, (3, 1), mode) for mode in ("reflect", "symmetric", "wrap")],
        lambda x: (jnp.convolve(x, x), jnp.polyval(x, 0.5), jnp.hanning(x.shape[0])),
        lambda x: (
            jnp.fft.fft(x),
            jnp.fft.rfft(x, 2 * x.shape[0]),
            jnp.fft.rfftfreq(x.shape[0]),
            jax.random.permutation(jax.random.key(0), x),
        ),
    ],
)
def test_what_needs_no_concrete_size_is_traced_once(fn):
    result = export(fn, {"x": "f32[n]"}, constraints=["n <= 1000"], target=OLDEST)
    for size in (1, 2, 13):
        assert_close(call(result, x=randn(size)), fn(randn(size)), 1e-4)


@quick
def test_jax_is_left_as_it_was_found():
    export(lambda x: lax.associative_scan(jnp.add, x), {"x": "f32[n]"})
    with pytest.raises(NotImplementedError):
        jax.eval_shape(lambda x: lax.associative_scan(jnp.add, x), *jax.export.symbolic_args_specs([W[0]], "n"))


def test_one_trace_for_each_size_over_shared_variables():
    result = export(rows_in_python, {"x": "f32[n,4]"}, W, ["n <= 5"], target=OLDEST, verify=True)
    assert "traced 5 times" in result.notices[0] and len(variables(result)) == 1
    for size in (1, 4, 5):
        assert_close(call(result, x=randn(size, 4)), rows_in_python(W, randn(size, 4)))
    with pytest.raises(RuntimeFailure, match="n <= 5"):
        call(result, x=randn(6, 4))


def test_the_last_bucket_is_a_bound_and_each_size_up_to_it_has_its_trace():
    result = export(rows_in_python, {"x": "f32[n,4]"}, W, buckets={"n": [2, 6]})
    assert any("traced 6 times" in notice and "n <= 6" in notice for notice in result.notices)
    assert_close(call(result, x=randn(3, 4)), rows_in_python(W, randn(3, 4)))


def test_an_output_size_that_python_works_out():
    def halve(x):
        return jax.image.resize(x, (int(x.shape[0] * 0.5), x.shape[1]), "bilinear")

    result = export(halve, {"x": "f32[h,w]"}, constraints=["h >= 2", "h <= 9"])
    assert "each size of h" in result.notices[0]
    assert_close(call(result, x=randn(7, 20)), halve(randn(7, 20)))


@quick
def test_without_a_bound_the_advice_names_the_dimension_and_the_limit():
    with pytest.raises(
        jaxship.JaxshipError, match=r"concrete size for n; .*lax.scan.*give a bound.*n <= 128"
    ) as caught:
        export(rows_in_python, {"x": "f32[n,4]"}, W, ["n <= 129"])
    assert caught.value.location.endswith(line_of(rows_in_python, 2))


def test_a_dimension_may_be_empty():
    def fn(w, x):
        return x @ w, x.sum(0), jnp.concatenate([x, w])

    result = export(fn, {"x": "f32[n,4]"}, W, ["n >= 0"], target=OLDEST, verify=True)
    for size in (0, 3):
        assert_close(call(result, x=randn(size, 4)), fn(W, randn(size, 4)))
    with pytest.raises(jaxship.JaxshipError):
        export(lambda x: x.max(0), {"x": "f32[n,4]"}, constraints=["n >= 0"])

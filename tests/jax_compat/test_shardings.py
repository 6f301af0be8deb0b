"""An export leaves JAX's checks of shardings as it found them."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax._src import api, core, pjit

import jaxship
from helpers import export, quick

pytestmark = quick
KINDS = pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)


def sharded(kind):
    rows = NamedSharding(jax.make_mesh((2,), ("x",), axis_types=(kind,)), P("x"))
    if kind == jax.sharding.AxisType.Explicit:
        return jax.jit(lambda x: jax.reshard(x, rows), in_shardings=NamedSharding(rows.mesh, P()))
    return jax.jit(jnp.negative, in_shardings=rows, out_shardings=rows)


def is_checked(fn):
    try:
        jax.make_jaxpr(lambda x: fn(x))(jax.ShapeDtypeStruct((3,), np.float32))
    except ValueError as error:
        return "divi" in str(error)
    return False


def namespaces():
    return [dict(vars(module)) for module in (api, core, pjit)]


@KINDS
def test_the_very_shapes_that_were_exported_are_checked_again(kind):
    fn, before = sharded(kind), namespaces()
    export(fn, {"x": "f32[3]"})
    assert is_checked(fn) and namespaces() == before


@KINDS
def test_after_an_error_too(kind):
    fn, before = sharded(kind), namespaces()
    with pytest.raises(jaxship.JaxshipError, match="ZeroDivisionError"):
        export(lambda x: (fn(x), 1 / 0), {"x": "f32[3]"})
    assert is_checked(fn) and namespaces() == before


@KINDS
def test_another_thread_is_checked_meanwhile_and_may_export_too(kind):
    fn, checked, before = sharded(kind), [], namespaces()

    def traced(x):
        y = fn(x)
        with ThreadPoolExecutor(1) as pool:
            checked.append(pool.submit(is_checked, fn).result())
            pool.submit(export, fn, {"x": "f32[5]"}, base="other").result()
        return y, fn(jnp.tile(x, 3))

    export(traced, {"x": "f32[3]"})
    assert checked == [True] and namespaces() == before

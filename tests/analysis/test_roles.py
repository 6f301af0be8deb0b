"""The ranges in which a program uses an input as an index or a length."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxship
from helpers import quick, randn
from jaxship.analysis import roles
from jaxship.capture.trace import capture


@quick
@pytest.mark.parametrize(
    ("fn", "ranges"),
    [
        (lambda x, n: x[:, n], [(0, "s - 1")]),
        (lambda x, n: x[jnp.arange(x.shape[0]), n - 1], [(1, "s")]),
        (lambda x, n: x * (jnp.arange(x.shape[1]) < n[:, None]), [(1, "s")]),
        (lambda x, n: jax.nn.one_hot(n, 7), [(0, 6)]),
        (lambda x, n: jax.ops.segment_sum(x, n, 5), [(0, 4)]),
        (lambda x, n: lax.scan(lambda c, i: (c + jnp.asarray(randn(4, 4))[i, 0], None), 0.0, n)[0], [(0, 3)]),
        (lambda x, n: x + (1 - n)[:, None], []),
        (lambda x, n: x * n[:, None], []),
    ],
)
def test_what_an_input_is_used_for(fn, ranges):
    signature = jaxship.Signature(fn, {"x": "f32[b,s]", "n": "i32[b]"})
    region = capture({"": signature}, None, print, half_io=False).traces[""].expanded
    assert roles.roles(region)[1].ranges == ranges

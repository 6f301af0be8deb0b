"""Cholesky factorization."""

import jax.numpy as jnp
from jax import Array

from jaxship.lower.lowerings.linalg import expanded, matrices


def cholesky(a: Array) -> Array:
    """The factor replaces the lower triangle. Like LAPACK, it fails on a zero pivot as on a negative one."""
    factor = expanded.cholesky_p.bind(jnp.tril(a) + matrices.adjoint(jnp.tril(a, -1)))
    packed = jnp.where(matrices.index(a, -2) >= matrices.index(a, -1), factor, a)
    return matrices.nan_unless((matrices.diagonal(factor).real > 0).all(-1), packed)

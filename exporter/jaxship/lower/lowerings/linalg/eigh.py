"""Hermitian eigendecomposition, by Jacobi iteration."""

import jax.numpy as jnp
from jax import Array, lax

from jaxship.lower.lowerings.linalg import expanded, jacobi, matrices

_XLA_OPTIONS = "1,1,100,1.19e-07"  # Lower triangle, sorted, the most sweeps, and the tolerance.


def eigh(a: Array, *, lower: bool, subset_by_index: tuple[int, int] | None = None, **_: object) -> tuple[Array, Array]:
    """Eigenvectors and ascending eigenvalues, from one triangle of `a`."""
    triangle = jnp.tril(a if lower else matrices.adjoint(a))
    finite = jnp.isfinite(triangle).all((-2, -1))
    triangle = jnp.where(finite[..., None, None], triangle, 0)
    triangle = jnp.where(matrices.index(a, -1) == matrices.index(a, -2), triangle.real, triangle)
    scale = matrices.scale(triangle)
    whole = (triangle + matrices.adjoint(jnp.tril(triangle, -1))) / scale
    # XLA skips rotations that are small by the standard of float32, whatever the type.
    vectors, values = (
        _by_rotating_rows(whole) if jnp.finfo(a.dtype).bits > 32 else expanded.eigh_p.bind(whole, config=_XLA_OPTIONS)
    )
    values = values * scale[..., 0]
    if subset_by_index is not None:
        vectors, values = vectors[..., slice(*subset_by_index)], values[..., slice(*subset_by_index)]
    return matrices.nan_unless(finite, vectors), matrices.nan_unless(finite, values)


def _by_rotating_rows(a: Array) -> tuple[Array, Array]:
    """Shifted until it is positive definite, a matrix has its eigenvectors for singular vectors."""
    bound = jnp.abs(a).sum(-1, keepdims=True).max(-2, keepdims=True)
    shifted = a + jnp.where(matrices.index(a, -1) == matrices.index(a, -2), 1.25 * bound + (bound == 0), 0)
    rows = jacobi.orthogonalize(matrices.transpose(shifted), a.shape[-1])
    rows /= jnp.sqrt((jnp.abs(rows) ** 2).sum(-1, keepdims=True))
    values = (jnp.conj(rows) * matrices.matmul(rows, matrices.transpose(a))).real.sum(-1)
    values, order = lax.sort_key_val(values, matrices.index(values, -1))
    return matrices.transpose(jnp.take_along_axis(rows, order[..., None], -2, mode="promise_in_bounds")), values

"""Triangular solve by substitution. XLA's CPU expansion inverts blocks, which loses accuracy when ill-conditioned."""

import jax.numpy as jnp
from jax import Array

from jaxship.lower.lowerings.linalg import matrices
from jaxship.lower.lowerings.linalg.matrices import at, transpose

_BLOCK = 64
_MAX_HALVINGS = 3


def triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Array:
    a = jnp.conj(a) if conjugate_a else a
    if transpose_a == left_side:
        a, lower = transpose(a), not lower
    b = b if left_side else transpose(b)
    if not lower:
        a, b = jnp.flip(a, (-2, -1)), jnp.flip(b, -2)
    x = _forward(a, b, unit_diagonal, _MAX_HALVINGS)
    x = x if lower else jnp.flip(x, -2)
    return x if left_side else transpose(x)


def _forward(a: Array, b: Array, unit_diagonal: bool, halvings: int) -> Array:
    size = a.shape[-1]
    if halvings and isinstance(size, int) and size > _BLOCK:  # Most of the work then goes to matrix products.
        half = size // 2
        top = _forward(a[..., :half, :half], b[..., :half, :], unit_diagonal, halvings - 1)
        rest = b[..., half:, :] - matrices.matmul(a[..., half:, :half], top)
        return jnp.concatenate([top, _forward(a[..., half:, half:], rest, unit_diagonal, halvings - 1)], -2)
    below, pivots = jnp.tril(a, -1), matrices.diagonal(a)[..., None]

    def solve_row(row: Array, x: Array) -> Array:
        value = at(b, row, -2) - (transpose(at(below, row, -2)) * x).sum(-2, keepdims=True)
        return matrices.put(x, value if unit_diagonal else value / at(pivots, row, -2), row, -2)

    solution: Array = matrices.repeat(size, solve_row, jnp.zeros_like(b))
    return solution

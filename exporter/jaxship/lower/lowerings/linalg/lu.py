"""LU factorization with partial pivoting, choosing pivots as LAPACK does."""

import jax.numpy as jnp
from jax import Array, lax

from jaxship.core.dims import Size
from jaxship.jax_compat import jaxprs
from jaxship.lower.lowerings.linalg import matrices, triangular
from jaxship.lower.lowerings.linalg.matrices import at, index

_PANEL = 128
_MAX_HALVINGS = 3


def lu(a: Array) -> tuple[Array, Array, Array]:
    """Both factors in one matrix, the row exchanged at each step, and the permutation that those add up to."""
    factors, pivots = _factor(a, _MAX_HALVINGS)
    return factors, pivots, pivots_to_permutation(pivots, permutation_size=a.shape[-2])


def _factor(a: Array, halvings: int) -> tuple[Array, Array]:
    rows, columns = a.shape[-2:]
    if not (halvings and isinstance(rows, int) and isinstance(columns, int) and min(rows, columns) > _PANEL):
        return _eliminate(a)
    half = min(rows, columns) // 2
    left, first = _factor(a[..., :half], halvings - 1)
    right = _permute(a[..., half:], first)
    flags = {"left_side": True, "lower": True, "transpose_a": False, "conjugate_a": False, "unit_diagonal": True}
    upper = triangular.triangular_solve(left[..., :half, :], right[..., :half, :], **flags)
    corner, second = _factor(right[..., half:, :] - matrices.matmul(left[..., half:, :], upper), halvings - 1)
    factors = jnp.block([[left[..., :half, :], upper], [_permute(left[..., half:, :], second), corner]])
    return factors, jnp.concatenate([first, second + half], -1)


def _permute(a: Array, pivots: Array) -> Array:
    order = pivots_to_permutation(pivots, permutation_size=a.shape[-2])
    return jnp.take_along_axis(a, order[..., None], -2, mode="promise_in_bounds")


def _eliminate(a: Array) -> tuple[Array, Array]:
    steps = jaxprs.min_dim(*a.shape[-2:])

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, pivots = state
        column = at(a, k, -1)
        best = lax.argmax(jnp.where(index(column, -2) >= k, matrices.magnitude(column), -1), a.ndim - 2, jnp.int32)
        a = matrices.swap(a, k, best[..., None], -2)
        row, column = at(a, k, -2), at(a, k, -1)
        pivot = at(row, k, -1)
        multipliers = column / jnp.where(pivot == 0, 1, pivot)  # A zero pivot has only zeros below it.
        updated = jnp.where(index(a, -1) == k, multipliers, a - multipliers * row)
        return jnp.where((index(a, -2) > k) & (index(a, -1) >= k), updated, a), matrices.put(pivots, best, k, -1)

    result: tuple[Array, Array] = matrices.repeat(steps, step, (a, jnp.zeros((*a.shape[:-2], steps), jnp.int32)))
    return result


def pivots_to_permutation(pivots: Array, *, permutation_size: Size) -> Array:
    identity = lax.broadcasted_iota(jnp.int32, (*pivots.shape[:-1], permutation_size), pivots.ndim - 1)
    order: Array = matrices.repeat(pivots.shape[-1], lambda k, p: matrices.swap(p, k, at(pivots, k, -1), -1), identity)
    return order

"""One-sided Jacobi rotations."""

import jax.numpy as jnp
from jax import Array, lax

from jaxship.core.dims import Size
from jaxship.lower.lowerings.linalg import matrices
from jaxship.lower.lowerings.linalg.matrices import first

_MAX_SWEEPS = 60


def orthogonalize(vectors: Array, length: Size) -> Array:
    """Rotate pairs of rows until their first `length` entries are orthogonal. Each round rotates disjoint pairs."""
    *batch, count, width = vectors.shape
    pairs, eps = (count + 1) // 2, jnp.finfo(vectors.dtype).eps
    vectors = first(jnp.pad(vectors, [(0, 0)] * len(batch) + [(0, 1), (0, 0)]), 2 * pairs, -2)
    # A round-robin tournament: seat 0 stays, the others move round, and after a sweep everyone is back.
    seat, last = jnp.arange(2 * pairs), jnp.asarray(2 * pairs - 1)
    previous = jnp.where(seat % 2 == 0, jnp.where(seat == 2, 1, seat - 2), jnp.where(seat == last, seat - 1, seat + 2))
    previous = jnp.where((seat == 0) | (last == 1), seat, previous)
    tolerance = eps * jnp.sqrt(jnp.asarray(length, eps.dtype))

    def rotate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        paired = state[0].reshape(*batch, pairs, 2, width)
        x, y = paired[..., 0, :], paired[..., 1, :]
        xs, ys = first(x, length, -1), first(y, length, -1)
        xx, yy = ((jnp.conj(v) * v).real.sum(-1, keepdims=True) for v in (xs, ys))
        xy = (jnp.conj(xs) * ys).sum(-1, keepdims=True)
        # A row at the level of rounding noise cannot be made orthogonal, and does not need to be.
        active = (jnp.abs(xy) > tolerance * jnp.sqrt(xx) * jnp.sqrt(yy)) & (jnp.minimum(xx, yy) > eps**3)
        size = jnp.where(active, jnp.abs(xy), 1)
        ratio = (yy - xx) / (2 * size)
        tangent = jnp.where(active, jnp.where(ratio < 0, -1, 1) / (jnp.abs(ratio) + jnp.hypot(1, ratio)), 0)
        cosine = 1 / jnp.sqrt(1 + tangent**2)
        sine, phase = cosine * tangent, xy / size
        # As small corrections: a cosine that rounds to 1 would otherwise stretch both rows a little every round.
        half = sine / (1 + cosine)
        rotated = jnp.stack([x - sine * (jnp.conj(phase) * y + half * x), y + sine * (phase * x - half * y)], -2)
        return jnp.take(rotated.reshape(state[0].shape), previous, -2, mode="clip"), state[1] | active.any()

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rotated, moved = matrices.repeat(2 * pairs - 1, rotate, (state[0], jnp.bool_(False)))
        return rotated, moved, state[2] + 1

    start = (vectors, jnp.bool_(True), jnp.int32(0))
    return first(lax.while_loop(lambda state: state[1] & (state[2] < _MAX_SWEEPS), sweep, start)[0], count, -2)

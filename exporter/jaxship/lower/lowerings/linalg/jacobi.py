"""Jacobi rotations. Each round rotates disjoint pairs, and a pair is judged against its own size, not the matrix's."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jaxship.core.dims import Size
from jaxship.lower.lowerings.linalg import matrices
from jaxship.lower.lowerings.linalg.matrices import adjoint, first, index

_MAX_SWEEPS = 60

Rotation: TypeAlias = Callable[[Array], Array]


def orthogonalize(vectors: Array, length: Size) -> Array:
    """Rotate pairs of rows until their first `length` entries are orthogonal."""
    count, eps = vectors.shape[-2], jnp.finfo(vectors.dtype).eps
    tolerance, floor = eps * jnp.sqrt(jnp.asarray(length, eps.dtype)), jnp.finfo(eps.dtype).tiny / eps

    def step(rows: Array, reseat: Array) -> tuple[Array, Array]:
        xs, ys = (first(half, length, -1) for half in _pairs(rows))
        xx, yy = ((jnp.conj(v) * v).real.sum(-1, keepdims=True) for v in (xs, ys))
        xy = (jnp.conj(xs) * ys).sum(-1, keepdims=True)
        # Below the floor, the squares of a row's elements are lost to underflow.
        active = (jnp.abs(xy) > tolerance * jnp.sqrt(xx) * jnp.sqrt(yy)) & (jnp.minimum(xx, yy) > floor)
        return jnp.take(_rotation(xx, yy, xy, active)[0](rows), reseat, -2, mode="clip"), active

    rotated: Array = _sweep(step, _even(vectors, -2), count)
    return first(rotated, count, -2)


def diagonalize(a: Array) -> tuple[Array, Array]:
    """The eigenvalues of a Hermitian matrix of about unit size, in no order, and its eigenvectors as rows."""
    count, info = a.shape[-1], jnp.finfo(a.dtype)
    a = _even(_even(a, -1), -2)
    row, column = index(a, -2), index(a, -1)

    def step(state: tuple[Array, Array], reseat: Array) -> tuple[tuple[Array, Array], Array]:
        a, basis = state
        on, beside = (jnp.where(column == place, a, 0).sum(-1, keepdims=True) for place in (row, row ^ 1))
        (xx, yy), xy = _pairs(on.real), _pairs(beside)[1]
        active = jnp.abs(xy) > jnp.maximum(
            info.eps * jnp.sqrt(jnp.abs(xx)) * jnp.sqrt(jnp.abs(yy)), info.tiny / info.eps
        )
        rotate, shift = _rotation(xx, yy, xy, active)
        # A pair's own block is set, not rotated: that is what keeps a small eigenvalue beside a large one.
        diagonal = jnp.stack([xx - shift, yy + shift], -2).reshape(on.shape)
        a = jnp.where(column == row, diagonal, jnp.where(column == row ^ 1, 0, rotate(adjoint(rotate(a)))))
        a, basis = (jnp.take(x, reseat, -2, mode="clip") for x in (a, rotate(basis)))
        return (jnp.take(a, reseat, -1, mode="clip"), basis), active

    a, basis = _sweep(step, (a, (row == column).astype(a.dtype)), count)
    return first(matrices.diagonal(a).real, count, -1), jnp.conj(first(first(basis, count, -1), count, -2))


def _even(a: Array, axis: int) -> Array:
    """With one more line of zeros along `axis`, if that makes their count even."""
    padded = jnp.pad(a, [(0, int(each == axis % a.ndim)) for each in range(a.ndim)])
    return first(padded, 2 * ((a.shape[axis] + 1) // 2), axis)


def _pairs(rows: Array) -> tuple[Array, Array]:
    paired = rows.reshape(*rows.shape[:-2], rows.shape[-2] // 2, 2, rows.shape[-1])
    return paired[..., 0, :], paired[..., 1, :]


def _rotation(xx: Array, yy: Array, xy: Array, active: Array) -> tuple[Rotation, Array]:
    """What turns each active pair of rows so that its `xy` vanishes, and how much that moves from `xx` to `yy`."""
    size = jnp.where(active, jnp.abs(xy), 1)
    ratio = (yy - xx) / (2 * size)
    tangent = jnp.where(active, jnp.where(ratio < 0, -1, 1) / (jnp.abs(ratio) + jnp.hypot(1, ratio)), 0)
    cosine = 1 / jnp.sqrt(1 + tangent**2)
    sine, phase = cosine * tangent, xy / size
    # As small corrections: a cosine that rounds to 1 would otherwise stretch both rows a little every round.
    half = sine / (1 + cosine)

    def rotate(rows: Array) -> Array:
        x, y = _pairs(rows)
        turned = x - sine * (jnp.conj(phase) * y + half * x), y + sine * (phase * x - half * y)
        return jnp.stack(turned, -2).reshape(rows.shape)

    return rotate, tangent * size


def _sweep(step: Callable[[Any, Array], tuple[Any, Array]], state: Any, count: Size) -> Any:
    """Run `step(state, reseat)` until a whole sweep finds no active pair among `count` rows."""
    seats = 2 * ((count + 1) // 2)
    # A round-robin tournament: seat 0 stays, the others move round, and after a sweep everyone is back.
    seat, last = jnp.arange(seats), jnp.asarray(seats - 1)
    previous = jnp.where(seat % 2 == 0, jnp.where(seat == 2, 1, seat - 2), jnp.where(seat == last, seat - 1, seat + 2))
    previous = jnp.where((seat == 0) | (last == 1), seat, previous)

    def play(_: Array, carried: tuple[Any, Array]) -> tuple[Any, Array]:
        state, active = step(carried[0], previous)
        return state, carried[1] | active.any()

    def sweep(carried: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        state, moved = matrices.repeat(seats - 1, play, (carried[0], jnp.bool_(False)))
        return state, moved, carried[2] + 1

    start = (state, jnp.bool_(True), jnp.int32(0))
    return lax.while_loop(lambda carried: carried[1] & (carried[2] < _MAX_SWEEPS), sweep, start)[0]

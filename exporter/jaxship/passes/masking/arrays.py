"""Padded arrays, and the few things that every rule does with them.

The one invariant: along each axis, an array's true elements come first, and what follows may be anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxship.core.dims import Size
from jaxship.passes.masking import rooms

INDEX = np.dtype(np.int32)


@dataclass(frozen=True)
class Filling:
    """All that lies past the true size on any of these axes holds one value."""

    value: np.ndarray
    axes: frozenset[int]

    def is_of(self, value: np.ndarray) -> bool:
        return self.value.tobytes() == value.tobytes()  # Bits, since NaN equals nothing and -0.0 equals 0.0.


@dataclass
class Padded:
    """A value of the original program, in an array that may be longer. Masking it changes the record in place."""

    array: Any
    shape: tuple[Size, ...]
    """Its true shape, as the original program has it."""
    filling: Filling | None = None
    """What its padding is known to hold."""
    known: np.ndarray | None = None
    """Its elements, if it is a small constant."""
    is_common: bool = False
    """Whether it is known to be the same in every row, as what follows from weights and constants is."""
    summable_axis: int | None = None
    """An axis along which its padding changes no sum. It is zero there, unless every true element is NaN."""

    @property
    def dtype(self) -> Any:
        return jax.typeof(self.array).dtype


def resized(array: Array, shape: Sequence[Size]) -> Array:
    """An array cut or lengthened at the end of each axis."""
    if tuple(jnp.shape(array)) == tuple(shape):
        return array
    amounts = [(0, new - old, 0) for old, new in zip(array.shape, shape, strict=True)]
    return lax.pad(array, lax.full((), 0, array.dtype), amounts)


def resized_along(array: Array, axis: int, length: Size) -> Array:
    return resized(array, with_size(array.shape, axis, length))


def lengthened(array: Array, axis: int, least: Size) -> Array:
    """An array with at least `least` elements along an axis."""
    return resized_along(array, axis, rooms.at_least(array.shape[axis], least))


def with_size(shape: Sequence[Size], axis: int, size: Size) -> tuple[Size, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def positions(length: Size) -> Array:
    return lax.iota(INDEX, length)


def taken(array: Array, axis: int, sources: Array) -> Array:
    """The elements at these places along an axis. A place that is out of range gives the nearest element."""
    array = lengthened(array, axis, 1)
    others = tuple(other for other in range(array.ndim) if other != axis)
    numbers = lax.GatherDimensionNumbers(offset_dims=others, collapsed_slice_dims=(axis,), start_index_map=(axis,))
    return lax.gather(array, lax.expand_dims(sources, [1]), numbers, with_size(array.shape, axis, 1), mode="clip")


def along(vector: Array, axis: int, shape: Sequence[Size]) -> Array:
    """A vector laid along one axis of a shape."""
    return lax.broadcast_in_dim(vector, tuple(shape), (axis,))


def where(condition: Array, array: Array, otherwise: Any) -> Array:
    """`array` where a condition of its shape holds, and a scalar elsewhere. Unlike a product, it lets no NaN by."""
    return lax.select(condition, array, lax.full(array.shape, otherwise, array.dtype))


def all_of(conditions: Iterable[Array]) -> Array:
    first, *others = conditions
    for other in others:
        first = lax.bitwise_and(first, other)
    return first


def as_index(array: Any) -> Array:
    """Integers of any type as `INDEX`. One that is too large for it stays out of range, on the same side."""
    dtype = jax.typeof(array).dtype
    own = jnp.iinfo(dtype)
    wanted = jnp.iinfo(INDEX)
    if own.max > wanted.max:
        array = lax.clamp(np.array(max(own.min, wanted.min), dtype), array, np.array(wanted.max, dtype))
    return lax.convert_element_type(array, INDEX)


def lowest(dtype: Any) -> np.ndarray:
    """The identity of a maximum."""
    return _extreme(dtype, -1)


def highest(dtype: Any) -> np.ndarray:
    """The identity of a minimum."""
    return _extreme(dtype, 1)


def _extreme(dtype: Any, sign: int) -> np.ndarray:
    if dtype == np.bool_:
        return np.array(sign > 0)
    if jnp.issubdtype(dtype, np.complexfloating):
        return np.array(complex(sign * np.inf, sign * np.inf), dtype)
    if jnp.issubdtype(dtype, np.integer):
        return np.array(jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min, dtype)
    infinity = np.array(sign * np.inf).astype(dtype)
    if np.isinf(infinity):
        return infinity
    return np.array(jnp.finfo(dtype).max if sign > 0 else jnp.finfo(dtype).min, dtype)  # Some 8-bit floats have none.

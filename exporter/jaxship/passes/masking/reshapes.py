"""The rule for reshapes.

The axes fall into groups that hold the same elements before and after. Where only a group's outermost axis is padded,
its true elements come first in row-major order, and stay so. Otherwise padding lies among them, and they are gathered.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxship.core.dims import Size
from jaxship.ir.records import Operation
from jaxship.passes.masking import arrays
from jaxship.passes.masking.arrays import Padded
from jaxship.passes.masking.frame import Frame, Rule


class _Group(NamedTuple):
    """The true sizes of neighbouring axes, before and after a reshape."""

    old: Sequence[Size]
    new: Sequence[Size]


def reshape(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    (x,) = operands
    array = x.array
    old_shape = x.shape
    order = operation.params["dimensions"]
    if order is not None:
        array = lax.transpose(array, order)
        old_shape = tuple(old_shape[axis] for axis in order)
    new_shape = operation.outputs[0].shape

    def room(sizes: Sequence[Size]) -> Size:
        return math.prod(frame.rooms.of_shape(sizes))

    groups = _groups(_without_ones(frame, old_shape), _without_ones(frame, new_shape))
    if any(_has_inner_padding(frame, group) or room(group.old) != room(group.new) for group in groups):
        array = lax.reshape(array, [room(group.old) for group in groups])
        for axis, group in enumerate(groups):
            if _has_inner_padding(frame, group):
                array = arrays.taken(array, axis, _sources(frame, group))
            else:
                array = arrays.resized_along(array, axis, room(group.new))
    return [lax.reshape(array, frame.rooms.of_shape(new_shape))]


def _without_ones(frame: Frame, shape: Sequence[Size]) -> list[Size]:
    sizes = [frame.rooms.for_one_row(size) for size in shape]
    return [size for size in sizes if size != 1]


def _groups(old: Sequence[Size], new: Sequence[Size]) -> list[_Group]:
    """The shortest runs of axes whose sizes JAX knows to have the same product."""
    for old_count in range(1, len(old)):
        for new_count in range(1, len(new)):
            starts_agree = math.prod(old[:old_count]) == math.prod(new[:new_count])
            if starts_agree and math.prod(old[old_count:]) == math.prod(new[new_count:]):
                return [_Group(old[:old_count], new[:new_count]), *_groups(old[old_count:], new[new_count:])]
    return [_Group(old, new)]


def _has_inner_padding(frame: Frame, group: _Group) -> bool:
    return any(map(frame.is_padded, [*group.old[1:], *group.new[1:]]))


def _sources(frame: Frame, group: _Group) -> Array:
    """For each place of the flattened new axes, the place in the flattened old ones that it is taken from."""
    new_rooms = frame.rooms.of_shape(group.new)
    places = arrays.positions(math.prod(new_rooms))
    true_old = [frame.size(size) for size in group.old]
    true_new = [frame.size(size) for size in group.new]
    ranks = _renumbered(places, new_rooms, true_new)  # Where each would be, if nothing were padded.
    return _renumbered(ranks, true_old, frame.rooms.of_shape(group.old))


def _renumbered(places: Array, shape: Sequence[Any], other_shape: Sequence[Any]) -> Array:
    """Row-major places in one shape, as the places that have the same coordinates in another."""
    result = jnp.zeros_like(places)
    stride = jnp.asarray(1, arrays.INDEX)
    for size, other_size in zip(shape[:0:-1], other_shape[:0:-1]):
        divisor = jnp.maximum(jnp.asarray(size, arrays.INDEX), 1)
        result += lax.rem(places, divisor) * stride
        places = lax.div(places, divisor)
        stride *= jnp.asarray(other_size, arrays.INDEX)
    return result + places * stride


RULES: dict[str, Rule] = {"reshape": reshape}

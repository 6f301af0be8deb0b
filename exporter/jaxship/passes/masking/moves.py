"""Rules for what moves elements along an axis. Where a place depends on a true size, the elements are gathered."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxship.core.dims import Size
from jaxship.ir.records import Operation
from jaxship.jax_compat import dimensions, jaxprs
from jaxship.passes.masking import arrays
from jaxship.passes.masking.arrays import Padded
from jaxship.passes.masking.frame import Frame, Rule, scalar


def size_as_value(frame: Frame, operation: Operation, _: list[Padded]) -> Sequence[Any]:
    """The result keeps JAX's type for a size, which is a weak one, and has 64 bits under x64."""
    like = jnp.asarray(0)
    return [lax.full_like(like, frame.size(operation.params["dim"], like.dtype))]


def reverse(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    (x,) = operands
    reversed_axes = operation.params["dimensions"]
    padded_axes = frame.padded_axes(x, reversed_axes)
    array = lax.rev(x.array, [axis for axis in reversed_axes if axis not in padded_axes])
    for axis in padded_axes:
        last = frame.size(x.shape[axis]) - 1
        array = arrays.taken(array, axis, last - arrays.positions(array.shape[axis]))
    return [array]


def concatenate(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """The arrays are joined whole, and then each place skips the padding of those before it."""
    axis = operation.params["dimension"]
    (joined,) = frame.apply(operation, [x.array for x in operands])
    if not any(frame.is_padded(x.shape[axis]) for x in operands[:-1]):
        return [joined]
    places = arrays.positions(frame.rooms.of(operation.outputs[0].shape[axis]))
    sources = places
    end = 0
    for x in operands[:-1]:
        end += x.shape[axis]
        if frame.is_padded(x.shape[axis]):
            padding = jnp.asarray(x.array.shape[axis], arrays.INDEX) - frame.size(x.shape[axis])
            sources += jnp.where(places >= frame.size(end), padding, 0)
    return [arrays.taken(joined, axis, sources)]


def tile(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    (x,) = operands
    array = x.array
    counts = list(operation.params["reps"])
    for axis, size in enumerate(operation.outputs[0].shape):
        if counts[axis] != 1 and frame.is_padded(size):
            period = jnp.maximum(frame.size(x.shape[axis]), 1)
            array = arrays.taken(array, axis, lax.rem(arrays.positions(frame.rooms.of(size)), period))
            counts[axis] = 1
    return frame.apply(operation, [array], reps=frame.rooms.of_shape(counts))


def sliced(frame: Frame, array: Array, axis: int, start: Size, stride: Size, size: Size) -> Array:
    """The `size` elements along an axis that begin at `start`, and lie `stride` apart."""
    room = frame.rooms.of(size)
    if frame.is_padded(start) or dimensions.is_symbolic(stride):
        return arrays.taken(array, axis, frame.size(start) + arrays.positions(room) * frame.size(stride))
    start = frame.rooms.of(start)
    stop = start + room * stride
    if (start, stride, stop) == (0, 1, array.shape[axis]):
        return array
    return lax.slice_in_dim(arrays.lengthened(array, axis, stop), start, stop, stride, axis)


def slice_(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    (x,) = operands
    starts = operation.params["start_indices"]
    strides = operation.params["strides"] or [1] * len(starts)
    array = x.array
    for axis, size in enumerate(operation.outputs[0].shape):
        array = sliced(frame, array, axis, starts[axis], strides[axis], size)
    return [array]


def split(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    (x,) = operands
    axis = operation.params["axis"]
    sizes = operation.params["sizes"]
    if not any(map(frame.is_padded, sizes)):
        return frame.apply(operation, [x.array])
    parts = []
    start = 0
    for size in sizes:
        parts.append(sliced(frame, x.array, axis, start, 1, size))
        start += size
    return parts


def spread(frame: Frame, x: Padded, axis: int, before: Size, between: Size, length: Size, value: Any) -> Padded:
    """The true elements along an axis, with `before` places in front and `between` places between each two.

    The axis gets `length` places, and all the others among them hold `value`.
    """
    if frame.is_padded(before) or frame.is_padded(between):
        offsets = arrays.positions(length) - frame.size(before)
        step = frame.size(between) + 1
        sources = lax.div(offsets, step)
        is_element = (offsets >= 0) & (lax.rem(offsets, step) == 0) & (sources < frame.size(x.shape[axis]))
        moved = arrays.taken(x.array, axis, sources)
        return Padded(arrays.where(arrays.along(is_element, axis, moved.shape), moved, value), x.shape)

    array = frame.fill(x, [axis], value)
    before, between = frame.rooms.of_shape([before, between])
    after = length - before - dilated(array.shape[axis], between + 1)
    amounts = [(0, 0, 0)] * array.ndim
    amounts[axis] = (before, after, between)
    return Padded(lax.pad(array, jnp.asarray(value, array.dtype), amounts), x.shape)


def dilated(size: Size, step: Size) -> Size:
    """The length that `size` elements span if they lie `step` apart."""
    if step == 1:
        return size
    return jaxprs.max_dim((size - 1) * step + 1, 0)


def pad(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    x, value = operands
    amounts = []
    for axis, (before, after, between) in enumerate(operation.params["padding_config"]):
        is_untouched = (before, after, between) == (0, 0, 0)
        # What is only added in front leaves the end of the true elements as it is.
        ends_alike = not frame.is_padded(before) and between == 0 and after == 0
        if is_untouched or ends_alike or not any(map(frame.is_padded, (x.shape[axis], before, after, between))):
            amounts.append(frame.rooms.of_shape([before, after, between]))
        else:
            room = frame.rooms.of(operation.outputs[0].shape[axis])
            x = spread(frame, x, axis, before, between, room, scalar(value))
            amounts.append((0, 0, 0))
    if all(each == (0, 0, 0) for each in amounts):
        return [x.array]
    return frame.apply(operation, [x.array, value.array], padding_config=tuple(amounts))


RULES: dict[str, Rule] = {
    "dim_as_value": size_as_value,
    "rev": reverse,
    "concatenate": concatenate,
    "tile": tile,
    "slice": slice_,
    "split": split,
    "pad": pad,
}

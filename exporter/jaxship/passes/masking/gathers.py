"""Rules for reading at an index: it is clamped, or found out of range, by the true size."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxship.core.dims import Size
from jaxship.ir.records import Operation
from jaxship.jax_compat import jaxprs
from jaxship.passes.masking import arrays, moves
from jaxship.passes.masking.arrays import Padded
from jaxship.passes.masking.frame import Frame, NoRule, Rule

OUT_OF_RANGE = -1


def gather(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """An index in the padding may be anything, since XLA keeps every read inside the array."""
    x, indices = operands
    params = operation.params
    window = params["slice_sizes"]
    numbers = params["dimension_numbers"]
    indexed = numbers.start_index_map
    if _is_a_plain_slice(operation, x, indices):
        return [_as_slice(frame, operation, x, indices)]

    array = x.array
    limited = False
    for axis, size in enumerate(x.shape):
        room = frame.rooms.of(window[axis])
        if axis not in numbers.operand_batching_dims and any(map(frame.is_padded, (size, window[axis]))):
            limited = limited or axis in indexed
            if axis in indexed and frame.is_padded(window[axis]) and window[axis] != size:
                room += array.shape[axis]  # Or XLA would move a window whose padding passes the end.
            array = arrays.lengthened(array, axis, room)

    starts = indices.array
    if limited:
        starts = arrays.as_index(starts)
        last_starts = jnp.stack([frame.size(x.shape[axis] - window[axis]) for axis in indexed])
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            starts = jnp.where(starts > last_starts, OUT_OF_RANGE, starts)
        elif params["mode"] in (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS):
            starts = jnp.minimum(starts, last_starts)
        else:
            raise NoRule(operation, [*x.shape, *window])
    return frame.apply(operation, [array, starts], indices_are_sorted=False, unique_indices=False)


def _is_a_plain_slice(operation: Operation, x: Padded, indices: Padded) -> bool:
    """Whether a gather takes one window at a constant start that is in range at every size, as for `x[:, 1:]`."""
    numbers = operation.params["dimension_numbers"]
    if indices.known is None or indices.known.ndim != 1 or numbers.operand_batching_dims:
        return False
    window = operation.params["slice_sizes"]
    starts = zip(numbers.start_index_map, indices.known.tolist())
    return all(_is_in_range(start, window[axis], x.shape[axis]) for axis, start in starts)


def _is_in_range(start: int, window: Size, size: Size) -> bool:
    return start >= 0 and jaxprs.surely(lambda: start + window <= size)


def _as_slice(frame: Frame, operation: Operation, x: Padded, indices: Padded) -> Array:
    assert indices.known is not None
    numbers = operation.params["dimension_numbers"]
    starts = dict(zip(numbers.start_index_map, indices.known.tolist()))
    array = x.array
    for axis, size in enumerate(operation.params["slice_sizes"]):
        array = moves.sliced(frame, array, axis, starts.get(axis, 0), 1, size)
    return lax.squeeze(array, numbers.collapsed_slice_dims)


def dynamic_slice(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    x, *given = operands
    window = list(operation.params["slice_sizes"])
    array = x.array
    starts = []
    for axis, size in enumerate(x.shape):
        start = _clamped(frame, given[axis], window[axis], size)
        if frame.is_padded(window[axis]) and window[axis] != size:
            array = arrays.taken(array, axis, start + arrays.positions(frame.rooms.of(window[axis])))
            start = np.int32(0)
        array = arrays.lengthened(array, axis, frame.rooms.of(window[axis]))
        starts.append(start)
    return frame.apply(operation, [array, *starts])


def dynamic_update_slice(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """An update that has padding is first laid over the whole axis, where a mask keeps what it must not touch."""
    x, update, *given = operands
    array = x.array
    new = update.array
    starts = []
    covered = {}
    for axis, size in enumerate(x.shape):
        window = update.shape[axis]
        start = _clamped(frame, given[axis], window, size)
        if frame.is_padded(window) and window != size:
            sources = arrays.positions(array.shape[axis]) - start
            covered[axis] = (sources >= 0) & (sources < frame.size(window))
            new = arrays.taken(new, axis, sources)
            start = np.int32(0)
        array = arrays.lengthened(array, axis, new.shape[axis])
        starts.append(start)
    if covered:
        is_covered = arrays.all_of(arrays.along(vector, axis, new.shape) for axis, vector in covered.items())
        new = lax.select(is_covered, new, lax.dynamic_slice(array, starts, new.shape, allow_negative_indices=False))
    return frame.apply(operation, [array, new, *starts])


def _clamped(frame: Frame, start: Padded, window: Size, size: Size) -> Any:
    """Where a window really starts."""
    if window == size:
        return np.int32(0)
    if start.known is not None and _is_in_range(int(start.known), window, size):
        return np.int32(start.known)
    index = arrays.as_index(start.array)
    if not frame.is_padded(size) and not frame.is_padded(window):
        return index
    return jnp.clip(index, 0, frame.size(size - window))  # JAX cannot map a `clamp` of which only a bound has rows.


RULES: dict[str, Rule] = {
    "gather": gather,
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": dynamic_update_slice,
}

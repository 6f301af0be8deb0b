"""The rule for scatters: an update is dropped if it is padding, or out of range by the true size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxship.core.dims import Size
from jaxship.ir.records import Operation
from jaxship.jax_compat import axes
from jaxship.passes.masking import arrays
from jaxship.passes.masking.arrays import Padded
from jaxship.passes.masking.frame import Frame, NoRule, Rule
from jaxship.passes.masking.gathers import OUT_OF_RANGE


@dataclass(frozen=True)
class _Scatter:
    """Where the updates go."""

    numbers: lax.ScatterDimensionNumbers
    starts: Mapping[int, Array]
    """For each indexed axis of the operand, where each window starts."""
    is_wanted: Array
    """For each window, whether it is written."""
    updates: Array


def scatter(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    x, indices, updates = operands
    numbers = operation.params["dimension_numbers"]
    window_axes = _window_axes(numbers, len(x.shape))
    window: list[Size] = [1] * len(x.shape)
    for axis, update_axis in window_axes.items():
        window[axis] = updates.shape[update_axis]

    # The padding of a window that covers a whole axis lands in the operand's padding. So does that of a mapped axis.
    partial = [axis for axis in window_axes if frame.is_padded(window[axis]) and window[axis] != x.shape[axis]]
    listing = [axis for axis in range(len(indices.shape) - 1) if axis not in numbers.scatter_indices_batching_dims]
    padded_lists = frame.padded_axes(indices, listing)
    if not (partial or padded_lists or frame.padded_axes(x, numbers.scatter_dims_to_operand_dims)):
        return frame.apply(operation, [x.array, indices.array, updates.array], **_NO_PROMISES)

    plan = _by_true_sizes(frame, operation, operands, window, padded_lists)
    for axis in partial:
        plan = _element_by_element(frame, plan, axis, window[axis], len(x.shape))
    if not plan.starts:
        raise NoRule(operation, indices.shape)
    columns = [jnp.where(plan.is_wanted, start, OUT_OF_RANGE) for start in plan.starts.values()]
    return frame.apply(
        operation,
        [x.array, jnp.stack(columns, -1), plan.updates],
        dimension_numbers=plan.numbers._replace(scatter_dims_to_operand_dims=tuple(plan.starts)),
        mode=lax.GatherScatterMode.FILL_OR_DROP,
        **_NO_PROMISES,
    )


_NO_PROMISES = {"indices_are_sorted": False, "unique_indices": False}


def _window_axes(numbers: lax.ScatterDimensionNumbers, rank: int) -> dict[int, int]:
    """For each axis of the operand that windows lie along, the axis of the updates that does."""
    without_a_window = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    own = [axis for axis in range(rank) if axis not in without_a_window]
    return dict(zip(own, map(int, numbers.update_window_dims), strict=True))


def _by_true_sizes(
    frame: Frame, operation: Operation, operands: Sequence[Padded], window: Sequence[Size], padded_lists: Sequence[int]
) -> _Scatter:
    """The same scatter, with its starts clamped or its windows dropped as they would be without padding."""
    x, indices, updates = operands
    numbers = operation.params["dimension_numbers"]
    listed = indices.array.shape[:-1]
    is_wanted = lax.full(listed, True)
    for axis in padded_lists:
        is_wanted &= arrays.along(frame.is_real(indices.shape[axis], listed[axis]), axis, listed)

    columns = arrays.as_index(indices.array)
    starts = {}
    for column, axis in enumerate(map(int, numbers.scatter_dims_to_operand_dims)):
        start = lax.index_in_dim(columns, column, columns.ndim - 1, keepdims=False)
        last_start = frame.size(x.shape[axis] - window[axis])
        if operation.params["mode"] == lax.GatherScatterMode.CLIP:
            start = jnp.clip(start, 0, last_start)
        else:
            is_wanted &= (start >= 0) & (start <= last_start)
        starts[axis] = start
    return _Scatter(numbers, starts, is_wanted, updates.array)


def _element_by_element(frame: Frame, plan: _Scatter, axis: int, size: Size, rank: int) -> _Scatter:
    """The same scatter, with an index for each place of its windows along an axis, so that padding can be dropped."""
    window_axes = _window_axes(plan.numbers, rank)
    unrolled = window_axes.pop(axis)
    listing = [each for each in range(plan.updates.ndim) if each not in plan.numbers.update_window_dims]
    updates = lax.transpose(plan.updates, [*listing, unrolled, *window_axes.values()])
    listed = updates.shape[: len(listing) + 1]

    def repeated(array: Array) -> Array:
        return lax.broadcast_in_dim(array, listed, tuple(range(len(listing))))

    starts = {each: repeated(start) for each, start in plan.starts.items()}
    starts[axis] = starts.get(axis, 0) + lax.broadcasted_iota(arrays.INDEX, listed, len(listing))
    is_wanted = repeated(plan.is_wanted) & arrays.along(frame.is_real(size, listed[-1]), len(listing), listed)
    numbers = plan.numbers._replace(
        update_window_dims=tuple(range(len(listed), updates.ndim)),
        inserted_window_dims=tuple(sorted([*plan.numbers.inserted_window_dims, axis])),
    )
    return _Scatter(numbers, starts, is_wanted, updates)


RULES: dict[str, Rule] = dict.fromkeys(axes.SCATTERS, scatter)

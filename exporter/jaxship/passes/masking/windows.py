"""Rules for convolutions and pooling: past the true size, a window sees what it would see past the array's edge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array, lax

from jaxship.core.dims import Size
from jaxship.ir.records import Operation
from jaxship.passes.masking import arrays, moves, reductions, rooms
from jaxship.passes.masking.arrays import Padded
from jaxship.passes.masking.frame import Frame, NoRule, Rule


@dataclass(frozen=True)
class _Sweep:
    """How a window passes along one axis of its operand."""

    axis: int
    span: Size
    """How many places the window covers, with its gaps."""
    stride: Size
    edges: tuple[Size, Size]
    """How many places the operation adds before and after the operand."""
    dilation: Size
    """How far apart it lays the operand's elements."""
    count: Size
    """How many windows there are."""


@dataclass(frozen=True)
class _Prepared:
    """An operand for the operation, and what is left for it to do along each swept axis."""

    array: Array
    edges: tuple[tuple[Size, ...], ...]
    dilations: tuple[Size, ...]


def _prepare(frame: Frame, operation: Operation, x: Padded, sweeps: Sequence[_Sweep], outside: Any) -> _Prepared:
    """Make the operand hold `outside` wherever it has no true element.

    With strides, the edges of "SAME" depend on the true size. Those are added here, and no longer by the operation.
    """
    for sweep in sweeps:
        if any(map(frame.is_padded, (sweep.span, sweep.stride, sweep.dilation))):
            raise NoRule(operation, (sweep.span, sweep.stride, sweep.dilation), "the size of a window")
    reaching_out = [sweep.axis for sweep in sweeps if _passes_the_end(sweep) and not _has_moving_edges(frame, sweep)]
    x = Padded(frame.fill(x, reaching_out, outside), x.shape, x.filling)

    edges = []
    dilations = []
    for sweep in sweeps:
        if _has_moving_edges(frame, sweep):
            length = rooms.at_least((frame.rooms.of(sweep.count) - 1) * sweep.stride + sweep.span, 0)
            x = moves.spread(frame, x, sweep.axis, sweep.edges[0], sweep.dilation - 1, length, outside)
            edges.append((0, 0))
            dilations.append(1)
        else:
            edges.append(frame.rooms.of_shape(sweep.edges))
            dilations.append(sweep.dilation)
    return _Prepared(x.array, tuple(edges), tuple(dilations))


def _has_moving_edges(frame: Frame, sweep: _Sweep) -> bool:
    """Whether what the operation adds around its operand depends on a true size."""
    return any(map(frame.is_padded, sweep.edges))


def _passes_the_end(sweep: _Sweep) -> bool:
    """Whether a true window may reach past the last true element."""
    _before, after = sweep.edges
    return not (isinstance(after, int | np.integer) and after <= 0)


def convolution(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    image, kernel = operands
    params = operation.params
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    batch_axis, feature_axis, *spatial_axes = image_axes
    _, kernel_feature_axis, *kernel_spatial_axes = kernel_axes
    if params["feature_group_count"] != 1 or params["batch_group_count"] != 1:
        grouped = [image.shape[feature_axis], *kernel.shape, params["feature_group_count"], params["batch_group_count"]]
        if params["batch_group_count"] != 1:
            grouped.append(image.shape[batch_axis])
        if any(map(frame.is_padded, grouped)):
            raise NoRule(operation, grouped, "split into groups")

    sweeps = []
    for index, axis in enumerate(spatial_axes):
        sweep = _Sweep(
            axis,
            span=moves.dilated(kernel.shape[kernel_spatial_axes[index]], params["rhs_dilation"][index]),
            stride=params["window_strides"][index],
            edges=params["padding"][index],
            dilation=params["lhs_dilation"][index],
            count=operation.outputs[0].shape[result_axes[2 + index]],
        )
        sweeps.append(sweep)
    # Some algorithms transform whole tiles, and so would carry a NaN from the padding to windows that never cover it.
    frame.fill(image, [feature_axis, *spatial_axes], 0)
    prepared = _prepare(frame, operation, image, sweeps, 0)
    weights = frame.fill(kernel, [kernel_feature_axis], 0)
    return frame.apply(operation, [prepared.array, weights], padding=prepared.edges, lhs_dilation=prepared.dilations)


def pooling(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    (x,) = operands
    prepared = _prepare_pool(frame, operation, x, reductions.IDENTITIES[operation.primitive.name](x.dtype))
    return frame.apply(operation, [prepared.array], padding=prepared.edges, base_dilation=prepared.dilations)


def general_pooling(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """The initial value may be no identity, so each element carries a flag that says whether it is a true one."""
    params = operation.params
    pooled = operands[: len(operands) // 2]
    initial = [x.array for x in operands[len(pooled) :]]
    all_true = Padded(lax.full(pooled[0].array.shape, True), pooled[0].shape)
    unmasked = all_true.array
    flags = _prepare_pool(frame, operation, all_true, False)
    if flags.array is unmasked:  # No true window sees any padding.
        return frame.apply(operation, [x.array for x in operands])

    values = [_prepare_pool(frame, operation, x, 0).array for x in pooled]
    *results, _ = lax.reduce_window(
        [*values, flags.array],
        [*initial, np.True_],
        reductions.skipping_padding(operation),
        frame.rooms.of_shape(params["window_dimensions"]),
        frame.rooms.of_shape(params["window_strides"]),
        flags.edges,
        flags.dilations,
        frame.rooms.of_shape(params["window_dilation"]),
    )
    return list(results)


def pooled_tangents(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """The derivative of pooling by the largest or the least: each window takes that of the element that it chose."""
    tangents, x = operands
    prepared = _prepare_pool(frame, operation, x, _never_chosen(operation, x))
    values = [_prepare_pool(frame, operation, tangents, 0).array, prepared.array]
    return frame.apply(operation, values, padding=prepared.edges, base_dilation=prepared.dilations)


def _prepare_pool(frame: Frame, operation: Operation, x: Padded, outside: Any) -> _Prepared:
    params = operation.params
    sweeps = []
    whole_axes = []
    for axis, size in enumerate(x.shape):
        span = moves.dilated(params["window_dimensions"][axis], params["window_dilation"][axis])
        stride = params["window_strides"][axis]
        edges = tuple(params["padding"][axis])
        dilation = params["base_dilation"][axis]
        has_one_whole_window = params["window_dimensions"][axis] == span == size and (edges, dilation) == ((0, 0), 1)
        if has_one_whole_window and frame.is_padded(size):  # It grows with the padding, and takes no step.
            whole_axes.append(axis)
            span = 1
            stride = 1
        sweeps.append(_Sweep(axis, span, stride, edges, dilation, operation.outputs[0].shape[axis]))
    filled = Padded(frame.fill(x, whole_axes, outside), x.shape) if whole_axes else x
    return _prepare(frame, operation, filled, sweeps, outside)


def _never_chosen(operation: Operation, x: Padded) -> np.ndarray:
    """The value that loses in every window."""
    if operation.params["select_prim"] is lax.ge_p:
        return arrays.lowest(x.dtype)
    return arrays.highest(x.dtype)


def unpooling(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """The gradient of pooling by the largest or the least: each window's is added to the element that it chose."""
    gradients, x = operands
    params = operation.params
    sweeps = []
    for axis, count in enumerate(gradients.shape):
        span = params["window_dimensions"][axis]
        sweeps.append(_Sweep(axis, span, params["window_strides"][axis], params["padding"][axis], 1, count))
    prepared = _prepare(frame, operation, x, sweeps, _never_chosen(operation, x))
    true_gradients = frame.fill(gradients, range(len(x.shape)), 0)
    (result,) = frame.apply(operation, [true_gradients, prepared.array], padding=prepared.edges)
    for sweep in sweeps:
        if _has_moving_edges(frame, sweep):
            result = arrays.lengthened(result, sweep.axis, result.shape[sweep.axis] + 1)  # For what no window reaches.
            result = moves.sliced(frame, result, sweep.axis, sweep.edges[0], 1, x.shape[sweep.axis])
    return [result]


RULES: dict[str, Rule] = {
    "conv_general_dilated": convolution,
    "select_and_scatter_add": unpooling,
    "select_and_gather_add": pooled_tangents,
    "reduce_window": general_pooling,
    **dict.fromkeys(("reduce_window_sum", "reduce_window_max", "reduce_window_min"), pooling),
}

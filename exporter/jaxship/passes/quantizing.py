"""The pass for `--weights-dtype int8`.

Only what feeds a product, a convolution or a lookup is quantized. Norms, biases and small tables are left alone. A
*channel* is the part of a weight that shares a scale: the elements that one result is summed from, or a table's row.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jaxship.core import Array, Source, dtypes
from jaxship.core.notices import Notify
from jaxship.core.options import INT8
from jaxship.core.sources import Box, array_chunks, boxes, pieces
from jaxship.ir import builder, opened, rewriting
from jaxship.ir.opened import ROW
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.passes.base import Context, Pass

_MIN_ELEMENTS = 4096
_MIN_CHANNEL = 16
_LEVELS = 127
_MAX_NOISE = 0.05
"""Rounding noise over the mean size of a channel's elements. Normal weights have 0.01; outliers raise it."""
_NOISE_OF_A_LEVEL = math.sqrt(12)
"""Rounding errors are uniform over one level, so their standard deviation is a level divided by this."""
_MOST_NAMES_IN_A_NOTICE = 3
_KEEPING_AXES = {"convert_element_type", "slice", "dynamic_slice", "split", "rev", "copy", "stop_gradient", "stage"}
_MOVING_AXES = {"transpose", "reshape", "squeeze", ROW.name}

Axes: TypeAlias = frozenset[int]
Uses: TypeAlias = Mapping[Value | Source, Sequence[tuple[Operation, int]]]
"""For each weight and each result, the operations that take it, and as which operand."""


class _Consumer(NamedTuple):
    """A product or a lookup that a weight reaches."""

    primitive: str
    channel_axes: Axes
    """The weight's axes along which the elements of one channel lie."""


class Scales(Source):
    """The scale of each channel of a quantized weight."""

    def __init__(self, name: str, values: Array) -> None:
        super().__init__(f"{name}:scale", values.shape, values.dtype)
        self.values = values

    def chunks(self) -> Iterator[Array]:
        return array_chunks(self.values)


class Quantized(Source):
    """A weight as whole multiples of its channels' scales."""

    def __init__(self, name: str, source: Source, scales: Array) -> None:
        super().__init__(name, source.shape, INT8)
        self._source = source
        self.scales = Scales(name, scales)

    def chunks(self) -> Iterator[Array]:
        for channels, block in _blocks(self._source, self.scales.shape):
            yield np.rint(block / self.scales.values[channels]).astype(np.int8)


def quantize_weights(program: Program, context: Context) -> Program:
    """Store large weights as 8-bit integers, with a scale for each channel. The module turns them back into floats."""
    quantized = _choose(program, context.notify)

    def restore_rows(region: Region) -> Region:
        return rewriting.replace_own_operations(region, lambda operation: _restored_row(operation, quantized))

    return program.map(lambda region: _restoring(opened.map_regions(region, restore_rows), quantized))


def _choose(program: Program, notify: Notify) -> dict[Source, Quantized]:
    """The weights that gain from 8 bits and are not harmed by them."""
    uses = _uses(program)
    kept_as_floats = set(program.nested_weights())
    for region in program.regions.values():
        kept_as_floats.update(value.source for value in region.outputs if value.source is not None)
    quantized = {}
    sensitive = []
    for source in uses:
        if not isinstance(source, Source) or source in kept_as_floats or not _is_large_and_floating(source):
            continue
        consumers = list(_consumers(source, uses))
        if not consumers:
            continue
        axes = _shared_axes(consumers)
        if math.prod(source.shape[axis] for axis in axes) < _MIN_CHANNEL:
            continue
        name = program.weight_name(source)
        scales = None if _is_tied_embedding(consumers) else _scales(source, axes)
        if scales is None:
            sensitive.append(name)
        else:
            quantized[source] = Quantized(name, source, scales)

    if sensitive:
        names = [repr(name) for name in sensitive[:_MOST_NAMES_IN_A_NOTICE]]
        if len(sensitive) > _MOST_NAMES_IN_A_NOTICE:
            names.append("...")
        notify(f"tied embeddings and weights with outliers keep their type: {', '.join(names)}")
    if not quantized:
        notify(f"no weight is stored in 8 bits, which takes one of {_MIN_ELEMENTS} elements that feeds a product")
    return quantized


def _uses(program: Program) -> Uses:
    uses: dict[Value | Source, list[tuple[Operation, int]]] = defaultdict(list)
    for region in program.regions.values():
        for operation in opened.walk(region):
            for position, value in enumerate(operation.inputs):
                uses[value.source or value].append((operation, position))
    return uses


def _is_large_and_floating(source: Source) -> bool:
    return source.dtype in (np.float32, *dtypes.HALF_FLOATS) and math.prod(source.shape) >= _MIN_ELEMENTS


def _is_tied_embedding(consumers: Sequence[_Consumer]) -> bool:
    """Whether a table is also the output layer. That gave DistilGPT-2's logits five times the noise of all others."""
    return {"gather", "dot_general"} <= {consumer.primitive for consumer in consumers}


def _shared_axes(consumers: Sequence[_Consumer]) -> Axes:
    """The axes that lie within a channel for every consumer, or else for the first."""
    shared = frozenset.intersection(*(consumer.channel_axes for consumer in consumers))
    return shared or consumers[0].channel_axes


def _consumers(value: Value | Source, uses: Uses) -> Iterator[_Consumer]:
    """Each product or lookup that a value reaches, directly or through operations that only move its elements."""
    for operation, position in uses.get(value, ()):
        name = operation.primitive.name
        numbers = operation.params.get("dimension_numbers")
        if name == "dot_general" and numbers:
            contracted, _ = numbers
            yield _Consumer(name, frozenset(contracted[position]))
        elif name == "conv_general_dilated" and numbers and position == 1:
            yield _Consumer(name, frozenset(numbers.rhs_spec[1:]))
        elif name == "gather" and numbers and position == 0:
            yield _Consumer(name, frozenset(range(len(value.shape))) - set(numbers.start_index_map))
        elif position == 0 and (name in _KEEPING_AXES or name in _MOVING_AXES):
            yield from _consumers_of_results(operation, uses)


def _consumers_of_results(operation: Operation, uses: Uses) -> Iterator[_Consumer]:
    for result in operation.outputs:
        if all(isinstance(size, int) for size in (*operation.inputs[0].shape, *result.shape)):
            for primitive, axes in _consumers(result, uses):
                yield _Consumer(primitive, _operand_axes(operation, result, axes))


def _operand_axes(operation: Operation, result: Value, axes: Axes) -> Axes:
    """The axes of an operation's operand that become these axes of its result."""
    if operation.primitive.name in _KEEPING_AXES:
        return axes
    if operation.primitive is ROW:
        return frozenset(axis + 1 for axis in axes)
    if operation.primitive.name == "transpose":
        return frozenset(operation.params["permutation"][axis] for axis in axes)

    # A reshape keeps the row-major order, so two axes share elements if their strides overlap.
    shape = operation.inputs[0].shape
    wanted = [_strides(result.shape, axis) for axis in axes]
    overlapping = set()
    for axis in range(len(shape)):
        own = _strides(shape, axis)
        if any(max(own.start, other.start) < min(own.stop, other.stop) for other in wanted):
            overlapping.add(axis)
    return frozenset(overlapping)


def _strides(shape: Sequence[int], axis: int) -> range:
    """The distances in row-major order from the stride of an axis up to that of the axis before it."""
    return range(math.prod(shape[axis + 1 :]), math.prod(shape[axis:]))


def _blocks(source: Source, scales_shape: Sequence[int]) -> Iterator[tuple[Box, Array]]:
    """Each block of a weight in float32, with the place of its channels among the scales."""
    places = list(boxes(source.shape, source.dtype.itemsize))
    shapes = []
    for box in places:
        shapes.append(tuple(span.stop - span.start for span in box))
    for box, block in zip(places, pieces(source, shapes), strict=True):
        channels = tuple(span if size > 1 else slice(1) for span, size in zip(box, scales_shape))
        yield channels, block.astype(np.float32, copy=False)


def _scales(source: Source, axes: Axes) -> Array | None:
    """The scale of each channel. None for a weight that 8 bits would harm, or that is not finite."""
    shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    largest = np.zeros(shape, np.float32)
    total = np.zeros(shape, np.float32)
    with np.errstate(all="ignore"):
        for channels, block in _blocks(source, shape):
            sizes = np.abs(block)
            largest[channels] = np.maximum(largest[channels], sizes.max(tuple(axes), keepdims=True))
            total[channels] += sizes.sum(tuple(axes), keepdims=True)
        means = total / math.prod(source.shape[axis] for axis in axes)
        noise = np.where(largest == 0, 0, largest / _LEVELS / means) / _NOISE_OF_A_LEVEL
    is_harmless = np.sqrt(np.mean(noise**2)) <= _MAX_NOISE and np.isfinite(total).all()
    if not is_harmless:
        return None
    scales: Array = np.maximum(largest / _LEVELS, np.finfo(np.float32).tiny)
    return scales


def _levels_and_scales(stored: Quantized) -> list[Value]:
    return [builder.weight(stored), builder.weight(stored.scales)]


def _restored(levels_and_scales: Sequence[Value], like: Value, at: Operation) -> Region:
    """The operations that turn levels and scales back into the value `like`."""

    def restore(levels: jax.Array, scales: jax.Array) -> list[jax.Array]:
        return [(levels.astype(np.float32) * scales).astype(like.aval.dtype)]

    return builder.traced(restore, levels_and_scales, at)


def _restored_row(operation: Operation, quantized: Mapping[Source, Quantized]) -> Region | None:
    """What takes the place of a row of a quantized stack, so that a scan restores one layer at a time."""
    source = operation.inputs[0].source if operation.primitive is ROW else None
    if source is None or source not in quantized:
        return None
    rows = [opened.row(stack, operation.params["of"], operation) for stack in _levels_and_scales(quantized[source])]
    restored = _restored([row.outputs[0] for row in rows], operation.outputs[0], operation)
    return restored.with_operations(rows + restored.operations)


def _restoring(region: Region, quantized: Mapping[Source, Quantized]) -> Region:
    """The region with each quantized weight restored once, in front of its first use."""
    operations = []
    floats: dict[Source, Value] = {}
    renamed = {}
    for operation in region.operations:
        for value in operation.inputs:
            if value.source is None or value.source not in quantized:
                continue
            if value.source not in floats:
                restored = _restored(_levels_and_scales(quantized[value.source]), value, operation)
                operations += restored.operations
                floats[value.source] = restored.outputs[0]
            renamed[value] = floats[value.source]
        operations.append(operation)
    return region.with_operations(operations).substituted(renamed)


PASS = Pass(
    name="int8_weights",
    applies=lambda options: options.weights_dtype == INT8,
    run=quantize_weights,
    approximates=True,
)

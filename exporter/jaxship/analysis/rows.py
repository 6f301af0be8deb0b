"""Proving that each row of a batch gets an answer that depends on that row alone.

Requests are merged only on this proof. A primitive that has no rule here is taken to mix the rows.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import numpy as np

from jaxship.analysis.sizes import Dependence
from jaxship.analysis.walker import Analysis
from jaxship.core import dims
from jaxship.core.dims import Size
from jaxship.ir.records import Operation, Region, Value
from jaxship.jax_compat import axes, jaxprs


@dataclass(frozen=True)
class Uniform:
    """The value is the same for every row, and depends neither on any row nor on how many there are."""

    number: int | None = None
    """What all its elements are, if that is a known integer."""


@dataclass(frozen=True)
class ByRow:
    """Element `i` along `axis` depends only on row `(i // run) % rows`, and not on which row that is."""

    axis: int
    run: Size = 1
    """More than 1 where later axes have been folded into this one, as when `[b,s]` is reshaped to `[b*s]`."""


@dataclass(frozen=True)
class Place:
    """Each element is its own position along `axis`, as in `arange(b)`. That is harmless only as an index."""

    axis: int
    origin: Operation


@dataclass(frozen=True)
class Columns:
    """Index vectors along the last axis, of which some components are places."""

    facts: tuple[Uniform | ByRow | Place, ...]


@dataclass(frozen=True)
class Mixed:
    """The value may depend on other rows, on a row's place, or on the number of rows."""

    verb: str
    """What first happened to the batch dimension: it is "reduced", "indexed", ..."""
    operation: Operation


Fact: TypeAlias = Uniform | ByRow | Place | Columns | Mixed

_KEEP_ELEMENTS = ("broadcast_in_dim", "transpose", "squeeze", "copy", "stop_gradient", "stage")
_DRAWS = ("random_bits", "random_split")
_INDEX_BYTES = 4  # A narrower integer cannot hold every place.


def mixing(region: Region, has_rows: Sequence[bool], *, draws_alike: bool = False) -> Mixed | None:
    """Where the rows may first meet, or None if they are proved independent.

    `has_rows` says which inputs start with the batch dimension. No other axis of an input or an output depends on it.
    With `draws_alike`, a random draw that has rows counts as the same for each, as it is when each is computed alone.
    """
    batch = next(value.shape[0] for value, own in zip(region.inputs, has_rows) if own)
    arguments: list[Fact] = [ByRow(0) if own else Uniform() for own in has_rows]
    makers: dict[Value, Operation] = {}
    for operation in region.operations:
        makers.update(dict.fromkeys(operation.outputs, operation))
    for value, fact in zip(region.outputs, _Rows(batch, draws_alike).results(region, arguments)):
        settled = _as_data(fact)
        if isinstance(settled, Mixed):
            return settled
        if isinstance(settled, ByRow) and settled != ByRow(0):
            return Mixed("reshaped", makers[value])
    return None


def _as_data(fact: Fact) -> Uniform | ByRow | Mixed:
    """The fact about a value that is used as anything but an index."""
    if isinstance(fact, Columns):
        fact = next(each for each in fact.facts if isinstance(each, Place))
    if isinstance(fact, Place):
        return Mixed("counted", fact.origin)
    return fact


class _Rows(Analysis[Fact]):
    """Follows the rows of a batch through a region."""

    def __init__(self, batch: Size, draws_alike: bool) -> None:
        super().__init__()
        self._draws_alike = draws_alike
        self._batch = batch
        # By JAX's name for it, which a constraint such as `b == 2*k` may have made another than the user's.
        self._dependence = Dependence(set(dims.variables(str(batch))))

    def of_constant(self, value: Value) -> Fact:
        is_integer = value.constant is not None and jax.numpy.issubdtype(value.aval.dtype, np.integer)
        return Uniform(int(value.constant) if is_integer and not value.shape else None)

    def join(self, operation: Operation, first: Fact, second: Fact) -> Fact:
        if first == second:
            return first
        return _combined(operation, [first, second], "reshaped")

    def controlled(self, operation: Operation, fact: Fact, condition: Fact) -> Fact:
        """A mapped loop has a condition for each row, and leaves alone the rows that have finished."""
        if isinstance(condition, Uniform):
            return fact
        return _combined(operation, [fact, condition], "looped over")

    def unstacked(self, operation: Operation, fact: Fact) -> Fact:
        return _moved(fact, -1)

    def stacked(self, operation: Operation, fact: Fact) -> Fact:
        return _moved(fact, 1)

    def visit(self, operation: Operation, operands: Sequence[Fact]) -> Sequence[Fact]:
        if operation.primitive.name == "scan" and self._dependence.mentions(operation.params["length"]):
            return self._scan_over_rows(operation, operands)
        return super().visit(operation, operands)

    def _scan_over_rows(self, operation: Operation, operands: Sequence[Fact]) -> list[Fact]:
        """As in `lax.map`. Each turn may use its own row and what is uniform, but nothing that is carried."""
        scanned = Mixed("scanned", operation)
        bodies = self.bodies(operation)
        if not bodies:
            return [scanned] * len(operation.outputs)
        (body,) = bodies
        first_stack = body.first_carried + body.carried
        rows = _combined(operation, operands[first_stack:], "scanned")
        if isinstance(rows, Mixed):
            return [rows] * len(operation.outputs)
        if isinstance(rows, ByRow) and rows.axis != 0:
            return [scanned] * len(operation.outputs)
        arguments: list[Fact] = []
        for position, fact in enumerate(operands):
            if position >= first_stack:
                arguments.append(Uniform())
            elif position < body.first_carried and isinstance(fact, Uniform | Mixed):
                arguments.append(fact)
            else:
                arguments.append(scanned)
        stacks = self.results(body.region, arguments)[body.carried :]
        results: list[Fact] = [scanned] * body.carried
        results += [_combined(operation, [rows, each], "scanned") for each in stacks]
        return results

    def transfer(self, operation: Operation, operands: Sequence[Fact]) -> Sequence[Fact]:
        name = operation.primitive.name
        if name in axes.IDENTITIES:
            return operands
        if name == "concatenate":
            filled = [fact for value, fact in zip(operation.inputs, operands) if 0 not in value.shape]
            if len(filled) == 1:  # As `jnp.pad` leaves an axis that gets no edge.
                return filled
        index_fact = self._of_indices(operation, operands)
        if index_fact is not None:
            return [index_fact]
        if name == "gather" or name in axes.SCATTERS:
            operation, operands = _with_batching_dimensions(operation, operands)
        if name in ("dynamic_slice", "dynamic_update_slice"):
            operands = _without_idle_starts(operation, operands)
        data = [_as_data(fact) for fact in operands]
        for fact in data:
            if isinstance(fact, Mixed):
                return [fact] * len(operation.outputs)
        return [self._of_data(operation, data, result) for result in operation.outputs]

    def _of_indices(self, operation: Operation, operands: Sequence[Fact]) -> Fact | None:
        """Follows `arange(b)` through what JAX does to an index. None for any other operation."""
        name = operation.primitive.name
        if name == "iota" and operation.params["dimension"] in self._dependence.axes(operation.outputs[0]):
            return (
                Place(operation.params["dimension"], operation)
                if _holds_places(operation.outputs[0])
                else Mixed("counted", operation)
            )
        if name == "select_n" and operands[0] == Uniform(0):
            return operands[1]
        places = [fact for fact in operands if isinstance(fact, Place)]
        if not places:
            return None
        place = places[0]
        if name == "lt" and operands == [place, Uniform(0)]:  # JAX tests for a negative index.
            return Uniform(0)
        if (name == "add" and Uniform(0) in operands) or (name == "mul" and Uniform(1) in operands):
            return place if _holds_places(operation.outputs[0]) else None
        if name == "convert_element_type" and _holds_places(operation.outputs[0]):
            return place
        if name in _KEEP_ELEMENTS:
            (new_axes,) = axes.axis_maps(
                name, operation.params, _avals(operation.inputs), operation.outputs[0].shape
            ) or [()]
            new_axis = new_axes[place.axis]
            return None if new_axis is None else Place(new_axis, place.origin)
        if name == "reshape":
            moved = self._reshaped(operation, ByRow(place.axis))
            if (
                isinstance(moved, ByRow)
                and operation.outputs[0].shape[moved.axis] == operation.inputs[0].shape[place.axis]
            ):
                return Place(moved.axis, place.origin) if moved.run == 1 else None
        if name in ("concatenate", "stack"):
            return _columns(operation, operands)
        return None

    def _of_data(self, operation: Operation, operands: Sequence[Uniform | ByRow | Mixed], result: Value) -> Fact:
        name = operation.primitive.name
        mixed = Mixed(axes.verb(name), operation)
        if self._dependence.in_settings(operation) or _is_opaque(operation, result):
            return mixed
        if name == "iota" or not self._dependence.in_shapes(operation):
            return Uniform()
        if self._draws_alike and name in _DRAWS and isinstance(operands[0], Uniform):
            return Uniform()
        if name == "reshape":
            return self._reshaped(operation, operands[0])
        maps = axes.axis_maps(name, operation.params, _avals(operation.inputs), operation.outputs[0].shape)
        if maps is None:
            return mixed
        moved: list[Fact] = []
        reached = set()
        for value, new_axes, fact in zip(operation.inputs, maps, operands, strict=True):
            places = self._dependence.moved_axes(value, new_axes, result)
            if places is None:
                return mixed
            for new_axis in places.values():
                reached.add(new_axis)
                if isinstance(fact, ByRow):
                    moved.append(ByRow(new_axis, fact.run))
        batch_axes = self._dependence.axes(result)
        if len(batch_axes) > 1 or not (name == "broadcast_in_dim" or reached.issuperset(batch_axes)):
            return mixed
        return _combined(operation, moved, mixed.verb)

    def _reshaped(self, operation: Operation, operand: Fact) -> Fact:
        """A reshape keeps the row-major order, so each row keeps the same runs of elements in that order."""
        (before,) = operation.inputs
        (after,) = operation.outputs
        old_axes = self._dependence.axes(before)
        new_axes = self._dependence.axes(after)
        if operation.params["dimensions"] is not None or len(old_axes) != 1 or len(new_axes) != 1:
            return Mixed("reshaped", operation)
        old_outer, old_size, old_inner = _around(before, old_axes[0])
        new_outer, new_size, new_inner = _around(after, new_axes[0])
        if isinstance(operand, ByRow):
            old_run = operand.run
        elif self._quotient(new_outer, old_outer) is not None and self._quotient(new_inner, old_inner) is not None:
            return Uniform()  # The axis was only split.
        else:
            old_run = self._quotient(old_size, self._batch)
        run = None if old_run is None else self._quotient(old_run * old_inner, new_inner)
        if run is None or self._quotient(new_size, self._batch * run) is None:
            return Mixed("reshaped", operation)
        return ByRow(new_axes[0], run)

    def _quotient(self, size: Size, divisor: Size) -> Size | None:
        """`size / divisor`, if that is surely a whole number, and the same for any number of rows."""
        if divisor == 0:
            return None
        quotient = size // divisor
        return quotient if quotient * divisor == size and not self._dependence.mentions(quotient) else None


def _combined(operation: Operation, facts: Sequence[Fact], verb: str) -> Uniform | ByRow | Mixed:
    """The fact about a value that is made, element by element, from values with these facts."""
    layouts = []
    for fact in map(_as_data, facts):
        if isinstance(fact, Mixed):
            return fact
        if isinstance(fact, ByRow):
            layouts.append(fact)
    if any(layout != layouts[0] for layout in layouts):
        return Mixed(verb, operation)
    return layouts[0] if layouts else Uniform()


def _moved(fact: Fact, added_axes: int) -> Fact:
    """With axes added in front, or taken from there."""
    if isinstance(fact, ByRow | Place):
        return dataclasses.replace(fact, axis=fact.axis + added_axes)
    return _as_data(fact)


def _around(value: Value, axis: int) -> tuple[Size, Size, Size]:
    """The number of elements in the axes before this one, in this one, and in those after it."""
    return math.prod(value.shape[:axis]), value.shape[axis], math.prod(value.shape[axis + 1 :])


def _is_opaque(operation: Operation, result: Value) -> bool:
    """Whether it makes something that can be written to, such as a Ref, or runs a program that we cannot see."""
    if not isinstance(result.aval, jaxprs.ShapedArray):
        return True
    return operation.primitive.name not in axes.RULES and bool(list(jaxprs.nested(operation)))


def _avals(values: Sequence[Value]) -> list[jaxprs.Aval]:
    return [value.aval for value in values]


def _holds_places(value: Value) -> bool:
    dtype = value.aval.dtype
    return isinstance(dtype, np.dtype) and dtype.kind in "iu" and dtype.itemsize >= _INDEX_BYTES


def _columns(operation: Operation, operands: Sequence[Fact]) -> Columns | None:
    """Arrays that are joined along a last axis, as the components of index vectors are."""
    is_stack = operation.primitive.name == "stack"
    if operation.params["axis" if is_stack else "dimension"] != len(operation.outputs[0].shape) - 1:
        return None
    facts = []
    for value, fact in zip(operation.inputs, operands):
        width = 1 if is_stack else value.shape[-1]
        if not isinstance(width, int) or not isinstance(fact, Uniform | ByRow | Place):
            return None
        facts += [fact] * width
    return Columns(tuple(facts))


def _with_batching_dimensions(operation: Operation, operands: Sequence[Fact]) -> tuple[Operation, Sequence[Fact]]:
    """`x[arange(b), i]` as the gather or scatter that `vmap` would make, in which each row indexes only itself."""
    operand, indices = operation.inputs[:2]
    fact = operands[1]
    if isinstance(fact, Place) and isinstance(indices.shape[-1], int):
        fact = Columns((fact,) * indices.shape[-1])
    if not isinstance(fact, Columns):
        return operation, operands
    numbers = operation.params["dimension_numbers"]
    others = []
    for column, axis in zip(fact.facts, axes.indexed_axes(numbers), strict=True):
        if isinstance(column, Place) and operand.shape[axis] == indices.shape[column.axis]:
            numbers = axes.with_batching_axis(numbers, axis, column.axis)
            if numbers is None:
                return operation, operands
        else:
            others.append(column)
    mapped = dataclasses.replace(operation, params={**operation.params, "dimension_numbers": numbers})
    return mapped, [operands[0], _combined(operation, others, "indexed"), *operands[2:]]


def _without_idle_starts(operation: Operation, operands: Sequence[Fact]) -> list[Fact]:
    """Where a window covers a whole axis, its start is clamped to 0, whatever JAX has computed it from."""
    shape = operation.inputs[0].shape
    window = (
        operation.params["slice_sizes"] if operation.primitive.name == "dynamic_slice" else operation.inputs[1].shape
    )
    first_start = len(operands) - len(shape)
    facts = list(operands)
    for axis, (size, taken) in enumerate(zip(shape, window)):
        if size == taken:
            facts[first_start + axis] = Uniform()
    return facts

"""What a rule works with: the true sizes, as values of the program that is being traced."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxship.core import DType
from jaxship.core.dims import Arithmetic, Size
from jaxship.ir.records import Operation, Region
from jaxship.jax_compat import axes, dimensions
from jaxship.passes.masking import arrays, rooms
from jaxship.passes.masking.arrays import INDEX, Filling, Padded
from jaxship.passes.masking.rooms import Rooms

Rule: TypeAlias = Callable[["Frame", Operation, list[Padded]], Sequence[Any]]
"""Gives an operation's results as arrays or `Padded` records of any length, with the true elements first."""
Run: TypeAlias = Callable[["Frame", Region, Sequence[Padded]], list[Padded]]


class NoRule(Exception):
    """An operation works along padded sizes in a way that cannot be masked."""

    def __init__(self, operation: Operation, sizes: Iterable[object], verb: str | None = None) -> None:
        self.operation = operation
        self.variables = frozenset[str]().union(*map(dimensions.variables, sizes))
        self.verb = verb or f"used by {operation.primitive.name}"
        """What happens to those variables there."""


class _Traced(Arithmetic):
    """The arithmetic of sizes, on scalars of the program."""

    def max(self, a: Size, b: Size) -> Size:
        return jnp.maximum(a, b)

    def min(self, a: Size, b: Size) -> Size:
        return jnp.minimum(a, b)


TRACED = _Traced()


_in_any_row = jax.custom_batching.custom_vmap(lambda condition: condition)
_in_any_row.def_vmap(lambda _rows, _is_mapped, conditions: (conditions.any(), False))


class Frame:
    """The true sizes inside one region: a signature, a branch, or the body of a loop."""

    def __init__(self, room: Rooms, variables: Mapping[str, Array], run: Run) -> None:
        self.rooms = room
        self.live: Array | None = None
        """False on a turn or in a branch whose results are thrown away, so that no loop may run. None means true."""
        self._variables = variables
        self._run = run
        self._sizes: dict[tuple[Size, DType], Array] = {}
        self._masks: dict[tuple[Size, Size], Array] = {}

    def run_inside(
        self, region: Region, arguments: Sequence[Any], live: Array | None = None, common: Sequence[bool] = ()
    ) -> list[Any]:
        """The results of a body that JAX is tracing. It can use this frame's values, but must leave none here.

        `common` says, for its first few arguments, whether each is the same in every row.
        """
        inner = copy.copy(self)
        inner._sizes = dict(self._sizes)
        inner._masks = dict(self._masks)
        if live is not None:
            inner.live = live if self.live is None else live & self.live
        padded = [Padded(array, value.shape) for array, value in zip(arguments, region.inputs, strict=True)]
        for x, is_common in zip(padded, common):
            x.is_common = is_common
        return [result.array for result in self._run(inner, region, padded)]

    def run_inline(self, region: Region, arguments: Sequence[Padded]) -> list[Padded]:
        """The results of a call, whose operations join those of this frame."""
        return self._run(self, region, arguments)

    def is_padded(self, size: object) -> bool:
        return self.rooms.is_padded(size)

    def padded_axes(self, x: Padded, among: Iterable[int] | None = None) -> list[int]:
        return [axis for axis in (range(len(x.shape)) if among is None else among) if self.is_padded(x.shape[axis])]

    def size(self, size: Size, dtype: DType = INDEX) -> Array:
        """The true value of a size, as a scalar. It is computed in `dtype` throughout."""
        size = self.rooms.for_one_row(size)
        if not dimensions.is_symbolic(size):
            return jnp.asarray(size, dtype)
        if (size, dtype) not in self._sizes:
            value = dimensions.evaluate(size, lambda name: self._variable(name, size).astype(dtype), TRACED)
            self._sizes[size, dtype] = lax.convert_element_type(value, dtype)
        return self._sizes[size, dtype]

    def _variable(self, name: str, within: Size) -> Array:
        if name in self._variables:
            return self._variables[name]
        return jnp.asarray(rooms.symbol(name, within))

    def is_real(self, size: Size, length: Size) -> Array:
        """For each of `length` places, whether it lies before the true size."""
        if (size, length) not in self._masks:
            self._masks[size, length] = lax.lt(arrays.positions(length), self.size(size))
        return self._masks[size, length]

    def mask(self, x: Padded, padded_axes: Iterable[int]) -> Array:
        """For each element of an array, whether it is a true one along these axes."""
        shape = jnp.shape(x.array)
        masks = [arrays.along(self.is_real(x.shape[axis], shape[axis]), axis, shape) for axis in padded_axes]
        return arrays.all_of(masks)

    def fill(self, x: Padded, among: Iterable[int], value: Any) -> Array:
        """The array, with a scalar in its padding along these axes. What holds that already is not masked again."""
        wanted = set(self.padded_axes(x, among))
        if not wanted:
            return x.array
        if isinstance(value, jax.core.Tracer):
            return arrays.where(self.mask(x, sorted(wanted)), x.array, value)

        value = np.asarray(value).astype(x.dtype)
        done = x.filling.axes if x.filling and x.filling.is_of(value) else frozenset()
        if not wanted <= done:
            x.array = arrays.where(self.mask(x, sorted(wanted - done)), x.array, value)
            x.filling = Filling(value, done | wanted)
            x.summable_axis = None
        return x.array

    def fill_for_a_sum(self, x: Padded, summed: Iterable[int]) -> Array:
        """The array, with padding that changes no sum along these axes, whatever finite factors its terms get."""
        return self.fill(x, [axis for axis in summed if axis != x.summable_axis], 0)

    def repeat_last(self, x: Padded, among: Iterable[int]) -> Array:
        """The array, with copies of its last true element in the padding along these axes."""
        array = x.array
        for axis in self.padded_axes(x, among):
            last = self.size(x.shape[axis]) - 1
            array = arrays.taken(array, axis, lax.min(arrays.positions(array.shape[axis]), last))
        return array

    def in_any_row(self, condition: Array) -> Array:
        """Whether a condition holds in some row. A branch on that stays a branch, where rows are mapped."""
        if self.rooms.rows is None:
            return condition
        result: Array = _in_any_row(condition)
        return result

    def apply(self, operation: Operation, operands: Sequence[Any], **changed: Any) -> list[Any]:
        """Apply the operation itself, with a room for each size among its parameters, and others `changed`."""
        params = dict(operation.params)
        for key, value in params.items():
            if key not in changed and sizes_in(value):
                params[key] = self._with_rooms(value)
        return dataclasses.replace(operation, params=params | changed).apply(operands)

    def _with_rooms(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(self._with_rooms(item) for item in value)
        return self.rooms.of(value)

    def axis_maps(self, operation: Operation) -> list[axes.AxisMap] | None:
        """For each operand, where its axes go in the first result, if that is known."""
        if not operation.outputs:
            return None
        avals = [value.aval for value in operation.inputs]
        return axes.axis_maps(operation.primitive.name, operation.params, avals, operation.outputs[0].shape)


def scalar(x: Padded) -> Any:
    """A scalar operand, as a constant if it is one."""
    return x.array if x.known is None else x.known


def sizes_in(value: object) -> list[Size]:
    """The symbolic sizes in a parameter."""
    if isinstance(value, tuple | list):
        return [size for item in value for size in sizes_in(item)]
    return [value] if dimensions.is_symbolic(value) else []

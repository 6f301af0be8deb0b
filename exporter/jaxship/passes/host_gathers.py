"""Rewriting each read of a host table around one kind of gather, which the graph can do.

That *plain gather* indexes the table's leading axes, takes the others whole, and clamps what is out of range. All else
that JAX's gather does, such as filling and arranging the result, is done to the rows that it gives.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxship.core import DType, JaxshipError, Source
from jaxship.ir import builder, rewriting
from jaxship.ir.records import Operation, Region
from jaxship.passes.host_tables import HostTable

_UNCHANGING = ("copy", "stop_gradient", "stage")
_LOOPS = ("while", "scan", "cond")


@dataclass(frozen=True)
class _View:
    """A value that is a table, or one of a stack of tables, perhaps in another type."""

    table: HostTable
    place: tuple[int, ...] = ()
    """Its index along the table's first axes."""
    casts: tuple[DType, ...] = ()
    has_spare_axis: bool = False
    """Whether the last of those axes is still there, with a size of 1."""


def with_plain_gathers(region: Region, tables: Mapping[Source, HostTable]) -> Region:
    """The region in which only plain gathers take the tables, as they are stored. Any other use is refused."""
    for source in tables.keys() & set(region.nested_weights):
        raise _refusal(tables[source], "a loop or a branch closes over it", None)
    views = {}
    for value in region.used_values():
        if value.source is not None and value.source in tables:
            views[value] = _View(tables[value.source])

    def replace(operation: Operation) -> Region | None:
        viewed = [views[value] for value in operation.inputs if value in views]
        if not viewed:
            return None
        view = viewed[0]
        name = operation.primitive.name
        if len(viewed) == 1 and operation.inputs[0] in views:
            further = _further_view(view, operation)
            if further is not None:
                views[operation.outputs[0]] = further
                return None
            if name in ("gather", "dynamic_slice") and not view.has_spare_axis:
                return _rewritten(view, operation)
        reason = "it goes into a loop or a branch" if name in _LOOPS else f"it is an operand of {name}"
        raise _refusal(view.table, reason, operation.location)

    rewritten = rewriting.replace_own_operations(region, replace).pruned()
    for value in views.keys() & set(rewritten.outputs):
        raise _refusal(views[value].table, "the function returns it", None)
    return rewritten


def _further_view(view: _View, operation: Operation) -> _View | None:
    name = operation.primitive.name
    params = operation.params
    shape = operation.inputs[0].shape
    if name in _UNCHANGING:
        return view
    if name == "convert_element_type":
        return dataclasses.replace(view, casts=(*view.casts, params["new_dtype"]))
    if name == "squeeze" and view.has_spare_axis and tuple(params["dimensions"]) == (0,):
        return dataclasses.replace(view, has_spare_axis=False)
    if name == "slice" and not view.has_spare_axis and operation.outputs[0].shape == (1, *shape[1:]):
        return dataclasses.replace(view, place=(*view.place, int(params["start_indices"][0])), has_spare_axis=True)
    return None


def _rewritten(view: _View, operation: Operation) -> Region:
    operand, *indices = operation.inputs
    sizes = operation.params["slice_sizes"]
    is_gather = operation.primitive.name == "gather"
    indexed: Sequence[int] = [axis for axis, size in enumerate(operand.shape) if axis == 0 or size > 1]
    if is_gather:
        numbers = operation.params["dimension_numbers"]
        indexed = (*numbers.start_index_map, *numbers.operand_batching_dims)
    depth = 0
    while depth in indexed and sizes[depth] == 1:
        depth += 1
    if depth == 0 or tuple(sizes[depth:]) != operand.shape[depth:] or 0 in operand.shape:
        raise _refusal(view.table, "what is read is not whole rows along its first axes", operation.location)
    if not any(value.from_inputs for value in indices):
        raise _refusal(view.table, "it is read at places that do not follow from the request", operation.location)

    stored = [builder.weight(source) for source in view.table.stored]
    read = _gathered if is_gather else _sliced

    def function(*arrays: jax.Array) -> list[jax.Array]:
        fetch = functools.partial(_rows, view, arrays[: len(stored)])
        return [read(operation, fetch, depth, arrays[len(stored) :])]

    return builder.traced(function, [*stored, *indices], operation)


def _rows(view: _View, stored: Sequence[jax.Array], indices: jax.Array) -> jax.Array:
    """The rows of a view, by plain gathers. The last axis of `indices` has one for each leading axis."""
    batch = indices.shape[:-1]
    if view.place:
        indices = _widened(indices)
        place = jnp.broadcast_to(np.array(view.place, indices.dtype), (*batch, len(view.place)))
        indices = lax.concatenate([place, indices], len(batch))
    leading = tuple(range(indices.shape[-1]))
    fetched = []
    for array in stored:
        row = array.shape[len(leading) :]
        numbers = lax.GatherDimensionNumbers(tuple(range(len(batch), len(batch) + len(row))), leading, leading)
        sizes = (1,) * len(leading) + row
        fetched.append(lax.gather(array, indices, numbers, sizes, mode="clip"))
    return functools.reduce(lax.convert_element_type, view.casts, view.table.restore(fetched))


def _sliced(operation: Operation, fetch: Callable[[Any], Any], depth: int, starts: Sequence[jax.Array]) -> Any:
    indices = lax.concatenate([lax.expand_dims(start, [0]) for start in starts[:depth]], 0)
    return lax.reshape(fetch(indices), operation.outputs[0].shape)


def _gathered(operation: Operation, fetch: Callable[[Any], Any], depth: int, operands: Sequence[jax.Array]) -> Any:
    (indices,) = operands
    params = operation.params
    numbers = params["dimension_numbers"]
    sizes = params["slice_sizes"]
    shape = operation.inputs[0].shape
    batch = indices.shape[:-1]

    plain = indices
    if tuple(numbers.start_index_map) != tuple(range(depth)):
        wide = _widened(indices)
        columns = {}
        for place, axis in enumerate(numbers.start_index_map):
            columns[axis] = lax.slice_in_dim(wide, place, place + 1, axis=len(batch))
        for axis, own_axis in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
            columns[axis] = lax.broadcast_in_dim(np.arange(shape[axis], dtype=wide.dtype), (*batch, 1), [own_axis])
        plain = lax.concatenate([columns[axis] for axis in range(depth)], len(batch))
    rows = fetch(plain)

    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        wide = _widened(indices)
        last = np.array([shape[axis] - sizes[axis] for axis in numbers.start_index_map])
        last = lax.expand_dims(last.clip(0, np.iinfo(wide.dtype).max).astype(wide.dtype), range(len(batch)))
        is_inside = jnp.all((wide >= 0) & (wide <= last), -1)
        is_inside = lax.broadcast_in_dim(is_inside, rows.shape, range(len(batch)))
        rows = lax.select(is_inside, rows, lax.full_like(rows, params["fill_value"]))

    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    rows = lax.reshape(rows, (*batch, *kept))
    return jnp.moveaxis(rows, tuple(range(len(batch), rows.ndim)), numbers.offset_dims)


def _widened(indices: jax.Array) -> jax.Array:
    return indices.astype(np.int32) if indices.dtype.itemsize < np.dtype(np.int32).itemsize else indices


def _refusal(table: HostTable, reason: str, location: str | None) -> JaxshipError:
    return JaxshipError(
        f"weight {table.name!r} cannot stay in host memory",
        detail=f"{reason}, and a table there can only be gathered from, as in table[ids]",
        location=location,
        fix="look its rows up first and compute with those, or leave it out of --host-weights",
    )

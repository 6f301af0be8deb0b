"""The pass that lets a module take many small inputs as a few arrays, and return small outputs likewise.

Each array costs a copy to or from the device, whatever its size. Arrays are joined if they have the same type and the
same leading symbolic axes: the rest of each is flattened, and they are laid side by side along one last axis.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from jaxship.core import TensorSpec
from jaxship.core.dims import Size
from jaxship.ir import builder
from jaxship.ir.records import Region, Value

NAME = "join_small_arrays"
DESCRIPTION = "Take many small inputs as one array for each type, and return small outputs likewise."

MOST_SEPARATE = 4
"""This many arrays are not worth joining."""
_MOST_BYTES = 4096  # For each row. A larger array costs more to copy on the host than its own transfer does.


@dataclass(frozen=True)
class Group:
    """Arrays that cross to or from the module as one. A group of one crosses as it is."""

    places: tuple[int, ...]
    """The position of each among all the arrays."""
    specs: tuple[TensorSpec, ...]

    @property
    def leading(self) -> int:
        """How many axes they keep."""
        return _count_leading(self.specs[0])

    @property
    def widths(self) -> list[int]:
        """How many elements each has along the last axis of the joined array."""
        return [_width(spec) for spec in self.specs]

    @property
    def spec(self) -> TensorSpec:
        """That of the array which crosses."""
        first = self.specs[0]
        if len(self.specs) == 1:
            return first
        return TensorSpec(first.dtype, (*first.dims[: self.leading], sum(self.widths)))


def groups(specs: Sequence[TensorSpec], *, joins: bool) -> list[Group]:
    """How these arrays cross."""
    places_by_kind: dict[Hashable, list[int]] = {}
    for place, spec in enumerate(specs):
        is_small = 0 < _width(spec) * spec.dtype.itemsize <= _MOST_BYTES
        is_joined = joins and is_small and len(specs) > MOST_SEPARATE
        kind = (spec.dtype, spec.dims[: _count_leading(spec)]) if is_joined else place
        places_by_kind.setdefault(kind, []).append(place)
    return [Group(tuple(places), tuple(specs[place] for place in places)) for places in places_by_kind.values()]


def join(region: Region, inputs: Sequence[Group], outputs: Sequence[Group]) -> Region:
    """The region with one input and one output for each group."""
    if len(inputs) == len(region.inputs) and len(outputs) == len(region.outputs):
        return region
    shapes = [value.shape for value in region.inputs]

    def split(*arrays: Any) -> list[Any]:
        parts = {}
        for group, array in zip(inputs, arrays):
            ends = itertools.accumulate(group.widths)
            for place, width, end in zip(group.places, group.widths, ends):
                part = array if len(group.places) == 1 else lax.slice_in_dim(array, end - width, end, axis=-1)
                parts[place] = lax.reshape(part, shapes[place])
        return [parts[place] for place in range(len(shapes))]

    def merge(*arrays: Any) -> list[Any]:
        return [_joined(group, [arrays[place] for place in group.places]) for group in outputs]

    joined_specs = [_joined_spec(group, region.inputs[group.places[0]]) for group in inputs]
    before = builder.from_function(split, *joined_specs)
    output_specs = [jax.ShapeDtypeStruct(value.shape, value.aval.dtype) for value in region.outputs]
    after = builder.from_function(merge, *output_specs)
    middle = region.substituted(dict(zip(region.inputs, before.outputs)))
    after = after.substituted(dict(zip(after.inputs, middle.outputs)))
    operations = [*before.operations, *middle.operations, *after.operations]
    return Region(before.inputs, operations, after.outputs, region.nested_weights).pruned()


def _count_leading(spec: TensorSpec) -> int:
    return max((axis + 1 for axis, dim in enumerate(spec.dims) if not isinstance(dim, int)), default=0)


def _width(spec: TensorSpec) -> int:
    return math.prod(int(dim) for dim in spec.dims[_count_leading(spec) :])


def _joined_spec(group: Group, first: Value) -> jax.ShapeDtypeStruct:
    shape: tuple[Size, ...] = first.shape
    if len(group.places) > 1:
        shape = (*shape[: group.leading], sum(group.widths))
    return jax.ShapeDtypeStruct(shape, first.aval.dtype)


def _joined(group: Group, arrays: Sequence[Any]) -> Any:
    if len(arrays) == 1:
        return arrays[0]
    flattened = [lax.reshape(x, (*x.shape[: group.leading], width)) for x, width in zip(arrays, group.widths)]
    return lax.concatenate(flattened, group.leading)

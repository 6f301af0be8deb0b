"""The pass that stores a model's small weights, such as biases and scales, in one variable for each type.

Every request takes time for each variable. TensorFlow's load and its first call grow faster still.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax import lax

from jaxship.core import DType, Source, dtypes
from jaxship.core.regrouped import Joined
from jaxship.ir import builder
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.passes.base import Context, Pass

# So few variables cost a request less than it can measure.
_MANY = 32
# A small matrix may be copied out for its product. A vector is read in place, by the operation that it is fused with.
_SMALL_BYTES = 2**14
_SMALL_VECTOR_BYTES = 2**16
# A GPU reads fastest from a multiple of this.
_ALIGNMENT_BYTES = 256


class _Place(NamedTuple):
    """Where a small weight lies in a packed one."""

    packed: Value
    start: int


def pack_weights(program: Program, context: Context) -> Program:
    """Store the small weights of a model that has over 32 weights in one variable for each type."""
    nested = program.nested_weights()
    sources = [source for source in program.sources() if source not in nested]
    operations = [region.operations[0] for region in program.regions.values() if region.operations]
    if len(sources) <= _MANY or not operations:
        return program
    places = _places(sources)
    return program.map(lambda region: _unpacking(region, places, at=operations[0]))


def _places(sources: Sequence[Source]) -> dict[Source, _Place]:
    by_type: dict[DType, list[Source]] = defaultdict(list)
    for source in sources:
        is_vector = sum(size > 1 for size in source.shape) == 1
        most = _SMALL_VECTOR_BYTES if is_vector else _SMALL_BYTES
        if 0 < source.nbytes <= most and dtypes.in_tensorflow(source.dtype):
            by_type[source.dtype].append(source)

    places = {}
    for dtype, parts in by_type.items():
        if len(parts) == 1:
            continue
        parts.sort(key=lambda part: part.nbytes % _ALIGNMENT_BYTES > 0)
        packed = builder.weight(Joined(f"small weights:{dtype}", parts))
        start = 0
        for part in parts:
            places[part] = _Place(packed, start)
            start += math.prod(part.shape)
    return places


def _unpacking(region: Region, places: Mapping[Source, _Place], at: Operation) -> Region:
    """The region with operations in front that cut its small weights out of the packed ones."""
    cuts: list[Operation] = []
    parts = {}
    for value in region.used_values():
        if value.source is not None and value.source in places:
            cuts += _cut_out(places[value.source], value.source.shape, at)
            parts[value] = cuts[-1].outputs[0]
    changed = region.substituted(parts)
    return changed.with_operations(cuts + changed.operations)


def _cut_out(place: _Place, shape: tuple[int, ...], at: Operation) -> list[Operation]:
    size = math.prod(shape)
    bounds = {"start_indices": (place.start,), "limit_indices": (place.start + size,), "strides": None}
    flat = builder.moving(lax.slice_p, place.packed, [size], at, **bounds)
    if len(shape) == 1:
        return [flat]
    shaped = builder.moving(lax.reshape_p, flat.outputs[0], shape, at, new_sizes=shape, dimensions=None, sharding=None)
    return [flat, shaped]


PASS = Pass(
    name="pack_weights", applies=lambda options: not options.self_contained, run=pack_weights, regroups_weights=True
)

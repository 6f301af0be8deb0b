"""Which dimensions of a signature are padded, and the program that is exact when they are.

A dimension is padded only if every operation that it meets has a rule. Nothing here is decided by trying values.
"""

import os
from collections.abc import Iterator, Mapping, Sequence, Set

from jaxship.analysis import rows
from jaxship.capture.trace import Trace
from jaxship.core import JaxshipError, RequestSpec, dims
from jaxship.core.dims import Constraint
from jaxship.core.options import CompileOptions
from jaxship.ir.records import Region
from jaxship.jax_compat import dimensions
from jaxship.lower.compiled import Interface, Obstacle, Padding
from jaxship.passes import masking
from jaxship.passes.masking.rooms import NoBound, Rooms
from jaxship.plans import batching

_MAX_PADDED_RANK = 6  # TensorFlow's Pad.
_MAX_TRIMMED_RANK = 7  # TensorFlow's Slice.


def plan(interface: Interface, region: Region, options: CompileOptions) -> Padding:
    """Mask `region` for every dimension that can be padded. Refuses where one must be, and cannot."""
    trace = interface.trace
    request = trace.inputs.request
    required = {*options.buckets.of(request), *interface.ragged}
    wanted = [name for name in request.variables if options.pads or name in interface.ragged]
    if trace.plan:  # Each of these sizes is a bucket, unless the user has chosen fewer.
        wanted = [name for name in wanted if name in required or name not in trace.plan.names]
    obstacles = {name: obstacle for name, obstacle in _obstacles_at_the_boundary(trace) if name in wanted}

    unbatchable = batching.obstacle(interface, options)
    while True:
        _require_padded(interface, required, obstacles)
        padded = [name for name in wanted if name not in obstacles]
        unbatchable = unbatchable or batching.lacks_buckets(request, padded)
        by_row = _rows(interface, is_batched=unbatchable is None)
        lengths = [name for name in padded if by_row is None or name != by_row.variable]
        try:
            masked = masking.mask(region, trace.inputs, lengths, by_row)
        except masking.NoRule as failure:
            blamed = _tied_to(failure.variables, request).intersection(lengths)
            if blamed or by_row is None:
                for name in blamed or lengths:
                    obstacles[name] = Obstacle(f"{name} is {failure.verb}", failure.operation.location)
                continue
            unbatchable = _cannot_go_by_row(interface, Obstacle(failure.verb, failure.operation.location))
        except masking.Unmappable:
            unbatchable = _cannot_go_by_row(interface, Obstacle("not mapped by JAX"))
        else:
            rows_variable = by_row.variable if by_row else None
            return Padding(masked.region, tuple(padded), masked.sizes, rows_variable, obstacles, unbatchable)


def _obstacles_at_the_boundary(trace: Trace) -> Iterator[tuple[str, Obstacle]]:
    """The variables that the graph could not pad or trim, whatever the program does with them."""
    request = trace.inputs.request

    def blame(names: Set[str], reason: str) -> Iterator[tuple[str, Obstacle]]:
        for name in sorted(_tied_to(names, request)):
            yield name, Obstacle(f"{name} is {reason}")

    for specs, most_axes, verb in (
        (request.inputs, _MAX_PADDED_RANK, "pad"),
        (trace.outputs, _MAX_TRIMMED_RANK, "trim"),
    ):
        for name, spec in specs.items():
            if len(spec.dims) > most_axes:
                yield from blame(set(spec.variables), f"in {name!r}, which has too many axes for TensorFlow to {verb}")
    for constraint in request.constraints:
        tied = _tied_to(set(constraint.variables), request).intersection(request.variables)
        if constraint.relation == "==" and len(tied) > 1 and not _is_a_definition(constraint):
            yield from blame(tied, f"tied to another dimension by {constraint}")
    for name, value in zip(request.inputs, trace.region.inputs):
        for size in value.shape:
            for variable in sorted(dimensions.variables(size)):
                if not _grows_with(size, variable):
                    yield from blame({variable}, f"in a dimension of {name!r} that padding would not lengthen")


def _is_a_definition(equality: Constraint) -> bool:
    """Whether it gives one variable as a multiple of another, plus a number. Their buckets then go in pairs."""
    sides = (equality.left, equality.right)
    return len(equality.variables) == 2 and any(map(str.isidentifier, sides)) and all(map(dims.is_linear, sides))


def _grows_with(size: dims.Size, variable: str) -> bool:
    try:
        return bool(Rooms({variable}).of(size) == size)
    except NoBound:
        return False


def _tied_to(names: Set[str], request: RequestSpec) -> set[str]:
    """These variables, and those that equalities tie to them."""
    tied = set(names)
    for name in names:
        tied.update(request.tied_to(name))
    return tied


def _require_padded(interface: Interface, required: Set[str], obstacles: Mapping[str, Obstacle]) -> None:
    for name, obstacle in obstacles.items():
        if name in interface.ragged:
            raise _rows_would_mix(interface, obstacle)
        if name in required:
            raise JaxshipError(
                f"signature {interface.trace.name!r} cannot be padded along {name}",
                detail=f"{obstacle.reason}, where no rule keeps the padding out of the answer",
                location=obstacle.location,
                fix=f"drop --bucket {name}; each size of {name} then compiles when it first arrives",
            )


def _rows(interface: Interface, *, is_batched: bool) -> masking.Rows | None:
    """How rows get sizes of their own, if requests are merged or a request's own rows differ in size."""
    if not is_batched and not interface.ragged:
        return None
    trace = interface.trace
    specs = trace.inputs.request.inputs.values()
    first_dims = [spec.dims[0] for spec in specs if set(spec.variables) & set(interface.ragged)]
    batch = first_dims[0] if first_dims else str(batching.dimension(interface))
    has_rows = [spec.dims[:1] == (batch,) for spec in specs]
    if not is_batched:
        _require_separate_rows(interface, batch, has_rows)
    return masking.Rows(str(batch), has_rows, interface.ragged)


def _require_separate_rows(interface: Interface, batch: dims.Dim, has_rows: Sequence[bool]) -> None:
    """Require that it means something to compute each row alone."""
    trace = interface.trace
    first = trace.region.inputs[has_rows.index(True)].shape[0]
    if not dimensions.is_symbolic(first) or dimensions.variables(first) != {batch}:
        raise _rows_would_mix(interface, Obstacle(f"the number of rows, {batch}, is not a dimension of its own"))
    specs = [*trace.inputs.request.inputs.items(), *trace.outputs.items()]
    for (name, spec), own in zip(specs, [*has_rows, *[True] * len(trace.outputs)]):
        others = spec.dims[1:] if own else spec.dims
        if (own and spec.dims[:1] != (batch,)) or any(batch in dims.variables(dim) for dim in others):
            raise _rows_would_mix(interface, Obstacle(f"{name!r} ({spec}) does not have one row for each of {batch}"))
    mixed = rows.mixing(trace.expanded, has_rows, draws_alike=True)
    if mixed:
        raise _rows_would_mix(interface, Obstacle(f"{batch} is {mixed.verb}", mixed.operation.location))


def _cannot_go_by_row(interface: Interface, obstacle: Obstacle) -> str:
    """Why requests are not merged, when rows cannot have sizes of their own. Ragged rows must have them."""
    if interface.ragged:
        raise _rows_would_mix(interface, Obstacle(f"its rows are {obstacle.reason}", obstacle.location))
    return f"cannot give each row sizes of its own: its rows are {described(obstacle)}"


def _rows_would_mix(interface: Interface, obstacle: Obstacle) -> JaxshipError:
    lengths = " and ".join(interface.ragged)
    return JaxshipError(
        f"signature {interface.trace.name!r} cannot give each row the answer that it would get alone",
        detail=f"a short row is padded to the longest in its request, and {obstacle.reason}",
        location=obstacle.location,
        fix=f"give {lengths} a fixed size, or take one row at a time, as in [1,{interface.ragged[0]}]",
    )


def described(obstacle: Obstacle) -> str:
    """An obstacle in words for the manifest, which holds no local path."""
    if obstacle.location is None:
        return obstacle.reason
    return f"{obstacle.reason} at {os.path.basename(obstacle.location)}"

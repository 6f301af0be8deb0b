"""Whether a signature's requests can be merged, and in which queues."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence

import jax

from jaxship.analysis import rows
from jaxship.core import Array, RequestSpec, dims
from jaxship.core.buckets import Buckets
from jaxship.core.dims import Dim
from jaxship.core.options import CompileOptions
from jaxship.graph.batching.queues import Queues
from jaxship.lower.compiled import Entry, Interface
from jaxship_versions import SHAPE_CHECK, oldest_target

ENABLED = "enabled"


class _Unbatchable(Exception):
    """A signature's requests cannot be merged. The message follows its name."""


def dimension(interface: Interface) -> Dim | None:
    """The first dimension of the first input that has one, and no default."""
    inputs = interface.trace.inputs.request.inputs
    return next(
        (spec.dims[0] for name, spec in inputs.items() if spec.dims and name not in interface.bare_defaults), None
    )


def obstacle(interface: Interface, options: CompileOptions) -> str | None:
    """Why a signature's requests cannot be merged, whatever its buckets, in words that follow its name."""
    if not options.batching:
        return "has batching turned off"
    batch = dimension(interface)
    if not isinstance(batch, str) or not batch.isidentifier():
        return "has no symbolic first dimension"
    if not options.pads:
        return "has no buckets"
    if interface.trace.plan and batch in interface.trace.plan.names:
        return f"is traced for each size of {batch!r}, so its rows are not known to be independent"
    if options.settings.stamp.disables(SHAPE_CHECK):
        return "does not check shapes, so one bad request would fail the others"
    try:
        _require_rows(interface, batch, interface.bare_defaults)
        _require_independent_rows(interface, batch, interface.bare_defaults)
    except _Unbatchable as why:
        return str(why)
    target = options.settings.target
    if not target.safe_batching:
        first_safe = oldest_target(lambda each: each.safe_batching)
        return (
            f"is for {target.name}, where one client's deadline would fail the others in its batch; "
            f"{first_safe and first_safe.name} and newer are safe"
        )
    return None


def lacks_buckets(request: RequestSpec, padded: Sequence[str]) -> str | None:
    """The same, for a signature that has a dimension which is not among the `padded`."""
    for name in request.variables:
        if name not in padded:
            return f"does not pad {name!r}, and requests can be merged only at a few shapes"
    return None


def queues(entry: Entry, buckets: Buckets) -> Queues | str:
    """The queues of one signature, or why it can have none."""
    batch = entry.padding.rows
    if entry.padding.unbatchable or batch is None:
        return entry.padding.unbatchable or "has no rows"
    request = entry.trace.inputs.request
    lengths = tuple(name for name in request.variables if name != batch)
    sizes = defaultdict(list)
    for each in buckets.combinations(request, {}):
        sizes[tuple(each[name] for name in lengths)].append(each[batch])
    found = Queues(batch, lengths, dict(sizes), entry.bare_defaults)
    if not sizes or not found.common_sizes:
        return f"has no bucket of {batch!r} that satisfies its constraints at every length"
    return found


def _require_rows(entry: Interface, batch: str, shared: Mapping[str, Array]) -> None:
    """Require that requests can be joined, and answers parted, along the first axis."""
    request = entry.trace.inputs.request
    inputs = [(name, spec) for name, spec in request.inputs.items() if name not in shared]
    for name, spec in (*inputs, *entry.trace.outputs.items()):
        if spec.dims[:1] != (batch,):
            raise _Unbatchable(f"has {name!r} ({spec}), which does not start with the batch dimension {batch!r}")
        if any(dim == 0 or batch in dims.variables(dim) for dim in spec.dims[1:]):
            raise _Unbatchable(f"has {name!r} ({spec}), whose rows are empty or depend on the size of the batch")
    if request.may_be_empty(batch):  # An empty length is padded to its first bucket.
        raise _Unbatchable(f"allows {batch} = 0, and the batcher takes no empty request")
    for constraint in request.constraints:
        if constraint.relation == "==" and batch in constraint.variables and len(constraint.variables) > 1:
            raise _Unbatchable(f"ties the batch dimension to another, by {constraint}")


def _require_independent_rows(entry: Interface, batch: str, shared: Mapping[str, Array]) -> None:
    program = entry.trace.expanded
    has_rows = [name not in shared for name in entry.trace.inputs.request.inputs]
    if not jax.export.is_symbolic_dim(program.inputs[has_rows.index(True)].shape[0]):
        raise _Unbatchable(f"has a constraint that fixes {batch!r}")
    mixed = rows.mixing(program, has_rows)
    if mixed:
        line = os.path.basename(mixed.operation.location or "")  # The manifest holds no local path.
        where = f"{batch} is {mixed.verb} at {line}" if line else f"{batch} is {mixed.verb}"
        raise _Unbatchable(f"may give a row an answer that depends on its place or on the other rows: {where}")

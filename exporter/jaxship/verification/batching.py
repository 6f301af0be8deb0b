"""Per-model batching parameters for TF Serving, where merging requests is safe."""

import itertools
from typing import Any

import numpy as np
from google.protobuf import text_format

from jaxship.assemble.compiled import Compiled, Entry
from jaxship.core import dtypes, samples
from jaxship.core.buckets import Buckets
from jaxship.core.compare import compare
from jaxship.formats import wire_pb2 as wire
from jaxship.verification.trials import Trials

ENABLED = "enabled"
_QUEUEING = {"batch_timeout_micros": 1000, "max_enqueued_batches": 100}


def plan(compiled: Compiled, buckets: Buckets, trials: Trials) -> tuple[str | None, str]:
    """The text of `batching_params.pbtxt` and ENABLED, or None and why not. The server batches all or nothing."""
    for name, entry in compiled.entries.items():
        if reason := _shape_obstacle(entry):
            return None, f"signature {name!r} {reason}"
    batch = {name: entry.request.variables[0] for name, entry in compiled.entries.items()}
    for variable in batch.values():
        if variable not in buckets.edges:
            return None, f"the batch dimension {variable!r} has no buckets"
    if len(edges := {buckets.edges[variable] for variable in batch.values()}) > 1:
        return None, "the signatures' batch dimensions have different buckets"
    (sizes,) = edges
    for name, entry in compiled.entries.items():
        if _rows_interact(name, entry, batch[name], trials):
            return None, f"signature {name!r} gives a row an answer that depends on its place or on the other rows"
    values = {"max_batch_size": sizes[-1], **_QUEUEING}
    lines: list[dict[str, Any]] = [{name: {"value": value}} for name, value in values.items()]
    lines += [{"allowed_batch_sizes": [size]} for size in sizes]
    texts = (text_format.MessageToString(wire.BatchingParameters(**line), as_one_line=True) for line in lines)
    return "\n".join(texts) + "\n", ENABLED


def _shape_obstacle(entry: Entry) -> str | None:
    request = entry.request
    first = next((spec.dims[0] for spec in request.inputs.values() if spec.dims), None)
    if not isinstance(first, str) or not first.isidentifier():
        return "has no symbolic first dimension"
    for name, spec in (*request.inputs.items(), *entry.outputs.items()):
        if spec.dims[:1] != (first,):
            return f"has {name!r} ({spec}), which does not start with the batch dimension {first!r}"
        if not all(isinstance(dim, int) for dim in spec.dims[1:]):
            return (
                f"has {name!r} ({spec}), whose later dimensions vary: requests that differ there would fail each other"
            )
    if entry.trace.inputs.request.variables != [first]:
        return "has dimensions that depend on the request's content"
    return None


def _rows_interact(name: str, entry: Entry, batch: str, trials: Trials) -> bool:
    """Whether rows are answered differently beside other rows, as they would be in a merged batch."""
    request = entry.trace.inputs.request
    small, *larger = (sizes[batch] for sizes in itertools.islice(request.sizes({batch: [2, 4]}), 64))
    large = next((size for size in larger if size > small), None)
    if large is None:
        return True
    alone = trials.core_request(name, {batch: small})
    expected, others = trials.core(name, alone), samples.seeded(request, {batch: large - small}, gentle=True, seed=1)
    for factor, leading in ((1, True), (50, False), (-50, True)):  # Large neighbours give a shared maximum away.
        loud = {key: x * x.dtype.type(factor) if dtypes.is_inexact(x.dtype) else x for key, x in others.items()}
        merged = {key: np.concatenate([loud[key], x] if leading else [x, loud[key]]) for key, x in alone.items()}
        own = {key: rows[-small:] if leading else rows[:small] for key, rows in trials.core(name, merged).items()}
        if compare(own, expected, trials.tolerance(name)).mismatch:
            return True
    return False

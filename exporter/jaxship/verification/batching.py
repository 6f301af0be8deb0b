"""Per-model batching parameters for TF Serving, where merging requests is safe."""

import functools
import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import text_format

from jaxship.assemble.compiled import Entry
from jaxship.core.buckets import Buckets
from jaxship.formats import wire_pb2 as wire
from jaxship.transforms import dimensions
from jaxship.verification.made_up import Maker
from jaxship.verification.trials import Trials

ENABLED = "enabled"
_QUEUEING = {"batch_timeout_micros": 1000, "max_enqueued_batches": 100}


def plan(signatures: Mapping[str, Trials], buckets: Buckets) -> tuple[str | None, str]:
    """The text of `batching_params.pbtxt` and ENABLED, or None and why not. The server batches all or nothing."""
    for name, trials in signatures.items():
        if reason := _shape_obstacle(trials.entry):
            return None, f"signature {name!r} {reason}"
    batch = {name: trials.entry.request.variables[0] for name, trials in signatures.items()}
    for variable in batch.values():
        if variable not in buckets.edges:
            return None, f"the batch dimension {variable!r} has no buckets"
    if len(edges := {buckets.edges[variable] for variable in batch.values()}) > 1:
        return None, "the signatures' batch dimensions have different buckets"
    (sizes,) = edges
    for name, trials in signatures.items():
        if reason := _row_obstacle(trials, batch[name], buckets):
            return None, f"signature {name!r} {reason}"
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


def _row_obstacle(trials: Trials, batch: str, buckets: Buckets) -> str | None:
    """Rows are independent if the batch is only mapped over. If it is also indexed or counted, that is tested."""
    sites = [site for own in dimensions.follow(trials.entry.trace.expanded, batch).sites for site in own]
    mixing = [site for site in sites if site.mixes]
    if not mixing and not (sites and _rows_interact(trials, batch, buckets)):
        return None
    site = (mixing or sites)[0]
    line = os.path.basename(site.location or "")  # The manifest holds no local path.
    where = f"{batch} is {site.verb}{line and f' at {line}'}"
    return (
        f"{'may give' if mixing else 'gives'} a row an answer that depends on its place or on the other rows: {where}"
    )


def _rows_interact(trials: Trials, batch: str, buckets: Buckets) -> bool:
    """Whether rows are answered differently beside other rows, as they would be in a merged batch."""
    request = trials.entry.trace.inputs.request
    small, *larger = (sizes[batch] for sizes in itertools.islice(request.sizes({batch: [2, 5]}), 64))
    large = next((size for size in larger if size > small), None)
    if large is None:
        return True
    maker, answer = Maker(trials, buckets.fill(request)), functools.partial(trials.reference.answer, hurried=True)
    styles = maker.styles(squared=True)
    for (seed, style), leading in itertools.product(enumerate(styles * 2), (True, False)):
        alone = maker.make({batch: small}, styles[seed % 2], seed)
        others = maker.make({batch: large - small}, style, seed + 100)
        merged = {key: np.concatenate([others[key], x] if leading else [x, others[key]]) for key, x in alone.items()}
        own = {key: rows[-small:] if leading else rows[:small] for key, rows in answer(merged).items()}
        if trials.mismatch(own, answer(alone), alone, "the request alone"):
            return True
    return False

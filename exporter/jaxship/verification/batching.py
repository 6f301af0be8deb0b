"""Whether a signature's requests can be merged, and in which queues."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from jaxship.assemble.compiled import Entry
from jaxship.assemble.queues import Queues
from jaxship.capture.steps import Value
from jaxship.core import Array, Notify, dims
from jaxship.core.buckets import Buckets
from jaxship.transforms import dimensions
from jaxship.verification.made_up import Maker
from jaxship.verification.trials import Trials
from jaxship_versions import SHAPE_CHECK, Stamp

ENABLED = "enabled"


def plan(
    signatures: Mapping[str, Trials], buckets: Buckets, stamp: Stamp, notify: Notify
) -> tuple[dict[str, Queues], str]:
    """The queues of each signature that can be batched, and ENABLED or why the others cannot."""
    found = {name: _queues(trials, buckets, stamp) for name, trials in signatures.items()}
    reasons = [f"signature {name!r} {why}" for name, why in found.items() if isinstance(why, str)]
    for reason in reasons if buckets.edges else ():
        notify(f"requests are not batched: {reason}")
    return {name: each for name, each in found.items() if isinstance(each, Queues)}, "; ".join(reasons) or ENABLED


def _queues(trials: Trials, buckets: Buckets, stamp: Stamp) -> Queues | str:
    entry, request = trials.entry, trials.entry.trace.inputs.request
    shared = entry.bare_defaults
    batch = next((spec.dims[0] for name, spec in request.inputs.items() if spec.dims and name not in shared), None)
    if not isinstance(batch, str) or not batch.isidentifier():
        return "has no symbolic first dimension"
    if reason := _shape_obstacle(entry, batch, shared, buckets):
        return reason
    if stamp.disables(SHAPE_CHECK):
        return "does not check shapes, so one bad request would fail the others"
    if reason := _row_obstacle(trials, batch, shared, buckets):
        return reason
    lengths, sizes = tuple(name for name in request.variables if name != batch), defaultdict(list)
    for each in buckets.combinations(request, {}):
        sizes[tuple(each[name] for name in lengths)].append(each[batch])
    return Queues(batch, lengths, dict(sizes), shared) if sizes else "has no buckets that satisfy its constraints"


def _shape_obstacle(entry: Entry, batch: str, shared: Mapping[str, Array], buckets: Buckets) -> str | None:
    request = entry.trace.inputs.request
    inputs = [(name, spec) for name, spec in request.inputs.items() if name not in shared]
    for name, spec in (*inputs, *entry.trace.outputs.items()):
        if spec.dims[:1] != (batch,):
            return f"has {name!r} ({spec}), which does not start with the batch dimension {batch!r}"
        if any(dim == 0 or batch in dims.variables(dim) for dim in spec.dims[1:]):
            return f"has {name!r} ({spec}), whose rows are empty or depend on the size of the batch"
    if empty := [name for name in request.variables if request.may_be_empty(name)]:
        return f"allows {empty[0]} = 0, and the batcher takes no empty request"
    if entry.trace.plan and batch in entry.trace.plan.names:
        return f"is traced for each size of {batch!r}, so its rows are not known to be independent"
    if batch not in buckets.edges:
        return f"has no buckets for the batch dimension {batch!r}"
    if missing := [name for name in request.variables if name not in buckets.edges]:
        return f"has no buckets for {missing[0]!r}, and requests can be merged only where their later dimensions agree"
    return None


def _row_obstacle(trials: Trials, batch: str, shared: Mapping[str, Array], buckets: Buckets) -> str | None:
    """Rows are independent if the batch is only mapped over. If it is also indexed or counted, that is tested."""
    sites = [site for own in dimensions.follow(trials.entry.trace.expanded, batch).sites for site in own]
    mixing = [site for site in sites if site.mixes]
    if not mixing and not (sites and (_places_show(trials, batch) or _rows_interact(trials, batch, shared, buckets))):
        return None
    site = (mixing or sites)[0]
    line = os.path.basename(site.location or "")  # The manifest holds no local path.
    where = f"{batch} is {site.verb}{line and f' at {line}'}"
    return (
        f"{'may give' if mixing else 'gives'} a row an answer that depends on its place or on the other rows: {where}"
    )


def _places_show(trials: Trials, batch: str) -> bool:
    """Whether a row's place or the batch's size reaches an output, other than as an index. No test rules that out."""
    steps, tainted = trials.entry.trace.expanded, set[Value]()
    for step in steps.steps:
        name, params = step.primitive.name, step.params
        size = (
            params["shape"][params["dimension"]] if name == "iota" else params["dim"] if name == "dim_as_value" else 0
        )
        carried = [x for index, x in enumerate(step.inputs) if index != 1 or not name.startswith(("gather", "scatter"))]
        if batch in dims.variables(str(size)) or tainted.intersection(carried):
            tainted.update(step.outputs)
    return bool(tainted.intersection(steps.outputs))


def _rows_interact(trials: Trials, batch: str, shared: Mapping[str, Array], buckets: Buckets) -> bool:
    """Whether rows are answered differently beside other rows, as they would be in a merged batch."""
    request = trials.entry.trace.inputs.request
    small = next(request.sizes({name: edges[:1] for name, edges in buckets.of(request).items()} | {batch: [2]}))
    lengths = {name: [size] for name, size in small.items() if name != batch}
    # The others fill more than the largest batch, and by an odd number.
    larger = itertools.islice(
        request.sizes(lengths | {batch: [max(7, buckets.edges[batch][-1]) + 4 | 1]}, list(lengths)), 64
    )
    rows, more = small[batch], next((sizes[batch] - small[batch] for sizes in larger if sizes[batch] > small[batch]), 0)
    if not more:
        return True
    maker, answer = Maker(trials, buckets.fill(request)), functools.partial(trials.reference.answer, hurried=True)
    styles, choices = maker.styles(squared=True), maker.choices(lengths, squared=True)
    pairs = [*zip(itertools.cycle(styles[:2]), styles * 2)]
    pairs += [pair for choice in choices for pair in ((choice, styles[0]), (styles[0], choice))]
    for seed, (own_style, style) in enumerate(pairs):
        alone = {**maker.make(small, own_style, seed), **shared}
        others, expected = maker.make(small | {batch: more}, style, seed + 100), answer(alone)
        for leading in (True, False):
            merged = {
                key: x if key in shared else np.concatenate([others[key], x] if leading else [x, others[key]])
                for key, x in alone.items()
            }
            own = {key: x[-rows:] if leading else x[:rows] for key, x in answer(merged).items()}
            if trials.mismatch(own, expected, alone, "the request alone"):
                return True
    return False

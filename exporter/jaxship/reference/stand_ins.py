"""Requests that stand in for a user's examples, where a signature takes strings that random values would not do for."""

import dataclasses

from jaxship.core import Array, JaxshipError, RequestSpec, dtypes, samples
from jaxship.features.parsing import ExampleParser
from jaxship.features.stages import Chain, Keeping, Lookups
from jaxship.lower.compiled import Entry, Stage
from jaxship.reference import sample_texts
from jaxship.text.inputs import Tokenizing

_SIZE = 3  # Enough for entries and an unknown value, and for rows of several lengths.


def examples(entry: Entry) -> list[dict[str, Array]]:
    """One request of sentences, a vocabulary's entries or records, if the signature takes those; otherwise none."""
    if not isinstance(entry.pre, Chain):
        return sample_texts.stand_in_examples(entry)
    first = entry.pre.stages[0]
    request = first.wanted if isinstance(first, ExampleParser) else entry.request
    sizes = next(request.sizes({name: range(_SIZE, 2**12) for name in request.variables}))
    arrays = samples.seeded(request, sizes, gentle=True)
    for stage in entry.pre.stages:
        arrays |= samples.resized(_own_values(entry, stage, arrays, request), request, sizes)
    arrays = first.records(arrays) if isinstance(first, ExampleParser) else arrays | dict(entry.defaults)
    try:
        samples.sizes_of(entry.pre.call(arrays), entry.trace.inputs.request)
    except JaxshipError:  # A processor has turned it down.
        return []
    return [arrays]


def _own_values(entry: Entry, stage: Stage, arrays: dict[str, Array], request: RequestSpec) -> dict[str, Array]:
    """Better values for those of a request's inputs that one stage reads."""
    values = {}
    if isinstance(stage, Keeping):
        for name, spec in stage.kept.items():
            if spec.dtype == dtypes.STRING and name not in stage.passed:
                keys = [f"key {place}" for place in range(arrays[name].size)]
                values[name] = dtypes.to_array(keys, spec.dtype, name).reshape(arrays[name].shape)
    elif isinstance(stage, Lookups):
        for name, lookup in stage.sources.values():
            if name in arrays and request.inputs[name].dtype == lookup.dtype:
                values[name] = lookup.samples(arrays[name].size).reshape(arrays[name].shape)
    elif isinstance(stage, Tokenizing):
        (texts,) = sample_texts.stand_in_examples(dataclasses.replace(entry, pre=stage))
        values = {name: texts[name] for name in stage.texts}
    return values

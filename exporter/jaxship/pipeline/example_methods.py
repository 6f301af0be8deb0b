"""The signatures `regress` and `classify`: the signature `examples` under the names that those methods require.

Each is offered where exactly one output fits it.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import msgspec
import numpy as np

from jaxship.core import TensorSpec, dtypes
from jaxship.core.names import EXAMPLES_INPUT, EXAMPLES_SIGNATURE, METHOD_INPUT
from jaxship.features.parsing import ExampleParser
from jaxship.features.stages import Keeping, links
from jaxship.formats.manifest import SignatureInfo
from jaxship.formats.records import Probe
from jaxship.lower.compiled import Entry

T = TypeVar("T")

Methods = Mapping[str, Mapping[str, str]]
"""For each method, the output of `examples` that each of its own is."""


def find(entries: Mapping[str, Entry]) -> Methods:
    """The methods that a model's outputs fit."""
    entry = entries.get(EXAMPLES_SIGNATURE)
    stages = links(entry.pre if entry else None)
    if entry is None or not any(isinstance(stage, ExampleParser) for stage in stages):
        return {}
    rows = entry.request.inputs[EXAMPLES_INPUT].dims
    kept = [name for stage in stages if isinstance(stage, Keeping) for name in stage.kept]
    outputs = {name: spec for name, spec in entry.outputs.items() if spec.dims[:1] == rows and name not in kept}
    floats = {name: spec.dims[1:] for name, spec in outputs.items() if spec.dtype == np.float32}
    numbers = [name for name, row in floats.items() if row in ((), (1,))]
    vectors = [name for name, row in floats.items() if len(row) == 1 and isinstance(row[0], int) and row[0] > 1]

    methods = {}
    if len(numbers) == 1:
        methods["regress"] = {"outputs": numbers[0]}
    if len(vectors) == 1:
        methods["classify"] = {"scores": vectors[0]}
        labels = [name for name, spec in outputs.items() if spec == TensorSpec(dtypes.STRING, outputs[vectors[0]].dims)]
        if len(labels) == 1:
            methods["classify"]["classes"] = labels[0]
    return methods


def signatures(infos: Mapping[str, SignatureInfo], methods: Methods) -> dict[str, SignatureInfo]:
    """The manifest's records, with one more for each method."""
    published = dict(infos)
    for method, outputs in methods.items():
        info = infos[EXAMPLES_SIGNATURE]
        published[method] = msgspec.structs.replace(
            info,
            inputs={METHOD_INPUT: info.inputs[EXAMPLES_INPUT]},
            output_types=_renamed(info.output_types, outputs),
            tolerances=_renamed(info.tolerances, outputs),
            gpu_tolerances=_renamed(info.gpu_tolerances or {}, outputs),
            view_of=EXAMPLES_SIGNATURE,
        )
    return published


def with_requests(requests: Iterable[Probe], methods: Methods) -> Iterator[Probe]:
    """Probes or warmup requests, and then the first of `examples` again for each method."""
    first = None
    for request in requests:
        if first is None and request.signature == EXAMPLES_SIGNATURE:
            first = request
        yield request
    if first is None:
        return
    for method, outputs in methods.items():
        yield Probe(
            method,
            {METHOD_INPUT: first.inputs[EXAMPLES_INPUT]},
            _renamed(first.outputs, outputs),
            _renamed(first.slack, outputs),
            _renamed(first.gpu_slack, outputs),
        )


def _renamed(by_output: Mapping[str, T], outputs: Mapping[str, str]) -> dict[str, T]:
    return {name: by_output[original] for name, original in outputs.items() if original in by_output}

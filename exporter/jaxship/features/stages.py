"""The stages that look inputs up and pass them through, and the chain that makes one stage of several."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jaxship.core import Array, RequestSpec, TensorSpec, UsageError, dtypes, names
from jaxship.core.problems import Problem
from jaxship.features.lookup import Lookup
from jaxship.formats.meta_graph import MetaGraph
from jaxship.hlo.gate import tensorflow_ops
from jaxship.lower.compiled import Stage
from jaxship_versions import Target

T = TypeVar("T")


class OwnStage:
    """What the stages of this package have in common. Given a request that fits, each gives results that fit."""

    def __init__(self, request: RequestSpec, outputs: Mapping[str, TensorSpec], passed: Sequence[str]) -> None:
        self.request = request
        self.outputs = outputs
        self.passed = passed
        self.assets: dict[str, bytes] = {}
        self.ragged: Sequence[str] = ()
        self.results_fit = True

    def problems(self, target: Target) -> list[Problem]:
        """The stage's operations that `target` lacks."""
        meta = MetaGraph(target.graph_def_version)
        self.add_to(meta, {name: name for name in self.request.inputs}, [])
        return tensorflow_ops.problems(meta.graph.proto.node, (), target)

    def add_to(self, meta: MetaGraph, tensors: Mapping[str, str], after: list[str]) -> dict[str, str]:
        raise NotImplementedError


class LookedUp(NamedTuple):
    """Where an input of ids comes from."""

    sent: str
    """The name of the input that holds the values."""
    lookup: Lookup


class Lookups(OwnStage):
    """A `Stage` that makes some of the inputs in `wanted` from values that are looked up."""

    def __init__(self, wanted: RequestSpec, sources: Mapping[str, LookedUp]) -> None:
        self.sources = sources
        specs = {}
        for name, spec in wanted.inputs.items():
            if name not in sources:
                specs[name] = spec
                continue
            sent, lookup = sources[name]
            if not dtypes.is_integer(spec.dtype) or np.iinfo(spec.dtype).max < lookup.count - 1:
                raise UsageError(
                    f"input {name!r} is {spec}, which cannot hold ids up to {lookup.count - 1}",
                    fix="declare it as the integers that the function takes, such as i32; clients still send strings",
                )
            specs[sent] = TensorSpec(lookup.dtype, spec.dims)
        passed = [name for name in wanted.inputs if name not in sources]
        super().__init__(RequestSpec(specs, wanted.constraints), wanted.inputs, passed)
        for _, lookup in sources.values():
            if lookup.vocabulary is not None:
                self.assets[lookup.vocabulary.filename] = lookup.vocabulary.content

    def add_to(self, meta: MetaGraph, tensors: Mapping[str, str], after: list[str]) -> dict[str, str]:
        results = {name: tensors[name] for name in self.passed}
        for name, (sent, lookup) in self.sources.items():
            values = meta.graph.host.tensor(tensors[sent], lookup.dtype)
            results[name] = lookup.add_to(meta, sent, values, after).cast(self.outputs[name].dtype).name
        return results

    def call(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        results = {name: arrays[name] for name in self.passed}
        for name, (sent, lookup) in self.sources.items():
            results[name] = lookup.call(arrays[sent]).astype(self.outputs[name].dtype)
        return results


class Keeping(OwnStage):
    """A `Stage` that takes the inputs `kept` beside those in `wanted`, and sets them aside for `Returning`."""

    def __init__(self, wanted: RequestSpec, kept: Mapping[str, TensorSpec]) -> None:
        for name, spec in kept.items():
            if wanted.inputs.get(name, spec) != spec:
                raise UsageError(
                    f"{name!r} is to pass through as {spec}, but clients send it as {wanted.inputs[name]}",
                    fix=f"write '{name}={wanted.inputs[name]}', or choose another name",
                )
        request = RequestSpec({**wanted.inputs, **kept}, wanted.constraints)
        request.validate()
        super().__init__(request, wanted.inputs, list(wanted.inputs))
        self.kept = kept

    def add_to(self, meta: MetaGraph, tensors: Mapping[str, str], after: list[str]) -> dict[str, str]:
        results = {}
        for name, spec in self.kept.items():
            results[names.set_aside(name)] = meta.graph.host.tensor(tensors[name], spec.dtype).after(*after).name
        return results

    def call(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {names.set_aside(name): arrays[name] for name in self.kept}


class Returning(OwnStage):
    """A `Stage` that adds to `outputs` what `Keeping` has set aside. Those never meet the batcher or the device."""

    def __init__(self, outputs: Mapping[str, TensorSpec], kept: Mapping[str, TensorSpec]) -> None:
        for name in kept.keys() & outputs.keys():
            raise UsageError(f"{name!r} cannot pass through, because an output has that name", fix="rename one")
        super().__init__(RequestSpec(outputs), {**outputs, **kept}, [])
        self._keys = {name: name for name in outputs} | {name: names.set_aside(name) for name in kept}

    def problems(self, target: Target) -> list[Problem]:
        return []

    def add_to(self, meta: MetaGraph, tensors: Mapping[str, str], after: list[str]) -> dict[str, str]:
        return {name: tensors[key] for name, key in self._keys.items()}

    def call(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: arrays[key] for name, key in self._keys.items()}


class Chain:
    """A `Stage` of several in a row. Each is given all that the earlier ones were given or have made.

    All of that is its result, for the stage after the function to read, unless it is to give `only_outputs`.
    """

    def __init__(self, stages: Sequence[Stage], *, only_outputs: bool = False) -> None:
        self._only_outputs = only_outputs
        self.stages = stages
        self.request = stages[0].request
        self.outputs = stages[-1].outputs
        self.passed = [name for name in stages[0].passed if all(name in stage.passed for stage in stages)]
        self.results_fit = all(isinstance(stage, OwnStage) and stage.results_fit for stage in stages)
        self.ragged = [name for stage in stages for name in stage.ragged]
        self.assets = {name: content for stage in stages for name, content in stage.assets.items()}

    def problems(self, target: Target) -> list[Problem]:
        return [problem for stage in self.stages for problem in stage.problems(target)]

    def add_to(self, meta: MetaGraph, tensors: Mapping[str, str], after: list[str]) -> dict[str, str]:
        known = dict(tensors)
        for stage in self.stages:
            known |= stage.add_to(meta, known, after)
        return self._results(known)

    def call(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        known = dict(arrays)
        for stage in self.stages:
            known |= stage.call(known)
        return self._results(known)

    def _results(self, known: dict[str, T]) -> dict[str, T]:
        if self._only_outputs:
            return {name: known[name] for name in self.outputs}
        return known


def links(stage: Stage | None) -> Sequence[Stage]:
    """The stages that one consists of, in order."""
    if isinstance(stage, Chain):
        return stage.stages
    return [stage] if stage else []

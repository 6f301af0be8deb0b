"""One request's way to its module and back: its true sizes are added, small arrays joined, and the rest padded."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxship.core import Array, Source
from jaxship.core.buckets import Buckets
from jaxship.formats import call_module
from jaxship.formats.graph import INT32, Graph, Tensor
from jaxship.formats.meta_graph import StoredVariable
from jaxship.graph import fetching, joins, shape_limit
from jaxship.graph.batching.functions import ModuleCalls
from jaxship.graph.batching.queues import Queues
from jaxship.graph.batching.routing import Router
from jaxship.graph.requests import Argument, Request
from jaxship.graph.shape_limit import ShapeLimit
from jaxship.lower.compiled import Entry
from jaxship.lower.program import SPARE_ARGUMENT
from jaxship_versions import Settings


@dataclass(frozen=True)
class Serving:
    """How one signature is served."""

    buckets: Buckets
    queues: Queues | None = None
    """Where its requests are merged, if they are."""
    inner_name: str | None = None
    """The name of a second signature, which skips its stages."""


class Module:
    """One signature's module in the graph. The signature that skips its stages calls the same one."""

    def __init__(
        self, graph: Graph, entry: Entry, serving: Serving, stored: Mapping[Source, StoredVariable], settings: Settings
    ) -> None:
        self._graph = graph
        self._entry = entry
        self._buckets = serving.buckets
        self._queues = serving.queues
        convention = entry.convention
        weights = [stored[source] for source in convention.region.sources()]
        self._weights = weights
        self._handles = {source: variable.handle for source, variable in stored.items()}
        types = [weight.value.dtype for weight in weights] + [group.spec.dtype for group in convention.arguments]
        results = [entry.trace.inputs.spec_of(value.aval) for value in convention.region.outputs]
        self._callee = call_module.define(
            graph, entry.judged.module, settings.stamp, types or [SPARE_ARGUMENT.dtype], results
        )
        self._limit = ShapeLimit(self._callee.name, shape_limit.most_shapes(settings.target))
        has_rows = [group.spec.dims[:1] == (entry.padding.rows,) for group in convention.arguments]
        self._calls = ModuleCalls(graph, self._callee, weights, has_rows)

    def call(self, name: str, request: Request, ragged: Mapping[str, Tensor]) -> list[Tensor]:
        """The function's outputs for a request. `ragged` has each row's size, along dimensions where those differ."""
        groups = self._entry.convention.results
        arguments = self._arguments(request, ragged)
        specs = [group.spec for group in groups]
        if self._queues:
            router = Router(
                self._graph, name, request, arguments, self._queues, self._buckets, self._calls, self._limit
            )
            results = router.results(specs)
        else:
            results = self._call_directly(name, request, arguments)
            results = [request.trim(result, spec, self._trimmed) for result, spec in zip(results, specs)]

        outputs: dict[int, Tensor] = {}
        for group, result in zip(groups, results):
            outputs.update(zip(group.places, joins.parted(request, group, result.on(self._graph.host))))
        return [outputs[place] for place in sorted(outputs)]

    @property
    def _trimmed(self) -> Buckets:
        """What results are trimmed along. A ragged dimension may have more room than its size, even with no buckets."""
        without_edges = self._buckets.without_edges.union(self._entry.ragged)
        return dataclasses.replace(self._buckets, without_edges=without_edges)

    def _arguments(self, request: Request, ragged: Mapping[str, Tensor]) -> list[Argument]:
        inputs = fetching.module_inputs(self._entry, request, self._handles)
        tensors = [*inputs.values()]
        tensors += [self._true_size(request, name, ragged) for name in self._entry.padding.true_sizes]
        names = list(inputs)
        fill = self._buckets.fill(request.spec)
        arguments = []
        for group in self._entry.convention.arguments:
            tensor = joins.joined(request, group, [tensors[place] for place in group.places])
            own_names = [names[place] for place in group.places if place < len(names)]
            default = None
            if self._queues and not group.spec.variables:
                defaults = [self._queues.shared[name].astype(group.spec.dtype) for name in own_names]
                default = joins.joined_constants(group, defaults)
            arguments.append(Argument(tensor, group.spec, _first(fill, own_names), default))
        return arguments

    def _true_size(self, request: Request, name: str, ragged: Mapping[str, Tensor]) -> Tensor:
        if name in ragged:
            return ragged[name]
        shapes = request.shapes
        size = shapes.scalar(shapes.solved[name]).cast(INT32)
        rows = self._entry.padding.rows
        if rows is None:
            return size
        count = shapes.vector([shapes.solved[rows]])
        return shapes.graph.call("Fill", [count, size], INT32, after=request.checks, T=INT32, index_type=count.dtype)

    def _call_directly(self, name: str, request: Request, arguments: Sequence[Argument]) -> list[Tensor]:
        """One of the arguments at least waits for the checks. For the call to wait would take a message to a GPU."""
        sizes = request.padded(self._buckets)
        is_limited = self._entry.padding.obstacles or self._buckets.may_give_way(request.spec)
        if is_limited:
            request.checks = [self._limit.admit(request.shapes, sizes, request.checks)]

        rows = self._entry.padding.rows
        lengths = self._buckets.without(rows)
        tensors = [request.pad(argument, sizes, lengths, on_host=rows is not None) for argument in arguments]
        if rows is not None and rows in self._buckets.edges:
            count = request.shapes.scalar(request.size(rows)).after(*request.checks)
            places = request.row_places(count, sizes[rows])
            tensors = [x[places] if rows in each.spec.variables else x for x, each in zip(tensors, arguments)]
        elif tensors and not lengths.of(request.spec):  # Padding waits for the checks by itself.
            tensors[0] = tensors[0].after(*request.checks)
        operands = [weight.value for weight in self._weights] + tensors
        return self._callee.apply(self._graph, operands or [SPARE_ARGUMENT], f"{name}/call")


def _first(values: Mapping[str, Array], names: Sequence[str]) -> Array:
    """The value of the first of these inputs that has one, or else zero."""
    return next((values[name] for name in names if name in values), np.zeros((), np.int32))

"""The way of one request through a batched signature. It is checked, and padded in length, before it meets another.

    fits no queue ---------------------------------> the module, on the whole request
    fits one batch, and is lone or may not queue --> the module, on the whole request
    has very many rows, or may not queue ----------> the module, in chunks
    otherwise --> its queue --> its rows are there -> done
                            \\-> they are not ------> the module, in chunks

A request is lone if it arrives after the one before it has been answered, so that it would share a batch with nobody.
It fits no queue if a length is past the last bucket.
It may not queue if an input that has no rows differs from its default, or if it is among the first after a load.
Those are warmup's; `formats.early_requests` says why each runs alone.
Its rows are not there if their batch was cancelled, or has failed. Only the batch's last request may then fail too.

A node does not run if one of its inputs is on a branch that was not taken, so it is enough to switch one input of each
call. A `Case` would copy them all to a GPU and back.
"""

from collections.abc import Sequence

import numpy as np

from jaxship.core import TensorSpec, dims
from jaxship.core.buckets import Buckets
from jaxship.formats import batch_function, early_requests
from jaxship.formats.graph import INT, Graph, Tensor
from jaxship.graph.batching.answers import Answers
from jaxship.graph.batching.functions import ModuleCalls
from jaxship.graph.batching.queues import Queues
from jaxship.graph.requests import Argument, Request
from jaxship.graph.shape_limit import ShapeLimit


class Router:
    """Adds the branches of one batched signature to the graph."""

    def __init__(
        self,
        graph: Graph,
        name: str,
        request: Request,
        arguments: Sequence[Argument],
        queues: Queues,
        buckets: Buckets,
        calls: ModuleCalls,
        limit: ShapeLimit,
    ) -> None:
        self._graph = graph
        self._host = graph.host
        self._name = name
        self._request = request
        self._queues = queues
        self._buckets = buckets
        self._calls = calls
        self._limit = limit
        self._answers = Answers(calls.callee.name, step=min(sizes[-1] for sizes in queues.sizes.values()))
        self._first_ticket = self._answers.draw_ticket(self._host)

        self._length_buckets = buckets.without(queues.dimension)
        self._lengths = request.padded(self._length_buckets)
        with_rows = [each for each in arguments if each.default is None]
        self._rows = [request.pad(each, self._lengths, self._length_buckets, on_host=True) for each in with_rows]
        self._shared = [each for each in arguments if each.default is not None]
        self._defaults = [self._host.constant(each.default) for each in self._shared]
        self._may_queue = self._with_every_default(~self._is_early())

    def results(self, specs: Sequence[TensorSpec]) -> list[Tensor]:
        """Each result from whichever branch the request took, trimmed to its true `specs`."""
        shapes = self._request.shapes
        count = shapes.scalar(shapes.solved[self._queues.dimension]).after(*self._request.checks)
        runs_whole = (self._is_lone() | ~self._may_queue) & (count <= self._queues.common_sizes[-1])
        fits = None
        if self._queues.lengths:
            fits = self._fits()
            runs_whole = runs_whole | ~fits.reduce("Any")
        counts = count.switch(runs_whole)
        branches = [*self._in_batches(counts.otherwise, fits), self._whole(counts.then)]
        trimmed = []
        for spec, *each in zip(specs, *branches):
            merged = self._host.merge(each)
            trimmed.append(self._request.trim(merged, spec, self._length_buckets, on_host=True))
        trimmed[0] = trimmed[0].after(self._answers.note_answered(self._first_ticket, [trimmed[0].node]))
        return trimmed

    def _is_early(self) -> Tensor:
        is_early = self._answers.is_among_the_first(self._first_ticket, self._queues.early_requests)
        return early_requests.marked(is_early, self._name)

    def _with_every_default(self, condition: Tensor) -> Tensor:
        """Whether a condition holds, and each input that has no rows is its default."""
        for given, default in zip(self._shared, self._defaults):
            checked = given.tensor.after(*self._request.checks)  # Or a wrong shape would get another message.
            condition = condition & checked.equals(default).reduce("All", range(len(given.spec.dims)))
        return condition

    def _is_lone(self) -> Tensor:
        """Whether the request has nobody to share a batch with. Warmup's second round goes to the queues anyway."""
        is_warmup = self._answers.is_among_the_first(self._first_ticket, 2 * self._queues.early_requests)
        return self._answers.is_idle(self._first_ticket) & ~is_warmup

    def _fits(self) -> Tensor:
        """For each queue, whether it is for the request's lengths."""
        own = self._request.shapes.vector([self._lengths[key] for key in self._queues.lengths])
        table = np.array(list(self._queues.sizes), INT)
        return own.equals(table).reduce("All", 1)

    def _in_batches(self, count: Tensor, fits: Tensor | None) -> list[list[Tensor]]:
        """The results from the queue, and those from chunks. Only one of the two is computed."""
        queued = count.switch((count <= self._answers.most_rows) & self._may_queue)
        first_ticket = self._wait_in_queue(queued.then, fits)
        empty_results = [self._without_rows(spec) for spec in self._calls.callee.results]
        collected, found = self._answers.collect(first_ticket, empty_results)
        complete = found.equals(count)

        left = self._host.merge([queued.otherwise, count.switch(complete).otherwise])
        inputs = self._rows + [each.tensor for each in self._shared]
        chunked = self._calls.call_in_chunks(f"{self._name}/chunks", left, inputs, self._batch_sizes(fits))
        return [[result.switch(complete).then for result in collected], chunked]

    def _batch_sizes(self, fits: Tensor | None) -> Tensor:
        """The numbers of rows that are warm at the request's lengths."""
        by_queue = list(self._queues.sizes.values())
        common = self._queues.common_sizes
        if fits is None or all(list(sizes) == common for sizes in by_queue):
            return self._host.constant(common, INT)
        width = max(map(len, by_queue))
        table = [np.pad(sizes, (0, width - len(sizes)), "edge") for sizes in by_queue]
        queue = fits.where(np.arange(len(table)), 0).reduce("Max")
        return self._host.constant(table, INT)[queue]

    def _wait_in_queue(self, count: Tensor, fits: Tensor | None) -> Tensor:
        """The request's first ticket, once its batches are over."""
        first_ticket = self._first_ticket
        tickets = self._host.range(first_ticket + count, first_ticket)
        tickets_by_queue = [tickets]
        if fits is not None:
            conditions = fits.unstack(len(self._queues.sizes))
            tickets_by_queue = [tickets.switch(condition).then for condition in conditions]

        function = self._calls.define_batch(self._answers)
        captured = [*self._defaults, *self._calls.weights]
        waited = []
        for own, (lengths, sizes) in zip(tickets_by_queue, self._queues.sizes.items(), strict=True):
            name = "_".join([f"{self._name}/queue", *map(str, lengths)])
            rows = [own, *self._rows]
            queue = batch_function.add_queue(self._graph, name, function, rows, captured, sizes)
            waited.append(first_ticket.after(queue))
        return self._host.merge(waited)

    def _without_rows(self, spec: TensorSpec) -> Tensor:
        """An array of a result's shape at the request's padded lengths, with no rows."""
        shapes = self._request.shapes
        sizes = [0, *(dims.evaluate(dim, self._lengths, shapes) for dim in spec.dims[1:])]
        if all(isinstance(size, int) for size in sizes):
            return self._host.constant(np.zeros(sizes, spec.dtype))
        shape = shapes.vector(sizes).after(*self._request.checks)
        return self._host.full(shape, np.zeros((), spec.dtype))

    def _whole(self, count: Tensor) -> list[Tensor]:
        """The results of the request alone, with its rows padded to a bucket."""
        request = self._request
        batch = self._queues.dimension
        row_buckets = self._buckets.only(batch, self._queues.sizes_alone)
        sizes = row_buckets.padded(request.spec, self._lengths, request.shapes)
        if self._buckets.may_give_way(request.spec):
            is_alone = self._host.add("Identity", [count], T=INT)
            count = count.after(self._limit.admit(request.shapes, sizes, [is_alone]))
        places = request.row_places(count, sizes[batch])
        rows = [x[places] for x in self._rows]
        results = self._calls.call_whole(f"{self._name}/alone", rows, [each.tensor for each in self._shared])
        return [result.head(count) for result in results]

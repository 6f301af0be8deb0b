"""The way of one request through a batched signature. It is checked, and padded in length, before it meets another.

    is lone, or fits no queue ---------------------> the module, on the whole request
    has rows for several batches ------------------> the module, in chunks
    otherwise --> its queue --> its rows are there -> done
                            \\-> they are not ------> the module, in chunks

A request is lone if it arrives after the one before it has been answered, so that it would share a batch with nobody.
It fits no queue if a length is past the last bucket, or if an input that has no rows differs from its default.
The first requests after a load are warmup's, and each runs alone; `formats.early_requests` says why.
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
        is_early = self._answers.is_among_the_first(self._first_ticket, queues.early_requests)
        self._may_queue = ~early_requests.marked(is_early, name)

        self._length_buckets = buckets.without(queues.dimension)
        self._lengths = request.padded(self._length_buckets)
        with_rows = [each for each in arguments if each.default is None]
        self._rows = [request.pad(each, self._lengths, self._length_buckets, on_host=True) for each in with_rows]
        self._shared = [each for each in arguments if each.default is not None]
        self._defaults = [self._host.constant(each.default) for each in self._shared]

    def results(self, specs: Sequence[TensorSpec]) -> list[Tensor]:
        """Each result from whichever branch the request took, trimmed to its true `specs`."""
        shapes = self._request.shapes
        count = shapes.scalar(shapes.solved[self._queues.dimension]).after(*self._request.checks)
        is_lone = self._is_lone(count)
        if self._queues.lengths or self._queues.shared:
            fits = self._fits() & ~is_lone
            counts = count.switch(fits.reduce("Any"))
            branches = [*self._when_it_fits(counts.then, fits), self._when_it_does_not(counts.otherwise)]
        else:
            counts = count.switch(is_lone | (~self._may_queue & self._fits_one_batch(count)))
            branches = [*self._when_it_fits(counts.otherwise, None), self._when_it_does_not(counts.then)]
        trimmed = []
        for spec, *each in zip(specs, *branches):
            merged = self._host.merge(each)
            trimmed.append(self._request.trim(merged, spec, self._length_buckets, on_host=True))
        trimmed[0] = trimmed[0].after(self._answers.note_answered(self._first_ticket, [trimmed[0].node]))
        return trimmed

    def _is_lone(self, count: Tensor) -> Tensor:
        """Whether the request has nobody to share a batch with. Warmup's second round goes to the queues anyway."""
        is_warmup = self._answers.is_among_the_first(self._first_ticket, 2 * self._queues.early_requests)
        return self._answers.is_idle(self._first_ticket) & ~is_warmup & self._fits_one_batch(count)

    def _fits_one_batch(self, count: Tensor) -> Tensor:
        return count <= self._queues.common_sizes[-1]

    def _fits(self) -> Tensor:
        """For each queue, whether the request belongs in it."""
        own = self._request.shapes.vector([self._lengths[key] for key in self._queues.lengths])
        table = np.array(list(self._queues.sizes), INT).reshape(len(self._queues.sizes), len(self._queues.lengths))
        fits = own.equals(table).reduce("All", 1) & self._may_queue
        for given, default in zip(self._shared, self._defaults):
            checked = given.tensor.after(*self._request.checks)  # Or a wrong shape would get another message.
            fits = fits & checked.equals(default).reduce("All", range(len(given.spec.dims)))
        return fits

    def _when_it_fits(self, count: Tensor, fits: Tensor | None) -> list[list[Tensor]]:
        """The results from the queue, and those from chunks. Only one of the two is computed."""
        few_rows = count.switch((count <= self._answers.most_rows) & self._may_queue)
        first_ticket = self._wait_in_queue(few_rows.then, fits)
        empty_results = [self._without_rows(spec) for spec in self._calls.callee.results]
        collected, found = self._answers.collect(first_ticket, empty_results)
        complete = found.equals(count)

        left = self._host.merge([few_rows.otherwise, count.switch(complete).otherwise])
        inputs = [*self._rows, *self._defaults]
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

    def _when_it_does_not(self, count: Tensor) -> list[Tensor]:
        """The results of the request alone, with its rows padded to a bucket."""
        request = self._request
        batch = self._queues.dimension
        row_buckets = self._buckets.only(batch, self._queues.sizes_alone)
        sizes = row_buckets.padded(request.spec, self._lengths, request.shapes)
        if self._buckets.may_give_way(request.spec):
            is_alone = self._host.add("Identity", [count], T=INT)
            count = count.after(self._limit.admit(request.shapes, sizes, [is_alone]))
        places = request.row_places(count, sizes[batch])
        inputs = [x[places] for x in self._rows] + [each.tensor for each in self._shared]
        return [result.head(count) for result in self._calls.call_whole(f"{self._name}/alone", inputs)]

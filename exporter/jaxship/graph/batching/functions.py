"""The ways in which a batched signature calls its module: on a whole request, on a batch, or in chunks.

The last two are functions. Each takes the inputs that have rows, then those that requests share, then the weights. What
BatchFunction is given goes to the host, so a weight is passed as its handle and read inside. Those of int32 are on the
host anyway.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from jaxship.formats import batch_function
from jaxship.formats.call_module import Callee
from jaxship.formats.function import CALL_OP, Function
from jaxship.formats.graph import INT, INT32, Graph, Opaque, Tensor
from jaxship.formats.meta_graph import StoredVariable
from jaxship.graph.batching.answers import Answers
from jaxship.graph.batching.chunks import in_chunks


@dataclass(frozen=True)
class _Arguments:
    """The module's arguments, in the graph or function that calls it."""

    rows: Sequence[Tensor]
    shared: Sequence[Tensor]
    weights: Sequence[Tensor]


class ModuleCalls:
    """Defines the functions around one module. `has_rows` says which of the module's inputs are batched."""

    def __init__(
        self, graph: Graph, callee: Callee, weights: Sequence[StoredVariable], has_rows: Sequence[bool]
    ) -> None:
        self._graph = graph
        self.callee = callee
        self._weights = weights
        self._has_rows = has_rows
        # Each function is defined when it is first needed, and then serves every signature that calls the module.
        self.define_batch = functools.cache(self._define_batch)
        self._chunked = functools.cache(self._define_chunked)

    @property
    def weights(self) -> list[Tensor]:
        """The weights in the graph, as the functions take them."""
        return [weight.value if weight.value.dtype == INT32 else weight.handle for weight in self._weights]

    def _define_batch(self, answers: Answers) -> str:
        """The function of BatchFunction. It takes the rows' tickets first, and stores its results in `answers`."""
        function = Function(self._graph, batch_function.function_name(f"{self.callee.name}_batch"))
        tickets = function.argument(INT).on(function.host)
        results = self._call_module(function, self._declare_arguments(function))
        stored = answers.store(tickets, [result.on(function.host) for result in results])
        ended = function.outlast_cancellation(stored)
        unread = tickets.cast(batch_function.UNREAD_OUTPUT).after(ended)
        function.finish([unread])
        return function.name

    def call_whole(self, name: str, rows: Sequence[Tensor], shared: Sequence[Tensor]) -> list[Tensor]:
        """The module's results for these inputs, as they are.

        The graph calls the module itself, since TensorFlow would run a function around it on another thread.
        """
        arguments = _Arguments(rows, shared, [weight.value for weight in self._weights])
        return [result.on(self._graph.host) for result in self._call_module(self._graph, arguments, name)]

    def call_in_chunks(self, name: str, count: Tensor, inputs: Sequence[Tensor], sizes: Tensor) -> list[Tensor]:
        """The results for `count` rows, from one call after another, each with one of `sizes` rows."""
        arguments = [count, sizes, *inputs, *self.weights]
        types = self.callee.result_types
        attrs = {"f": self._chunked().reference, "Tin": [each.dtype for each in arguments], "Tout": types}
        # The call is not pinned, since the module runs where its caller is placed.
        results = self._graph.calls(CALL_OP, arguments, types, name=name, **attrs)
        return [result.on(self._graph.host) for result in results]

    def _define_chunked(self) -> Function:
        function = Function(self._graph, f"{self.callee.name}_chunks")
        total = function.argument(INT)
        sizes = function.argument(INT)
        arguments = self._declare_arguments(function)

        def compute(chunk: list[Tensor]) -> list[Tensor]:
            return self._call_module(function, dataclasses.replace(arguments, rows=chunk))

        results = in_chunks(compute, total, arguments.rows, self.callee.result_types, sizes)
        function.outlast_cancellation([result.node for result in results])
        function.finish(results)
        return function

    def _declare_arguments(self, function: Function) -> _Arguments:
        input_types = self.callee.inputs[len(self._weights) :]
        inputs = list(zip(input_types, self._has_rows, strict=True))
        rows = [function.argument(dtype) for dtype, has_rows in inputs if has_rows]
        shared = [function.argument(dtype) for dtype, has_rows in inputs if not has_rows]
        values = []
        for weight, passed in zip(self._weights, self.weights):
            value = function.argument(passed.dtype)
            if passed.dtype is Opaque.RESOURCE:
                dtype = weight.value.dtype
                value = function.call("ReadVariableOp", [value], dtype, dtype=dtype)
            values.append(value)
        return _Arguments(rows, shared, values)

    def _call_module(self, caller: Graph, arguments: _Arguments, name: str = "") -> list[Tensor]:
        """Call the module, with its inputs back in their own order."""
        rows = iter(arguments.rows)
        shared = iter(arguments.shared)
        inputs = [next(rows if has_rows else shared) for has_rows in self._has_rows]
        return self.callee.apply(caller, [*arguments.weights, *inputs], name)

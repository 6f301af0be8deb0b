"""What the graph does around the compiled function: checking a request, padding it to a bucket, trimming the answer.

XLA cannot fail a request on its values, and words a wrong shape as pages of diagnostics, so these are TensorFlow ops.
"""

import functools
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from jaxship.assemble.sizes import FIRST_AXIS, INT64, GraphSizes, Scalar
from jaxship.core import DType, RequestSpec, TensorSpec, dims, dtypes
from jaxship.core.buckets import Buckets
from jaxship.core.dims import Size
from jaxship.formats.graph import Graph, controls


class Request:
    """The inputs of one signature in the graph, and the sizes of its dimensions in the request being served."""

    def __init__(self, graph: Graph, spec: RequestSpec, tensors: Mapping[str, str]) -> None:
        self._graph, self._spec, self._tensors = graph, spec, dict(tensors)
        self._math = GraphSizes(graph)
        self._at = functools.partial(dims.evaluate, arithmetic=self._math)
        self.checks: list[str] = []
        """Nodes that must run before the compiled function."""
        self._shapes: dict[str, str] = {}
        self._narrowed: dict[str, tuple[str, DType]] = {}

    def _shape(self, name: str) -> str:
        if name not in self._shapes:
            dtype, tensor = self._spec.inputs[name].dtype, self._tensors[name]
            self._shapes[name] = self._graph.add("Shape", [tensor], T=dtype, out_type=INT64)
        return self._shapes[name]

    def _require(
        self, conditions: Sequence[str], message: Sequence[tuple[str, DType]], after: Sequence[str] = ()
    ) -> str:
        """A node that fails the request with `message` unless every condition holds."""
        parts, types = zip(*message)
        inputs = [self._math.all(conditions), *parts, *controls(after)]
        return self._graph.add("Assert", inputs, name="check", T=list(types), summarize=32)

    @functools.cached_property
    def _actual(self) -> dict[str, list[Scalar]]:
        """Each input's dimensions. An input of too low a rank reads as ones, so that only its check can fail."""
        graph, actual = self._graph, dict[str, list[Scalar]]()
        for name, spec in self._spec.inputs.items():
            rank, actual[name] = len(spec.dims), []
            if rank:
                parts = [self._shape(name), self._math.vector([1] * rank), graph.constant(FIRST_AXIS)]
                longer = graph.add("ConcatV2", parts, N=2, T=INT64)
                exact = graph.add(
                    "Slice", [longer, self._math.vector([0]), self._math.vector([rank])], T=INT64, Index=INT64
                )
                sizes = graph.add("Unpack", [exact], T=INT64, num=rank)
                actual[name] = [Scalar(self._math, f"{sizes}:{axis}") for axis in range(rank)]
        return actual

    @functools.cached_property
    def sizes(self) -> dict[str, Size]:
        return self._spec.solve(self._actual, self._math)

    def check_shapes(self) -> None:
        """Inputs are checked in order, so a request always fails with the same one line."""
        graph, math, sizes, seen = self._graph, self._math, self.sizes, set[str]()
        for name, spec in self._spec.inputs.items():
            rank = Scalar(math, graph.add("Size", [self._shape(name)], T=INT64, out_type=INT64))
            conditions = [math.compare(rank, "==", len(spec.dims))]
            conditions += self._spec.conditions(name, self._actual[name], sizes, seen, math)
            text = graph.text(f"input {name} must be {self._spec.expectation(name)}, got shape")
            message = [(text, dtypes.STRING), (self._shape(name), INT64)]
            if shared := [variable for variable in spec.variables if variable in seen]:
                text = graph.text(f"while earlier inputs have {', '.join(shared)} =")
                message += [(text, dtypes.STRING), (math.vector([sizes[variable] for variable in shared]), INT64)]
            self.checks = [self._require(conditions, message, self.checks)]
            seen.update(spec.variables)

    def narrow(self, name: str, dtype: DType, limit: DType) -> None:
        """Convert an input to the module's `dtype`. An integer outside the range of `limit` fails the request."""
        graph, tensor, wide = self._graph, self._tensors[name], self._spec.inputs[name].dtype
        if dtypes.is_integer(wide) and limit != wide:
            bounds = ml_dtypes.iinfo(limit)
            flat = graph.add("Reshape", [tensor, self._math.vector([-1])], T=wide, Tshape=INT64)
            outside = [
                graph.add(op, [flat, graph.constant(np.array(bound, wide))], T=wide)
                for op, bound in (("Less", bounds.min), ("Greater", bounds.max))
            ]
            wrong = graph.add("Any", [graph.add("LogicalOr", outside), graph.constant(FIRST_AXIS)])
            text = (
                f"input {name} holds a value outside the range of {limit} ({bounds.min} to {bounds.max}), which "
                "the model computes in"
            )
            self.checks.append(self._require([graph.add("LogicalNot", [wrong])], [(graph.text(text), dtypes.STRING)]))
        self._narrowed[name] = (graph.cast(tensor, wide, dtype) if wide != dtype else tensor), dtype

    def arguments(self, buckets: Buckets) -> list[tuple[str, DType]]:
        """The module's inputs, each bucketed dimension padded up to its next bucket."""
        graph, arguments = self._graph, []
        padded, fill = (
            buckets.padded(self._spec, self.sizes, self._math) if buckets.of(self._spec) else {},
            buckets.fill(self._spec),
        )
        for name, spec in self._spec.inputs.items():
            tensor, dtype = self._narrowed[name]
            if any(map(buckets.pad, spec.dims)):
                extra = [
                    self._at(dim, padded) - size if buckets.pad(dim) else 0
                    for dim, size in zip(spec.dims, self._actual[name])
                ]
                flat = self._math.vector([amount for after in extra for amount in (0, after)])
                amounts = graph.add("Reshape", [flat, self._math.vector([-1, 2])], T=INT64, Tshape=INT64)
                value = graph.constant(np.asarray(fill.get(name, 0), dtype))
                tensor = graph.add("PadV2", [tensor, amounts, value, *controls(self.checks)], T=dtype, Tpaddings=INT64)
            arguments.append((tensor, dtype))
        return arguments

    def trim(self, tensor: str, spec: TensorSpec, buckets: Buckets) -> str:
        if not any(map(buckets.pad, spec.dims)):
            return tensor
        sizes = [self._at(dim, self.sizes) if buckets.pad(dim) else -1 for dim in spec.dims]
        operands = [tensor, self._math.vector([0] * len(sizes)), self._math.vector(sizes)]
        return self._graph.add("Slice", operands, T=spec.dtype, Index=INT64)

"""What the graph does around the compiled function: checking a request, padding it to a bucket, trimming the answer.

XLA cannot fail a request on its values, and words a wrong shape as pages of diagnostics, so these are TensorFlow ops.
They are pinned to the CPU. Left alone, TensorFlow places them on a GPU, and waits for each small result to come back.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes

from jaxship.core import Array, DType, RequestSpec, TensorSpec, dims, dtypes
from jaxship.core.buckets import Buckets
from jaxship.core.dims import Dim, Size
from jaxship.formats.graph import INT, INT32, Graph, Tensor
from jaxship.graph.shapes import Shapes

# The CPU copies this much in about the time of one launch on a GPU. More is padded and trimmed where the model runs.
_HOST_BYTES = 2**18
_WHOLE_AXIS = -1


@dataclass(frozen=True)
class Argument:
    """One of the arrays that a module takes, before it is padded."""

    tensor: Tensor
    spec: TensorSpec
    filling: Array
    """What its padding is to hold. No answer depends on that."""
    default: Array | None
    """If requests are merged and it has no rows, the value that they must all give it."""


class Request:
    """The inputs of one signature in the graph, and the sizes of its dimensions in the request being served.

    `tensors` names each input in the graph.
    """

    def __init__(self, graph: Graph, spec: RequestSpec, tensors: Mapping[str, str]) -> None:
        self.spec = spec
        self.shapes = Shapes(graph.host, spec, tensors)
        self.checks: list[str] = []
        """Nodes that must run before the compiled function."""
        self.id_counts: Mapping[str, int] = {}
        """For the inputs that a lookup has made, the number that their ids are known to lie below, from 0."""
        self._graph = graph
        self.inputs = {name: graph.host.tensor(tensors[name], each.dtype) for name, each in spec.inputs.items()}

    def check_shapes(self) -> None:
        """Fail a request whose shapes do not fit the signature."""
        self.checks = self.shapes.check()

    def narrow(self, name: str, dtype: DType, limit: DType) -> None:
        """Convert an input to the module's `dtype`. An integer outside the range of `limit` fails the request."""
        given = self.inputs[name]
        narrowed = given.cast(dtype)
        if dtypes.is_integer(given.dtype) and limit != given.dtype:
            self._check_range(name, given, narrowed, limit)
        self.inputs[name] = narrowed

    def _check_range(self, name: str, given: Tensor, narrowed: Tensor, limit: DType) -> None:
        """A value is in range if it is still the same after it has been narrowed and widened again."""
        bounds = ml_dtypes.iinfo(limit)
        if limit != narrowed.dtype:
            narrowed = narrowed.clip(bounds.min, bounds.max)
        unchanged = given.equals(narrowed.cast(given.dtype))
        every_axis = range(len(self.spec.inputs[name].dims))
        in_range = unchanged.reduce("All", every_axis, after=self.checks)
        message = (
            f"input {name} holds a value outside the range of {limit} ({bounds.min} to {bounds.max}), which "
            "the model computes in"
        )
        self.checks = [self._graph.host.require(in_range, [message.encode()])]

    def size(self, dim: Dim) -> Size:
        """A dimension's size in the request as it was sent."""
        return dims.evaluate(dim, self.shapes.solved, self.shapes)

    def padded(self, buckets: Buckets) -> dict[str, Size]:
        """The size of each variable that the module is called with."""
        if not self.spec.variables:
            return {}
        return buckets.padded(self.spec, self.shapes.solved, self.shapes)

    def pad(self, argument: Argument, sizes: Mapping[str, Size], buckets: Buckets, *, on_host: bool = False) -> Tensor:
        """An argument, with each dimension that has these buckets lengthened to its place in `sizes`."""
        tensor = argument.tensor
        if not _is_padded(argument.spec, buckets):
            return tensor
        amounts: list[Size] = []
        for dim in argument.spec.dims:
            at_the_end = 0
            if buckets.pad(dim):
                at_the_end = dims.evaluate(dim, sizes, self.shapes) - self.size(dim)
            amounts += [0, at_the_end]
        paddings = self.shapes.vector(amounts).reshape(-1, 2, after=self.checks)
        graph = self._place(argument.spec, buckets, on_host)
        filling = graph.constant(argument.filling.astype(tensor.dtype))
        padded = graph.call("PadV2", [tensor, paddings, filling], tensor.dtype, T=tensor.dtype, Tpaddings=INT)
        return padded.on(self._graph.host)

    def row_places(self, count: Tensor, padded_count: Size) -> Tensor:
        """Which of `count` rows to take, to have `padded_count`. Copies of a true row behave as that one does."""
        return self._graph.host.range(padded_count).at_most(count - 1)

    def trim(self, result: Tensor, spec: TensorSpec, buckets: Buckets, *, on_host: bool = False) -> Tensor:
        """One of the module's results, without the part that padding added."""
        if not _is_padded(spec, buckets):
            return result
        sizes = [self.size(dim) if buckets.pad(dim) else _WHOLE_AXIS for dim in spec.dims]
        # The bounds are on the host, wherever the slice is taken.
        begin = self.shapes.vector([0] * len(sizes))
        size = self.shapes.vector(sizes)
        graph = self._place(spec, buckets, on_host)
        return graph.call("Slice", [result, begin, size], spec.dtype, T=spec.dtype, Index=INT)

    def _place(self, spec: TensorSpec, buckets: Buckets, on_host: bool) -> Graph:
        """Where to pad or trim a tensor, by its size at the largest buckets."""
        if on_host or spec.dtype == INT32:  # TensorFlow keeps int32 on the CPU in any case.
            return self._graph.host
        largest = {name: [edges[-1]] for name, edges in buckets.of(self.spec).items()}
        sizes = next(self.spec.sizes(largest))
        return self._graph.host if spec.nbytes(sizes) <= _HOST_BYTES else self._graph


def _is_padded(spec: TensorSpec, buckets: Buckets) -> bool:
    return any(buckets.pad(dim) for dim in spec.dims)

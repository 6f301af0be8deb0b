"""The rows of host tables, and the ids that they are read at, as TensorFlow ops on the request before it is padded.

Each of JAX's operations on the way has a rule, which gives exactly JAX's result. None of this is compiled.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxship.core import JaxshipError, Source, dims, dtypes
from jaxship.core.dims import Dim, Size
from jaxship.formats.graph import BOOL, INT, INT32, Graph, Opaque, Tensor
from jaxship.formats.wire_pb2 import GraphDef
from jaxship.graph import integers
from jaxship.graph.requests import Request
from jaxship.ir.records import Operation, Value
from jaxship.jax_compat import dimensions
from jaxship.lower.compiled import Entry
from jaxship.passes.hosting import Fetching

_UNCHANGING = ("copy", "stop_gradient", "stage")
_REDUCTIONS = {"reduce_sum": "Sum", "reduce_max": "Max", "reduce_min": "Min", "reduce_and": "All", "reduce_or": "Any"}


class _NoRule(Exception):
    """The graph cannot be sure to give JAX's result for an operation. The message may say what about it."""


def module_inputs(entry: Entry, request: Request, tables: Mapping[Source, Tensor]) -> dict[str, Tensor]:
    """What a signature's module takes: some of the request's inputs, and rows. `tables` has the variables' handles."""
    fetching = entry.fetching
    if fetching is None:
        return dict(request.inputs)
    tensors = [request.inputs[name] for name in fetching.kept]
    tensors += _Translation(entry, fetching, request, tables).rows()
    return dict(zip(fetching.trace.inputs.request.inputs, tensors, strict=True))


def require_rules(entry: Entry) -> None:
    """Refuse a signature whose ids the graph cannot compute."""
    if entry.fetching is None:
        return
    graph = Graph(GraphDef())
    spec = entry.trace.inputs.request
    request = Request(graph, spec, {name: name for name in spec.inputs})
    for leaf in entry.trace.inputs.leaves:
        request.inputs[leaf.name] = request.inputs[leaf.name].cast(leaf.argument_dtype)
    handle = graph.tensor("table", Opaque.RESOURCE)
    module_inputs(entry, request, dict.fromkeys(entry.fetching.host.sources(), handle))


class _Translation:
    """The host's region of one signature, on its way into the graph."""

    def __init__(self, entry: Entry, fetching: Fetching, request: Request, tables: Mapping[Source, Tensor]) -> None:
        self._region = fetching.host
        self._makers = fetching.host.makers()
        self._inputs = entry.trace.inputs
        self._request = request
        self._host = request.shapes.graph
        self._tables = tables
        self._apart = {*entry.ragged, entry.padding.rows} if entry.ragged else set()
        """Where rows are padded already, the dimensions along which no element may move."""
        self._tensors = dict(zip(self._region.inputs, request.inputs.values()))
        self._rules: dict[str, Callable[[Operation], Tensor]] = {
            "convert_element_type": self._convert,
            "bitcast_convert_type": self._bitcast,
            "select_n": self._select,
            "integer_pow": self._power,
            "broadcast_in_dim": self._broadcast,
            "reshape": self._reshape,
            "squeeze": self._reshape,
            "transpose": self._transpose,
            "slice": self._slice,
            "dynamic_slice": self._dynamic_slice,
            "concatenate": self._concatenate,
            "stack": self._stack,
            "gather": self._gather,
        }

    def rows(self) -> list[Tensor]:
        """The region's outputs. Nothing touches an input before the request has been checked."""
        for value in self._region.inputs:
            self._tensors[value] = self._tensors[value].after(*self._request.checks)
        for operation in self._region.operations:
            try:
                self._tensors.update(zip(operation.outputs, self._results(operation), strict=True))
            except _NoRule as error:
                subject = " ".join([operation.primitive.name, *error.args])
                raise JaxshipError(
                    "the host cannot compute the ids of a table that stays in its memory",
                    detail=f"they go through {subject}, for which no rule gives exactly JAX's result",
                    location=operation.location,
                    fix="compute the ids with integer arithmetic, or leave the table out of --host-weights",
                ) from None
        return [self._tensors[value] for value in self._region.outputs]

    def _results(self, operation: Operation) -> list[Tensor]:
        name = operation.primitive.name
        types = [getattr(value.aval, "dtype", None) for value in (*operation.inputs, *operation.outputs)]
        if not all(isinstance(dtype, np.dtype) and dtypes.in_tensorflow(dtype) for dtype in types):
            raise _NoRule
        if name in _UNCHANGING:
            return [self._read(operation.inputs[0])]
        if name in self._rules:
            return [self._rules[name](operation)]
        if name in ("split", "unstack"):
            return self._parts(operation)
        operands = [integers.Operand(self._read(value), _constant_of(value)) for value in operation.inputs]
        if name in integers.COMPARISONS:
            return [integers.COMPARISONS[name](*operands)]
        if any(dtypes.is_inexact(value.aval.dtype) for value in operation.inputs):
            raise _NoRule("of floats")
        if name in _REDUCTIONS:
            return [self._reduce(operation)]
        if name in integers.RULES and len(set(types)) == 1:
            return [integers.RULES[name](*operands)]
        raise _NoRule

    def _read(self, value: Value) -> Tensor:
        constant = _constant_of(value)
        return self._tensors[value] if constant is None else self._host.constant(constant)

    def _dims(self, value: Value) -> tuple[Dim, ...]:
        return self._inputs.spec_of(value.aval).dims

    def _sizes(self, value: Value) -> list[Size]:
        return [self._request.size(dim) for dim in self._dims(value)]

    def _require_in_place(self, value: Value, axes: Sequence[int]) -> None:
        """Require that an operation may move or mix the elements of a value along these axes."""
        for axis in axes:
            for name in self._apart.intersection(dims.variables(self._dims(value)[axis])):
                raise _NoRule(f"along {name} while the rows of a request differ in length")

    def _convert(self, operation: Operation) -> Tensor:
        x = self._read(operation.inputs[0])
        dtype = operation.outputs[0].aval.dtype
        if dtype == x.dtype:
            return x
        if dtypes.is_inexact(dtype) or x.dtype.kind == "c":
            raise _NoRule(f"to {dtype}")
        if dtype == BOOL:
            return ~x.equals(0)
        if not dtypes.is_float(x.dtype):
            return x.cast(dtype)
        if dtype.itemsize > INT32.itemsize:
            raise _NoRule(f"from floats to {dtype}")
        return integers.truncated(x, dtype)

    def _bitcast(self, operation: Operation) -> Tensor:
        x = self._read(operation.inputs[0])
        dtype = operation.outputs[0].aval.dtype
        return self._host.call("Bitcast", [x], dtype, T=x.dtype, type=dtype)

    def _select(self, operation: Operation) -> Tensor:
        which, *cases = map(self._read, operation.inputs)
        if which.dtype != BOOL:
            raise _NoRule("by an integer")
        return which.where(cases[-1], cases[0])

    def _power(self, operation: Operation) -> Tensor:
        x = self._read(operation.inputs[0])
        if not dtypes.is_integer(x.dtype) or operation.params["y"] < 1:
            raise _NoRule
        return math.prod([x] * (operation.params["y"] - 1), start=x)

    def _reduce(self, operation: Operation) -> Tensor:
        (operand,) = operation.inputs
        op = _REDUCTIONS[operation.primitive.name]
        if (op in ("All", "Any")) != (operand.aval.dtype == BOOL):
            raise _NoRule(f"of {operand.aval.dtype}")
        self._require_in_place(operand, operation.params["axes"])
        return self._read(operand).reduce(op, list(operation.params["axes"]))

    def _broadcast(self, operation: Operation) -> Tensor:
        (operand,) = operation.inputs
        (result,) = operation.outputs
        placed = dict(zip(operation.params["broadcast_dimensions"], self._dims(operand)))
        if list(placed) != sorted(placed):
            raise _NoRule("that reorders axes")
        shape = tuple(placed.get(axis, 1) for axis in range(len(result.shape)))
        x = self._read(operand)
        if len(shape) != len(operand.shape):
            x = x.reshape(*map(self._request.size, shape))
        if shape == self._dims(result):
            return x
        sizes = self._request.shapes.vector(self._sizes(result)).after(*self._request.checks)
        return self._host.call("BroadcastTo", [x, sizes], x.dtype, T=x.dtype, Tidx=INT)

    def _reshape(self, operation: Operation) -> Tensor:
        (operand,) = operation.inputs
        (result,) = operation.outputs
        if operation.primitive.name == "reshape" and operation.params["dimensions"] is not None:
            raise _NoRule("that reorders axes")
        kept = {(math.prod(result.shape[:axis]), size) for axis, size in enumerate(result.shape)}
        places = [(math.prod(operand.shape[:axis]), size) for axis, size in enumerate(operand.shape)]
        self._require_in_place(operand, [axis for axis, place in enumerate(places) if place not in kept])
        return self._read(operand).reshape(*self._sizes(result))

    def _transpose(self, operation: Operation) -> Tensor:
        x = self._read(operation.inputs[0])
        return self._host.call("Transpose", [x, list(operation.params["permutation"])], x.dtype, T=x.dtype, Tperm=INT)

    def _slice(self, operation: Operation) -> Tensor:
        if any(stride != 1 for stride in operation.params["strides"] or ()):
            raise _NoRule("with a stride")
        return self._window(operation.inputs[0], operation.params["start_indices"], operation.outputs[0].shape)

    def _dynamic_slice(self, operation: Operation) -> Tensor:
        operand, *starts = operation.inputs
        return self._window(operand, [_constant_of(start) for start in starts], operation.outputs[0].shape)

    def _window(self, operand: Value, starts: Sequence[Any], shape: Sequence[Size]) -> Tensor:
        """A block that is cut only along axes of a fixed size. As in JAX, it is moved to lie inside."""
        begin = [0] * len(shape)
        sizes = [-1] * len(shape)
        for axis, (whole, size) in enumerate(zip(operand.shape, shape)):
            if size == whole:
                continue
            if starts[axis] is None or any(map(dimensions.is_symbolic, (whole, size, starts[axis]))):
                raise _NoRule("of a part that depends on the request")
            begin[axis] = min(max(int(starts[axis]), 0), whole - size)
            sizes[axis] = size
        return self._read(operand).window(begin, sizes)

    def _parts(self, operation: Operation) -> list[Tensor]:
        (operand,) = operation.inputs
        axis = operation.params["axis"]
        self._require_in_place(operand, [axis])
        x = self._read(operand)
        types = [x.dtype] * len(operation.outputs)
        if operation.primitive.name == "unstack":
            return self._host.calls("Unpack", [x], types, T=x.dtype, num=len(types), axis=axis)
        sizes = self._host.stack([self._sizes(part)[axis] for part in operation.outputs])
        return self._host.calls("SplitV", [x, sizes, np.int32(axis)], types, T=x.dtype, Tlen=INT, num_split=len(types))

    def _concatenate(self, operation: Operation) -> Tensor:
        axis = operation.params["dimension"]
        self._require_in_place(operation.outputs[0], [axis])
        return self._host.concat([self._read(value) for value in operation.inputs], axis)

    def _stack(self, operation: Operation) -> Tensor:
        parts = [self._read(value) for value in operation.inputs]
        dtype = parts[0].dtype
        return self._host.call("Pack", parts, dtype, N=len(parts), T=dtype, axis=operation.params["axis"])

    def _gather(self, operation: Operation) -> Tensor:
        """A plain gather from a table, which is read in place and never copied."""
        table, indices = operation.inputs
        if table.source is None:
            return self._selection(operation)
        dtype = table.aval.dtype
        depth = indices.shape[-1]
        if depth == 1:
            places = self._places(indices, table.shape[0])
        else:
            places = _clamped(self._read(indices), np.array(table.shape[:depth]) - 1)
        op = "ResourceGather" if depth == 1 else "ResourceGatherNd"
        return self._host.call(op, [self._tables[table.source], places], dtype, dtype=dtype, Tindices=places.dtype)

    def _selection(self, operation: Operation) -> Tensor:
        """A gather from a constant or an input: one block of it, or its elements along one axis of a fixed size."""
        operand, indices = operation.inputs
        (result,) = operation.outputs
        numbers = operation.params["dimension_numbers"]
        sizes = operation.params["slice_sizes"]
        axes = tuple(numbers.start_index_map)
        constant = _constant_of(indices)
        if numbers.operand_batching_dims or any(dimensions.is_symbolic(operand.shape[axis]) for axis in axes):
            raise _NoRule("along a dimension of the request")
        if operation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            last = [operand.shape[axis] - sizes[axis] for axis in axes]
            if constant is None or (constant < 0).any() or (constant > last).any():
                raise _NoRule("that fills in for ids out of range")
        if constant is not None and constant.ndim == 1:
            starts = dict(zip(axes, constant))
            block = self._window(operand, [starts.get(axis, 0) for axis in range(len(sizes))], sizes)
            return block.reshape(*self._sizes(result))

        axis = axes[0]
        others = tuple(each for each in range(len(result.shape)) if not axis <= each < axis + len(indices.shape) - 1)
        wanted = ((axis,), (axis,), others, (*operand.shape[:axis], 1, *operand.shape[axis + 1 :]))
        if wanted != (axes, tuple(numbers.collapsed_slice_dims), tuple(numbers.offset_dims), tuple(sizes)):
            raise _NoRule("along several axes")
        x = self._read(operand)
        places = self._places(indices, operand.shape[axis])
        return self._host.call(
            "GatherV2", [x, places, axis], x.dtype, Tparams=x.dtype, Tindices=places.dtype, Taxis=INT
        )

    def _places(self, indices: Value, count: int) -> Tensor:
        """A gather's indices into `count` rows, clamped and without their last axis.

        `table[ids]` takes two nodes, and none if a lookup has made ids that are all in range.
        """
        maker = self._makers.get(indices)
        is_expanded = maker is not None and maker.primitive.name in ("broadcast_in_dim", "reshape")
        if maker is None or not is_expanded or maker.inputs[0].shape != indices.shape[:-1]:
            return _clamped(self._read(indices).reshape(*self._sizes(indices)[:-1]), count - 1)
        ids = self._before_wrapping(maker.inputs[0], count)
        for name, value in zip(self._request.inputs, self._region.inputs):
            if value in (ids, maker.inputs[0]) and self._request.id_counts.get(name, math.inf) <= count:
                return self._request.inputs[name].before_cast().cast(INT)
        if ids is None:
            return _clamped(self._read(maker.inputs[0]), count - 1)
        return self._read(ids).clip(-count, count - 1) % count

    def _before_wrapping(self, value: Value, count: int) -> Value | None:
        """The `ids` of a value that is `where(ids < 0, ids + count, ids)`, if it is that."""
        select = self._makers.get(value)
        if select is None or select.primitive.name != "select_n" or value.aval.dtype not in (INT32, INT):
            return None
        is_negative, ids, wrapped = (*select.inputs, None)[:3]
        for result, name, number in ((is_negative, "lt", 0), (wrapped, "add", count)):
            maker = self._makers.get(result) if result else None
            if maker is None or maker.primitive.name != name or maker.inputs[0] is not ids:
                return None
            constant = _constant_of(maker.inputs[1])
            if constant is None or constant.shape or int(constant) != number:
                return None
        return ids


def _constant_of(value: Value) -> np.ndarray | None:
    return None if value.constant is None else np.asarray(value.constant, value.aval.dtype)


def _clamped(indices: Tensor, last: int | np.ndarray) -> Tensor:
    """Indices from 0 to `last`, in a type that TensorFlow gathers with."""
    if indices.dtype == np.uint64:
        return indices.at_most(last).cast(INT)
    is_narrow = indices.dtype == INT32 and np.max(last) <= np.iinfo(INT32).max
    wide = indices if is_narrow else indices.cast(INT)
    return wide.at_least(0).at_most(last) if np.ndim(last) else wide.clip(0, last)

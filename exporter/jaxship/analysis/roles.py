"""Which inputs a program uses as indices or lengths, and in what ranges, so that synthetic inputs can be valid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxship.analysis.walker import Analysis
from jaxship.core.dims import Dim, Size
from jaxship.ir.records import Operation, Region, Value

_MOVES = (
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "transpose",
    "slice",
    "convert_element_type",
    "copy",
    "stop_gradient",
    "stage",
    "tile",
    "split",
    "unstack",
    "rev",
)
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
"""Each comparison, and the one that says the same with its operands swapped."""
_REAL_TYPES = ("int", "uint", "float", "bfloat")


@dataclass
class Role:
    """What one input is used for."""

    ranges: list[tuple[int, Dim]] = field(default_factory=list)
    """The lowest and the highest value that each use of it as an index or a length allows."""


class _Shifted(NamedTuple):
    """An input's elements, plus a whole number."""

    input: int
    offset: int = 0


@dataclass(frozen=True)
class _Origin:
    """Where a value's elements come from, as far as that is known."""

    inputs: tuple[_Shifted, ...] = ()
    """The inputs that it consists of."""
    columns: tuple[_Origin, ...] = ()
    """The origin of each component, if it holds index vectors."""
    count: Size = None
    """The size of an axis, if it holds the positions along that axis."""
    number: float | None = None
    """Its value, if it is one number."""


_UNKNOWN = _Origin()


def roles(region: Region) -> list[Role]:
    """The role of each input of a region whose calls are inlined."""
    analysis = _Roles(len(region.inputs))
    analysis.run(region, [_Origin(inputs=(_Shifted(index),)) for index in range(len(region.inputs))])
    return analysis.roles


class _Roles(Analysis[_Origin]):
    """Notes each use of an input. It follows inputs into branches and the first turn of a loop, but not out again."""

    follows_definitions = False

    def __init__(self, input_count: int) -> None:
        super().__init__()
        self.roles = [Role() for _ in range(input_count)]

    def of_constant(self, value: Value) -> _Origin:
        if value.constant is None or value.shape or not str(value.aval.dtype).startswith(_REAL_TYPES):
            return _UNKNOWN
        return _Origin(number=float(value.constant))

    def join(self, operation: Operation, first: _Origin, second: _Origin) -> _Origin:
        return first

    def visit(self, operation: Operation, operands: Sequence[_Origin]) -> Sequence[_Origin]:
        results = super().visit(operation, operands)
        if self.bodies(operation):
            return [_UNKNOWN] * len(results)
        return results

    def transfer(self, operation: Operation, operands: Sequence[_Origin]) -> Sequence[_Origin]:
        return [self._result(operation, operands)] * len(operation.outputs)

    def _result(self, operation: Operation, operands: Sequence[_Origin]) -> _Origin:
        """Note what an operation uses its operands as, and return the origin of its results."""
        name = operation.primitive.name
        if name == "iota":
            return _Origin(count=operation.outputs[0].shape[operation.params["dimension"]])
        if name in _MOVES:
            return operands[0]
        if name in ("concatenate", "stack"):
            return _joined(operation, operands)
        if name in _MIRRORED:
            left, right = operands
            self._compare(left, name, right)
            self._compare(right, _MIRRORED[name], left)
            return _UNKNOWN
        if name in ("add", "sub", "mul"):
            return self._arithmetic(name, *operands)
        if name == "select_n":  # JAX wraps a negative index so. The others are as they were.
            return operands[1]
        if name == "gather" or name.startswith("scatter"):
            self._index(operation, operands[1])
            return operands[0] if name == "gather" else _UNKNOWN
        if name in ("dynamic_slice", "dynamic_update_slice"):
            self._start_window(operation, operands)
            return operands[0]
        return _UNKNOWN

    def _compare(self, own: _Origin, relation: str, other: _Origin) -> None:
        if other.count is not None and relation in ("gt", "le"):  # A length, as in `length > positions`.
            self._allow(own, 1, other.count)
        elif other.count is not None:  # A position of its own.
            self._allow(own, 0, other.count - 1)

    def _arithmetic(self, name: str, left: _Origin, right: _Origin) -> _Origin:
        if (name, left.number) in (("add", 0), ("mul", 1)):  # As in `jnp.arange` of a symbolic size.
            return right
        if name == "mul" or right.number is None or not right.number.is_integer():
            return _UNKNOWN
        shift = int(right.number) if name == "add" else -int(right.number)
        return _Origin(inputs=tuple(_Shifted(each.input, each.offset + shift) for each in left.inputs))

    def _index(self, operation: Operation, indices: _Origin) -> None:
        """Note the indices of a gather or a scatter."""
        is_gather = operation.primitive.name == "gather"
        numbers = operation.params["dimension_numbers"]
        indexed_axes = numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims
        columns = indices.columns or [indices] * len(indexed_axes)
        for column, axis in zip(columns, indexed_axes):
            window = operation.params["slice_sizes"][axis] if is_gather else 1
            self._allow(column, 0, operation.inputs[0].shape[axis] - window)

    def _start_window(self, operation: Operation, operands: Sequence[_Origin]) -> None:
        """Note the starts of a dynamic slice or update."""
        shape = operation.inputs[0].shape
        if operation.primitive.name == "dynamic_slice":
            window = operation.params["slice_sizes"]
        else:
            window = operation.inputs[1].shape
        starts = operands[len(operands) - len(shape) :]
        for start, size, taken in zip(starts, shape, window):
            self._allow(start, 0, size - taken)

    def _allow(self, origin: _Origin, low: int, high: Size) -> None:
        for index, offset in origin.inputs:
            highest = high - offset
            self.roles[index].ranges.append((low - offset, highest if isinstance(highest, int) else str(highest)))


def _joined(operation: Operation, operands: Sequence[_Origin]) -> _Origin:
    """The origin of a concatenation or a stack, which makes index vectors if it joins single columns."""
    inputs: list[_Shifted] = []
    for operand in operands:
        inputs += operand.inputs
    shape = operation.outputs[0].shape
    along_last_axis = operation.primitive.name == "concatenate" and operation.params["dimension"] == len(shape) - 1
    if along_last_axis and shape[-1] == len(operands):
        return _Origin(inputs=tuple(inputs), columns=tuple(operands))
    return _Origin(inputs=tuple(inputs))

"""The builder of TensorFlow graphs. `Graph` adds nodes, and a `Tensor` is a result of one.

    host = meta.graph.host                              # The same graph, with its new nodes pinned to the CPU.
    ids = host.tensor(placeholder, INT)                 # A tensor that is in the graph already.
    inside = (ids < 100).reduce("All")                  # Operators and methods add the common operations.
    check = host.require(inside, [b"an id is too large"])
    signs = host.call("Sign", [ids], INT, T=INT, after=[check])     # `call` adds any other, with its attributes.

Three methods add a node: `call` for one result, `calls` for several, and `add` for a node that is run for its effect.
Everything else here is written with those. The body of a function is a `Graph` too: see `formats.function`.

Two calls that are alike give the same node, so nobody has to remember what the graph has. A node that must be one of
its kind, such as a random draw, is given a `name`.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxship.core import Array, DType, dtypes
from jaxship.formats import tensors
from jaxship.formats.attributes import Opaque, Type, set_attrs
from jaxship.formats.wire_pb2 import GraphDef, NodeDef

__all__ = [
    "BOOL",
    "HOST",
    "INT",
    "INT32",
    "STRING",
    "Branches",
    "Graph",
    "Opaque",
    "Operand",
    "Tensor",
    "Type",
    "controls",
    "set_attrs",
]

HOST = "/device:CPU:0"

INT = np.dtype(np.int64)
"""The type of every size and index that the builder makes."""
INT32 = np.dtype(np.int32)
BOOL = np.dtype(bool)
STRING = dtypes.STRING

Operand: TypeAlias = Any
"""A `Tensor`; a `str`, which is the name of one; or a constant: a number, `bytes`, a list of those, or an array."""

_MAX_NAME_LENGTH = 120
_NOT_IN_A_NAME = re.compile(r"^[^A-Za-z0-9]|[^\w.\-/]", re.ASCII)
_ELEMENTS_IN_A_MESSAGE = 32
# These operations take one type only, so they have no attribute `T`.
_UNTYPED = frozenset({"All", "Any", "LogicalAnd", "LogicalOr", "ReduceJoin", "UnsortedSegmentJoin"})


@dataclass
class _State:
    """What a graph has in common with its view for the host."""

    taken_names: set[str] = field(default_factory=set)
    """In lower case, since TensorFlow's importer ignores letter case."""
    last_suffixes: dict[str, int] = field(default_factory=dict)
    nodes: dict[str, NodeDef] = field(default_factory=dict)
    names_by_content: dict[bytes, str] = field(default_factory=dict)
    """The nodes that calls may share, by their serialized form."""
    loop: str = ""
    """The loop whose body is being built, if any."""


class Graph:
    """A GraphDef under construction. TensorFlow chooses the device of its new nodes; `host` pins them to the CPU."""

    def __init__(self, proto: GraphDef) -> None:
        self.proto = proto
        self.initializers: list[str] = []
        self._state = _State()
        self._device = ""

    @functools.cached_property
    def host(self) -> Graph:
        """The same graph, for adding nodes that run on the CPU wherever the model runs."""
        view = copy.copy(self)
        view._device = HOST
        return view

    # Adding a node.

    def call(self, op: str, operands: Sequence[Operand], result: Type, /, **options: Any) -> Tensor:
        """The one result of an operation. The `options` are those of `calls`."""
        node = self._find_or_add(op, operands, **options)
        return Tensor(self, node, result, self._state.loop)

    def calls(self, op: str, operands: Sequence[Operand], results: Sequence[Type], /, **options: Any) -> list[Tensor]:
        """The results of an operation, which have these types.

        The `options` are those of `add`. If they hold no `name` and the graph has the same node, that one is used.
        """
        node = self._find_or_add(op, operands, **options)
        return [Tensor(self, f"{node}:{index}", kind, self._state.loop) for index, kind in enumerate(results)]

    def add(
        self,
        op: str,
        operands: Sequence[Operand] = (),
        /,
        *,
        name: str = "",
        after: Sequence[str] = (),
        **attrs: object,
    ) -> str:
        """Add a node, and return its name. It runs only if something reads it, or comes `after` it.

        `name` is a wish, which `unique` grants as well as it can. `after` are nodes that must run first.
        """
        return self._new_node(op, self._inputs(operands, after), attrs, name)

    def node(self, name: str) -> NodeDef:
        """A node that this builder has added, for an attribute or an input that was not known then."""
        return self._state.nodes[name]

    def find(self, name: str) -> NodeDef | None:
        """The same, or None for a node that came into the graph another way."""
        return self._state.nodes.get(name)

    def unique(self, wish: str) -> str:
        """Reserve a free node name close to `wish`, which may be any text."""
        state = self._state
        stem = _NOT_IN_A_NAME.sub("x", wish[:_MAX_NAME_LENGTH]) or "x"
        name = stem
        while name.lower() in state.taken_names:
            state.last_suffixes[stem] = state.last_suffixes.get(stem, 0) + 1
            name = f"{stem}_{state.last_suffixes[stem]}"
        state.taken_names.add(name.lower())
        return name

    def add_initializer(self, node: str) -> None:
        """Have the loader run `node` once, after it restores the variables."""
        self.initializers.append(node)

    def initialize_once(self, op: str, operands: Sequence[Operand], /, **attrs: Any) -> None:
        """Add a node for the loader to run, unless the graph has the same one."""
        node = self._find_or_add(op, operands, **attrs)
        if node not in self.initializers:
            self.add_initializer(node)

    def _find_or_add(
        self, op: str, operands: Sequence[Operand], /, *, name: str = "", after: Sequence[str] = (), **attrs: object
    ) -> str:
        if name:
            return self.add(op, operands, name=name, after=after, **attrs)
        return self._shared_node(op, self._inputs(operands, after), attrs)

    def _new_node(self, op: str, inputs: Sequence[str], attrs: dict[str, object], name: str = "") -> str:
        name = self.unique(name or op)
        node = self.proto.node.add(name=name, op=op, input=inputs, device=self._device)
        set_attrs(node, **attrs)
        self._state.nodes[name] = node
        return name

    def _shared_node(self, op: str, inputs: Sequence[str], attrs: dict[str, object]) -> str:
        wanted = NodeDef(op=op, input=inputs, device=self._device)
        set_attrs(wanted, **attrs)
        content = wanted.SerializeToString(deterministic=True)
        if content not in self._state.names_by_content:
            self._state.names_by_content[content] = self._new_node(op, inputs, attrs)
        return self._state.names_by_content[content]

    def _inputs(self, operands: Sequence[Operand], after: Sequence[str]) -> list[str]:
        return [self._input(operand) for operand in operands] + controls(after)

    def _input(self, operand: Operand) -> str:
        """The name by which a new node reads an operand. What comes from outside a loop has to enter it."""
        if isinstance(operand, str):
            return operand
        tensor = operand if isinstance(operand, Tensor) else self.constant(operand)
        loop = self._state.loop
        if tensor.loop == loop:
            return tensor.name
        attrs = {"T": tensor.dtype, "frame_name": loop, "is_constant": True, "parallel_iterations": 1}
        return self._shared_node("Enter", [tensor.name], attrs)

    # Making tensors.

    def tensor(self, name: str, dtype: Type) -> Tensor:
        """A tensor that the graph has already, by its name in TensorFlow: `node` or `node:1`."""
        return Tensor(self, name, dtype)

    def constant(self, value: Operand, dtype: DType | None = None) -> Tensor:
        """A constant tensor. Python's integers become `INT`, and its bytes `STRING`."""
        array = _as_array(value, dtype)
        node = self._shared_node("Const", [], {"dtype": array.dtype, "value": tensors.to_proto(array)})
        return Tensor(self, node, array.dtype)

    def stack(self, values: Sequence[Operand], axis: int = 0) -> Tensor:
        """Integers of one shape, side by side along a new axis."""
        if not any(isinstance(value, Tensor) for value in values):
            return self.constant(list(values), INT)
        attrs = {"axis": axis} if axis else {}
        return self.call("Pack", values, INT, N=len(values), T=INT, **attrs)

    def concat(self, parts: Sequence[Operand], axis: int = 0) -> Tensor:
        """The parts end to end. One of them at least is a `Tensor`, and gives the type."""
        first_tensor = next(part for part in parts if isinstance(part, Tensor))
        if len(parts) == 1:
            return first_tensor
        dtype = first_tensor.dtype
        operands = [_of_type(part, dtype) for part in parts]
        return self.call("ConcatV2", [*operands, np.int32(axis)], dtype, N=len(parts), T=dtype)

    def range(self, stop: Operand, start: Operand = 0) -> Tensor:
        """The integers from `start` up to, and without, `stop`."""
        return self.call("Range", [start, stop, 1], INT, Tidx=INT)

    def full(self, shape: Sequence[Operand] | Tensor, value: Operand) -> Tensor:
        """An array that holds the constant `value` everywhere."""
        filling = self.constant(value)
        sizes = shape if isinstance(shape, Tensor) else self.stack(shape)
        return self.call("Fill", [sizes, filling], filling.dtype, T=filling.dtype, index_type=INT)

    # Control flow.

    def require(self, condition: Tensor, message: Sequence[bytes | Tensor], after: Sequence[str] = ()) -> str:
        """A node that fails the request unless `condition` holds. The error shows each part of `message`."""
        parts = [part if isinstance(part, Tensor) else self.constant(part) for part in message]
        types = [part.dtype for part in parts]
        operands = [condition, *parts]
        return self.add("Assert", operands, name="check", after=after, T=types, summarize=_ELEMENTS_IN_A_MESSAGE)

    def merge(self, branches: Sequence[Tensor]) -> Tensor:
        """The value of whichever branch was taken. `Tensor.switch` makes the branches."""
        if len(branches) == 1:
            return branches[0]
        dtype = branches[0].dtype
        return self.call("Merge", branches, dtype, T=dtype, N=len(branches))

    def while_loop(
        self, initial: Sequence[Operand], condition: Callable[..., Tensor], body: Callable[..., Sequence[Tensor]]
    ) -> list[Tensor]:
        """The state after `state = body(*state)` has been repeated for as long as `condition(*state)` holds.

        A loop cannot be inside another. Each result of `body` must depend on its arguments.
        """
        before = [value if isinstance(value, Tensor) else self.constant(value) for value in initial]
        loop = self.unique("loop")
        self._state.loop = loop

        current = []
        for value in before:
            entered = self.add("Enter", [value.name], T=value.dtype, frame_name=loop, parallel_iterations=1)
            # The second input of this node is the body's result, which does not exist yet.
            merge = self.add("Merge", [entered], T=value.dtype, N=2)
            current.append(Tensor(self, merge, value.dtype, loop))
        goes_on = self.call("LoopCond", [condition(*current)], BOOL)
        branches = [value.switch(goes_on) for value in current]

        arguments = [self.call("Identity", [each.then], each.then.dtype, T=each.then.dtype) for each in branches]
        for merged, result in zip(current, body(*arguments), strict=True):
            following = self.add("NextIteration", [result.name], T=result.dtype)
            self.node(merged.name).input.append(following)

        final = []
        for each in branches:
            node = self.add("Exit", [each.otherwise], T=each.otherwise.dtype)
            final.append(self.tensor(node, each.otherwise.dtype))
        self._state.loop = ""
        return final


def _operator(op: str, result: DType | None = None, *, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    """A method of `Tensor` that applies a binary operation. The result has the operands' type, unless one is given."""

    def apply(self: Tensor, other: Operand) -> Tensor:
        operands = [self, _of_type(other, self.dtype)]
        if reflected:
            operands.reverse()
        return self.graph.call(op, operands, result or self.dtype, **_type_attribute(op, self.dtype))

    return apply


class Tensor:
    """A value in a graph under construction. Its operators and methods add nodes, where `graph` places them."""

    def __init__(self, graph: Graph, name: str, dtype: Any, loop: str = "") -> None:
        self.graph = graph
        self.dtype = dtype
        self.loop = loop
        """The loop in whose body it is computed, if any."""
        self._name = name

    @property
    def name(self) -> str:
        """What TensorFlow calls it: `node`, or `node:1` for one of several results."""
        return self._name

    @property
    def node(self) -> str:
        """The name of the node that computes it."""
        return self.name.partition(":")[0]

    def on(self, graph: Graph) -> Tensor:
        """The same tensor, with the operations on it placed by another view of its graph."""
        return Tensor(graph, self.name, self.dtype, self.loop)

    # Element by element. `==` stays Python's own, so that a tensor can be found in a list.

    __add__ = __radd__ = _operator("AddV2")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__ = _operator("Sub")
    __rsub__ = _operator("Sub", reflected=True)
    __floordiv__ = _operator("FloorDiv")
    __rfloordiv__ = _operator("FloorDiv", reflected=True)
    __mod__ = _operator("FloorMod")
    __rmod__ = _operator("FloorMod", reflected=True)
    __pow__ = _operator("Pow")
    __lt__ = _operator("Less", BOOL)
    __le__ = _operator("LessEqual", BOOL)
    __gt__ = _operator("Greater", BOOL)
    __ge__ = _operator("GreaterEqual", BOOL)
    __and__ = _operator("LogicalAnd")
    __or__ = _operator("LogicalOr")
    equals = _operator("Equal", BOOL)
    at_most = _operator("Minimum")
    at_least = _operator("Maximum")

    def __invert__(self) -> Tensor:
        return self.graph.call("LogicalNot", [self], BOOL)

    def clip(self, low: Operand, high: Operand) -> Tensor:
        """Each element, moved into the range from `low` to `high`."""
        operands = [self, _of_type(low, self.dtype), _of_type(high, self.dtype)]
        return self.graph.call("ClipByValue", operands, self.dtype, T=self.dtype)

    def cast(self, dtype: DType) -> Tensor:
        if dtype == self.dtype:
            return self
        return self.graph.call("Cast", [self], dtype, SrcT=self.dtype, DstT=dtype)

    def before_cast(self) -> Tensor:
        """The tensor that this one is a cast of, or else itself."""
        node = self.graph.find(self.node)
        if node is None or node.op != "Cast" or len(node.input) > 1:
            return self
        return Tensor(self.graph, node.input[0], dtypes.from_enum(node.attr["SrcT"].type), self.loop)

    def where(self, chosen: Operand, otherwise: Operand) -> Tensor:
        """`chosen` where this tensor is true, and `otherwise` elsewhere. Two constants are taken as `INT`."""
        types = [choice.dtype for choice in (chosen, otherwise) if isinstance(choice, Tensor)]
        dtype = types[0] if types else INT
        operands = [self, _of_type(chosen, dtype), _of_type(otherwise, dtype)]
        return self.graph.call("SelectV2", operands, dtype, T=dtype)

    # Shapes and parts.

    def __getitem__(self, indices: Operand) -> Tensor:
        """The rows at these indices, which may have any shape."""
        return self.graph.call("Gather", [self, indices], self.dtype, Tparams=self.dtype, Tindices=INT)

    def size(self) -> Tensor:
        """The number of elements."""
        return self.graph.call("Size", [self], INT, T=self.dtype, out_type=INT)

    def reshape(self, *shape: Operand, after: Sequence[str] = ()) -> Tensor:
        operands = [self, self.graph.stack(shape)]
        return self.graph.call("Reshape", operands, self.dtype, after=after, T=self.dtype, Tshape=INT)

    def window(self, begin: Sequence[Operand], size: Sequence[Operand]) -> Tensor:
        """The block of this `size` that starts at `begin`. A size of -1 reaches to the end."""
        operands = [self, self.graph.stack(begin), self.graph.stack(size)]
        return self.graph.call("Slice", operands, self.dtype, T=self.dtype, Index=INT)

    def head(self, count: Operand) -> Tensor:
        """The first `count` rows, whatever the rank."""
        begin = self.graph.stack([0])
        end = self.graph.stack([count])
        stride = self.graph.stack([1])
        return self.graph.call("StridedSlice", [self, begin, end, stride], self.dtype, T=self.dtype, Index=INT)

    def unstack(self, count: int) -> list[Tensor]:
        """Each row by itself. There must be `count` of them."""
        return self.graph.calls("Unpack", [self], [self.dtype] * count, T=self.dtype, num=count)

    def nonzero(self) -> Tensor:
        """The places where a vector is true."""
        return self.graph.call("Where", [self], INT, T=BOOL).reshape(-1)

    # Reductions.

    def reduce(self, op: str, axis: int | Sequence[int] = 0, *, after: Sequence[str] = ()) -> Tensor:
        """The result of a reduction, such as `Sum`, `Max`, `All` or `ReduceJoin`, along one axis or several."""
        operands = [self, np.array(axis, INT32)]
        return self.graph.call(op, operands, self.dtype, after=after, **_type_attribute(op, self.dtype))

    def largest(self, floor: int = 0) -> Tensor:
        """The largest element of a vector, or `floor` if that is larger or the vector is empty."""
        return self.reduce("Max").at_least(floor)

    def running_sum(self, axis: int = 0, *, exclusive: bool = False) -> Tensor:
        """The sum up to each element. An `exclusive` sum stops just before it."""
        return self.graph.call("Cumsum", [self, np.int32(axis)], self.dtype, T=self.dtype, exclusive=exclusive)

    def by_segment(self, reduction: str, segments: Tensor, count: Operand) -> Tensor:
        """For each number under `count`, the `Sum`, `Min` or `Join` of the elements that have it in `segments`."""
        op = f"UnsortedSegment{reduction}"
        attrs = _type_attribute(op, self.dtype)
        return self.graph.call(op, [self, segments, count], self.dtype, Tindices=INT, Tnumsegments=INT, **attrs)

    # Strings.

    def replaced(self, pattern: str, rewrite: bytes) -> Tensor:
        """The strings, with `rewrite` in place of each match of an RE2 pattern."""
        return self.graph.call("StaticRegexReplace", [self], STRING, pattern=pattern, rewrite=rewrite)

    def lengths(self) -> Tensor:
        """The number of bytes in each string."""
        return self.graph.call("StringLength", [self], INT32).cast(INT)

    def substrings(self, start: Operand, length: Operand) -> Tensor:
        """A stretch of each string, counted in bytes."""
        return self.graph.call("Substr", [self, start, length], STRING, T=INT)

    def valid_utf8(self) -> Tensor:
        """The strings, with U+FFFD in place of each sequence that is not UTF-8."""
        return self.graph.call("UnicodeTranscode", [self], STRING, input_encoding="UTF-8", output_encoding="UTF-8")

    # Control flow.

    def after(self, *nodes: str) -> Tensor:
        """The same value, once these nodes have run. If one of them is on a branch that is not taken, so is this."""
        if not nodes:
            return self
        return self.graph.call("Identity", [self], self.dtype, after=nodes, T=self.dtype)

    def checked(self, condition: Tensor, message: str) -> Tensor:
        """The same value, if `condition` holds. Otherwise the request fails with `message`."""
        return self.after(self.graph.require(condition, [message.encode()]))

    def switch(self, condition: Tensor) -> Branches:
        """The same value on two branches, of which `condition` takes one."""
        otherwise, then = self.graph.calls("Switch", [self, condition], [self.dtype, self.dtype], T=self.dtype)
        return Branches(then, otherwise)


class Branches(NamedTuple):
    """A value on each side of a condition. What is computed from the side that is not taken does not run."""

    then: Tensor
    otherwise: Tensor


def controls(nodes: Iterable[str]) -> list[str]:
    """The inputs by which a NodeDef waits for these nodes, without reading them."""
    return [f"^{node}" for node in nodes]


def _as_array(value: Operand, dtype: DType | None) -> Array:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, bytes):
        return np.array(value, STRING)
    return np.asarray(value, dtype)


def _of_type(operand: Operand, dtype: DType) -> Operand:
    """A constant as an array of this type. A tensor stays as it is."""
    return operand if isinstance(operand, Tensor) else _as_array(operand, dtype)


def _type_attribute(op: str, dtype: Type) -> dict[str, Any]:
    return {} if op in _UNTYPED else {"T": dtype}

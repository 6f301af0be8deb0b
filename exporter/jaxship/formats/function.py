"""Functions in a graph's library. A function's body is built as any graph is.

function = Function(graph, "double")
function.finish([function.argument(INT) * 2])
(doubled,) = graph.calls(CALL_OP, [x], [INT], f=function.reference, Tin=[INT], Tout=[INT])
"""

from collections.abc import Sequence

from jaxship.formats import wire_pb2 as wire
from jaxship.formats.attributes import type_number
from jaxship.formats.graph import INT, Graph, Opaque, Tensor, Type, set_attrs

CALL_OP = "StatefulPartitionedCall"
"""The operation that calls a function."""

_ENDS_QUEUE = "jaxship_ends_of_functions"

# Inside a function, a tensor is `node:result:index`, by the name that the op gives its result. Most call it `output`.
_RESULT_NAMES = {
    "AddV2": ("z",),
    "Cast": ("y",),
    "Cumsum": ("out",),
    "EmptyTensorList": ("handle",),
    "FIFOQueueV2": ("handle",),
    "FloorDiv": ("z",),
    "GreaterEqual": ("z",),
    "Less": ("z",),
    "LookupTableExportV2": ("keys", "values"),
    "Merge": ("output", "value_index"),
    "Minimum": ("z",),
    "Mul": ("z",),
    "MutableHashTableV2": ("table_handle",),
    "RaggedTensorToVariant": ("encoded_ragged",),
    "ReadVariableOp": ("value",),
    "Sub": ("z",),
    "Switch": ("output_false", "output_true"),
    "TensorListConcat": ("tensor", "lengths"),
    "TensorListPushBack": ("output_handle",),
    "Unique": ("y", "idx"),
    "UniqueWithCounts": ("y", "idx", "count"),
    "Where": ("index",),
}


class Function(Graph):
    """The body of a new function in the library of `graph`. Declare its arguments, add its nodes, then `finish` it."""

    def __init__(self, graph: Graph, name: str, **attrs: object) -> None:
        super().__init__(wire.GraphDef())
        self.name = name
        self._definition = graph.proto.library.function.add(signature={"name": name, "is_stateful": True})
        # Inlined, some of it would run even where it is not called.
        set_attrs(self._definition, _noinline=True, **attrs)

    @property
    def reference(self) -> wire.NameAttrList:
        """The function as an attribute of a node that calls it."""
        return wire.NameAttrList(name=self.name)

    def argument(self, kind: Type) -> Tensor:
        """Declare the next argument."""
        arguments = self._definition.signature.input_arg
        name = self.unique(f"arg{len(arguments)}")
        arguments.add(name=name, type=type_number(kind))
        return self.tensor(name, kind)

    def outlast_cancellation(self, after: Sequence[str]) -> str:
        """End the function with a node that fails if its cancellation has begun. `after` are its last nodes so far.

        Each transfer between devices registers a callback for that cancellation. If the function finished just after
        it began, TensorFlow would free what those callbacks use, and the process would crash. If the function fails,
        TensorFlow frees none of it. The node uses a queue, since a queue's operations fail once a cancellation begins.
        """
        host = self.host
        types = [INT]
        queue = host.call("FIFOQueueV2", [], Opaque.RESOURCE, component_types=types, shared_name=_ENDS_QUEUE)
        entered = host.add("QueueEnqueueV2", [queue, 0], after=after, Tcomponents=types)
        left = host.add("QueueDequeueV2", [queue], name="end", after=[entered], component_types=types)
        self._definition.signature.control_output.append(left)
        self._definition.control_ret[left] = left
        return left

    def finish(self, results: Sequence[Tensor]) -> None:
        """Put the body in the library, as a function that returns `results`."""
        ops = {node.name: node.op for node in self.proto.node}
        for node in self.proto.node:
            node.input[:] = [_name_in_function(tensor, ops) for tensor in node.input]
            self._definition.node_def.append(node)
        for index, result in enumerate(results):
            name = f"result{index}"
            self._definition.signature.output_arg.add(name=name, type=type_number(result.dtype))
            self._definition.ret[name] = _name_in_function(result.name, ops)


def _name_in_function(tensor: str, ops: dict[str, str]) -> str:
    """A tensor's name as a function spells it. `ops` has the operation of each node in the body."""
    node, _, suffix = tensor.partition(":")
    if node not in ops:  # An argument, or a control dependency.
        return node
    index = int(suffix or 0)
    if ops[node] in _RESULT_NAMES:
        return f"{node}:{_RESULT_NAMES[ops[node]][index]}:0"
    return f"{node}:output:{index}"

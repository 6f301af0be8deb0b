"""Taking out of a stored graph the queues in which one client's deadline would harm another."""

from jaxship.core import dtypes
from jaxship.formats import batch_function
from jaxship.formats.function import CALL_OP, Function
from jaxship.formats.graph import HOST, INT, Graph, Opaque, Tensor, Type, set_attrs
from jaxship.formats.wire_pb2 import GraphDef, NodeDef
from jaxship.graph.batching.chunks import in_chunks
from jaxship_versions import Target


def remove_unsafe_queues(graph: GraphDef, target: Target) -> bool:
    """Remove the queues that are unsafe on `target`, and return whether there were any.

    Each request then runs alone, in the shapes that it would have had in a batch.
    """
    unsafe = batch_function.unguarded_queues(graph)
    for index, node in enumerate(unsafe):
        _call_in_chunks(node, Function(Graph(graph), f"jaxship_chunks_{index}"))
    if not target.safe_batching:
        for node in batch_function.guarded_queues(graph):
            _skip(node)
            unsafe.append(node)
    return bool(unsafe)


def _skip(queue: NodeDef) -> None:
    """Make the queue do nothing. A request that finds no answer after its queue computes its own."""
    tickets = queue.input[0]
    queue.CopyFrom(NodeDef(name=queue.name, op="Identity", input=[tickets], device=HOST))
    set_attrs(queue, T=INT)


def _call_in_chunks(queue: NodeDef, function: Function) -> None:
    """Make the queue a call of `function`, which gives the queue's own function a request's rows."""
    row_types = _types(queue, "Tin")
    captured_types = _types(queue, "Tcaptured")
    result_types = _types(queue, "Tout")
    rows = [function.argument(kind) for kind in row_types]
    captured = [function.argument(kind) for kind in captured_types]
    types = {"Tin": [*row_types, *captured_types], "Tout": result_types}

    def compute(chunk: list[Tensor]) -> list[Tensor]:
        return function.calls(CALL_OP, [*chunk, *captured], result_types, f=queue.attr["f"], **types)

    total = function.call("Shape", [rows[0]], INT, T=rows[0].dtype, out_type=INT)[0]
    sizes = function.constant(list(queue.attr["allowed_batch_sizes"].list.i), INT)
    results = in_chunks(compute, total, rows, result_types, sizes)
    function.finish(results)
    queue.CopyFrom(NodeDef(name=queue.name, op=CALL_OP, input=queue.input))
    set_attrs(queue, f=function.reference, **types)


def _types(node: NodeDef, attribute: str) -> list[Type]:
    return [dtypes.from_enum(number) or Opaque(number) for number in node.attr[attribute].list.type]

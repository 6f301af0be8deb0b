"""The first requests to a batched signature go around its queues, so that warmup can compile shapes side by side.

A queue would merge warmup requests that overlap, and so compile other shapes than theirs, on its own two threads.
"""

from jaxship.formats import batch_function
from jaxship.formats.graph import Tensor
from jaxship.formats.wire_pb2 import GraphDef

_NODE = "is_early_request"


def marked(is_early: Tensor, signature: str) -> Tensor:
    """The test of whether a request is one of the first, under a name by which `tests` finds it."""
    name = f"{signature}/{_NODE}"
    return is_early.graph.call("Identity", [is_early], is_early.dtype, name=name, T=is_early.dtype)


def tests(graph: GraphDef) -> list[str]:
    """The tensors of `marked`. To compute one is to count a request."""
    return [f"{node.name}:0" for node in graph.node if node.op == "Identity" and node.name.endswith(f"/{_NODE}")]


def warms_side_by_side(graph: GraphDef) -> bool:
    """Whether every shape is compiled when warmup requests overlap."""
    has_queues = any(node.op == batch_function.OP for node in graph.node)
    return not has_queues or bool(tests(graph))

"""Rules about everything in a SavedModel but its modules. This needs no JAX."""

from collections.abc import Sequence

from jaxship.core.problems import Problem, problem
from jaxship.formats import SavedModel, batch_function, object_graph, stored
from jaxship.formats.wire_pb2 import NodeDef
from jaxship.hlo.gate import tensorflow_ops
from jaxship_versions import Target, find_target


def problems(model: SavedModel, target: Target, platforms: Sequence[str] = ()) -> list[Problem]:
    """The problems of the files, of the TensorFlow ops that loading and serving run, and of the server's image.

    `platforms` are those that the model will be served on, if not all of its own.
    """
    graph = model.meta.graph_def
    found = [problem("broken_model", name) for name in model.missing_files()]
    entries = [function.definition.signature.name for function in object_graph.functions(model).values()]
    if not model.signatures and not entries:
        found.append(problem("broken_model", "a signature or a function to call"))
    needed = graph.versions.min_consumer
    if needed > target.graph_def_version:

        def reads_it(other: Target) -> bool:
            return needed <= other.graph_def_version

        found.append(problem("version", f"GraphDef version {needed}", reads_it, fix="export it again"))

    running = stored.reachable(model, model.meta.signature_def, [model.meta.saver_def.restore_op_name], entries)
    nodes_in_functions = [node for function, node in running if function]
    nodes = [*graph.node, *nodes_in_functions]
    functions = {function.signature.name for function in graph.library.function}
    for name in _missing_nodes(model):
        found.append(problem("broken_model", f"node {name!r}"))
    for name in _missing_functions(nodes, functions):
        found.append(problem("broken_model", f"function {name!r}"))
    if not platforms or "cuda" in platforms:
        found += _attention_problems(model, target)
    return found + tensorflow_ops.problems(nodes, functions, target)


def batching_problems(model: SavedModel, target: Target) -> list[Problem]:
    """The problems of the graph's batching, which are the only ones outside the modules that `retarget` mends."""
    if batch_function.guarded_queues(model.meta.graph_def) and not target.safe_batching:
        return [problem("batching", "batching in the graph", lambda candidate: candidate.safe_batching)]
    return []


def _attention_problems(model: SavedModel, target: Target) -> list[Problem]:
    """Attention is fused unasked where the official image can run it, so the model relies on such an image."""
    image = target.image
    if model.manifest is None or not image.exists or image.runs_cudnn_attention:
        return []
    if not stored.has_fused_attention(model) or not find_target(model.manifest.target).image.runs_cudnn_attention:
        return []
    subject = f"fused attention, in {image.name(gpu=True)},"
    return [problem("old_cudnn", subject, lambda other: other.image.runs_cudnn_attention)]


def _missing_nodes(model: SavedModel) -> list[str]:
    """The nodes that a signature or another node refers to, but that are not there."""
    graph = model.meta.graph_def
    tensors = []
    for definition in model.meta.signature_def.values():
        for info in (*definition.inputs.values(), *definition.outputs.values()):
            tensors.append(info.name)
    for node in graph.node:
        tensors.extend(node.input)
    referred_to = {tensor.removeprefix("^").partition(":")[0] for tensor in tensors}
    present = {node.name for node in graph.node}
    return sorted(referred_to - present - {""})


def _missing_functions(nodes: Sequence[NodeDef], functions: set[str]) -> list[str]:
    """The functions that the nodes call, but that are not among `functions`."""
    called = set()
    for node in nodes:
        for value in node.attr.values():
            called.add(value.func.name)
            called.update(function.name for function in value.list.func)
    return sorted(called - functions - {""})

"""The `tf.function`s that a SavedModel keeps as attributes of its objects, for Python and the C API to call."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from google.protobuf.message import DecodeError

from jaxship.core import DEFAULT_SIGNATURE, JaxshipError
from jaxship.core.names import INIT_SIGNATURE
from jaxship.formats import call_module
from jaxship.formats import wire_pb2 as wire
from jaxship.formats.reader import SavedModel
from jaxship.formats.wire_pb2 import FunctionDef, SavedObject, SavedObjectGraph, StructuredValue, TensorSpecProto

Path: TypeAlias = tuple[str | int, ...]

_VARIABLE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_MAX_DEPTH = 100


@dataclass(frozen=True)
class SavedFunction:
    """One trace of a `tf.function`."""

    definition: FunctionDef
    inputs: list[TensorSpecProto]
    """The plain tensors among its arguments, in order."""
    outputs: list[tuple[Path, TensorSpecProto]]
    """The plain tensors among its results, in order, each with its place in their nest."""
    captured: list[str | None]
    """The node of the main graph behind each further argument. None for what is no variable or constant."""


def functions(model: SavedModel) -> dict[str, SavedFunction]:
    """The functions that stand in for signatures, by their attributes' paths. Empty if the model has a signature."""
    if set(model.meta.signature_def) - {INIT_SIGNATURE}:
        return {}
    try:
        objects = wire.SavedObjectGraph.FromString(model.meta.object_graph_def)
    except DecodeError:
        raise JaxshipError(f"the object graph of {model.folder} is corrupt or nested too deeply") from None
    library = {function.signature.name: function for function in model.meta.graph_def.library.function}
    paths = _shortest_paths(objects)
    nodes = _nodes_of_objects(model, objects, paths, library)

    found: dict[str, SavedFunction] = {}
    for index, path in paths.items():
        for trace in _traces(objects.nodes[index]):
            if trace not in library or trace not in objects.concrete_functions:
                continue
            concrete = objects.concrete_functions[trace]
            found[_free_name(path, found)] = SavedFunction(
                definition=library[trace],
                inputs=[spec for _, spec in _tensors(concrete.canonicalized_input_signature)],
                outputs=list(_tensors(concrete.output_signature)),
                captured=[nodes.get(bound) for bound in concrete.bound_inputs],
            )
    return found


def _shortest_paths(objects: SavedObjectGraph) -> dict[int, tuple[str, ...]]:
    """The attributes that lead from the root to each object, breadth first, as a checkpoint names them."""
    if not objects.nodes:
        return {}
    paths: dict[int, tuple[str, ...]] = {0: ()}
    pending = collections.deque([0])
    while pending:
        index = pending.popleft()
        if _traces(objects.nodes[index]) or len(paths[index]) >= _MAX_DEPTH:
            continue  # A function's children are its own traces.
        for child in objects.nodes[index].children:
            if child.node_id not in paths and 0 <= child.node_id < len(objects.nodes):
                paths[child.node_id] = (*paths[index], child.local_name)
                pending.append(child.node_id)
    return paths


def _traces(saved: SavedObject) -> list[str]:
    """The names, in the graph's library, of an object's traces. Empty unless it is a function."""
    if saved.HasField("bare_concrete_function"):
        return [saved.bare_concrete_function.concrete_function_name]
    return list(saved.function.concrete_functions)


def _free_name(path: tuple[str, ...], taken: Mapping[str, object]) -> str:
    """A function's name. The root's own `__call__` is the default, and later traces are numbered."""
    stem = ".".join(step for step in path if step != "__call__") or DEFAULT_SIGNATURE
    name = stem
    number = 0
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


def _tensors(value: StructuredValue, path: Path = ()) -> Iterator[tuple[Path, TensorSpecProto]]:
    """The plain tensors of a nest, in the order in which TensorFlow flattens it."""
    if value.HasField("tensor_spec_value"):
        yield path, value.tensor_spec_value
    for index, item in enumerate([*value.list_value.values, *value.tuple_value.values]):
        yield from _tensors(item, (*path, index))
    for key in sorted(value.dict_value.fields):
        yield from _tensors(value.dict_value.fields[key], (*path, key))
    for pair in value.named_tuple_value.values:
        yield from _tensors(pair.value, (*path, pair.key))


def _nodes_of_objects(
    model: SavedModel,
    objects: SavedObjectGraph,
    paths: Mapping[int, tuple[str, ...]],
    library: Mapping[str, FunctionDef],
) -> dict[int, str]:
    """The node of the main graph that holds each constant and variable, by the object's index."""
    nodes = {}
    for index, saved in enumerate(objects.nodes):
        if saved.HasField("constant"):
            nodes[index] = saved.constant.operation
    # Variables may share a name, so each is found by the key under which it is restored.
    handles = _handles_by_key(model, library)
    for index, path in paths.items():
        escaped = [step.replace(".", "..").replace("/", ".S") for step in path]
        key = "/".join(escaped) + _VARIABLE_SUFFIX
        if key in handles:
            nodes[index] = handles[key]
    return nodes


def _handles_by_key(model: SavedModel, library: Mapping[str, FunctionDef]) -> dict[str, str]:
    """For each key of the checkpoint, the variable that the graph's restoring function assigns it to."""
    restore_name = model.meta.saver_def.restore_op_name
    call = next((node for node in model.meta.graph_def.node if node.name == restore_name), None)
    if call is None or call_module.attr(call, "f").func.name not in library:
        return {}
    restore = library[call_module.attr(call, "f").func.name]
    passed = dict(zip((argument.name for argument in restore.signature.input_arg), call.input))
    body = {node.name: node for node in restore.node_def}

    keys = {}
    for node in restore.node_def:
        if node.op == "RestoreV2" and len(node.input) > 1:
            names = body.get(node.input[1].partition(":")[0], wire.NodeDef())
            for position, key in enumerate(call_module.attr(names, "value").tensor.string_val):
                keys[f"{node.name}:tensors:{position}"] = key.decode(errors="replace")
    for node in restore.node_def:
        if node.op == "Identity" and node.input and node.input[0] in keys:
            keys[f"{node.name}:output:0"] = keys[node.input[0]]

    handles = {}
    for node in restore.node_def:
        if node.op == "AssignVariableOp" and len(node.input) > 1 and node.input[0] in passed and node.input[1] in keys:
            handles[keys[node.input[1]]] = passed[node.input[0]]
    return handles

"""Signatures for a SavedModel that has only functions, since a server and a session can call nothing else."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxship.core import Notify, dtypes
from jaxship.formats import object_graph, scratch, stored
from jaxship.formats import wire_pb2 as wire
from jaxship.formats.function import CALL_OP
from jaxship.formats.graph import Graph
from jaxship.formats.manifest import SignatureInfo
from jaxship.formats.object_graph import SavedFunction
from jaxship.formats.reader import SavedModel
from jaxship.formats.wire_pb2 import TensorInfo, TensorSpecProto

_MUST_COMPILE = "_XlaMustCompile"
_WRITING_OPS = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceStridedSliceAssign")
"""How the names of the ops that change a variable begin."""


def add(model: SavedModel, notify: Notify) -> None:
    """Give each function of a model without signatures one of its own name. Nothing on disk changes."""
    functions = object_graph.functions(model)
    if not functions:
        return
    graph = Graph(model.meta.graph_def)
    for node in model.meta.graph_def.node:
        graph.unique(node.name)
    added = []
    for name, function in functions.items():
        obstacle = _obstacle(model, function)
        if obstacle:
            notify(f"function {name!r} gets no signature, because it {obstacle}")
        else:
            _add_signature(model, graph, name, function)
            added.append(name)
    if added:
        notify(f"the model has no signature, so its functions get one each: {', '.join(added)}")


def described(model: SavedModel) -> dict[str, SignatureInfo]:
    """The signatures that `add` would give a model. Empty if it has its own."""
    if not object_graph.functions(model):
        return {}
    copy = SavedModel(model.folder)
    add(copy, lambda _: None)
    return copy.signatures


@contextlib.contextmanager
def callable_form(model: SavedModel, notify: Notify) -> Iterator[SavedModel]:
    """The model itself or, if it has only functions, a temporary one that has their signatures."""
    if not object_graph.functions(model):
        yield model
        return
    copy = SavedModel(model.folder)
    add(copy, notify)
    with scratch.written(copy) as folder:
        yield SavedModel(folder)


def _obstacle(model: SavedModel, function: SavedFunction) -> str | None:
    """Why a function cannot be served, as the end of a sentence."""
    declared = function.definition.signature
    specs = [*function.inputs, *(spec for _, spec in function.outputs)]
    takes_tensors = len(function.inputs) + len(function.captured) == len(declared.input_arg)
    returns_tensors = len(function.outputs) == len(declared.output_arg)
    if not takes_tensors or not returns_tensors or any(dtypes.from_enum(spec.dtype) is None for spec in specs):
        return "takes or returns something other than plain tensors"
    if not function.outputs:
        return "returns nothing"
    if None in function.captured:
        return "uses a table or a file that only Python's loader can find"
    running = stored.reachable(model, [], functions=[declared.name])
    if any(node.op.startswith(_WRITING_OPS) for _, node in running):
        return "changes a variable, which would let one request change the answers to others"
    return None


def _add_signature(model: SavedModel, graph: Graph, name: str, function: SavedFunction) -> None:
    declared = function.definition.signature
    signature = model.meta.signature_def[name]
    signature.method_name = "tensorflow/serving/predict"
    operands = []
    for key, spec in zip(_input_names(function), function.inputs):
        dtype = wire.AttrValue(type=spec.dtype)
        placeholder = graph.add("Placeholder", name=f"{name}_{key}".replace("/", "_"), dtype=dtype, shape=spec.shape)
        _describe(signature.inputs[key], f"{placeholder}:0", spec)
        operands.append(placeholder)

    attrs: dict[str, Any] = {
        "f": wire.NameAttrList(name=declared.name),
        "Tin": wire.AttrValue(list={"type": [argument.type for argument in declared.input_arg]}),
        "Tout": wire.AttrValue(list={"type": [argument.type for argument in declared.output_arg]}),
    }
    if _MUST_COMPILE in function.definition.attr:
        attrs[_MUST_COMPILE] = function.definition.attr[_MUST_COMPILE].b
    call = graph.add(CALL_OP, [*operands, *function.captured], name=f"{name}/call", **attrs)
    for index, (key, (_, spec)) in enumerate(zip(_output_names(function), function.outputs)):
        _describe(signature.outputs[key], f"{call}:{index}", spec)


def _input_names(function: SavedFunction) -> list[str]:
    """The names in the function's specs, or else those of its definition's arguments, which are distinct."""
    names = [spec.name for spec in function.inputs]
    if all(names) and len(set(names)) == len(names):
        return names
    return [argument.name for argument in function.definition.signature.input_arg[: len(names)]]


def _output_names(function: SavedFunction) -> list[str]:
    """Names like those of an export: keys joined with dots, and `output_N` for a position."""
    names = []
    for path, _ in function.outputs:
        first, *rest = path or (0,)
        if isinstance(first, int):
            first = f"output_{first}"
        names.append(".".join(map(str, [first, *rest])))
    if len(set(names)) == len(names):
        return names
    return [f"output_{index}" for index in range(len(names))]


def _describe(info: TensorInfo, tensor: str, spec: TensorSpecProto) -> None:
    info.name = tensor
    info.dtype = spec.dtype
    info.tensor_shape.CopyFrom(spec.shape)

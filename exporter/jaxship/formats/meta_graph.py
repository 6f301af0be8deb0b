"""The frame of a SavedModel: its one meta graph, variables with their saver, and signature definitions.

A signature definition refers to tensors by name, so inputs and outputs are given and returned as names here.
"""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from jaxship.core import Array, Source, TensorSpec, dtypes
from jaxship.core.names import DEFAULT_SIGNATURE, INIT_SIGNATURE, METHOD_INPUT
from jaxship.formats import tensors
from jaxship.formats import wire_pb2 as wire
from jaxship.formats.graph import INT, STRING, Graph, Opaque, Tensor, set_attrs
from jaxship.formats.wire_pb2 import NodeDef, TensorInfo

_CHECKPOINT_V2 = 2
_OLDEST_CONSUMER = 12  # What TensorFlow writes into its own graphs.
_OUTPUTS_NODE = "StatefulPartitionedCall"
_LARGEST_RANDOM_VALUE = 2**32 - 1


class StoredVariable(NamedTuple):
    """A variable of the graph: the resource, and the result of reading it."""

    handle: Tensor
    value: Tensor


class MetaGraph:
    """A SavedModel's `saved_model.pb` under construction. Its nodes are added to `graph`."""

    def __init__(self, graph_def_version: int) -> None:
        self._model = wire.SavedModel(saved_model_schema_version=1)
        self.proto = self._model.meta_graphs.add(meta_info_def={"tags": ["serve"]})
        self.proto.graph_def.versions.producer = graph_def_version
        self.proto.graph_def.versions.min_consumer = _OLDEST_CONSUMER
        self.graph = Graph(self.proto.graph_def)
        self._assets: dict[str, Tensor] = {}

    def add_variables(self, variables: Mapping[str, Source], on_host: Container[str] = ()) -> dict[str, StoredVariable]:
        """Declare the variables, and the saver that restores them from the bundle. Some stay `on_host`."""
        if not variables:
            return {}
        graph = self.graph
        names = sorted(variables)
        types = [variables[name].dtype for name in names]
        scalar = tensors.shape_proto(())
        filename = graph.call(
            "PlaceholderWithDefault", [b"model"], STRING, name="save/filename", dtype=STRING, shape=scalar
        )
        keys = graph.constant([name.encode() for name in names])
        slices = graph.constant([b""] * len(names))  # An empty slice is the whole variable.
        restored = graph.calls("RestoreV2", [filename, keys, slices], types, name="save/restore", dtypes=types)

        stored = {}
        assignments = []
        for name, value in zip(names, restored):
            stored[name] = self._declare_variable(graph.host if name in on_host else graph, name, variables[name])
            assignments.append(self._restore_variable(stored[name], value))

        values = [variable.value for variable in stored.values()]
        save = graph.add("SaveV2", [filename, keys, slices, *values], name="save/save", dtypes=types)
        saved = graph.add("Identity", [filename], name="save/saved", after=[save], T=STRING)
        saver = self.proto.saver_def
        saver.filename_tensor_name = f"{filename.node}:0"
        saver.save_tensor_name = f"{saved}:0"
        saver.restore_op_name = graph.add("NoOp", name="save/restore_all", after=assignments)
        saver.version = _CHECKPOINT_V2
        return stored

    def _declare_variable(self, graph: Graph, name: str, source: Source) -> StoredVariable:
        dtype = source.dtype
        # Python's loader wants a node name that is also a valid scope.
        scope = re.sub(r"[^\w./-]+", "_", name, flags=re.ASCII).strip("/_")
        node = graph.add("VarHandleOp", name=scope, dtype=dtype, shape=tensors.shape_proto(source.shape))
        set_attrs(graph.node(node), shared_name=node)
        handle = graph.tensor(node, Opaque.RESOURCE)
        value = graph.call("ReadVariableOp", [handle], dtype, name=f"{node}/read", dtype=dtype)
        return StoredVariable(handle, value)

    def _restore_variable(self, variable: StoredVariable, restored: Tensor) -> str:
        """List a variable for Python's loader. Returns the node that gives it its stored value."""
        name = variable.handle.node
        operands = [variable.handle, restored]
        assignment = variable.handle.graph.add(
            "AssignVariableOp", operands, name=f"{name}/assign", dtype=restored.dtype
        )
        definition = wire.VariableDef(
            variable_name=f"{name}:0",
            initializer_name=assignment,
            snapshot_name=f"{variable.value.node}:0",
            is_resource=True,
        )
        self.proto.collection_def["variables"].bytes_list.value.append(definition.SerializeToString())
        return assignment

    def add_input(self, signature: str, name: str, spec: TensorSpec, default: Array | None = None) -> str:
        """Add an input that the client feeds, or may leave out if it has a `default`."""
        if default is None:
            return self._placeholder(signature, name, spec)
        # TF Serving feeds the signature's default over gRPC; other callers get the placeholder's.
        self.proto.signature_def[signature].defaults[name].CopyFrom(tensors.to_proto(default))
        return self._placeholder(signature, name, spec, self.graph.host.constant(default))

    def add_random_input(self, signature: str, name: str, spec: TensorSpec) -> str:
        """Add an input of integers that are drawn anew unless they are fed. With no seed, each process has its own."""
        host = self.graph.host
        largest = min(np.iinfo(spec.dtype).max, _LARGEST_RANDOM_VALUE)
        operands = [host.stack(spec.dims), 0, largest + 1]
        # The name keeps two inputs of one shape from sharing a draw.
        drawn = host.call("RandomUniformInt", operands, INT, name="RandomUniformInt", T=INT, Tout=INT)
        return self._placeholder(signature, name, spec, drawn.cast(spec.dtype))

    def _placeholder(self, signature: str, name: str, spec: TensorSpec, default: Tensor | None = None) -> str:
        host = self.graph.host
        wish = f"{signature}_{name}".replace("/", "_")
        # Nothing checks a feed against a placeholder's shape, yet the optimizer would trust it and drop our checks.
        shape = wire.TensorShapeProto(unknown_rank=True)
        if default is None:
            node = host.add("Placeholder", name=wish, dtype=spec.dtype, shape=shape)
        else:
            node = host.add("PlaceholderWithDefault", [default], name=wish, dtype=spec.dtype, shape=shape)
        _describe(self.proto.signature_def[signature].inputs[name], node, spec)
        return node

    def hide_input(self, signature: str, name: str) -> None:
        """Take an input out of a signature's definition. Its node stays, and gives its default."""
        definition = self.proto.signature_def[signature]
        definition.inputs.pop(name, None)
        definition.defaults.pop(name, None)

    def add_output(self, signature: str, name: str, spec: TensorSpec, tensor: str) -> None:
        """Make `tensor` an output of a signature."""
        definition = self.proto.signature_def[signature]
        definition.method_name = "tensorflow/serving/predict"
        node = self.graph.host.add("Identity", [tensor], name=f"{signature}/output", T=spec.dtype)
        _describe(definition.outputs[name], node, spec)

    def name_outputs(self) -> None:
        """Give the outputs the tensor names that TensorFlow's own exports have.

        A signature's Nth output by name is `StatefulPartitionedCall:N`, with `_1` and so on for later signatures. The
        default signature comes first, so that adding one never renames its outputs.
        """
        for signature in sorted(self.proto.signature_def, key=lambda name: (name != DEFAULT_SIGNATURE, name)):
            by_name = self.proto.signature_def[signature].outputs
            outputs = [by_name[name] for name in sorted(by_name)]
            # The nodes of `add_output` stay, unused, for clients that have looked up their names.
            results = [self.graph.node(info.name.removesuffix(":0")).input[0] for info in outputs]
            types = wire.AttrValue(list={"type": [info.dtype for info in outputs]})
            node = self.graph.host.add("IdentityN", results, name=_OUTPUTS_NODE, T=types)
            for index, info in enumerate(outputs):
                info.name = f"{node}:{index}"

    def add_asset(self, node: NodeDef, filename: str) -> None:
        """Have the loader feed an asset's real path to `node`, which held a path on this machine until now."""
        node.op = "Const"
        del node.input[:]
        node.ClearField("attr")
        set_attrs(node, dtype=STRING, value=tensors.to_proto(np.array(filename.encode(), STRING)))
        self.proto.asset_file_def.add(filename=filename, tensor_info={"name": f"{node.name}:0"})

    def asset(self, filename: str) -> Tensor:
        """The path of a file in `assets/`, which the loader feeds to the initializers."""
        if filename not in self._assets:
            node = self.graph.host.add("Const", name="asset")
            self.add_asset(self.graph.node(node), filename)
            self._assets[filename] = self.graph.host.tensor(node, STRING)
        return self._assets[filename]

    def add_method(self, method: str, signature: str, outputs: Mapping[str, str]) -> None:
        """Offer a signature of one input to `regress` or `classify`. `outputs` says which of its own each one is."""
        original = self.proto.signature_def[signature]
        definition = self.proto.signature_def[method]
        definition.method_name = f"tensorflow/serving/{method}"
        (records,) = original.inputs.values()
        definition.inputs[METHOD_INPUT].CopyFrom(records)
        for name, own_name in outputs.items():
            definition.outputs[name].CopyFrom(original.outputs[own_name])

    def add_alias(self, alias: str, signature: str) -> None:
        """Offer a signature, as it is now, under a second name."""
        self.proto.signature_def[alias].CopyFrom(self.proto.signature_def[signature])

    def serialize(self) -> bytes:
        """Finish the model, and return the content of `saved_model.pb`."""
        if self.graph.initializers:
            node = self.graph.add("NoOp", name="initialize", after=self.graph.initializers)
            self.proto.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name = node
        return bytes(self._model.SerializeToString(deterministic=True))


def _describe(info: TensorInfo, node: str, spec: TensorSpec) -> None:
    info.name = f"{node}:0"
    info.dtype = dtypes.to_enum(spec.dtype)
    info.tensor_shape.CopyFrom(tensors.shape_proto(spec.dims))
    info.tensor_shape.unknown_rank = spec.any_rank

"""Building a GraphDef, node by node."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxship.core import Array, DType, dtypes
from jaxship.formats import tensors
from jaxship.formats import wire_pb2 as wire
from jaxship.formats.wire_pb2 import AttrValue, FunctionDef, GraphDef, NodeDef, TensorProto, TensorShapeProto


def attr_value(value: object) -> AttrValue:
    """An AttrValue from a Python value, a dtype, a proto, or a list of those."""
    if isinstance(value, wire.AttrValue):
        return value
    if not isinstance(value, list):
        field, item = _attr_field(value)
        return wire.AttrValue(**{field: item})
    attr = wire.AttrValue(list={})
    for field, item in map(_attr_field, value):
        getattr(attr.list, field).append(item)
    return attr


def _attr_field(value: object) -> tuple[str, Any]:
    if isinstance(value, np.dtype):
        return "type", dtypes.to_enum(value)
    if isinstance(value, str):
        return "s", value.encode()
    kinds = {
        bytes: "s",
        bool: "b",
        int: "i",
        TensorShapeProto: "shape",
        TensorProto: "tensor",
        wire.NameAttrList: "func",
    }
    return next(field for kind, field in kinds.items() if isinstance(value, kind)), value


def set_attrs(node: NodeDef | FunctionDef, **attrs: object) -> None:
    for key, value in attrs.items():
        node.attr[key].CopyFrom(attr_value(value))


class Graph:
    """A GraphDef under construction. A tensor is named as in TensorFlow: `node` or `node:1`."""

    def __init__(self, proto: GraphDef) -> None:
        self.proto = proto
        self._names: set[str] = set()
        self._counts: dict[str, int] = {}
        self._constants: dict[bytes, str] = {}

    def unique(self, wish: str) -> str:
        """A free node name close to `wish`, which may be any text. TensorFlow's importer ignores letter case."""
        name = stem = re.sub(r"^[^A-Za-z0-9]|[^\w.\-/]", "x", wish[:120], flags=re.ASCII) or "x"
        while name.lower() in self._names:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._names.add(name.lower())
        return name

    def add(self, op: str, inputs: Iterable[str] = (), /, *, name: str = "", **attrs: object) -> str:
        node = self.proto.node.add(name=self.unique(name or op), op=op, input=inputs)
        set_attrs(node, **attrs)
        return str(node.name)

    def constant(self, array: Array) -> str:
        proto = tensors.to_proto(array)
        key = proto.SerializeToString()
        if key not in self._constants:
            self._constants[key] = self.add("Const", dtype=array.dtype, value=proto)
        return self._constants[key]

    def text(self, value: str | Sequence[str]) -> str:
        encoded = value.encode() if isinstance(value, str) else [item.encode() for item in value]
        return self.constant(np.array(encoded, dtypes.STRING))

    def cast(self, tensor: str, source: DType, dtype: DType) -> str:
        return self.add("Cast", [tensor], SrcT=source, DstT=dtype)


def controls(nodes: Iterable[str]) -> list[str]:
    return [f"^{node}" for node in nodes]

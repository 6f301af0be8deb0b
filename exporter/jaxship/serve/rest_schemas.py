"""JSON Schemas of the bodies that TF Serving takes and gives for one signature."""

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxship.core import DEFAULT_SIGNATURE, DType, TensorSpec, dims, dtypes
from jaxship.core.dims import Dim
from jaxship.formats.manifest import SignatureInfo

Schema: TypeAlias = dict[str, Any]

_MOST_SIZES = 2**17
"""A dimension that may take more sizes than this counts as unbounded."""
_BINARY_SUFFIX = "_bytes"
"""The server writes a string output as base64 only if its name ends so."""
_INTEGER_FORMATS = ("int32", "int64")


def record(properties: Mapping[str, Schema], **more: Any) -> Schema:
    """An object that has all of these properties."""
    return {"type": "object", "properties": dict(properties), "required": list(properties), **more}


def array(items: Schema, **more: Any) -> Schema:
    return {"type": "array", "items": items, **more}


def binary() -> Schema:
    text = {"type": "string", "contentEncoding": "base64", "description": "In the standard alphabet."}
    return record({"b64": text}, additionalProperties=False)


def call_of(signature: str, properties: Mapping[str, Schema]) -> Schema:
    """A request's body with its `signature_name`, which only the default signature may leave out."""
    if signature != DEFAULT_SIGNATURE:
        return record({"signature_name": {"type": "string", "enum": [signature]}, **properties})
    schema = record(properties)
    schema["properties"]["signature_name"] = {"type": "string", "enum": [signature, ""]}
    return schema


def examples_request(signature: str) -> Schema:
    """The body of a regress or classify request, which the server turns into `tf.Example`s."""
    value = {"anyOf": [{"type": "number"}, {"type": "string"}, {"type": "boolean"}, binary()]}
    features = {
        "type": "object",
        "description": "Features by name. Write a float with a decimal point, and a tensor as one flat list.",
        "additionalProperties": {"anyOf": [value, array(value)]},
    }
    schema = call_of(signature, {"examples": array(features, minItems=1)})
    schema["properties"]["context"] = features | {"description": "Features that all the examples share."}
    return schema


def regress_response() -> Schema:
    return record({"results": array({"type": "number"}, description="One value for each example.")})


def classify_response() -> Schema:
    label_and_score = [{"type": "string"}, {"type": "number"}]
    pair = {"type": "array", "prefixItems": label_and_score, "minItems": 2, "maxItems": 2}
    return record({"results": array(array(pair), description="For each example, each class's label and score.")})


class PredictSchemas:
    """The bodies of predict requests to one signature, and of their responses, in columnar and in row form."""

    def __init__(self, name: str, info: SignatureInfo, *, names_its_dimensions: bool) -> None:
        """`names_its_dimensions` is false for another exporter's model, where we do not know which are equal."""
        self._name = name
        self._info = info
        self._names_its_dimensions = names_its_dimensions

    @property
    def has_rows(self) -> bool:
        """Whether the row form works: the inputs share a first dimension, and so do the outputs."""
        return self._share_rows(self._info.request.inputs) and self._share_rows(self._info.outputs)

    def columnar_request(self) -> Schema:
        inputs = self._inputs(first_axis=0)
        given = record(inputs)  # The server ignores any other key.
        if len(inputs) == 1:
            given = {"anyOf": [*inputs.values(), given]}
        return self._request({"inputs": given}, without="instances")

    def row_request(self) -> Schema:
        inputs = self._inputs(first_axis=1)
        row = record(inputs, additionalProperties=False)
        count = self._length(next(iter(self._info.request.inputs.values())).dims[0])
        count["minItems"] = max(1, count.get("minItems", 1))
        given = array(row, **count)
        if len(inputs) == 1:  # Rows are all named or all bare.
            given = {"anyOf": [array(*inputs.values(), **count), given]}
        return self._request({"instances": given}, without="inputs")

    def columnar_response(self) -> Schema:
        return record({"outputs": self._outputs(first_axis=0)})

    def row_response(self) -> Schema:
        return record({"predictions": array(self._outputs(first_axis=1))})

    def _share_rows(self, specs: Mapping[str, TensorSpec]) -> bool:
        if not all(spec.dims for spec in specs.values()):
            return False
        first = {spec.dims[0] for spec in specs.values()}
        all_unknown = not self._names_its_dimensions and all(isinstance(dim, str) for dim in first)
        return len(first) == 1 or all_unknown

    def _request(self, properties: Mapping[str, Schema], without: str) -> Schema:
        schema = call_of(self._name, properties)
        schema["not"] = {"required": [without]}
        if self._names_its_dimensions and self._info.request.variables:
            rules = ["Dimensions of one name have one size", *self._info.constraints]
            schema["description"] = "; ".join(rules) + "."
        return schema

    def _inputs(self, first_axis: int) -> dict[str, Schema]:
        schemas = {}
        for name, spec in self._info.request.inputs.items():
            element = _element(spec.dtype, {"anyOf": [{"type": "string"}, binary()]})
            schemas[name] = self._tensor(spec, first_axis, element)
            if name in self._info.optional:
                schemas[name]["description"] += " It has a default, which the server applies over gRPC alone."
        return schemas

    def _outputs(self, first_axis: int) -> Schema:
        schemas = {}
        for name, spec in self._info.outputs.items():
            string = binary() if name.endswith(_BINARY_SUFFIX) else {"type": "string"}
            schemas[name] = self._tensor(spec, first_axis, _element(spec.dtype, string))
        if len(schemas) == 1:  # A sole output loses its name.
            return next(iter(schemas.values()))
        return record(schemas, additionalProperties=False)

    def _tensor(self, spec: TensorSpec, first_axis: int, element: Schema) -> Schema:
        """Nested lists for a tensor's dimensions from `first_axis` on."""
        schema = element
        if spec.any_rank:
            schema = {"anyOf": [element, array({})]}
        for dim in reversed(spec.dims[first_axis:]):
            schema = array(schema, **self._length(dim))
        description = f"One row of {spec}." if first_axis else f"{spec}."
        return schema | {"description": description}

    def _length(self, dim: Dim) -> Schema:
        if isinstance(dim, int):
            return {"minItems": dim, "maxItems": dim}
        return dict(self._bounds.get(dim, {}))

    @functools.cached_property
    def _bounds(self) -> dict[str, Schema]:
        """The least and the greatest length of each symbolic dimension, where they are known."""
        if not self._names_its_dimensions:
            return {}
        request = self._info.request
        bounds = {}
        for name in request.variables:
            least = dims.least_size(name, request.constraints)
            sizes = request.values_of(name, least - 1, _MOST_SIZES)
            if sizes:
                bounds[name] = {"minItems": sizes[0], "maxItems": sizes[-1]}
            else:
                bounds[name] = {"minItems": least}
        return bounds


def _element(dtype: DType, string: Schema) -> Schema:
    if dtype == dtypes.STRING:
        return string
    if dtype.kind == "b":
        return {"type": "boolean"}
    if dtypes.is_float(dtype):
        return {"type": "number", "format": "double" if dtype == np.float64 else "float"}
    limits = np.iinfo(dtype)
    schema: Schema = {"type": "integer", "minimum": int(limits.min), "maximum": int(limits.max)}
    if dtype.name in _INTEGER_FORMATS:
        schema["format"] = dtype.name
    return schema

"""A model's REST contract with TF Serving, as an OpenAPI 3.1 document."""

import re
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

from jaxship.core import JaxshipError
from jaxship.formats import SavedModel
from jaxship.serve import rest_schemas, sample_request
from jaxship.serve.rest_schemas import PredictSchemas, Schema, array, record
from jaxship.verification import client

_DESCRIPTION = (
    "The REST API of TF Serving for this model. Write an integer without a decimal point. NaN, Infinity and -Infinity "
    "travel as bare words, which a strict JSON parser refuses."
)
_EXAMPLE_METHODS = {"regress": rest_schemas.regress_response, "classify": rest_schemas.classify_response}
"""The methods that take `tf.Example`s, and their responses."""
_METHOD_PREFIX = "tensorflow/serving/"
_TEXT = {"type": "string"}


class _Components:
    """The document's named schemas."""

    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}

    def add(self, wanted_name: str, schema: Schema) -> Schema:
        """Keep a schema under a name that OpenAPI allows, and return a reference to it."""
        name = re.sub(r"[^A-Za-z0-9._-]", "_", wanted_name)
        while name in self.schemas:
            name += "_"
        self.schemas[name] = schema
        return {"$ref": f"#/components/schemas/{name}"}


def document(model: SavedModel) -> dict[str, Any]:
    """The contract of every signature that REST can carry. Raises `JaxshipError` if there is none."""
    components = _Components()
    error = components.add("Error", record({"error": _TEXT}))
    calls, left_out = _calls(model, components, error)
    if not calls:
        raise JaxshipError(f"no signature of {model.folder} can be called over REST", detail=" ".join(left_out))
    status = components.add("Status", _status())
    metadata = components.add("Metadata", _metadata())
    routes = {
        "": ("get", _operation("status", "The state of the model's versions.", status, error)),
        "/metadata": ("get", _operation("metadata", "The model's signatures.", metadata, error)),
    }
    for method, operation in calls.items():
        routes[f":{method}"] = ("post", operation)

    name, number = client.served_as(model)
    return {
        "openapi": "3.1.0",
        "info": {"title": name, "version": str(number or 1), "description": " ".join([_DESCRIPTION, *left_out])},
        "servers": [{"url": "http://localhost:8501"}],
        "paths": _paths(name, routes),
        "components": {"schemas": components.schemas},
    }


def _calls(model: SavedModel, components: _Components, error: Schema) -> tuple[dict[str, Schema], list[str]]:
    """The operation of each method that the model answers, and a sentence on each signature that is left out."""
    requests: dict[str, list[Schema]] = {}
    responses: dict[str, list[Schema]] = {}
    left_out = []

    def add(method: str, name: str, request: Schema, response: Schema) -> None:
        requests.setdefault(method, []).append(components.add(f"{name}.request", request))
        responses.setdefault(method, []).append(components.add(f"{name}.response", response))

    for name, info in model.signatures.items():
        try:
            sample_request.require_callable(info)
        except JaxshipError as refusal:
            left_out.append(f"Signature {name!r} is left out: {refusal.message}.")
            continue
        schemas = PredictSchemas(name, info, names_its_dimensions=model.manifest is not None)
        add("predict", f"{name}.columnar", schemas.columnar_request(), schemas.columnar_response())
        if schemas.has_rows:
            add("predict", f"{name}.row", schemas.row_request(), schemas.row_response())
        method = model.meta.signature_def[name].method_name.removeprefix(_METHOD_PREFIX)
        if method in _EXAMPLE_METHODS:
            add(method, f"{name}.{method}", rest_schemas.examples_request(name), _EXAMPLE_METHODS[method]())

    operations = {}
    for method in requests:
        # Two signatures can answer alike, but a request names only one.
        operation = _operation(method, f"Call the model's {method} method.", _union("anyOf", responses[method]), error)
        operation["requestBody"] = {"required": True, "content": _json(_union("oneOf", requests[method]))}
        operations[method] = operation
    return operations, left_out


def _union(keyword: str, schemas: Sequence[Schema]) -> Schema:
    return schemas[0] if len(schemas) == 1 else {keyword: list(schemas)}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _operation(name: str, summary: str, response: Schema, error: Schema) -> Schema:
    responses = {
        "200": {"description": "The answer.", "content": _json(response)},
        "400": {"description": "The request is not valid.", "content": _json(error)},
        "404": {"description": "The model or the version is not loaded.", "content": _json(error)},
        "default": {"description": "The server failed, or ran out of time.", "content": _json(error)},
    }
    return {"operationId": name, "summary": summary, "responses": responses}


def _paths(model_name: str, routes: Mapping[str, tuple[str, Schema]]) -> dict[str, Schema]:
    """Each route three times: for the newest version, for one by its number, and for one by its label."""
    prefix = f"/v1/models/{urllib.parse.quote(model_name, safe='')}"
    choices = {"version": {"type": "integer", "format": "int64", "minimum": 0}, "label": _TEXT}
    paths: dict[str, Schema] = {}
    for suffix, (verb, operation) in routes.items():
        paths[prefix + suffix] = {verb: operation}
        for choice, schema in choices.items():
            paths[f"{prefix}/{choice}s/{{{choice}}}{suffix}"] = {
                "parameters": [{"name": choice, "in": "path", "required": True, "schema": schema}],
                verb: operation | {"operationId": f"{operation['operationId']}_by_{choice}"},
            }
    return paths


def _status() -> Schema:
    states = ["UNKNOWN", "START", "LOADING", "AVAILABLE", "UNLOADING", "END"]
    outcome = record({"error_code": _TEXT, "error_message": _TEXT})
    version = record({"version": _TEXT, "state": _TEXT | {"enum": states}, "status": outcome})
    return record({"model_version_status": array(version)})


def _metadata() -> Schema:
    signatures = {"type": "object", "additionalProperties": {"type": "object"}}
    return record(
        {
            "model_spec": record({"name": _TEXT, "signature_name": _TEXT, "version": _TEXT}),
            "metadata": record({"signature_def": record({"signature_def": signatures})}),
        }
    )

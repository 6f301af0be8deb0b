"""TF Serving's REST routes, for trying a model locally. Not for production."""

import contextlib
import gzip
import io
import json
import logging
import re
import threading
import zlib
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

import flask
import waitress
from werkzeug import exceptions

from jaxship.core import DEFAULT_SIGNATURE, JaxshipError
from jaxship.deployment.plan import REQUEST_THREADS
from jaxship.formats import json_tensors
from jaxship.runtime.process import Runtime, RuntimeFailure, StatusCode
from jaxship.serve import rest, rest_examples
from jaxship.serve.host import Host, LoadedVersion
from jaxship.verification.rest_tensors import UncarriedDType

_ROUTE = re.compile(
    r"(?:/versions/(?P<version>\d{1,19})|/labels/(?P<label>[^/:]+))?(?P<action>:predict|:regress|:classify|/metadata)?"
)
"""What may follow the model's name in a path."""
_HTTP_STATUS: dict[int, HTTPStatus] = {
    StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    StatusCode.FAILED_PRECONDITION: HTTPStatus.BAD_REQUEST,
    StatusCode.OUT_OF_RANGE: HTTPStatus.BAD_REQUEST,
    StatusCode.UNIMPLEMENTED: HTTPStatus.NOT_IMPLEMENTED,
}
_POLL_SECONDS = 1
_MAX_CONNECTIONS = 1000
_FAR_TOO_LARGE = 4
"""Waitress turns away a body of this many times the limit without reading it. Flask refuses smaller ones in JSON."""


def serve(
    name: str,
    base: Path,
    address: tuple[str, int],
    max_request_bytes: int,
    runtime: Runtime,
    ready: Callable[[int], None],
) -> None:
    """Warm up, listen, tell `ready` the port, and serve until interrupted."""
    hostname, port = address
    host = Host(base, runtime)
    stopped = threading.Event()

    def watch_for_versions() -> None:
        while not stopped.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError):  # The base folder may be away for a moment.
                host.poll()

    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    try:
        try:
            server = waitress.create_server(
                application(name, host, max_request_bytes),
                host=hostname,
                port=port,
                max_request_body_size=_FAR_TOO_LARGE * max_request_bytes,
                threads=REQUEST_THREADS,
                connection_limit=_MAX_CONNECTIONS,
            )
        except (OSError, ValueError) as error:
            raise JaxshipError(f"cannot listen on {hostname}:{port}: {error}") from None
        threading.Thread(target=watch_for_versions, daemon=True).start()
        ready(int(getattr(server, "effective_port", port)))
        server.run()
    finally:
        stopped.set()
        host.close()


def application(name: str, host: Host, max_request_bytes: int) -> flask.Flask:
    """The WSGI application that serves the host's model under `name`."""
    app = flask.Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = max_request_bytes

    @app.errorhandler(exceptions.HTTPException)
    def report_error(error: exceptions.HTTPException) -> flask.Response:
        return _json_response({"error": error.description}, error.code or HTTPStatus.INTERNAL_SERVER_ERROR)

    @app.route("/v1/models/<path:route>", methods=["GET", "POST"])
    def answer(route: str) -> flask.Response:
        return _json_response(_dispatch(name, host, route))

    return app


def _json_response(body: object, status: int = HTTPStatus.OK) -> flask.Response:
    return flask.Response(json.dumps(body) + "\n", status, mimetype="application/json")


def _dispatch(name: str, host: Host, route: str) -> dict[str, Any]:
    """The body that answers the current request. `route` is its path after `/v1/models/`."""
    match = _ROUTE.fullmatch(route.removeprefix(name))
    if not route.startswith(name) or not match:
        flask.abort(HTTPStatus.NOT_FOUND, f"Servable not found for request: this server has only the model {name!r}")
    method = flask.request.method
    is_a_call = (match["action"] or "").startswith(":")
    if is_a_call != (method == "POST"):
        flask.abort(HTTPStatus.BAD_REQUEST, f"Malformed request: {method} {flask.request.path}")

    with host.lease() as loaded:
        asks_for_another = match["version"] and int(match["version"]) != loaded.number
        if match["label"] or asks_for_another:
            reason = f"only version {loaded.number} of {name!r} is loaded"
            flask.abort(HTTPStatus.NOT_FOUND, f"Servable not found for request: {reason}")
        if is_a_call:
            return _call(loaded, match["action"].removeprefix(":"))
        if match["action"] == "/metadata":
            return rest.metadata(name, loaded.number, loaded.model.meta.signature_def)

        statuses = [_version_status(loaded.number, "AVAILABLE", "OK", "")]
        if not match["version"]:
            for number, failure in host.failures.items():
                statuses.append(_version_status(number, "END", "UNKNOWN", failure.reason))
        return {"model_version_status": statuses}


def _version_status(
    number: int, state: Literal["AVAILABLE", "END"], code: Literal["OK", "UNKNOWN"], message: str
) -> dict[str, Any]:
    return {"version": str(number), "state": state, "status": {"error_code": code, "error_message": message}}


def _call(loaded: LoadedVersion, method: str) -> dict[str, Any]:
    """Answer the current request to a method, or abort with the status that TF Serving would give."""
    model = loaded.model
    try:
        body = json_tensors.loads(_request_body(), as_a_server=True)
        if not isinstance(body, dict) or not isinstance(body.get("signature_name", ""), str):
            raise JaxshipError("the request must be a JSON object, whose signature_name is text")
        signature = model.signature(body.get("signature_name") or DEFAULT_SIGNATURE)
        if method != "predict":
            inputs = rest_examples.read_request(method, body, signature, model.signatures[signature])
            outputs = loaded.session.call(model.meta.signature_def[signature], inputs)
            return rest_examples.write_response(method, inputs, outputs)
        request = rest.read_request(body, model.signatures[signature].request)
        outputs = loaded.session.call(model.meta.signature_def[signature], request.inputs)
        return rest.write_response(outputs, as_rows=request.as_rows)
    except RuntimeFailure as error:
        flask.abort(_HTTP_STATUS.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR), str(error))
    except UncarriedDType as error:
        flask.abort(HTTPStatus.NOT_IMPLEMENTED, str(error))
    except JaxshipError as error:
        flask.abort(HTTPStatus.BAD_REQUEST, str(error))
    except (ValueError, RecursionError) as error:
        flask.abort(HTTPStatus.BAD_REQUEST, f"JSON parse error: {error}")


def _request_body() -> bytes:
    """The current request's body, unzipped if need be. The limit on its size holds after unzipping too."""
    data = flask.request.get_data()
    if flask.request.content_encoding != "gzip":
        return data
    limit = flask.request.max_content_length or 0
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        flask.abort(HTTPStatus.BAD_REQUEST, f"the body is not gzip: {error}")
    if len(data) > limit:
        flask.abort(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return data

"""Sending predict requests to TF Serving over gRPC."""

import contextlib
import re
import urllib.parse

from jaxship.core import JaxshipError, PathLike, UsageError
from jaxship.formats import Probe, SavedModel, tensors
from jaxship.formats import wire_pb2 as wire
from jaxship.runtime.process import DEFAULT_TIMEOUT, RuntimeFailure
from jaxship.verification import client

_SCHEMES = ("grpc://", "grpcs://")
_DEFAULT_PORT = 8500
_PREDICT = "/tensorflow.serving.PredictionService/Predict"
_ROUTE = re.compile(r"/v1/models/(?P<name>[^/]+)(?:/versions/(?P<version>\d{1,18})|/labels/(?P<label>[^/]+))?:predict")
_NO_SIZE_LIMITS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]


def is_address(url: str) -> bool:
    """Whether the user's address asks for gRPC: `grpc://`, or `grpcs://` with TLS."""
    return url.strip().lower().startswith(_SCHEMES)


class Predictor(contextlib.AbstractContextManager["Predictor"]):
    """A channel to one model of a server. The address names the model and its version as a REST address does."""

    def __init__(self, url: str, model: SavedModel, path: PathLike) -> None:
        scheme, _, rest = url.strip().partition("://")
        scheme = scheme.lower()
        malformed = UsageError(f"{url!r} is not grpc://HOST:PORT, with or without /v1/models/NAME after it")
        try:
            address = urllib.parse.urlsplit(client.predict_url(f"http://{rest}", model, path))
            server = address.netloc if address.port else f"{address.netloc}:{_DEFAULT_PORT}"
        except ValueError:
            raise malformed from None
        route = _ROUTE.fullmatch(address.path)
        if not route or not address.hostname:
            raise malformed
        self.url = f"{scheme}://{server}{address.path.removesuffix(':predict')}"
        self._spec = wire.ModelSpec(name=urllib.parse.unquote(route["name"]))
        if route["version"]:
            self._spec.version.value = int(route["version"])
        if route["label"]:
            self._spec.version_label = urllib.parse.unquote(route["label"])

        try:
            import grpc
        except ImportError:
            raise JaxshipError("gRPC needs the package grpcio", fix="pip install 'jaxship[grpc]'") from None
        if scheme == "grpcs":
            self._channel = grpc.secure_channel(server, grpc.ssl_channel_credentials(), _NO_SIZE_LIMITS)
        else:
            self._channel = grpc.insecure_channel(server, _NO_SIZE_LIMITS)
        self._predict = self._channel.unary_unary(_PREDICT)
        self._rpc_error = grpc.RpcError

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def encode(self, probe: Probe) -> bytes:
        """A request as a PredictRequest. Every element is written out, as a real client's are."""
        request = wire.PredictRequest(model_spec=self._spec)
        request.model_spec.signature_name = probe.signature
        for name, array in probe.inputs.items():
            request.inputs[name].CopyFrom(tensors.to_proto(array.copy()))
        return request.SerializeToString()

    def send(self, request: bytes) -> bytes:
        """Send an encoded request, and return the encoded response. Any failure is a `RuntimeFailure`."""
        try:
            return bytes(self._predict(request, timeout=DEFAULT_TIMEOUT))
        except self._rpc_error as error:
            raise RuntimeFailure(f"{self.url} gave gRPC status {error.code().name}: {error.details()}") from None

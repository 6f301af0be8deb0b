"""Replaying probes against a running server, over REST."""

import http.client
import json
import os
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxship.core import Array, JaxshipError, PathLike, TensorSpec, UsageError, dtypes
from jaxship.formats import Probe, SavedModel, json_tensors, layout
from jaxship.runtime.process import DEFAULT_TIMEOUT, RuntimeFailure
from jaxship.verification import rest_tensors
from jaxship.verification.judging import judge_answers
from jaxship.verification.report import Outcome
from jaxship_versions import PLATFORM_CHECK

_VERSIONED_ROUTE = re.compile(r"/v1/models/.+/(versions|labels)/[^/]+$")
_SHOWN_ERROR_BYTES = 2000


@dataclass(frozen=True)
class Predictor:
    """A model's predict route."""

    url: str

    def encode(self, probe: Probe) -> bytes:
        return request_body(probe)

    def send(self, request: bytes) -> bytes:
        return post(self.url, request)


def served_as(model: SavedModel) -> tuple[str, int | None]:
    """The name of a model's base folder, under which it is served, and its version if its own folder is numbered."""
    folder = Path(os.path.abspath(model.folder))
    if layout.version_number(folder.name) is None:
        folder = folder.resolve()  # It may be a link to a numbered version.
    number = layout.version_number(folder.name)
    base = folder if number is None else folder.parent
    return base.name, number


def predict_url(url: str, model: SavedModel, path: PathLike) -> str:
    """Complete the address that the user gave into the model's predict route.

    A bare address gets the route of the model that is named after the base folder. If `path`, by which the user named
    the model, is one version's folder and the address names no version, that version is asked for.
    """
    url = url.strip().rstrip("/").removesuffix(":predict")
    if "://" not in url:
        url = f"http://{url}"
    if not url.lower().startswith(("http://", "https://")):
        raise UsageError(f"{url!r} is not an http or https address, such as http://localhost:8501")

    name, number = served_as(model)
    path_is_the_base = os.path.dirname(os.path.abspath(model.folder)) == os.path.abspath(Path(path).expanduser())
    if "/v1/models/" not in url:
        server = url.removesuffix("/v1/models")
        url = f"{server}/v1/models/{urllib.parse.quote(name, safe='')}"
    if number is not None and not path_is_the_base and not _VERSIONED_ROUTE.search(url):
        url = f"{url}/versions/{number}"
    return f"{url}:predict"


def request_body(probe: Probe) -> bytes:
    """A probe's request in TF Serving's columnar JSON."""
    columns = {name: rest_tensors.encode(name, array, binary=True) for name, array in probe.inputs.items()}
    return json.dumps({"signature_name": probe.signature, "inputs": columns}).encode()


def post(address: str, body: bytes, timeout: float = DEFAULT_TIMEOUT) -> bytes:
    """Send JSON and return the response's body. Any failure is a `RuntimeFailure`."""
    try:
        request = urllib.request.Request(address, body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        text = error.read(_SHOWN_ERROR_BYTES).decode(errors="replace")
        raise RuntimeFailure(f"HTTP {error.code}: {' '.join(text.split())}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RuntimeFailure(f"cannot reach {address}: {getattr(error, 'reason', error)}") from None


def replay_on_server(model: SavedModel, probes: Sequence[Probe], address: str, timeout: float) -> list[Outcome]:
    """Send the probes to a server's predict route, and return one outcome for each signature."""

    def call(probe: Probe) -> dict[str, Array]:
        try:
            response = post(address, request_body(probe), timeout)
            answer = _read_answer(response, model.entrances[probe.signature].outputs)
        except RuntimeFailure:
            raise
        except (ValueError, KeyError, TypeError, JaxshipError) as error:
            raise RuntimeFailure(f"no usable answer over REST: {type(error).__name__}: {error}") from None
        # Nested lists cannot show the later dimensions of an empty array.
        for name, expected in probe.outputs.items():
            if expected.size == 0 and answer[name].size == 0:
                answer[name] = expected
        return answer

    blank = Outcome(address, tensorflow="unknown", signature="", branch="server", status="ran", device="unknown")
    return judge_answers(model, probes, call, blank, tf32=_may_run_on_a_gpu(model))


def _read_answer(response: bytes, specs: Mapping[str, TensorSpec]) -> dict[str, Array]:
    outputs = json_tensors.loads(response)["outputs"]
    if not isinstance(outputs, dict):  # A sole output comes without its name.
        outputs = dict.fromkeys(list(specs)[:1], outputs)
    return {name: dtypes.to_array(outputs[name], spec.dtype, name) for name, spec in specs.items()}


def _may_run_on_a_gpu(model: SavedModel) -> bool:
    return any(stamp.platforms != ("cpu",) or stamp.disables(PLATFORM_CHECK) for stamp in model.stamps())

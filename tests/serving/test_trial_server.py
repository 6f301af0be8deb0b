import concurrent.futures
import contextlib
import json
import shutil
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request

import numpy as np
import pytest

import jaxship
from helpers import cli, cli_json, export


@contextlib.contextmanager
def serving(base):
    command = [
        sys.executable,
        "-m",
        "jaxship_cli",
        "serve",
        str(base),
        "--trial",
        "--port",
        "0",
        "--max-request-mb",
        "1",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def send(url, body=None):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(url, data, timeout=60) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    signatures = {
        "pair": jaxship.Signature(lambda x, n: {"sum": x + n, "total": x.sum()}, {"x": "f32[b]", "n": "i32[b]"}),
        "complex": jaxship.Signature(lambda x: x * 1j, {"x": "f32[]"}),
    }
    folder = tmp_path_factory.mktemp("served") / "my model"
    jaxship.export(jaxship.Model(lambda x: x * 2, inputs={"x": "f32[b,2]"}, signatures=signatures), folder)
    return folder


@pytest.fixture(scope="module")
def url(base):
    with serving(base) as address:
        assert address.startswith("http://127.0.0.1:")
        yield address


@pytest.mark.parametrize(
    ("body", "response"),
    [
        ({"instances": [[0.1, 2]]}, {"predictions": [[0.2, 4]]}),
        ({"instances": [{"x": [1, 2]}]}, {"predictions": [[2, 4]]}),
        ({"inputs": [[float("inf"), 2]]}, {"outputs": [[float("inf"), 4]]}),
        ({"signature_name": "pair", "inputs": {"x": [1, 2], "n": [3, 4]}}, {"outputs": {"sum": [4, 6], "total": 3}}),
    ],
)
def test_predict(url, body, response):
    assert send(f"{url}:predict", body) == send(f"{url}/versions/1:predict", body) == (200, response)


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        (":predict", {"inputs": [[1, 2, 3]]}, 400, "input x must be f32[b,2], got shape] [1 3]"),
        (":predict", {"signature_name": "pair", "inputs": {"x": [1], "n": [1.0]}}, 400, "JSON float"),
        (":predict", {"signature_name": "pair", "instances": [{"x": 1, "n": 1}]}, 400, "first dimension"),
        (":predict", {"signature_name": "pairs", "inputs": 1}, 400, "did you mean"),
        (":predict", {"signature_name": "complex", "inputs": 1}, 501, "DT_COMPLEX64"),
        (":predict", {}, 400, "either"),
        (":predict", b"{", 400, "JSON"),
        (":predict", b"[" * 100_000, 400, "JSON"),
        (":predict", b" " * (2**20 + 1), 413, "limit"),
        ("/versions/2:predict", {"inputs": [[1, 2]]}, 404, "not found"),
        ("s", None, 404, "not found"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors(url, route, body, status, message):
    code, response = send(url + route, body)
    assert code == status and message in response["error"]


def test_status_and_metadata_parse_as_tf_servings_protos(url):
    from google.protobuf import json_format
    from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

    (status,) = json_format.ParseDict(send(url)[1], get_model_status_pb2.GetModelStatusResponse()).model_version_status
    assert (status.version, status.state) == (1, status.AVAILABLE)
    definitions = json_format.ParseDict(
        send(f"{url}/metadata")[1]["metadata"]["signature_def"], get_model_metadata_pb2.SignatureDefMap()
    )
    assert [dim.size for dim in definitions.signature_def["serving_default"].inputs["x"].tensor_shape.dim] == [-1, 2]


def scaled(factor, **options):
    return export(lambda p, x: x * p, {"x": "f32[b]"}, np.float32(factor), platforms="cpu", **options)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_rollout_fails_no_request_and_skips_broken_versions():
    scaled(1, verify=True)
    with serving("m") as address, concurrent.futures.ThreadPoolExecutor(2) as pool:
        stop = threading.Event()

        def ask():
            return send(f"{address}:predict", {"inputs": [1]})

        def client():
            return [ask() for _ in range(10_000) if not stop.wait(0.02)]

        clients = [pool.submit(client) for _ in range(2)]
        try:
            assert cli_json("verify", "m", "--url", address.partition("/v1")[0])["outcomes"][0]["status"] == "passed"
            shutil.copytree("m/1", "m/2", ignore=shutil.ignore_patterns("variables.index"))
            wait_until(lambda: len(send(address)[1]["model_version_status"]) == 2)
            assert ask() == (200, {"outputs": [1]})
            scaled(3)
            wait_until(lambda: ask() == (200, {"outputs": [3]}))
            assert "but JAX gives" in cli("verify", "m/1", "--url", address, status=1).stdout
        finally:
            stop.set()
        assert {status for future in clients for status, _ in future.result()} == {200}
    assert "cannot reach" in cli("verify", "m/1", "--url", address, status=1).stdout


def test_a_model_that_cannot_run_fails_its_warmup():
    scaled(1, target="max")
    assert "no version that loads" in cli("serve", "m", "--trial", "--target", "2.18", status=1).stderr

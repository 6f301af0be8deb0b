"""What a server must survive. Each scenario runs against TF Serving where there is one, and against its C++ loader."""

import concurrent.futures
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import yaml

import jaxship
from helpers import assert_close, beside_impatient_clients, cli, cli_json, export, randn, send, wait_until
from jaxship.serve import real_server

REAL = real_server.available()
real = pytest.mark.skipif(not REAL, reason="neither tensorflow_model_server nor a Docker engine is here")
servers = pytest.mark.parametrize("kind", ["loader", pytest.param("TF Serving", marks=real)])


def scaled(factor):
    options = {"buckets": {"b": [1, 4], "s": [4, 8]}, "platforms": "cpu", "verify": True}
    return export(lambda p, x: x * p, {"x": "f32[b,s]"}, np.float32(factor), **options)


def answers(url):
    with contextlib.suppress(OSError):
        return send(f"{url}/metadata")[0] == 200


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, text=True, **options) as server:
        try:
            yield server
        finally:
            server.terminate()


@contextlib.contextmanager
def serving(kind):
    """The model's address, and the port for gRPC if there is one."""
    command = [sys.executable, "-m", "jaxship_cli", "serve", "m", "--host", "localhost", "--port", "0"]
    with running(command + ["--trial"] * (kind == "loader"), stdout=subprocess.PIPE) as server:
        line = server.stdout.readline()
        url, grpc_port = re.search(r"http://\S+", line)[0], re.search(r"port (\d+)", line)
        wait_until(lambda: answers(url), 900)
        yield url, grpc_port and grpc_port[1]


@servers
def test_it_loads_warms_up_and_answers_over_rest(kind):
    scaled(2)
    with serving(kind) as (url, _):
        assert send(url)[1]["model_version_status"][0]["state"] == "AVAILABLE"
        assert cli_json("verify", "m", "--url", url)["outcomes"][0]["status"] == "passed"
        assert send(f"{url}:predict", {"instances": [[1]] * 100}) == (200, {"predictions": [[2]] * 100})
        load = cli_json("bench", "m", "--url", url, "--clients", 16, "--seconds", 0.5)
        assert load["failed"] == 0 and load["shapes"] > 4 and load["requests"] >= 16


@servers
def test_bad_neighbours_fail_alone(kind):
    scaled(2)
    bad = [{"inputs": []}, {"inputs": [[]]}, {"inputs": [1, 2]}]
    bodies = [
        bad[n % 3] if n % 10 == 0 else {"inputs": randn(1 + n % 3, 1 + n % 9, seed=n).tolist()} for n in range(300)
    ]
    with serving(kind) as (url, _), concurrent.futures.ThreadPoolExecutor(32) as pool:
        found = list(pool.map(lambda body: send(f"{url}:predict", body), bodies))
        assert answers(url)
    for body, (status, response) in zip(bodies, found):
        if body in bad:
            assert status == 400 and "input x must be" in response["error"]
        else:
            assert_close(np.array(response["outputs"]), 2 * np.array(body["inputs"]))


def test_impatient_clients_harm_no_rest_client_of_the_loader():
    scaled(2)
    bodies = [{"inputs": randn(1 + n % 6, 1 + n % 8, seed=n).tolist()} for n in range(300)]
    with beside_impatient_clients("m", {"x": randn(3, 4)}) as post:
        found = post(bodies)
    for body, response in zip(bodies, found):
        assert_close(np.array(response["outputs"]), 2 * np.array(body["inputs"]))


@real
def test_impatient_grpc_clients_harm_no_rest_client():
    import grpc
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    request = predict_pb2.PredictRequest(model_spec={"name": "m"}, inputs={"x": tf.make_tensor_proto(randn(3, 4))})
    bodies = [{"inputs": randn(1 + n % 6, 1 + n % 8, seed=n).tolist()} for n in range(2000)]
    stop = threading.Event()

    def impatient(stub):
        while not stop.is_set():
            with contextlib.suppress(grpc.RpcError):
                stub.Predict(request, timeout=0.002)

    scaled(2)
    with serving("TF Serving") as (url, port), grpc.insecure_channel(f"localhost:{port}") as channel:
        with concurrent.futures.ThreadPoolExecutor(40) as pool:
            for _ in range(8):
                pool.submit(impatient, prediction_service_pb2_grpc.PredictionServiceStub(channel))
            try:
                found = list(pool.map(lambda body: send(f"{url}:predict", body), bodies))
            finally:
                stop.set()
        assert answers(url)
    for body, (_, response) in zip(bodies, found):
        assert_close(np.array(response["outputs"]), 2 * np.array(body["inputs"]))


@servers
def test_a_broken_version_a_rollout_and_a_rollback_under_load_fail_no_request(kind):
    scaled(1)
    with serving(kind) as (url, _), concurrent.futures.ThreadPoolExecutor(8) as pool:
        stop = threading.Event()

        def ask():
            return send(f"{url}:predict", {"inputs": [[1]]})

        clients = [pool.submit(lambda: [ask() for _ in iter(lambda: stop.wait(0.05), True)]) for _ in range(8)]
        try:
            shutil.copytree("m/1", "m/2", ignore=shutil.ignore_patterns("saved_model.pb"))
            wait_until(lambda: len(send(url)[1]["model_version_status"]) == 2)
            assert ask() == (200, {"outputs": [[1]]})
            scaled(3)
            wait_until(lambda: ask() == (200, {"outputs": [[3]]}))
            cli("rollback", "m")
            wait_until(lambda: ask() == (200, {"outputs": [[1]]}))
        finally:
            stop.set()
        assert {status for future in clients for status, _ in future.result()} == {200}


@real
def test_many_grpc_clients_are_all_answered():
    import grpc
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    def ask(n):
        inputs = {"x": tf.make_tensor_proto(np.full((1, 1 + n % 8), n, np.float32))}
        response = stub.Predict(predict_pb2.PredictRequest(model_spec={"name": "m"}, inputs=inputs), timeout=60)
        return tf.make_ndarray(response.outputs["output_0"])[0, 0]

    scaled(2)
    with serving("TF Serving") as (_, port), grpc.insecure_channel(f"localhost:{port}") as channel:
        stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            assert list(pool.map(ask, range(500))) == list(range(0, 1000, 2))


@real
def test_a_label_moves_to_a_new_version():
    """With Docker, Compose replaces the container. Without, the server is started again with the same arguments."""
    compose, url = ["docker", "compose", "-f", "out/compose.yaml"], "http://127.0.0.1:8501/v1/models/m/labels/stable"
    with contextlib.ExitStack() as stack:
        if REAL == "docker":
            stack.callback(subprocess.run, [*compose, "down", "--volumes"])
        for number in (1, 2):
            scaled(number)
            jaxship.deploy("m", "out", labels={"stable": number})
            if REAL == "docker":
                subprocess.run([*compose, "up", "--detach"], check=True)
            else:
                stack.close()
                models = Path("out/models.config")
                models.write_text(models.read_text().replace("/models", os.getcwd()))
                flags = yaml.safe_load(Path("out/compose.yaml").read_text())["services"]["serving"]["command"]
                stack.enter_context(running([REAL, *(re.sub("=/etc/.*/", "=out/", flag) for flag in flags)]))
            wait_until(lambda: answers(url), 900)
            assert send(f"{url}:predict", json.dumps({"inputs": [[1]]}).encode()) == (200, {"outputs": [[number]]})
            with urllib.request.urlopen("http://127.0.0.1:8501/monitoring/prometheus/metrics") as metrics:
                assert b":tensorflow:serving:request_count" in metrics.read()


def test_bench_sends_mixed_sizes_from_many_clients():
    scaled(2)
    load = cli_json("bench", "m", "--clients", 8, "--seconds", 0.3)
    assert (load["clients"], load["shapes"], load["failed"]) == (8, 8, 0) and load["requests"] >= 8
    assert 0 < load["p50_seconds"] <= load["p99_seconds"] and load["requests_per_second"] > 0
    assert cli("bench", "m", "--clients", 2, "--size", "s=3,20", "--seconds", 0.1).stdout.split()[-6] == "2"
    assert "1 to 512" in cli("bench", "m", "--clients", 0, status=2).stderr

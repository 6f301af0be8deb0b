"""`bench` over gRPC, and its search for the highest rate. The search is tested on simulated servers."""

import concurrent.futures
import contextlib
import math
import threading

import pytest

from helpers import cli, cli_json, export, quick, runtime
from jaxship.formats import SavedModel
from jaxship.runtime.process import RuntimeFailure
from jaxship.serve import rate_search
from jaxship.serve.rate_search import Trial
from jaxship_versions import values
from jaxship_versions.errors import UsageError


@contextlib.contextmanager
def grpc_server(path):
    """TF Serving's own service on loopback, answering from the real runtime. Yields its address and its requests."""
    import grpc
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    model = SavedModel(path)
    seen = []

    class Service(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            if request.model_spec.name != "m":
                context.abort(grpc.StatusCode.NOT_FOUND, "Servable not found")
            seen.append(request)
            inputs = {name: tf.make_ndarray(proto) for name, proto in request.inputs.items()}
            outputs = session.call(model.meta.signature_def[request.model_spec.signature_name], inputs)
            return predict_pb2.PredictResponse(outputs={name: tf.make_tensor_proto(x) for name, x in outputs.items()})

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(4))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    with runtime().load(model.folder) as session:
        server.start()
        try:
            yield f"grpc://127.0.0.1:{port}", seen
        finally:
            server.stop(None).wait()


def halves():
    """A model that REST cannot call."""
    return export(lambda x: -x, {"x": "f16[b,s]"}, None, ["s <= 8"], half_io=True, buckets={"b": [1], "s": [8]})


def test_bench_speaks_grpc():
    with grpc_server(halves()) as (url, seen):
        report = cli_json("bench", "m", "--url", url, "--clients", 4, "--seconds", 0.1)
        assert (report["url"], report["failed"], report["compiles"]) == (f"{url}/v1/models/m", 0, 0)
        assert len(seen) == report["requests"] + 1 and not seen[-1].model_spec.WhichOneof("version_choice")
        assert len({request.inputs["x"].tensor_shape.dim[1].size for request in seen}) > 1

        cli("bench", "m/1", "--url", f" {url.upper()}/ ", "--seconds", 0.01)
        assert seen[-1].model_spec.version.value == 1
        cli("bench", "m", "--url", f"{url}/v1/models/m/labels/stable", "--seconds", 0.01)
        assert seen[-1].model_spec.version_label == "stable"
        assert "NOT_FOUND: Servable" in cli("bench", "m", "--url", f"{url}/v1/models/other", status=1).stderr
        assert "grpc://HOST:PORT" in cli("bench", "m", "--url", f"{url}/m", status=2).stderr
        assert "no rate keeps" in cli("bench", "m", "--url", url, "--p99", "0.001us", status=1).stderr


@pytest.mark.long
def test_the_search_runs_on_a_real_model():
    halves()
    report = cli_json("bench", "m", "--p99", "60s", "--seconds", 0.05)
    passed = [trial["requests_per_second"] for trial in report["trials"] if trial["passed"]]
    assert report["requests_per_second"] == max(passed) and report["failed"] == 0 and report["bound_seconds"] == 60


def queue(service_seconds, seconds):
    """A server that answers one request at a time, on a simulated clock."""

    def try_rate(rate):
        due = rate_search.arrivals(rate, seconds)
        free = 0
        latencies = []
        for moment in due:
            free = max(free, moment) + service_seconds
            latencies.append(free - moment)
        return Trial.of(rate, due, latencies)

    return try_rate


@pytest.mark.parametrize("first_rate", [3, 50, 400])
@quick
def test_the_search_finds_the_rate_that_queueing_theory_gives(first_rate):
    # Erlang's formula for constant service: a wait is at most one service with probability (1 - load) * e ** load.
    load = max(step / 1000 for step in range(1000) if (1 - step / 1000) * math.exp(step / 1000) >= 0.99)
    trials = rate_search.search(queue(0.01, 2000 / first_rate**0.25), first_rate / 2, 0.02)
    assert rate_search.best(trials, 0.02).rate == pytest.approx(load / 0.01, rel=0.12)
    assert len(trials) < 12


@quick
def test_a_loose_bound_does_not_pass_a_rate_that_only_a_short_trial_bears():
    trials = rate_search.search(queue(0.01, 10), 50, 3600)
    assert 90 < rate_search.best(trials, 3600).rate < 112


@quick
def test_a_bound_below_the_service_time_has_no_rate():
    assert rate_search.best(rate_search.search(queue(0.01, 10), 50, 0.005), 0.005) is None


@quick
def test_arrivals_do_not_wait_for_answers():
    everyone = threading.Barrier(50)  # No request is answered before the last has arrived.
    trial = rate_search.run_trial(lambda _: everyone.wait(120), 5000, 0.01, 3600)
    assert (trial.requests, trial.failed) == (50, 0)


@quick
def test_failures_miss_the_bound_and_end_a_trial_early():
    def refuse(_):
        raise RuntimeFailure("overloaded")

    trial = rate_search.run_trial(refuse, 100, 60, 3600)
    assert not trial.passes(3600) and trial.failed == trial.requests < 6000


@quick
def test_a_bound_has_a_unit():
    assert list(map(values.duration, ["20ms", " 20 MS ", ".02s", "20000us"])) == pytest.approx([0.02] * 4)
    for text in ("20", "0ms", "-1s", "20 min", "infs", ""):
        with pytest.raises(UsageError, match="such as 20ms"):
            values.duration(text)
    assert "no --clients" in cli("bench", "m", "--p99", "1s", "--clients", 2, status=2).stderr

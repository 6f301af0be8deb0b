"""Many clients at once, with requests of mixed sizes: how many answers a second, and how long they take."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxship.core import PathLike, UsageError, notices, progress
from jaxship.formats import Probe, SavedModel, layout
from jaxship.runtime.process import Runtime, RuntimeFailure, Session, TimedAnswer
from jaxship.serve import bench_requests
from jaxship.serve.compiles import CompileCounter
from jaxship.verification import client, replay

MAX_CLIENTS = 512
_WARMUPS_WORTH_SHOWING = 8


def bench(
    path: PathLike,
    sizes: Mapping[str, Sequence[int]],
    signature: str | None,
    seconds: float,
    clients: int,
    where: Runtime | str,
) -> dict[str, Any]:
    """Put a model under load for `seconds`, and return the report as JSON.

    `where` is a runtime to load the model in, or a server's address. Each client sends its next request at once.
    Only what the model's own warmup compiles is compiled before the clock starts.
    """
    if not 1 <= clients <= MAX_CLIENTS:
        raise UsageError(f"there can be 1 to {MAX_CLIENTS} clients, not {clients}")
    model = SavedModel(path)
    model.files()  # This refuses a folder with unsafe files, before TensorFlow reads it.
    probes = bench_requests.mixed(model, model.signature(signature), sizes)
    counter = CompileCounter(model, probes[0].signature)
    cold_shapes = counter.count(probes)
    if cold_shapes:
        notices.log(f"the requests have {cold_shapes} shapes that warmup does not compile, so clients wait for each")

    if isinstance(where, str):
        url = client.predict_url(where, model, path)
        (warm, *_) = bench_requests.by_shape(model, [model.signature(signature)], {})
        client.post(url, client.request_body(warm))  # A wrong address fails here, with its reason.
        answers, elapsed = _over_rest(url, probes, clients, seconds)
        place = {"url": url}
    else:
        with replay.start(model, where) as process:
            answers, elapsed = _in_a_session(model, process.load(model.folder), probes, clients, seconds)
            place = {"tensorflow": process.version, "device": where.device, "device_name": where.device_name}

    times = [answer.seconds for answer in answers if answer.ok]
    if not times:
        raise RuntimeFailure(f"all {len(answers)} requests failed")
    median, p99 = np.percentile(times, [50, 99]).tolist()
    answered = {answer.request for answer in answers if answer.ok}
    return {
        **place,
        "signature": probes[0].signature,
        "clients": clients,
        "shapes": len(bench_requests.distinct(probes)),
        "compiles": counter.count(probes[index] for index in answered),
        "compiles_counted_as": counter.method,
        "requests": len(answers),
        "failed": len(answers) - len(times),
        "requests_per_second": len(times) / elapsed,
        "p50_seconds": median,
        "p99_seconds": p99,
    }


def _in_a_session(
    model: SavedModel, session: Session, probes: Sequence[Probe], clients: int, seconds: float
) -> tuple[list[TimedAnswer], float]:
    """The answers of a loaded model, and the seconds that they took in all."""
    definition = model.meta.signature_def[probes[0].signature]
    requests = [probe.inputs for probe in probes]
    _warm_up(model, session)
    return session.traffic(definition, requests, clients, seconds)


def _warm_up(model: SavedModel, session: Session) -> None:
    count = len(bench_requests.distinct(model.records(layout.WARMUP)))
    if count < _WARMUPS_WORTH_SHOWING:
        replay.warm_up(model, session)
        return
    with progress.step(f"warming up {count} shapes"):
        replay.warm_up(model, session)


def _over_rest(address: str, probes: Sequence[Probe], clients: int, seconds: float) -> tuple[list[TimedAnswer], float]:
    """The answers of a server, and the seconds that they took in all."""
    bodies = [client.request_body(probe) for probe in probes]
    started = time.perf_counter()

    def run_client(number: int) -> list[TimedAnswer]:
        """Go round the requests, from one that is this client's own, until the time is up."""
        own_answers: list[TimedAnswer] = []
        first = number * len(bodies) // clients
        while True:
            index = (first + len(own_answers)) % len(bodies)
            sent = time.perf_counter()
            try:
                ok = bool(client.post(address, bodies[index]))
            except RuntimeFailure:
                ok = False
            own_answers.append(TimedAnswer(index, time.perf_counter() - sent, ok))
            if time.perf_counter() > started + seconds:
                return own_answers

    answers = []
    with ThreadPoolExecutor(clients) as pool:
        for own_answers in pool.map(run_client, range(clients)):
            answers += own_answers
    return answers, time.perf_counter() - started

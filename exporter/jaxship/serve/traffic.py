"""A model under load, with requests of mixed sizes: from a number of clients, or at the highest rate that it bears."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxship.core import JaxshipError, PathLike, UsageError, notices, progress
from jaxship.formats import Probe, SavedModel, layout
from jaxship.runtime.process import Runtime, RuntimeFailure, Session, TimedAnswer
from jaxship.serve import bench_requests, grpc_client, rate_search
from jaxship.serve.compiles import CompileCounter
from jaxship.serve.counting import counted
from jaxship.serve.rate_search import Trial
from jaxship.verification import client, replay

MAX_CLIENTS = 512
_LONE_REQUESTS = 16
"""These are sent one at a time before a search, to choose its first rate."""
_FIRST_LOAD = 0.5
"""The first rate would keep a server that answers one request at a time busy for this share of the time."""
_TELLING_DELAY = 0.25
"""A delay in sending of this share of the bound makes the result depend on this process."""


@dataclass(frozen=True)
class _Load:
    """The requests to send, and a warm model that takes them."""

    model: SavedModel
    probes: Sequence[Probe]
    counter: CompileCounter
    place: Mapping[str, str]
    """Where the model runs, as keys of the report."""
    send: Callable[[int], object]
    """Sends the request of this index and waits for the answer, or raises `RuntimeFailure`."""
    session: Session | None = None
    """The model, if it is loaded here and not in a server."""

    def report(self, answered: Sequence[Probe]) -> dict[str, Any]:
        """The keys that every report has."""
        return {
            **self.place,
            "signature": self.probes[0].signature,
            "shapes": len(bench_requests.distinct(self.probes)),
            "compiles": self.counter.count(answered),
            "compiles_counted_as": self.counter.method,
        }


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
    with _prepared(path, sizes, signature, where) as load:
        cold_shapes = load.counter.count(load.probes)
        if cold_shapes:
            notices.log(f"warmup does not compile {cold_shapes} of the requests' shapes, so clients wait for each")
        if load.session is None:
            answers, elapsed = _run_clients(load, clients, seconds)
        else:
            definition = load.model.meta.signature_def[load.probes[0].signature]
            requests = [probe.inputs for probe in load.probes]
            answers, elapsed = load.session.traffic(definition, requests, clients, seconds)

    times = [answer.seconds for answer in answers if answer.ok]
    if not times:
        raise RuntimeFailure(f"all {len(answers)} requests failed")
    median, p99 = np.percentile(times, [50, 99]).tolist()
    answered = {answer.request for answer in answers if answer.ok}
    return {
        **load.report([load.probes[index] for index in answered]),
        "clients": clients,
        "requests": len(answers),
        "failed": len(answers) - len(times),
        "requests_per_second": len(times) / elapsed,
        "p50_seconds": median,
        "p99_seconds": p99,
    }


def highest_rate(
    path: PathLike,
    sizes: Mapping[str, Sequence[int]],
    signature: str | None,
    seconds: float,
    bound: float,
    where: Runtime | str,
) -> dict[str, Any]:
    """Find the highest rate at which 99% of requests are answered within `bound` seconds, and return it as JSON.

    Each rate is tried for `seconds`. Every shape is compiled first, or the early trials would pay for the later ones.
    """
    with _prepared(path, sizes, signature, where) as load:
        _compile_every_shape(load)
        alone = _median_alone(load)
        if alone > bound:
            raise _no_rate(bound, f"a request takes {_in_ms(alone)} with no other in flight")

        def send(number: int) -> object:
            return load.send(number % len(load.probes))

        def try_rate(rate: float) -> Trial:
            with progress.step(f"trying {rate:.1f} requests a second"):
                return rate_search.run_trial(send, rate, seconds, bound)

        trials = rate_search.search(try_rate, _FIRST_LOAD / alone, bound)

    best = rate_search.best(trials, bound)
    if best is None:
        lowest = trials[-1]
        outcome = f"it was {_in_ms(lowest.p99_seconds)}"
        if lowest.failed:
            outcome = f"{lowest.failed} of {lowest.requests} requests failed"
        elif not lowest.keeps_up:
            outcome = "a queue built up"
        raise _no_rate(bound, f"at {lowest.rate:.2f} requests a second, {outcome}")
    next_above = min((trial for trial in trials if trial.rate > best.rate), key=lambda trial: trial.rate, default=best)
    if next_above.send_delay_seconds > _TELLING_DELAY * bound:
        delay = _in_ms(next_above.send_delay_seconds)
        notices.log(f"this process sent requests up to {delay} late, so the model may bear a higher rate")
    return {
        **load.report(load.probes),
        "bound_seconds": bound,
        **_trial_report(best),
        "trials": [_trial_report(trial) | _verdict(trial, bound) for trial in trials],
    }


@contextlib.contextmanager
def _prepared(
    path: PathLike, sizes: Mapping[str, Sequence[int]], signature: str | None, where: Runtime | str
) -> Iterator[_Load]:
    """Load and warm the model, or reach its server, for the length of the block."""
    model = SavedModel(path)
    model.files()  # This refuses a folder with unsafe files, before TensorFlow reads it.
    signature = model.signature(signature)
    probes = bench_requests.mixed(model, signature, sizes)
    counter = CompileCounter(model, probes[0].signature)

    if isinstance(where, Runtime):
        with replay.start(model, where) as process:
            session = process.load(model.folder)
            for probe in counted("warming up", model.records(layout.WARMUP)):
                session.call(model.meta.signature_def[probe.signature], probe.inputs)
            definition = model.meta.signature_def[probes[0].signature]
            place = {"tensorflow": process.version, "device": where.device, "device_name": where.device_name}
            yield _Load(
                model, probes, counter, place, lambda index: session.call(definition, probes[index].inputs), session
            )
        return

    with _server(where, model, path) as server:
        warm = bench_requests.by_shape(model, [signature], {})[0]
        server.send(server.encode(warm))  # A wrong address fails here, with its reason.
        bodies = [server.encode(probe) for probe in probes]
        yield _Load(model, probes, counter, {"url": server.url}, lambda index: server.send(bodies[index]))


def _server(
    url: str, model: SavedModel, path: PathLike
) -> contextlib.AbstractContextManager[grpc_client.Predictor | client.Predictor]:
    if grpc_client.is_address(url):
        return grpc_client.Predictor(url, model, path)
    return contextlib.nullcontext(client.Predictor(client.predict_url(url, model, path)))


def _run_clients(load: _Load, clients: int, seconds: float) -> tuple[list[TimedAnswer], float]:
    """The answers of a server, and the seconds that they took in all."""
    count = len(load.probes)
    started = time.perf_counter()

    def run_client(number: int) -> list[TimedAnswer]:
        """Go round the requests, from one that is this client's own, until the time is up."""
        own_answers: list[TimedAnswer] = []
        first = number * count // clients
        while True:
            index = (first + len(own_answers)) % count
            sent = time.perf_counter()
            try:
                ok = bool(load.send(index))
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


def _compile_every_shape(load: _Load) -> None:
    cold_shapes = load.counter.count(load.probes)
    if not cold_shapes:
        return
    notices.log(
        f"warmup does not compile {cold_shapes} of the requests' shapes; they are compiled before the search, "
        "so its rate leaves out a wait that real clients would have"
    )
    for index in counted("compiling", range(len(load.probes))):
        load.send(index)


def _median_alone(load: _Load) -> float:
    """The seconds that a request usually takes while the model has no other."""
    times = []
    for number in range(_LONE_REQUESTS):
        sent = time.perf_counter()
        load.send(number % len(load.probes))
        times.append(time.perf_counter() - sent)
    return statistics.median(times)


def _no_rate(bound: float, detail: str) -> JaxshipError:
    return JaxshipError(
        f"no rate keeps the 99th percentile within {_in_ms(bound)}",
        detail=detail,
        fix="allow more time, or name smaller requests with --size",
    )


def _in_ms(seconds: float) -> str:
    return f"{1000 * seconds:.4g} ms"


def _verdict(trial: Trial, bound: float) -> dict[str, bool]:
    return {"passed": trial.passes(bound), "kept_up": trial.keeps_up}


def _trial_report(trial: Trial) -> dict[str, Any]:
    report: dict[str, Any] = {"requests_per_second": trial.rate, "requests": trial.requests, "failed": trial.failed}
    for key, seconds in {"p50_seconds": trial.p50_seconds, "p99_seconds": trial.p99_seconds}.items():
        report[key] = seconds if math.isfinite(seconds) else None  # JSON has no infinity.
    return report

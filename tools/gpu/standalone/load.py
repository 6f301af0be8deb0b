"""Timing a model as a server has it: after its warmup, and under many clients."""

import collections
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tools.gpu.standalone import verdicts
from tools.gpu.standalone.process import Arrays, Entry, Machine, TensorFlow

_TURNS = 3


class _Server(NamedTuple):
    """A new process, with one model that has been warmed."""

    tensorflow: TensorFlow
    model: Entry
    start_seconds: float


@contextlib.contextmanager
def _started(model: Entry, warmup: Sequence[Arrays], machine: Machine, cache: str) -> Iterator[_Server]:
    with contextlib.closing(TensorFlow(machine, cache)) as tensorflow:
        tensorflow.ask(do="devices")
        began = time.perf_counter()
        loaded = tensorflow.load(model)
        for arrays in warmup:
            tensorflow.traffic(loaded, [arrays])
        yield _Server(tensorflow, loaded, time.perf_counter() - began)


def after_warmup(row: Entry, machine: Machine) -> Entry:
    """The first request at each warm shape, after both rounds of warmup over after the first alone."""
    first_round, second_round = ([machine.arrays(name) for name in names] for names in row["rounds"])
    results = {}
    with tempfile.TemporaryDirectory() as cache:
        for label, warmup in (("on", first_round + second_round), ("off", first_round)):
            with _started(row["model"], warmup, machine, cache) as (tensorflow, model, _):
                answers = [tensorflow.traffic(model, [arrays])["answers"][0] for arrays in first_round]
                verdict = verdicts.of_requests(tensorflow, model, [machine.arrays(row["request"])])
            results[label] = {**verdict, "ms": 1000 * statistics.mean(seconds for _, seconds, _ in answers)}
    return {"status": results["on"]["status"], "ratio": results["on"]["ms"] / results["off"]["ms"], **results}


def under_load(row: Entry, machine: Machine) -> Entry:
    """The batched model is started twice on one cache. The second process then serves all the contenders."""
    requests, warmup, mixed = ([machine.arrays(name) for name in row[key]] for key in ("requests", "warmup", "mixed"))
    contenders = dict(row["contenders"])
    batched = contenders.pop("batched")
    with tempfile.TemporaryDirectory() as cache:
        with _started(batched, warmup, machine, cache) as cold:
            cold_seconds = cold.start_seconds
        with _started(batched, warmup, machine, cache) as (tensorflow, ours, warm_seconds):
            models = {"batched": ours} | {name: tensorflow.load(model) for name, model in contenders.items()}
            verdict = verdicts.worst([verdicts.of_requests(tensorflow, model, requests) for model in models.values()])
            rate, alone = _rates_and_lone_seconds(tensorflow, models, requests, row)
            answers = tensorflow.traffic(ours, mixed, row["clients"], row["seconds"])["answers"]
    failed = sum(index < row["valid"] and not passed for index, _, passed in answers)
    if failed:
        verdict = {"status": verdicts.FAILED_LATE}
    return verdict | {
        "answers_per_second": rate,
        "over_jax2tf": rate["batched"] / rate["jax2tf"],
        "over_no_batching": rate["batched"] / rate["unbatched"],
        "lone_request_over_no_batching": alone["batched"] / alone["unbatched"],
        "valid_requests_failed_beside_bad_ones": failed,
        "start_seconds": {"cold": cold_seconds, "warm": warm_seconds},
        "warm_cache_over_cold": warm_seconds / cold_seconds,
    }


def _rates_and_lone_seconds(
    tensorflow: TensorFlow, models: Mapping[str, Entry], requests: Sequence[Arrays], row: Entry
) -> tuple[dict[str, float], dict[str, float]]:
    """For each model, its answers a second to all the clients, and the seconds that it takes for a single one."""
    rates = collections.defaultdict(list)
    lone = collections.defaultdict(list)
    for name, model in list(models.items()) * _TURNS:
        busy = tensorflow.traffic(model, requests, row["clients"], row["seconds"])
        rates[name].append(sum(passed for _, _, passed in busy["answers"]) / busy["seconds"])
        quiet = tensorflow.traffic(model, requests, 1, row["seconds"] / 4)
        lone[name] += [seconds for _, seconds, _ in quiet["answers"]]
    return _medians(rates), _medians(lone)


def _medians(samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(each) for name, each in samples.items()}

"""The highest rate of requests at which the 99th percentile keeps a bound, when arrivals do not wait for answers."""

import contextlib
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from jaxship.runtime.process import RuntimeFailure

_SHARE_ON_TIME = 0.99
_LEAST_REQUESTS = 20
_MOST_REQUESTS = 10**6
_MOST_IN_FLIGHT = 512
"""Further requests wait their turn here, and the wait counts in their time."""
_MOST_GROWTH = 0.05
"""A queue is building up if latency grows during a trial by more than this share of the trial's length."""
_MOST_DOUBLINGS = 20
_MOST_HALVINGS = 4
_RESOLUTION = 1.05
"""The search ends when the lowest rate that failed is within this factor of the highest that passed."""


@dataclass(frozen=True)
class Trial:
    """How requests fared at one rate. Times count from when a request was due, so a slow sender hides nothing."""

    rate: float
    requests: int
    failed: int
    p50_seconds: float
    p99_seconds: float
    """Infinite if over one request in a hundred failed."""
    keeps_up: bool
    """False if a queue was building up, so that a longer trial would have been slower."""
    send_delay_seconds: float = 0.0
    """How late this process sent its requests, at the 99th percentile."""

    @classmethod
    def of(cls, rate: float, due: Sequence[float], latencies: Sequence[float], delays: Sequence[float] = (0,)) -> Self:
        """Judge the requests that were due at these times. One that failed has an infinite latency."""
        quarter = max(1, len(latencies) // 4)
        growth = statistics.median(latencies[-quarter:]) - statistics.median(latencies[:quarter])
        return cls(
            rate,
            requests=len(latencies),
            failed=sum(map(math.isinf, latencies)),
            p50_seconds=statistics.median(latencies),
            p99_seconds=_p99(latencies),
            keeps_up=growth <= _MOST_GROWTH * due[-1],
            send_delay_seconds=_p99(delays),
        )

    def passes(self, bound: float) -> bool:
        return self.p99_seconds <= bound and self.keeps_up


def _p99(values: Sequence[float]) -> float:
    """The least of the values that 99% of them do not exceed."""
    return sorted(values)[math.ceil(_SHARE_ON_TIME * len(values)) - 1]


def arrivals(rate: float, seconds: float) -> list[float]:
    """When requests are due, from independent clients: at random moments, at exactly this rate over the whole."""
    count = min(max(round(rate * seconds), _LEAST_REQUESTS), _MOST_REQUESTS)
    draw = random.Random(0)
    return sorted(draw.uniform(0, count / rate) for _ in range(count))


def run_trial(send: Callable[[int], object], rate: float, seconds: float, bound: float) -> Trial:
    """Call `send` with each request's number when it is due, whether or not the earlier ones have been answered.

    It stops sending once so many have missed the `bound` that the trial has failed, to spare the server.
    """
    due = arrivals(rate, seconds)
    most_misses = len(due) - math.ceil(_SHARE_ON_TIME * len(due))
    latencies: dict[int, float] = {}
    misses: list[int] = []
    delays = []
    start = time.perf_counter()

    def request(number: int) -> None:
        if len(misses) > most_misses:
            return
        latency = math.inf
        with contextlib.suppress(RuntimeFailure):
            send(number)
            latency = time.perf_counter() - start - due[number]
        latencies[number] = latency
        if latency > bound:
            misses.append(number)

    with ThreadPoolExecutor(_MOST_IN_FLIGHT) as pool:
        sent = []
        for number, moment in enumerate(due):
            if len(misses) > most_misses:
                break
            time.sleep(max(0.0, start + moment - time.perf_counter()))
            delays.append(time.perf_counter() - start - moment)
            sent.append(pool.submit(request, number))
    for future in sent:
        future.result()  # Any other exception is our bug.
    numbers = sorted(latencies)
    return Trial.of(rate, [due[number] for number in numbers], [latencies[number] for number in numbers], delays)


def search(try_rate: Callable[[float], Trial], first_rate: float, bound: float) -> list[Trial]:
    """Double or halve the rate until one passes and another fails, then close in between. Returns every trial."""
    trials = []
    highest_passed = 0.0
    lowest_failed = math.inf
    rate = first_rate
    while first_rate / 2**_MOST_HALVINGS <= rate <= first_rate * 2**_MOST_DOUBLINGS:
        trials.append(try_rate(rate))
        if trials[-1].passes(bound):
            highest_passed = rate
        else:
            lowest_failed = rate

        if math.isinf(lowest_failed):
            rate *= 2
        elif not highest_passed:
            rate /= 2
        elif lowest_failed > _RESOLUTION * highest_passed:
            rate = math.sqrt(highest_passed * lowest_failed)
        else:
            break
    return trials


def best(trials: Sequence[Trial], bound: float) -> Trial | None:
    """The trial of the highest rate that kept the bound, if any did."""
    return max((trial for trial in trials if trial.passes(bound)), key=lambda trial: trial.rate, default=None)

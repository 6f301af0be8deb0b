"""Timing a model in a target's TensorFlow: its load, each shape's compilation, and warm requests."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxship.core import PathLike, RequestSpec, samples
from jaxship.core.names import shown_signature
from jaxship.formats import Probe, SavedModel
from jaxship.runtime.process import Runtime, Session
from jaxship.serve import bench_requests
from jaxship.serve.counting import counted
from jaxship.verification import replay

_COLD_RUNS = 3
"""These come before the timed runs. The first compiles, and the second tells roughly how long a run takes."""
_LEAST_TIMED_RUNS = 5
_ROUNDS = 10
"""The time for a shape is spent in about this many rounds, each of which is one message to TensorFlow."""
_MOST_RUNS_IN_A_ROUND = 1000


def bench(
    path: PathLike, sizes: Mapping[str, Sequence[int]], signature: str | None, seconds: float, runtime: Runtime
) -> dict[str, Any]:
    """Time one request at a time, for `seconds` at each shape, and return the report as JSON.

    The shapes are the combinations of `sizes`, or else those of the warmup requests.
    """
    model = SavedModel(path)
    model.files()  # This refuses a folder with unsafe files, before TensorFlow reads it.
    signatures = [model.signature(signature)] if signature else list(model.signatures)
    probes = bench_requests.by_shape(model, signatures, sizes)
    with replay.start(model, runtime) as process:
        session = process.load(model.folder)
        shapes = [_time_shape(model, session, probe, seconds) for probe in counted("timing", probes)]
        version = process.version
    return {
        "tensorflow": version,
        "device": runtime.device,
        "device_name": runtime.device_name,
        "load_seconds": session.load_seconds,
        "shapes": shapes,
    }


def _time_shape(model: SavedModel, session: Session, probe: Probe, seconds: float) -> dict[str, Any]:
    """The report's row for one request."""
    definition = model.meta.signature_def[probe.signature]
    request = model.entrances[probe.signature].request

    _, cold_times = session.time(definition, probe.inputs, _COLD_RUNS)
    runs_in_a_round = min(_MOST_RUNS_IN_A_ROUND, math.ceil(seconds / _ROUNDS / cold_times[1]))
    times: list[float] = []
    deadline = time.monotonic() + seconds
    while len(times) < _LEAST_TIMED_RUNS or time.monotonic() < deadline:
        _, round_times = session.time(definition, probe.inputs, runs_in_a_round)
        times += round_times

    median, p90, p99 = np.percentile(times, [50, 90, 99]).tolist()
    return {
        "signature": shown_signature(probe.signature),
        "sizes": samples.sizes_of(probe.inputs, request),
        "compile_seconds": max(0.0, cold_times[0] - median),
        "p50_seconds": median,
        "p90_seconds": p90,
        "p99_seconds": p99,
        "requests_per_second": len(times) / sum(times),
        "rows_per_second": _row_count(probe, request) * len(times) / sum(times),
    }


def _row_count(probe: Probe, request: RequestSpec) -> int:
    """The length of the first input that begins with a symbolic dimension, or else 1."""
    for name, array in probe.inputs.items():
        dims = request.inputs[name].dims
        if dims and isinstance(dims[0], str):
            return len(array)
    return 1

"""Requests of any size: the default export, beside `--no-buckets` and beside jax2tf."""

import contextlib
import dataclasses
import statistics
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from benchmarks import exporters, measure, models
from jaxship.core import samples
from jaxship.core.compare import compare
from jaxship.formats import SavedModel, layout
from jaxship.runtime.process import Session
from tools.docs import table

MODELS = ("MiniLM", "ResNet-18 of any size", "DistilGPT-2 to 64", "Pooled convolution")
_MIXED_SIZES = 10  # Each costs the two that have no buckets a compile.
_SIGNATURE = "serving_default"
_ROWS = {
    "p99": "99th percentile with mixed sizes, over jax2tf's (0.05)",
    "own size": "Latency at a bucket's own size, over `--no-buckets` warm (1.1)",
    "mean": "Mean latency with mixed sizes, over `--no-buckets` warm (1.5)",
    "export": "Export time, over `--no-buckets` (1.2)",
}

Request = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Server:
    """A model in a TensorFlow process of its own."""

    model: SavedModel
    session: Session

    def time(self, request: Request, repeat: int = 1) -> list[float]:
        return self.session.time(self.model.meta.signature_def[_SIGNATURE], request, repeat)[1]

    def answer(self, request: Request) -> dict[str, np.ndarray]:
        return self.session.call(self.model.meta.signature_def[_SIGNATURE], request)


def sections(setup: measure.Setup) -> dict[str, str]:
    measure.warm_bytecode(setup)
    found = {name: _measure(name, setup) for name in setup.chosen(MODELS)}
    rows = [[label, *(figures[key] for figures in found.values())] for key, label in _ROWS.items()]
    return {"sizes": table(["What (goal)", *found], rows)}


def _measure(name: str, setup: measure.Setup) -> dict[str, str]:
    target = setup.targets[0]
    seconds = _export(name, setup)
    measure.export_peers(name, setup, "jax2tf")
    with contextlib.ExitStack() as stack:

        def serve(path: Path) -> _Server:
            model = SavedModel(path)
            return _Server(model, stack.enter_context(setup.runtime(target).start()).load(model.folder))

        ours = serve(setup.scratch / f"{name}-default")
        plain = serve(setup.scratch / f"{name}-plain")
        peer = serve(measure.runnable(name, "jax2tf 0", target, setup.scratch))
        _warm_for_one_row(ours)
        figures = _latencies(ours, plain, peer, setup.seconds)
    return figures | {"export": f"{seconds['default'] / seconds['plain']:.2f}"}


def _warm_for_one_row(server: _Server) -> None:
    """Send the warmup requests that have one row, as all that are timed here have."""
    for probe in server.model.records(layout.WARMUP):
        if all(len(array) == 1 for array in probe.inputs.values()):
            server.answer(probe.inputs)


def _export(name: str, setup: measure.Setup) -> dict[str, float]:
    """The best seconds of a whole process, with and without buckets."""
    weights = models.weights_file(name, setup.scratch)
    times: dict[str, list[float]] = {"default": [], "plain": []}
    for _ in range(setup.rounds):
        for label, flags in (("default", []), ("plain", ["--no-buckets"])):
            command = exporters.command("jaxship", name, weights, setup.scratch / f"{name}-{label}")
            times[label].append(
                measure.process(["-m", *command, "--target", setup.targets[0], *flags], setup.scratch)[0]
            )
    return {label: min(found) for label, found in times.items()}


def _latencies(ours: _Server, plain: _Server, peer: _Server, seconds: float) -> dict[str, str]:
    info = ours.model.signatures[_SIGNATURE]
    middle = {name: 1 if name == info.batched else edges[len(edges) // 2] for name, edges in info.buckets.items()}
    at_a_bucket = samples.ones(info.request, middle)
    peer.time(at_a_bucket)
    medians = measure.in_turns(
        {
            "ours": lambda repeat: ours.time(at_a_bucket, repeat),
            "plain": lambda repeat: plain.time(at_a_bucket, repeat),
        },
        2 * seconds,
    )

    first_times: dict[str, list[float]] = {"ours": [], "peer": []}
    warm_times: dict[str, list[float]] = {"ours": [], "plain": []}
    for request in _evenly_mixed(ours):
        first_times["ours"] += ours.time(request)
        first_times["peer"] += peer.time(request)
        mismatch = compare(ours.answer(request), plain.answer(request), None, "--no-buckets").mismatch
        if mismatch:
            raise RuntimeError(mismatch)
        warm_times["ours"].append(min(ours.time(request, 3)))
        warm_times["plain"].append(min(plain.time(request, 3)))
    slowest = {label: np.percentile(found, 99) for label, found in first_times.items()}
    return {
        "own size": f"{medians['ours'] / medians['plain']:.2f}",
        "p99": f"{slowest['ours'] / slowest['peer']:.3f}",
        "mean": f"{statistics.mean(warm_times['ours']) / statistics.mean(warm_times['plain']):.2f}",
    }


def length_ranges(model: SavedModel) -> dict[str, range]:
    """The sizes that each dimension but the batch may have."""
    info = model.signatures[_SIGNATURE]
    least = next(info.request.sizes({}))
    return {name: range(least[name], edges[-1] + 1) for name, edges in info.buckets.items() if name != info.batched}


def _evenly_mixed(server: _Server) -> list[Request]:
    """Requests of one row. Each dimension takes one random size from each of as many equal parts of its range."""
    info = server.model.signatures[_SIGNATURE]
    random = np.random.default_rng(0)
    columns = {}
    for name, sizes in length_ranges(server.model).items():
        shares = (random.permutation(_MIXED_SIZES) + random.random(_MIXED_SIZES)) / _MIXED_SIZES
        columns[name] = [sizes[int(share * len(sizes))] for share in shares]
    every = [{name: sizes[index] for name, sizes in columns.items()} for index in range(_MIXED_SIZES)]
    return [samples.seeded(info.request, sizes | {str(info.batched): 1}, gentle=True) for sizes in every]

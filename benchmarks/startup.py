"""The time from a load's start until a model is warm, as `deploy` sets a server up: python -m benchmarks startup"""

import dataclasses
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jaxship
from benchmarks import exporters, measure, models
from jaxship.deployment import plan
from jaxship.formats import Probe, SavedModel, layout
from jaxship.runtime.process import Runtime
from tools import docs

_MODELS = ("MiniLM", "ResNet-18")
_HEADER = (
    "Seconds to ready",
    "Shapes compiled",
    "`--no-buckets`",
    "One thread",
    "As deployed",
    "As deployed, again with XLA's cache",
)


def sections(setup: measure.Setup) -> dict[str, str]:
    """The table of times to ready, for each model's default export."""
    rows = [_row(name, setup.targets[0], setup) for name in setup.chosen(_MODELS)]
    return {"startup": docs.table(_HEADER, rows)}


def _row(name: str, target: str, setup: measure.Setup) -> list[object]:
    model = exporters.jaxship_model(models.benchmark(name), models.weights_file(name, setup.scratch))
    default = SavedModel(jaxship.export(model, setup.scratch / name, target=target))
    unpadded = SavedModel(jaxship.export(model, setup.scratch / f"{name}-unpadded", target=target, buckets=False))
    threads = plan.make_plan(
        [default.folder.parent], target, None, 1, {}, jaxship.check, in_an_image=False
    ).warmup_threads

    def with_an_empty_cache() -> Runtime:
        folder = Path(tempfile.mkdtemp(dir=setup.scratch))
        return dataclasses.replace(setup.runtime(target), compilation_cache=folder)

    deployed = with_an_empty_cache()
    seconds = [
        _seconds_to_ready(unpadded, with_an_empty_cache(), threads=1),
        _seconds_to_ready(default, with_an_empty_cache(), threads=1),
        _seconds_to_ready(default, deployed, threads),
        _seconds_to_ready(default, deployed, threads),
    ]
    compiled = len(list(deployed.compilation_cache.glob("*.pb")))
    return [f"{name}, {target}", compiled, *(f"{each:.1f}" for each in seconds)]


def _seconds_to_ready(model: SavedModel, runtime: Runtime, threads: int) -> float:
    """Load a model and warm it as TF Serving does, where each thread takes the next request of the file."""
    requests = model.records(layout.WARMUP)
    with runtime.start() as process, ThreadPoolExecutor(threads) as pool:
        _ = process.version  # The libraries are loaded before the clock starts.
        started = time.perf_counter()
        session = process.load(model.folder, for_warmup=True)

        def send(request: Probe) -> None:
            session.call(model.meta.signature_def[request.signature], request.inputs)

        list(pool.map(send, requests))
        return time.perf_counter() - started

"""Compiles and memory of a warm default export, over many requests of random sizes: python -m benchmarks soak"""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import jaxship
from benchmarks import exporters, measure, models, sizes
from jaxship.core import samples
from jaxship.core.names import DEFAULT_SIGNATURE
from jaxship.formats import SavedModel
from jaxship.verification import replay
from tools.docs import table

_REQUESTS = 10_000
_FIRST_REQUESTS = 1000  # After these, the threads and their buffers exist, so any later growth would be a leak.
_CLIENTS = 64
_ROWS = [1] * 18 + [2, 3]  # Most requests have one.
_HEADER = [
    "Model",
    "Warm shapes",
    "Sizes sent",
    "Compiles after warmup (none)",
    f"MiB: warm / after {_FIRST_REQUESTS:,} / after {_REQUESTS:,}",
    "Last over warm (1.1)",
]


def sections(setup: measure.Setup) -> dict[str, str]:
    return {"soak": table(_HEADER, [_row(name, setup) for name in setup.chosen(sizes.MODELS)])}


def _row(name: str, setup: measure.Setup) -> list[object]:
    target = setup.targets[0]
    source = exporters.jaxship_model(models.benchmark(name), models.weights_file(name, setup.scratch))
    model = SavedModel(jaxship.export(source, setup.scratch / name, target=target))
    request = model.signatures[DEFAULT_SIGNATURE].request
    every_size = _random_sizes(model)
    cache = setup.scratch / f"{name}-cache"  # It has a file for each compile.

    with dataclasses.replace(setup.runtime(target), compilation_cache=cache).start() as process:
        session = process.load(model.folder, for_warmup=True)
        replay.warm_up(model, session)
        warm_shapes = len(list(cache.glob("*.pb")))
        mib = [measure.resident_mib(process.child.process.pid)]

        def send(own_sizes: dict[str, int]) -> None:
            session.call(model.meta.signature_def[DEFAULT_SIGNATURE], samples.ones(request, own_sizes))

        with ThreadPoolExecutor(_CLIENTS) as pool:
            for part in (every_size[:_FIRST_REQUESTS], every_size[_FIRST_REQUESTS:]):
                list(pool.map(send, part))
                mib.append(measure.resident_mib(process.child.process.pid))

    distinct = len({tuple(each.values()) for each in every_size})
    compiles = len(list(cache.glob("*.pb"))) - warm_shapes
    memory = " / ".join(f"{each:,.0f}" for each in mib)
    return [name, warm_shapes, f"{distinct:,}", compiles, memory, f"{mib[-1] / mib[0]:.2f}"]


def _random_sizes(model: SavedModel) -> list[dict[str, int]]:
    """The logarithm of each length is uniform within its bounds, so that short requests are the more common."""
    random = np.random.default_rng(0)
    columns = {str(model.signatures[DEFAULT_SIGNATURE].batched): random.choice(_ROWS, _REQUESTS)}
    for name, allowed in sizes.length_ranges(model).items():
        columns[name] = np.exp(random.uniform(math.log(allowed.start), math.log(allowed.stop), _REQUESTS))
    return [{name: int(column[index]) for name, column in columns.items()} for index in range(_REQUESTS)]

"""How much memory and start-up time a plan's models need, from their weights and their warm shapes."""

import math
from dataclasses import dataclass

from jaxship.core import JaxshipError
from jaxship.core.buckets import MAX_WARMUP_RECORDS
from jaxship.deployment.plan import Plan
from jaxship.formats import SavedModel, layout
from jaxship.release.versions import Version

_MIB = 2**20
_SERVER_BYTES = 1024 * _MIB
"""The server with no model. On a GPU, CUDA's context and libraries take as much again, on the host and the device."""
_BYTES_PER_SHAPE = 16 * _MIB  # A compiled shape of MiniLM was measured to keep 14.5 MiB on a CPU.
_LIVE_ARRAYS = 4
"""How many arrays as large as its largest a run is taken to hold at once."""
_RUNS_AT_ONCE = 4
"""As many as warm up side by side. Under traffic, two batches run while a new version warms up."""

_STARTUP_SECONDS = 600  # This outlasts the five minutes for which a load that XLA's cache has failed is retried.
_SECONDS_PER_SHAPE = 30  # A shape was measured to compile in 5 to 7 s on a GPU.
_LOADED_BYTES_PER_SECOND = 20 * _MIB


@dataclass(frozen=True)
class Footprint:
    """What a server needs for its models, with one more version of each loaded, as in a rollout."""

    host_mib: int
    gpu_mib: int | None
    """None on a CPU."""
    startup_seconds: int
    """The longest that loading and warmup should take."""


@dataclass(frozen=True)
class _Loaded:
    """What one version needs."""

    stored_bytes: int
    shapes: int
    largest_bytes: int
    """The largest array at any warm shape."""
    host_bytes: int = 0
    """How much of what is stored never reaches a device: host tables and vocabularies."""


def estimate(plan: Plan) -> Footprint:
    """The footprint of a plan's server."""
    served = []
    incoming = []
    for model in plan.models:
        versions = [_loaded(version) for version in model.versions]
        served += versions
        incoming.append(versions[-1])  # The next version is taken to be like the newest.

    weights = sum(version.stored_bytes for version in served + incoming)
    code = _BYTES_PER_SHAPE * sum(version.shapes for version in served + incoming)
    activations = _RUNS_AT_ONCE * _LIVE_ARRAYS * max(version.largest_bytes for version in served)
    seconds = _STARTUP_SECONDS
    for version in served:
        seconds += _SECONDS_PER_SHAPE * version.shapes + version.stored_bytes // _LOADED_BYTES_PER_SECOND

    if not plan.gpu:
        return Footprint(_in_mib(_SERVER_BYTES + weights + code + activations), None, seconds)
    # Weights are read into the host's memory on their way to the device, and its allocator may keep that.
    host_bytes = 2 * _SERVER_BYTES + weights + code
    on_the_device = weights - sum(version.host_bytes for version in served + incoming)
    return Footprint(_in_mib(host_bytes), _in_mib(_SERVER_BYTES + on_the_device + activations), seconds)


def _loaded(version: Version) -> _Loaded:
    model = SavedModel(version.path)
    try:
        requests = model.records(layout.WARMUP)
    except JaxshipError:  # Another exporter's may be of a kind that we do not read, so this is a generous guess.
        return _Loaded(version.bytes, MAX_WARMUP_RECORDS // 10, largest_bytes=0)

    shapes = set()  # Warmup may run a shape more than once.
    sizes = [info.largest_bytes or 0 for info in model.entrances.values()]
    for request in requests:
        shapes.add((request.signature, *(array.shape for array in request.inputs.values())))
        sizes += [array.nbytes for array in request.inputs.values()]
    return _Loaded(version.bytes, len(shapes), max(sizes, default=0), _host_bytes(model))


def _host_bytes(model: SavedModel) -> int:
    tables = {name for info in model.entrances.values() for name in info.host_weights}
    assets = [path for name, path in model.files().items() if name.startswith("assets/")]
    table_bytes = sum(entry.size for name, entry in model.variables.items() if name in tables)
    return int(table_bytes + sum(path.stat().st_size for path in assets))


def _in_mib(size: int) -> int:
    return math.ceil(size / _MIB)

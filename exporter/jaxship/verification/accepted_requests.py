"""Synthetic requests that another exporter's model accepts. Its graph does not say which sizes are valid."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxship.core import Array, Notify, samples
from jaxship.core.compare import compare
from jaxship.formats import Probe, SavedModel
from jaxship.runtime.process import Runtime, RuntimeFailure
from jaxship.verification import replay

_OTHER_SIZES = (3, 2, 1, 8, 16)
"""Each is tried for all of a request's unknown dimensions at once."""
_MAX_REQUEST_BYTES = 2**31
_NOISE_STEPS = 2**8  # What rounding may add up to in a sum, in steps of its largest term.
_NOISE_MARGIN = 8  # One nudge shows the size of the noise, and not its extremes.


def answered(model: SavedModel, requests: Sequence[Probe], runtime: Runtime, notify: Notify) -> list[Probe]:
    """The requests that the model answers, with its answers.

    A signature that takes none of them is tried at other sizes. If it takes none of those either, it keeps its
    requests, without answers. Raises `RuntimeFailure` if the model does not load.
    """
    by_signature: dict[str, list[Probe]] = {}
    for probe in requests:
        by_signature.setdefault(probe.signature, []).append(probe)

    probes = []
    with replay.start(model, runtime) as process:
        session = process.load(model.folder)

        def send(probe: Probe) -> dict[str, Array]:
            return session.call(model.meta.signature_def[probe.signature], probe.inputs)

        def taken(candidates: Iterable[Probe]) -> Iterator[Probe]:
            for probe in candidates:
                with contextlib.suppress(RuntimeFailure):
                    outputs = send(probe)
                    slack = _rounding_noise(outputs, send(_nudged(probe)))
                    yield dataclasses.replace(probe, outputs=outputs, slack=slack)

        for name, own in by_signature.items():
            found = list(taken(own))
            if len(found) < len(own) and model.entrances[name].accepted:
                probes += own  # Our own exports record their sizes, and must take them all.
                continue
            if not found:
                other = next(taken(_at_other_sizes(model, name)), None)
                found = [other] if other else []
            if 0 < len(found) < len(own):
                shapes = {key: list(array.shape) for key, array in found[0].inputs.items()}
                notify(f"signature {name!r} refuses some made-up sizes, so it is tried only on {shapes}")
            probes += found or own
    return probes


def _nudged(probe: Probe) -> Probe:
    """The same request, with each float moved by one step."""
    inputs = dict(probe.inputs)
    for name, array in probe.inputs.items():
        if array.dtype.kind == "f":
            inputs[name] = np.asarray(np.nextafter(array, np.zeros_like(array)))
    return Probe(probe.signature, inputs)


def _rounding_noise(outputs: Mapping[str, Array], nudged: Mapping[str, Array]) -> dict[str, Array]:
    """A slack for each output whose terms cancel, so that the model itself does not repeat it after a nudge.

    Most of such an output is rounding alone, which gives no scale to compare at. A larger jump gets no slack.
    """
    slack = {}
    for name, array in outputs.items():
        if array.dtype.kind != "f" or not np.isfinite(array).all() or nudged[name].shape != array.shape:
            continue
        if not compare({name: nudged[name]}, {name: array}, {}).mismatch:
            continue
        scale = max(1.0, float(np.max(np.abs(array))))  # Made-up inputs are near 1.
        moved = float(np.max(np.abs(nudged[name] - array)))
        if moved <= _NOISE_STEPS * np.finfo(array.dtype).eps * scale:
            slack[name] = np.full(array.shape, _NOISE_MARGIN * moved)
    return slack


def _at_other_sizes(model: SavedModel, signature: str) -> Iterator[Probe]:
    info = model.entrances[signature]
    if not info.request.variables:
        return
    for size in _OTHER_SIZES:
        sizes = dict.fromkeys(info.request.variables, size)
        if info.request.nbytes(sizes) <= _MAX_REQUEST_BYTES:
            yield Probe(signature, samples.seeded(info.request, sizes, gentle=True))

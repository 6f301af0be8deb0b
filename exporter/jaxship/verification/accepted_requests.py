"""Synthetic requests that another exporter's model accepts. Its graph does not say which sizes are valid."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from jaxship.core import Notify, samples
from jaxship.formats import Probe, SavedModel
from jaxship.runtime.process import Runtime, RuntimeFailure
from jaxship.verification import replay

_OTHER_SIZES = (3, 2, 1, 8, 16)
"""Each is tried for all of a request's unknown dimensions at once."""
_MAX_REQUEST_BYTES = 2**31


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

        def taken(candidates: Iterable[Probe]) -> Iterator[Probe]:
            for probe in candidates:
                with contextlib.suppress(RuntimeFailure):
                    outputs = session.call(model.meta.signature_def[probe.signature], probe.inputs)
                    yield dataclasses.replace(probe, outputs=outputs)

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


def _at_other_sizes(model: SavedModel, signature: str) -> Iterator[Probe]:
    info = model.entrances[signature]
    if not info.request.variables:
        return
    for size in _OTHER_SIZES:
        sizes = dict.fromkeys(info.request.variables, size)
        if info.request.nbytes(sizes) <= _MAX_REQUEST_BYTES:
            yield Probe(signature, samples.seeded(info.request, sizes, gentle=True))

"""The stages for a StableHLO file: its module is rewritten for a target, and a SavedModel is built around it."""

from pathlib import Path

import numpy as np

from jaxship.core import DEFAULT_SIGNATURE, Notify, samples
from jaxship.formats import Probe, call_module, layout, records
from jaxship.formats.manifest import Manifest, SignatureInfo, StampInfo
from jaxship.formats.meta_graph import MetaGraph
from jaxship.formats.storage.folder import Chunks
from jaxship.graph.requests import Request
from jaxship.pipeline import isolation
from jaxship.pipeline.publishing import Artifact, Release
from jaxship.pipeline.replies import Rewritten
from jaxship_versions import SHAPE_CHECK, Target

_SPARE_ARGUMENT = np.zeros((), np.float32)


def package(file: Path, rewritten: Rewritten, target: Target, release: Release, notify: Notify) -> Artifact:
    """Describe a SavedModel whose one signature checks a request's shapes and calls the module."""
    info = rewritten.signature
    assert info is not None
    if release.tolerance is not None:
        info = info.with_tolerance(release.tolerance)
    stamp = rewritten.stamps[0]
    files: dict[str, Chunks] = {layout.GRAPH: [_graph_bytes(info, rewritten, target)]}
    if not info.request.variables:  # With symbolic sizes, nothing says which are valid, and a bad one stops the load.
        files[layout.WARMUP] = records.encode([Probe(DEFAULT_SIGNATURE, samples.ones(info.request, {}))])

    probes: list[Probe] = []
    if release.runtime:
        probes = _probes(file, stamp.platforms, notify)
    if any(probe.outputs for probe in probes):
        files[layout.PROBES] = records.encode(probes)
    manifest = Manifest(
        target=target.name,
        stamp=StampInfo.of(stamp),
        passes=rewritten.passes,
        signatures={DEFAULT_SIGNATURE: info},
        aliases={},
        batching="the module is another exporter's",
    )
    return Artifact(
        target=target,
        stamp=stamp,
        passes=rewritten.passes,
        manifest=manifest,
        files=files,
        weight_bytes=len(rewritten.modules[0]),
        probes=probes,
        reference="the original",
    )


def _graph_bytes(info: SignatureInfo, rewritten: Rewritten, target: Target) -> bytes:
    stamp = rewritten.stamps[0]
    meta = MetaGraph(target.graph_def_version)
    sent = {name: meta.add_input(DEFAULT_SIGNATURE, name, spec) for name, spec in info.request.inputs.items()}
    request = Request(meta.graph, info.request, sent)
    if not stamp.disables(SHAPE_CHECK):
        request.check_shapes()
    arguments = list(request.inputs.values()) or [meta.graph.constant(_SPARE_ARGUMENT)]
    arguments[0] = arguments[0].after(*request.checks)
    types = [spec.dtype for spec in info.request.inputs.values()] or [_SPARE_ARGUMENT.dtype]
    callee = call_module.define(meta.graph, rewritten.modules[0], stamp, types, list(info.outputs.values()))
    results = callee.call(meta.graph, DEFAULT_SIGNATURE, arguments)
    for (name, spec), result in zip(info.outputs.items(), results):
        meta.add_output(DEFAULT_SIGNATURE, name, spec, result)
    meta.name_outputs()
    return meta.serialize()


def _probes(file: Path, platforms: tuple[str, ...], notify: Notify) -> list[Probe]:
    """Synthetic requests, with the answers of jaxlib's XLA if that can run the file."""
    recorded = isolation.call("answers", bytes, file, notify, platforms=platforms)
    probes = list(records.decode(recorded, str(file)))
    if not all(probe.outputs for probe in probes):
        notify("jaxlib cannot run the original on a CPU, so the new model is only run, and not compared with it")
    return probes

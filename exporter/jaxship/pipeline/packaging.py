"""A compiled model as an artifact: its graph, variables, warmup requests and probes."""

from collections.abc import Sequence

from jaxship.assemble import signatures
from jaxship.assemble.compiled import Compiled, Entry
from jaxship.core import Notify
from jaxship.core.buckets import Buckets
from jaxship.formats import bundle, layout, records
from jaxship.formats.manifest import Manifest, SignatureInfo, StampInfo
from jaxship.formats.storage.folder import Chunks
from jaxship.pipeline.publishing import Artifact, Release
from jaxship.verification import batching, padding, warmup
from jaxship.verification.trials import Trials


def package(
    compiled: Compiled, buckets: Buckets, examples: Sequence[object], release: Release, notify: Notify
) -> Artifact:
    buckets.validate([entry.trace.inputs.request for entry in compiled.entries.values()])
    trials = Trials(compiled, examples, release.tolerance)
    padding.require_harmless(compiled, buckets, trials)
    if examples:
        notify("the example inputs are stored in the artifact, as its warmup requests and probes")
    files: dict[str, Chunks] = {}
    parameters, batching_note = batching.plan(compiled, buckets, trials)
    if parameters:
        files[layout.BATCHING] = [parameters.encode()]
    elif buckets.edges:
        notify(f"no batching parameters are written: {batching_note}")
    files[layout.WARMUP] = records.encode(warmup.requests(compiled, buckets, trials))
    files[layout.GRAPH] = [signatures.graph_bytes(compiled, buckets)]
    stages = [stage for entry in compiled.entries.values() for stage in entry.stages]
    files |= {f"assets/{name}": [content] for stage in stages for name, content in stage.assets.items()}
    variables = {variable.name: variable.source for variable in compiled.variables.values()}
    files |= bundle.files(variables)
    probes, weights_error = trials.probes(notify) if release.runtime else ([], None)
    if probes:
        files[layout.PROBES] = records.encode(probes)
    target, stamp, size = compiled.settings.target, compiled.settings.stamp, sum(s.nbytes for s in variables.values())
    described = Manifest(
        target=target.name,
        stamp=StampInfo.of(stamp),
        passes=compiled.passes,
        signatures={name: _info(entry, buckets, trials.tolerance(name)) for name, entry in compiled.entries.items()},
        aliases=dict(compiled.aliases),
        batching=batching_note,
    )
    return Artifact(
        target, stamp, compiled.passes, described, files, size, probes, "JAX", weights_error, compiled.originals
    )


def _info(entry: Entry, buckets: Buckets, tolerance: float) -> SignatureInfo:
    edges = {name: list(sizes) for name, sizes in buckets.of(entry.trace.inputs.request).items()}
    return SignatureInfo.of(entry.request, entry.outputs, entry.defaults, buckets=edges, tolerance=tolerance)

"""The stages for a stored SavedModel: its modules are rewritten for another target, and the rest is copied."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from jaxship.core import JaxshipError, Notify
from jaxship.core.problems import Problem, Refusal
from jaxship.formats import Probe, SavedModel, call_module, function_signatures, layout, records, stored
from jaxship.formats.graph import set_attrs
from jaxship.formats.manifest import Manifest, StampInfo
from jaxship.formats.storage.folder import Chunks
from jaxship.graph.batching.removal import remove_unsafe_queues
from jaxship.hlo.gate import graph
from jaxship.pipeline import isolation
from jaxship.pipeline.publishing import Artifact, Release
from jaxship.pipeline.replies import Rewritten
from jaxship.runtime.process import Runtime, RuntimeFailure
from jaxship.verification import accepted_requests, replay
from jaxship_versions import Settings, Target

# The first two are written anew. The fingerprint holds hashes of the graph that is replaced.
_NOT_COPIED = (layout.GRAPH, layout.MANIFEST, "fingerprint.pb")
# Tokens and shardings have been removed from the modules, and the default of both attributes says so.
_STALE_ATTRIBUTES = ("use_shardy_partitioner", "has_token_input_output")
_COPY_BYTES = 4 * 2**20
_BATCHING_REMOVED = "removed by retarget, because one client's deadline would have failed the others in its batch"


def added_platforms(settings: Settings) -> tuple[str, ...]:
    """The platforms to add to a model's own. The default ones are not added."""
    if "platforms" not in settings.given:
        return ()
    return settings.stamp.platforms


def replaced_checks(settings: Settings) -> tuple[str, ...] | None:
    """The disabled checks to put in place of a model's own, or None to keep those."""
    if "disabled-checks" not in settings.given:
        return None
    return settings.stamp.disabled_checks


def rewrite(source: SavedModel, settings: Settings, notify: Notify) -> Rewritten:
    """Rewrite and judge every module, in a child. Raises `Refusal` with their problems and those of the graph."""
    if not source.call_modules():
        raise JaxshipError(f"{source.folder} holds no XlaCallModule, so there is nothing to retarget")
    damaged = source.damaged_files()
    if damaged:
        raise JaxshipError(f"{source.folder} does not match its manifest: {', '.join(damaged)}")
    return rewrite_modules(source.folder, settings, notify, graph.problems(source, settings.target))


def rewrite_modules(path: Path, settings: Settings, notify: Notify, known: Sequence[Problem] = ()) -> Rewritten:
    """Rewrite and judge the modules of any stored model. Raises `Refusal` with their problems and the `known` ones."""
    target = settings.target
    rewritten = isolation.call(
        "retarget",
        Rewritten,
        path,
        notify,
        target=target.name,
        version=settings.stamp.version,
        platforms=added_platforms(settings),
        checks=replaced_checks(settings),
    )
    problems = [*known, *rewritten.problems]
    if problems:
        raise Refusal(target.name, problems)
    for notice in rewritten.notices:
        notify(notice)
    return rewritten


def package(source: SavedModel, rewritten: Rewritten, target: Target, release: Release, notify: Notify) -> Artifact:
    """Describe the copy: the source's graph around the new modules, and its other files as they are."""
    copied = {name: path for name, path in source.files().items() if name not in _NOT_COPIED}
    copy = _with_new_modules(source.folder, rewritten)
    function_signatures.add(copy, notify)
    lost_batching = remove_unsafe_queues(copy.meta.graph_def, target)
    files: dict[str, Chunks] = {layout.GRAPH: [copy.proto.SerializeToString(deterministic=True)]}
    for name, path in copied.items():
        files[name] = _chunks(path)

    probes = []
    if release.runtime:
        with function_signatures.callable_form(source, lambda _: None) as original:
            probes = _probes(original, source.folder, release.runtime, notify)
    has_recorded_probes = layout.PROBES in copied
    if not has_recorded_probes and any(probe.outputs for probe in probes):
        files[layout.PROBES] = records.encode(probes)

    manifest = _manifest(copy, rewritten, target)
    if release.tolerance is not None:
        signatures = {name: info.with_tolerance(release.tolerance) for name, info in manifest.signatures.items()}
        manifest = msgspec.structs.replace(manifest, signatures=signatures)
    if lost_batching:
        advice = "; export the model again to get it back" if target.safe_batching else ""
        notify(f"batching is {_BATCHING_REMOVED}{advice}")
        manifest = _without_batching(manifest)
    return Artifact(
        target=target,
        stamp=rewritten.stamps[0],
        passes=rewritten.passes,
        manifest=manifest,
        files=files,
        weight_bytes=sum(path.stat().st_size for path in copied.values()),
        probes=probes,
        reference="JAX" if has_recorded_probes else "the original",
    )


def _with_new_modules(folder: Path, rewritten: Rewritten) -> SavedModel:
    """The model, read again, with the new modules and stamps in its graph. Nothing on disk changes."""
    copy = SavedModel(folder)
    for (_, node), module, stamp in zip(copy.call_modules(), rewritten.modules, rewritten.stamps, strict=True):
        for name in _STALE_ATTRIBUTES:
            if name in node.attr:
                del node.attr[name]
        set_attrs(node, **call_module.stamp_attrs(module, stamp))
    return copy


def _manifest(source: SavedModel, rewritten: Rewritten, target: Target) -> Manifest:
    """The copy's manifest, which carries on from the source's if it has one."""
    stamp = StampInfo.of(rewritten.stamps[0])
    old = source.manifest
    if old is None:
        return Manifest(
            target=target.name,
            stamp=stamp,
            passes=rewritten.passes,
            signatures=source.signatures,
            aliases={},
            batching="the model is another exporter's",
        )
    return Manifest(
        target=target.name,
        stamp=stamp,
        passes=tuple(dict.fromkeys([*old.passes, *rewritten.passes])),
        signatures=old.signatures,
        aliases=old.aliases,
        notices=old.notices,
        batching=old.batching,
    )


def _without_batching(manifest: Manifest) -> Manifest:
    signatures = {name: msgspec.structs.replace(info, batched=None) for name, info in manifest.signatures.items()}
    return msgspec.structs.replace(manifest, signatures=signatures, batching=_BATCHING_REMOVED)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(functools.partial(file.read, _COPY_BYTES), b"")


def _probes(source: SavedModel, folder: Path, runtime: Runtime, notify: Notify) -> list[Probe]:
    """The recorded probes, or else synthetic requests with the original's answers, or failing that with none.

    `source` is the form of the model in `folder` that can be called.
    """
    recorded = source.records(layout.PROBES)
    if recorded:
        return recorded
    requests = replay.unanswered_probes(source)
    original_runtime = _runtime_for_original(folder, runtime, notify)
    if original_runtime is not None:
        with contextlib.suppress(RuntimeFailure):
            probes = accepted_requests.answered(source, requests, original_runtime, notify)
            if any(probe.outputs for probe in probes):
                return _without_refused(probes, source, notify)
    notify("no available TensorFlow can run the original, so the new model is only run, and not compared with it")
    return requests


def _without_refused(probes: Sequence[Probe], source: SavedModel, notify: Notify) -> list[Probe]:
    """Leave out the requests that the original refuses too, provided that the others reach a module."""
    compared = {probe.signature for probe in probes if probe.outputs}
    if not any(compared.intersection(module.signatures) for module in stored.modules(source)):
        return list(probes)
    for name in dict.fromkeys(probe.signature for probe in probes if not probe.outputs):
        notify(f"signature {name!r} is not verified, because the original refuses every request made up for it")
    return [probe for probe in probes if probe.outputs]


def _runtime_for_original(folder: Path, runtime: Runtime, notify: Notify) -> Runtime | None:
    """A TensorFlow that can run the model on the CPU: that of `runtime` if it can, and otherwise the newest."""
    able = isolation.call("able_targets", list[str], folder, notify)
    if runtime.target in able:
        return dataclasses.replace(runtime, device="cpu")
    if able and not runtime.installed:  # A user who names an installed TensorFlow wants none fetched.
        return Runtime.of(able[-1])
    return None

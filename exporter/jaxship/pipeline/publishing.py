"""The last stages: write an artifact where no server looks, verify it, run the publish checks, and reveal it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec

from jaxship.core import JaxshipError, PathLike, Source, UsageError, progress
from jaxship.core.notices import Notices, Notify, log
from jaxship.core.problems import Rejection
from jaxship.formats import Probe, SavedModel, layout
from jaxship.formats.manifest import PROVED, Manifest
from jaxship.formats.storage.bases import destination
from jaxship.formats.storage.destination import Destination, Overtaken
from jaxship.formats.storage.folder import Chunks, Folder
from jaxship.release import compatibility, difference
from jaxship.release.drift_limits import DriftLimits, parse_limits
from jaxship.runtime.process import Runtime
from jaxship.verification import replay
from jaxship.verification.report import Verification, VerificationError, finite
from jaxship_versions import Stamp, Target
from jaxship_versions.options import ExportOptions, ReleaseOptions


@dataclass(frozen=True)
class ExportResult:
    """A published model. It can be passed wherever a path can."""

    path: Path | str
    """The version folder; text for an object store's URL."""
    model_version: int | None
    """None for the single-file formats."""
    target: str
    stamp: Stamp
    passes: tuple[str, ...]
    """The name of each pass and rewrite that changed the program."""
    notices: tuple[str, ...]
    verification: Verification | None = None
    padding: Mapping[str, str] = field(default_factory=dict)
    """For each dimension with buckets, "proved" if the program only maps over it, or else "masked"."""
    drift: Mapping[str, float] = field(default_factory=dict)
    """For each output, the largest change that `weights_dtype` and `precision` were seen to cause."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def to_json(self) -> dict[str, Any]:
        """The result as `--json` prints it."""
        return {
            "path": os.fspath(self.path),
            "model_version": self.model_version,
            "target": self.target,
            "stamp": self.stamp.to_json(),
            "passes": list(self.passes),
            "notices": list(self.notices),
            "verification": self.verification.to_json() if self.verification else None,
            "padding": dict(self.padding),
            "drift": {name: finite(error) for name, error in self.drift.items()},
        }


@dataclass(frozen=True)
class Artifact:
    """A model version that is ready to be written."""

    target: Target
    stamp: Stamp
    passes: tuple[str, ...]
    """The passes that have just been applied. A retargeted model's manifest lists earlier ones too."""
    manifest: Manifest
    """The manifest so far. The files' hashes and the latest notices are added when it is written."""
    files: Mapping[str, Chunks]
    """The content of each file but the manifest, in the order in which they are written."""
    weight_bytes: int
    probes: Sequence[Probe] = ()
    """The requests to verify it on, whether they are stored in it or not."""
    reference: str = "JAX"
    """Whose answers the probes hold."""
    drift: Mapping[str, float] = field(default_factory=dict)
    sources: Sequence[Source] = ()
    """What must not have changed by the time that it is published."""
    examples: Sequence[Probe] = ()
    """The user's requests, on which drift from the newest version is measured."""


@dataclass(frozen=True)
class Release:
    """Where a version goes, and what it must pass first."""

    destination: Destination
    model_version: int | None = None
    runtime: Runtime | None = None
    """What to verify in, if at all."""
    tolerance: float | None = None
    installed: PathLike | None = None
    """The user's own TensorFlow, for what must be run whether or not the model is verified."""
    fail_on_breaking: bool = False
    max_drift: DriftLimits | None = None

    @classmethod
    def of(cls, base: PathLike, options: ExportOptions, target: Target) -> Self:
        """Check, before any slow work, that the number is free and that the runtime can be had."""
        runtime = runtime_for(options, target)
        max_drift = parse_limits(options.max_drift)
        place = destination(base)
        place.require_free(options.model_version)
        if runtime:
            runtime.libraries()
        return cls(
            destination=place,
            model_version=options.model_version,
            runtime=runtime,
            tolerance=options.tolerance,
            installed=options.tensorflow,
            fail_on_breaking=options.fail_on_breaking,
            max_drift=max_drift,
        )

    @property
    def has_publish_checks(self) -> bool:
        """Whether a comparison with the newest version can hold this one back."""
        return self.fail_on_breaking or self.max_drift is not None

    def judge(self, target: Target) -> Runtime:
        """The TensorFlow for checks that must run a model, whether or not the user asked to verify it."""
        return self.runtime or Runtime(target.release, self.installed)


def runtime_for(options: ReleaseOptions, target: Target) -> Runtime | None:
    """The TensorFlow to verify in, or None if the model is not to be verified."""
    if options.verify:
        return Runtime.of(target.name, options.tensorflow, device=options.device)
    if options.device != "cpu":
        raise UsageError("--device says where --verify runs", fix="add --verify; --platform says what a model is for")
    return None


def publish(artifact: Artifact, release: Release, notices: Notices) -> ExportResult:
    """Make `artifact` a new version. If a check fails, the staged files are removed and nothing is published."""
    if release.max_drift:
        release.max_drift.require_fit(artifact.manifest.signatures.values())
    with release.destination.staging() as staged:
        if layout.is_globbed(os.path.abspath(str(release.destination))):
            notices(
                "TensorFlow takes [ \\ * and ? in a model's path for a pattern; jaxship deploy serves it under another"
            )
        _write(artifact, Folder(staged), notices)
        verification = None
        if release.runtime:
            verification = _verify(artifact, SavedModel(staged), release.runtime)
        number, path = _admit(artifact, SavedModel(staged), release, notices)
    return ExportResult(
        path=path,
        model_version=number,
        target=artifact.target.name,
        stamp=artifact.stamp,
        passes=artifact.passes,
        notices=notices.all,
        verification=verification,
        padding=_padding_verdicts(artifact.manifest),
        drift=artifact.drift,
    )


def _padding_verdicts(manifest: Manifest) -> dict[str, str]:
    """For each dimension with buckets, "proved" if that holds in every signature, and otherwise "masked"."""
    verdicts: dict[str, str] = {}
    for info in manifest.signatures.values():
        for dimension, verdict in info.padding.items():
            if verdicts.get(dimension, PROVED) == PROVED:
                verdicts[dimension] = verdict
    return dict(sorted(verdicts.items()))


def _write(artifact: Artifact, folder: Folder, notices: Notices) -> None:
    with progress.transfer("writing weights", artifact.weight_bytes) as advance:
        for name, chunks in artifact.files.items():
            folder.write(name, chunks, advance)
    manifest = msgspec.structs.replace(
        artifact.manifest,
        notices=(*artifact.manifest.notices, *notices.all),
        files=dict(sorted(folder.files.items())),
    )
    folder.write(layout.MANIFEST, [manifest.encode()])


def _verify(artifact: Artifact, staged: SavedModel, runtime: Runtime) -> Verification:
    # A warmup request that fails would fail the model's load on the server.
    probes = [*artifact.probes, *staged.first_warmups().values()]
    with progress.if_slow(f"verifying {len(probes)} requests in TensorFlow"):
        verification = Verification(tuple(replay.replay(staged, probes, runtime, artifact.reference)))
    if not verification.ok:
        raise VerificationError(verification)
    return verification


def _admit(artifact: Artifact, staged: SavedModel, release: Release, notify: Notify) -> tuple[int, Path | str]:
    """Check the staged model against the newest version, and publish it. Returns its number and its place.

    If another export lands meanwhile, the checks run again, against that one.
    """
    while True:
        known = release.destination.numbers()
        if known:
            _hold_against_version(known[-1], artifact, staged, release, notify)
        for source in artifact.sources:
            source.check_unchanged()
        must_still_be_newest = known if release.has_publish_checks else None
        with contextlib.suppress(Overtaken):
            return release.destination.publish(staged.folder, release.model_version, must_still_be_newest)


def _hold_against_version(
    number: int, artifact: Artifact, staged: SavedModel, release: Release, notify: Notify
) -> None:
    """Run the publish checks against a version that may be broken."""
    try:
        with release.destination.opened(number, weights=release.max_drift is not None) as previous:
            _hold_against(SavedModel(previous), number, artifact, staged, release, notify)
    except Rejection:
        raise
    except JaxshipError as error:
        # A broken version has no clients to warn of, but a check that was asked for must not pass unmade.
        if release.has_publish_checks:
            fix = "if it is still being uploaded, export again; if it is broken, roll back or prune it"
            raise Rejection("previous_version", f"cannot compare with version {number}: {error}", fix) from None


def _hold_against(
    previous: SavedModel, number: int, artifact: Artifact, staged: SavedModel, release: Release, notify: Notify
) -> None:
    """Raise `Rejection` if the staged model breaks clients, or drifts, by more than `release` allows."""
    changes = compatibility.signature_changes(previous.signatures, staged.signatures)
    breaking = [f"signature {change.description}" for change in changes if change.breaking]
    if breaking and release.fail_on_breaking:
        fix = "keep the old signature beside the new one, or publish under another base"
        raise Rejection("breaking", "\n  ".join([f"clients of version {number} would break:", *breaking]), fix)
    for text in breaking:
        notify(f"this would break clients of the previous version: {text}")
    if release.max_drift is not None:
        runtime = release.judge(artifact.target)
        found = difference.between(previous, staged, runtime, release.max_drift, artifact.examples)
        if found.excess:
            fix = "if the change is meant, raise --max-drift"
            raise Rejection("drift", f"against version {number}, {found.excess}", fix)
        log(f"drift from version {number}: at most {max(found.drift.values(), default=0):.1e}")

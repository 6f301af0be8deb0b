"""`diff`: what changes for clients when one version replaces another."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxship.core import PathLike, UsageError
from jaxship.formats import Probe, SavedModel
from jaxship.formats.storage.bases import local_model
from jaxship.release import drift, vocabularies, weight_changes
from jaxship.release.compatibility import Change, signature_changes
from jaxship.release.drift import Drift
from jaxship.release.drift_limits import DriftLimits, Limits, parse_limits
from jaxship.runtime.process import Runtime
from jaxship.verification.report import finite


@dataclass(frozen=True)
class Difference:
    """What changes for clients when one version of a model replaces another. `breaking` says whether any would fail."""

    changes: tuple[Change, ...]
    """Each change of a signature, the stamp, the weights, a vocabulary or the answers."""
    drift: dict[str, float]
    """For each signature that both versions can answer, the largest drift of an output. Empty if they were not run.

    A float's drift is its largest change. That of integers and strings is the share of them that changed.
    """
    device: str | None = None
    """Where the drift was measured: `CPU`, or the GPU's name. None if the versions were not run."""
    excess: str | None = None
    """What moved further than `max_drift`, or why that could not be measured. None within the limits, or with none."""

    @property
    def breaking(self) -> bool:
        """Whether a request that works now could fail, or get a response of another form."""
        return any(change.breaking for change in self.changes)

    def to_json(self) -> dict[str, Any]:
        """The report that `jaxship diff --json` prints."""
        report = {
            "breaking": self.breaking,
            "changes": [dataclasses.asdict(change) for change in self.changes],
            "drift": {signature: finite(amount) for signature, amount in self.drift.items()},
            "device": self.device,
        }
        if self.excess:
            report["excess"] = self.excess
        return report


def diff(
    old: PathLike,
    new: PathLike,
    *,
    run: bool = True,
    tensorflow: PathLike | None = None,
    device: str = "cpu",
    max_drift: Limits = None,
) -> Difference:
    """Compare two SavedModels' signatures, stamps and weights, and with `run` their answers in real TensorFlow.

    Each is a folder or an object store's URL, of one version or of several, for the newest. `max_drift` is a
    number, or one for each output: the largest change to allow in a float, or the share of integers and strings that
    may change. Past it, the result has an `excess`.
    """
    limits = parse_limits(max_drift)
    if limits and not run:
        raise UsageError("drift is measured by running both versions", fix="leave out --no-run or --max-drift")
    runtime = Runtime.of(None, tensorflow, device=device)
    with local_model(old, weights=run) as first, local_model(new, weights=run) as second:
        before = SavedModel(first)
        after = SavedModel(second)
        if limits:
            limits.require_fit(after.signatures.values())
        return between(before, after, runtime if run else None, limits)


def between(
    before: SavedModel,
    after: SavedModel,
    runtime: Runtime | None,
    limits: DriftLimits | None,
    examples: Sequence[Probe] = (),
) -> Difference:
    """Compare two opened models, and run them unless `runtime` is None. `examples` stand in for their probes."""
    # This refuses a folder with unsafe files, before anything reads it.
    before.files()
    after.files()
    changes = signature_changes(before.signatures, after.signatures)
    old_stamp = _describe_stamp(before)
    new_stamp = _describe_stamp(after)
    if old_stamp != new_stamp:
        changes.append(Change("stamp", f"was {old_stamp}, and is {new_stamp}"))
    changes += weight_changes.summary(before, after)
    changes += vocabularies.changes(before, after)
    if runtime is None:
        return Difference(tuple(changes), drift={})

    device = runtime.device_name
    measured = drift.measure(before, after, runtime, examples, limits)
    changes += measured.changes
    largest: dict[str, float] = {}
    for move in measured.moves:
        largest[move.signature] = max(move.amount, largest.get(move.signature, 0.0))
    excess = _excess(before, after, measured, limits) if limits else None
    return Difference(tuple(changes), largest, device, excess)


def _describe_stamp(model: SavedModel) -> str:
    distinct = {str(stamp) for stamp in model.stamps()}
    stamps = "; ".join(sorted(distinct)) or "no module"
    if model.manifest:
        return f"{model.manifest.target}, {stamps}"
    return stamps


def _excess(before: SavedModel, after: SavedModel, measured: Drift, limits: DriftLimits) -> str | None:
    """The worst move past its limit, with the weights that changed most; or why the limits could not be checked."""
    too_far = [move for move in measured.moves if move.amount > limits.of(move.output)]
    if too_far:
        worst = max(too_far, key=lambda move: move.amount)
        return f"{worst}, which is more than {limits.of(worst.output):g}\n  {_most_changed_weights(before, after)}"
    if measured.unmeasured:
        return f"the drift cannot be measured: {measured.unmeasured[0]}"
    if not measured.moves:
        return "the drift cannot be measured: no request fits both versions with a shared output"
    return None


def _most_changed_weights(before: SavedModel, after: SavedModel) -> str:
    most_changed = weight_changes.largest(before, after)[: weight_changes.MAX_NAMED]
    for change in () if most_changed else vocabularies.changes(before, after):
        return change.description
    if not most_changed:
        return "no weight that both versions have has changed"
    listed = ", ".join(f"{name!r} by {share:.2%}" for name, share in most_changed)
    return f"the weights that changed most: {listed}"

"""How far the answers move from one version to the next, with both in real TensorFlow.

Both are run, since a recorded answer is JAX's, and would add its rounding to the drift.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxship.core import Array, dtypes
from jaxship.core.compare import compare, distances
from jaxship.core.names import WARMUP_PREFIX, shown_signature, warmup_signature
from jaxship.formats import Probe, SavedModel
from jaxship.release import drift_requests, vocabularies
from jaxship.release.compatibility import Change
from jaxship.release.drift_limits import DriftLimits
from jaxship.release.drift_requests import Request, Route
from jaxship.runtime.process import Runtime, RuntimeFailure, Session
from jaxship.verification import judging, replay

Answer = Mapping[str, Array]


@dataclass(frozen=True)
class Move:
    """The drift of one output, on one group of requests."""

    signature: str
    output: str
    amount: float
    is_share: bool
    """Whether the amount is the share of integers or strings that changed, and not the largest change in a float."""

    def __str__(self) -> str:
        subject = f"output {self.output!r} of signature {self.signature!r}"
        if self.is_share:
            return f"{subject} changed in a share of {self.amount:.3g}"
        return f"{subject} moved by {self.amount:.3g}"


@dataclass
class Drift:
    """What running two versions side by side has shown."""

    moves: list[Move] = field(default_factory=list)
    """The drift of each output, on each group of requests."""
    changes: list[Change] = field(default_factory=list)
    """Each signature that moved by more than rounding, or that the new version fails."""
    unmeasured: list[str] = field(default_factory=list)
    """For each signature that clients can still call and that could not be compared, the reason."""


def measure(
    before: SavedModel, after: SavedModel, runtime: Runtime, examples: Sequence[Probe], limits: DriftLimits | None
) -> Drift:
    """Run both versions on every route. Tables are swept only for `limits`, since that is slow for large ones."""
    requests = drift_requests.Requests(before, after, examples)
    routes = drift_requests.routes(before, after)
    with contextlib.ExitStack() as stack:
        comparison = _Comparison(before, after, runtime, limits, stack)
        found = comparison.found
        for route in routes:
            try:
                for group in requests.groups(route, thorough=limits is not None):
                    comparison.add(route, group)
            except _NewVersionFails as error:
                text = f"the new version fails a request that the old one answers: {error}"
                found.changes.append(Change("outputs", text, breaking=True))
                found.unmeasured.append(text)

    measured = {move.signature for move in found.moves}
    for route in routes:
        name = route.name
        if name.startswith(WARMUP_PREFIX) or name in measured:
            continue
        # A signature whose processors take no synthetic request is compared between them.
        if shown_signature(warmup_signature(name)) in measured:
            continue
        if name in comparison.old_failures:
            text = f"{name!r} is not compared, because the old version does not run: {comparison.old_failures[name]}"
            found.changes.append(Change("outputs", text))
            found.unmeasured.append(text)
        elif not before.entrances[name].takes_synthetic:
            found.unmeasured.append(f"signature {name!r} takes no synthetic request; give an --example")
    found.unmeasured += _hidden_vocabularies(before, after, routes)
    return found


def _hidden_vocabularies(before: SavedModel, after: SavedModel, routes: Sequence[Route]) -> list[str]:
    """Each changed vocabulary whose entries no request can be made to hold, since a preprocessor comes first."""
    changed = set()
    reached = set()
    for route in routes:
        info = before.entrances[route.old]
        for was, _ in vocabularies.changed(info, after.entrances[route.new]).values():
            changed.add(was.input)
            if was.input in info.inputs:
                reached.add(was.input)
    return [f"the vocabulary of {name!r} has changed, behind a preprocessor" for name in sorted(changed - reached)]


class _NewVersionFails(Exception):
    """The new version fails a request that the old one answers."""


class _Version:
    """A model that is loaded when it is first called, and again after a crash."""

    def __init__(self, model: SavedModel, runtime: Runtime, stack: contextlib.ExitStack) -> None:
        self.model = model
        self._runtime = runtime
        self._stack = stack
        self._session: Session | None = None

    def call(self, signature: str, inputs: Request) -> Answer:
        if self._session is None or not self._session.alive:
            process = self._stack.enter_context(replay.start(self.model, self._runtime))
            self._session = process.load(self.model.folder)
        return self._session.call(self.model.meta.signature_def[signature], inputs)


class _Comparison:
    """Sends requests to both versions, and gathers in `found` how their answers differ."""

    def __init__(
        self,
        before: SavedModel,
        after: SavedModel,
        runtime: Runtime,
        limits: DriftLimits | None,
        stack: contextlib.ExitStack,
    ) -> None:
        self._old = _Version(before, runtime, stack)
        self._new = _Version(after, runtime, stack)
        self._on_a_gpu = bool(runtime.gpu)
        self._limits = limits
        self._reported: set[str] = set()
        self.found = Drift()
        self.old_failures: dict[str, str] = {}
        """For each route on which the old version failed, its first error."""

    def add(self, route: Route, requests: Iterable[Request]) -> None:
        """Measure each output's drift over one group of requests."""
        largest: dict[str, float] = {}
        changed = Counter[str]()
        total = Counter[str]()
        for request in requests:
            answers = self._answers(route, request)
            if answers is None:
                break
            was, now = answers
            for name in was:
                if was[name].shape != now[name].shape:  # A tokenizer may decide the shape.
                    largest[name] = math.inf
                elif dtypes.is_inexact(was[name].dtype):
                    change = float(distances(now[name], was[name]).max(initial=0))
                    largest[name] = max(change, largest.get(name, 0.0))
                else:
                    changed[name] += int(self._changed(name, was, now).sum())
                    total[name] += was[name].size
            self._report(route, was, now)
        signature = shown_signature(route.name)
        for name, change in largest.items():
            self.found.moves.append(Move(signature, name, change, is_share=False))
        for name, size in total.items():
            self.found.moves.append(Move(signature, name, changed[name] / max(1, size), is_share=True))

    def _answers(self, route: Route, request: Request) -> tuple[Answer, Answer] | None:
        """The old and the new answer, with only the outputs that both have in one dtype.

        They are empty if no client of both versions could have sent the request. None means that the old one failed.
        """
        old_inputs = drift_requests.completed(request, self._old.model, route.old)
        new_inputs = drift_requests.completed(request, self._new.model, route.new)
        if old_inputs is None or new_inputs is None:
            return {}, {}
        try:
            was = self._old.call(route.old, old_inputs)
        except RuntimeFailure as error:
            self.old_failures.setdefault(route.name, str(error))
            return None
        try:
            now = self._new.call(route.new, new_inputs)
        except RuntimeFailure as error:
            raise _NewVersionFails(str(error)) from None
        names = [name for name in was if name in now and was[name].dtype == now[name].dtype]
        return {name: was[name] for name in names}, {name: now[name] for name in names}

    def _changed(self, name: str, was: Answer, now: Answer) -> Array:
        """Which elements have changed. Items of a ranking whose scores are within the limit may trade places."""
        changed = np.asarray(was[name] != now[name])
        if self._limits is None or name in self._limits.by_output:
            return changed
        if changed.ndim == 0 or not changed.any():
            return changed
        for score, old_scores in was.items():
            if dtypes.is_float(old_scores.dtype) and old_scores.shape == now[score].shape == changed.shape:
                changed &= ~_traded(was[name], now[name], old_scores.astype(float), self._limits.of(score))
        return changed

    def _report(self, route: Route, was: Answer, now: Answer) -> None:
        """Note the first answer on each route that has moved by more than rounding."""
        if route.name in self._reported:
            return
        tolerances = judging.tolerances_of(self._old.model.entrances[route.old], tf32=self._on_a_gpu)
        mismatch = compare(now, was, tolerances, "the old version").mismatch
        if mismatch:
            self._reported.add(route.name)
            self.found.changes.append(Change("outputs", f"{shown_signature(route.name)!r}: {mismatch}"))


def _traded(old_items: Array, new_items: Array, old_scores: Array, limit: float) -> Array:
    """Which places of a ranking hold an item that was there already, with a score within `limit` of that place's.

    A row counts as a ranking if its items are distinct and it is sorted by score.
    """
    traded = np.zeros(old_items.shape, bool)
    changed_rows = np.argwhere((old_items != new_items).any(-1))
    for row in map(tuple, changed_rows):
        score_of = dict(zip(old_items[row].tolist(), old_scores[row]))
        is_distinct = len(score_of) == old_items.shape[-1]
        gaps = np.diff(old_scores[row])
        is_sorted = (gaps <= 0).all() or (gaps >= 0).all()
        if is_distinct and is_sorted:
            earlier_scores = np.array([score_of.get(item, np.nan) for item in new_items[row].tolist()])
            traded[row] = np.abs(earlier_scores - old_scores[row]) <= limit
    return traded

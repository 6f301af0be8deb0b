"""Keeping the newest good version of a base folder loaded and warm, for the trial server."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jaxship.core import JaxshipError
from jaxship.formats import SavedModel, layout
from jaxship.runtime.process import Runtime
from jaxship.serve.counting import counted
from jaxship.verification import replay

_LOG = logging.getLogger("jaxship.serve")

_Listing = dict[Path, tuple[int, int]]
"""The size and the time of the last change of each file in a folder."""


class LoadedVersion:
    """One version in a TensorFlow process of its own, so that loading it neither delays nor endangers another."""

    def __init__(self, number: int, folder: Path, runtime: Runtime) -> None:
        self.number = number
        self.model = SavedModel(folder)
        self.requests_in_flight = 0
        missing = self.model.missing_files()
        if missing:
            raise JaxshipError(f"{missing[0]} is missing or damaged")
        self.process = replay.start(self.model, runtime)
        try:
            self.session = self.process.load(folder)
            for probe in counted("warming up", self.model.records(layout.WARMUP)):
                self.session.call(self.model.meta.signature_def[probe.signature], probe.inputs)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.process.child.close()


@dataclass(frozen=True)
class LoadFailure:
    """Why a version did not load, and what its files looked like then."""

    reason: str
    listing: _Listing


class Host:
    """Holds one version of a base folder for requests to use, and moves to another when `poll` finds it."""

    def __init__(self, base: Path, runtime: Runtime) -> None:
        self._base = base
        self._runtime = runtime
        self._changed = threading.Condition()
        self._current: LoadedVersion | None = None
        self.failures: dict[int, LoadFailure] = {}
        """By version number. It is replaced and never changed in place, so other threads may iterate over it."""
        self.poll()
        if self._current is None:
            lines = [f"{base} has no version that loads"]
            for number, failure in self.failures.items():
                lines.append(f"  version {number}: {failure.reason}")
            raise JaxshipError("\n".join(lines))

    @contextlib.contextmanager
    def lease(self) -> Iterator[LoadedVersion]:
        """The version to answer with. It stays loaded until the block ends."""
        with self._changed:
            loaded = self._current
            assert loaded
            loaded.requests_in_flight += 1
        try:
            yield loaded
        finally:
            with self._changed:
                loaded.requests_in_flight -= 1
                self._changed.notify_all()

    def poll(self) -> None:
        """Move to the highest version that loads. A broken one is tried again only when its files change."""
        for number, folder in reversed(layout.model_versions(self._base).items()):
            if self._is_serving(number):
                return
            listing = _listing(folder)
            if number in self.failures and self.failures[number].listing == listing:
                continue
            try:
                self._swap(LoadedVersion(number, folder, self._runtime))
            except (JaxshipError, OSError) as error:
                self.failures = self.failures | {number: LoadFailure(str(error), listing)}
                _LOG.warning("skipping version %d: %s", number, error)
                continue
            self.failures = {other: failure for other, failure in self.failures.items() if other != number}
            _LOG.info("serving version %d", number)
            return

    def close(self) -> None:
        if self._current:
            self._current.close()

    def _is_serving(self, number: int) -> bool:
        return self._current is not None and self._current.number == number and self._current.session.alive

    def _swap(self, loaded: LoadedVersion) -> None:
        """Send new requests to `loaded`, and close the old version once it has answered its own."""
        with self._changed:
            old = self._current
            self._current = loaded
            if old is None:
                return
            self._changed.wait_for(lambda: old.requests_in_flight == 0)
        old.close()


def _listing(folder: Path) -> _Listing:
    """What a folder holds now. Empty if a file goes away while it is read."""
    listing = {}
    try:
        for path in folder.rglob("*"):
            status = path.lstat()
            listing[path] = (status.st_size, status.st_mtime_ns)
    except OSError:
        return {}
    return listing

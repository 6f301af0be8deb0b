"""Listing, rolling back and pruning the versions of a base folder. The server always keeps a good one."""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxship.core import JaxshipError, PathLike, UsageError, existing
from jaxship.formats import SavedModel, layout
from jaxship.formats.storage.folder import link_or_copy, sync
from jaxship.formats.storage.local import LocalFolder
from jaxship.formats.storage.staging import hidden_child, locked, reporting_errors


@dataclass(frozen=True)
class Version:
    number: int
    path: Path
    problem: str | None
    """Why a server could not use it. None for a good version."""
    target: str | None = None
    bytes: int = 0


def base_folder(base: PathLike) -> LocalFolder:
    if "://" in str(base):
        raise UsageError(f"{base} is a URL, and this command needs a local base folder")
    return LocalFolder(existing(base, "base folder"))


def list_versions(base: PathLike, *, hashes: bool = True) -> list[Version]:
    """Oldest first. A version is good if it is whole, and, with `hashes`, matches its manifest to the byte."""
    versions = [examine(number, path, hashes) for number, path in layout.model_versions(base_folder(base).path).items()]
    if not versions:
        raise UsageError(f"{base} holds no numbered versions")
    return versions


def examine(number: int, path: Path, hashes: bool) -> Version:
    try:
        if not (path / layout.GRAPH).exists():
            return Version(number, path, f"it has no {layout.GRAPH}")
        model = SavedModel(path)
        damaged = list(dict.fromkeys([*model.missing_files(), *model.damaged_files(hashes=hashes)]))
        size = sum(file.stat().st_size for file in model.files().values())
        problem = f"{', '.join(damaged)} is missing or damaged" if damaged else None
        return Version(number, path, problem, model.manifest.target if model.manifest else None, size)
    except JaxshipError as error:
        return Version(number, path, str(error).partition("\n")[0])


def rollback(base: PathLike, to: int | None = None) -> tuple[Version, int]:
    """Publish an earlier version again under the next number. Returns that version and its new number.

    Nothing is removed, so the server loads it while the bad one still answers.
    """
    folder, versions = base_folder(base), list_versions(base)
    chosen = _previous(versions) if to is None else next((v for v in versions if v.number == to), None)
    if chosen is None:
        raise JaxshipError(f"{base} has no {'good earlier version to go back to' if to is None else f'version {to}'}")
    if chosen.problem:
        raise JaxshipError(f"version {chosen.number} is broken: {chosen.problem}")
    if chosen is versions[-1]:
        raise JaxshipError(f"version {chosen.number} is already the newest")
    with folder.staging() as staged:
        link_or_copy(SavedModel(chosen.path).files(), staged)
        return chosen, folder.publish(staged, None)[0]


def _previous(versions: Sequence[Version]) -> Version | None:
    """If the newest is itself a rollback, go back from where it first appeared, and not to the version it replaced."""

    def content(version: Version) -> object:
        model = SavedModel(version.path)
        return [model.sha256(name) for name in (layout.GRAPH, layout.INDEX) if model.has(name)]

    good, newest = [version for version in versions if not version.problem], versions[-1]
    if not newest.problem:
        current = content(newest)
        newest = next(version for version in good if content(version) == current)
    return next((version for version in reversed(good) if version.number < newest.number), None)


def prune(
    base: PathLike, keep: int, spare: Iterable[int], confirm: Callable[[Sequence[Version]], bool]
) -> list[Version]:
    """Remove what is older than the newest `keep` good versions, if `confirm` agrees. Returns what was removed."""
    if keep < 1:
        raise UsageError("at least one version must be kept")
    folder, versions, spared = base_folder(base), list_versions(base), set(spare)
    kept = [version for version in versions if not version.problem][-keep:]
    if not kept:
        raise JaxshipError(f"{base} has no good version, so nothing is removed")
    # A broken version above the newest good one may be a copy in progress.
    doomed = [v for v in versions if v.number < kept[-1].number and v not in kept and v.number not in spared]
    # A version that stays may be a link to one that would go.
    needed = {version.path.resolve() for version in versions if version not in doomed}
    doomed = [version for version in doomed if version.path.resolve() not in needed]
    if not doomed or not confirm(doomed):
        return []
    with reporting_errors(folder), locked(folder.path):
        if examine(kept[-1].number, kept[-1].path, hashes=False).problem:
            raise JaxshipError(f"version {kept[-1].number} has changed since it was listed, so nothing is removed")
        for version in filter(lambda v: os.path.lexists(v.path), doomed):
            hidden = version.path.rename(hidden_child(folder.path))  # The server must never see half of it.
            sync(folder.path)
            if hidden.is_dir() and not hidden.is_symlink():
                shutil.rmtree(hidden)
            else:
                hidden.unlink()
    return doomed

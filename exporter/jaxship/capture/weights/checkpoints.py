"""Which checkpoint a folder stands for: itself, its one item, or the step that Orbax or Flax would call the latest."""

import json
import re
from pathlib import Path

from jaxship.core import JaxshipError, UsageError, notices

METADATA, AGGREGATE = "_METADATA", "checkpoint"

_STEP = re.compile(r"(?:(.+)_)?([0-9]+)")
_COMMITTED = "commit_success.txt"


def find_checkpoint(folder: Path) -> Path | None:
    """An Orbax checkpoint's folder, or the file of a Flax checkpoint."""
    if _is_checkpoint(folder):
        return folder
    if step := _latest_step(folder):
        return step if step.is_file() else find_checkpoint(step)
    items = sorted(filter(_is_checkpoint, folder.iterdir()))
    if len(items) > 1:
        raise UsageError(f"{folder} holds several items ({', '.join(item.name for item in items)}); name one")
    return items[0] if items else None


def _is_checkpoint(folder: Path) -> bool:
    unfinished = ".orbax-checkpoint-tmp" in folder.name
    return not unfinished and ((folder / METADATA).is_file() or (folder / AGGREGATE).is_file())


def _latest_step(folder: Path) -> Path | None:
    found = [(match[1], int(match[2]), path) for path in folder.iterdir() if (match := _STEP.fullmatch(path.name))]
    found = [(prefix, number, path) for prefix, number, path in found if path.is_dir() or prefix == AGGREGATE]
    if len(prefixes := {prefix or "" for prefix, _, _ in found}) > 1:
        raise UsageError(
            f"{folder} holds steps under several prefixes ({', '.join(map(repr, sorted(prefixes)))}); name one step"
        )
    steps = [path for _, _, path in sorted(found, key=lambda step: step[1])]
    # Where a store has no rename, Orbax writes in place and commits with a marker.
    marked = any((step / _COMMITTED).exists() for step in steps)
    finished = [step for step in steps if (step / _COMMITTED).exists() or not (marked or _is_uncommitted(step))]
    if steps and not finished:
        raise JaxshipError(f"no step in {folder} is finished", fix="wait for the save, or name the step's own folder")
    if finished and finished[-1] != steps[-1]:
        notices.log(f"step {steps[-1].name} of {folder} is not committed, so {finished[-1].name} is read")
    return finished[-1] if finished else None


def _is_uncommitted(step: Path) -> bool:
    record = step / "_CHECKPOINT_METADATA"
    return record.is_file() and json.loads(record.read_bytes()).get("commit_timestamp_nsecs", 0) is None

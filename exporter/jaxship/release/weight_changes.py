"""How the weights differ between two versions: which have changed, and which most."""

import io
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxship.core import Array, DType, dtypes
from jaxship.core.sources import CHUNK_BYTES
from jaxship.formats import SavedModel, joined_weights, tensors
from jaxship.formats.joined_weights import Part
from jaxship.formats.wire_pb2 import BundleEntryProto
from jaxship.release.compatibility import Change

MAX_NAMED = 3
"""How many weights a message names."""


class _Weight(NamedTuple):
    """A stored weight, which is a variable or a part of one."""

    variable: BundleEntryProto
    part: Part

    @property
    def type(self) -> str:
        return f"{dtypes.describe_enum(self.variable.dtype)}{list(self.part.shape)}"


def _weights(model: SavedModel) -> dict[str, _Weight]:
    """A model's weights by name, however they are grouped into variables."""
    joined = joined_weights.read(model)
    weights = {}
    for name, entry in model.variables.items():
        shape = tuple(tensors.shape_of(entry.shape))
        whole = Part(name, shape, entry.size, start=0, run=entry.size, stride=entry.size, crc32c=entry.crc32c)
        for part in joined.get(name, [whole]):
            weights[part.name] = _Weight(entry, part)
    return dict(sorted(weights.items()))


def summary(before: SavedModel, after: SavedModel) -> list[Change]:
    """The weights that are added, removed, reshaped and changed. Only their checksums are read."""
    old = _weights(before)
    new = _weights(after)
    reshaped = []
    changed = []
    for name in old:
        if name not in new:
            continue
        old_type = old[name].type
        new_type = new[name].type
        if old_type != new_type:
            reshaped.append(f"{name} ({old_type} to {new_type})")
        elif old[name].part.crc32c != new[name].part.crc32c:
            changed.append(name)
    groups = {
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "reshaped": reshaped,
        "changed": changed,
    }

    changes = []
    for what, names in groups.items():
        if not names:
            continue
        shown = ", ".join(names[:MAX_NAMED])
        if len(names) > MAX_NAMED:
            shown += ", ..."
        changes.append(Change("weights", f"{len(names)} {what}: {shown}"))
    return changes


def largest(before: SavedModel, after: SavedModel) -> list[tuple[str, float]]:
    """The weights whose values have changed, each with its relative change, the largest first."""
    old_files = before.files()
    new_files = after.files()
    new_weights = _weights(after)
    found = []
    for name, old in _weights(before).items():
        new = new_weights.get(name)
        if new is None or new.part.crc32c == old.part.crc32c:
            continue
        if new.type != old.type or new.part.bytes != old.part.bytes:
            continue
        dtype = dtypes.from_enum(old.variable.dtype)
        if dtype is None or not dtypes.is_numeric(dtype):
            continue
        found.append((name, _relative_change(_chunks(old_files, old, dtype), _chunks(new_files, new, dtype))))
    return sorted(found, key=lambda item: -item[1])


def _relative_change(old_chunks: Iterator[Array], new_chunks: Iterator[Array]) -> float:
    """The norm of a weight's change over the larger of its two norms, among the elements that are finite in both."""
    change_squared = np.float64(0)
    old_squared = np.float64(0)
    new_squared = np.float64(0)
    with np.errstate(all="ignore"):
        for was, now in zip(old_chunks, new_chunks):
            finite = np.isfinite(was) & np.isfinite(now)
            change_squared += np.linalg.norm(now[finite] - was[finite]) ** 2
            old_squared += np.linalg.norm(was[finite]) ** 2
            new_squared += np.linalg.norm(now[finite]) ** 2
    return math.sqrt(change_squared / (max(old_squared, new_squared) or 1))


def _chunks(files: Mapping[str, Path], weight: _Weight, dtype: DType) -> Iterator[Array]:
    """A weight's values in double precision, in pieces whose sizes do not depend on how it is stored."""
    wide = complex if dtype.kind == "c" else float
    shard = f"variables/variables.data-{weight.variable.shard_id:05}"
    for name, path in files.items():
        if not name.startswith(shard):
            continue
        with path.open("rb") as file:
            size = min(weight.part.bytes, path.stat().st_size)  # A damaged index may claim any size.
            for start in range(0, size, CHUNK_BYTES):
                content = _read(file, weight, start, min(start + CHUNK_BYTES, size))
                yield np.frombuffer(content, dtype, len(content) // dtype.itemsize).astype(wide)


def _read(file: io.BufferedReader, weight: _Weight, start: int, stop: int) -> bytes:
    """A range of a weight's bytes, from the runs that it lies in."""
    part = weight.part
    found = []
    while start < stop:
        run, within = divmod(start, part.run)
        length = min(part.run - within, stop - start)
        file.seek(weight.variable.offset + part.start + run * part.stride + within)
        found.append(file.read(length))
        start += length
    return b"".join(found)

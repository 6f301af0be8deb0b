"""How the weights differ between two versions: which have changed, and which most."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxship.core import Array, DType, dtypes
from jaxship.core.sources import CHUNK_BYTES
from jaxship.formats import SavedModel, checksum, joined_weights, tensors
from jaxship.formats.joined_weights import Part
from jaxship.formats.wire_pb2 import BundleEntryProto
from jaxship.release.compatibility import Change

MAX_NAMED = 3
"""How many weights a message names."""
# An export keeps the shape of a weight that has no more elements than this.
_SMALL_ELEMENTS = 2**12
_LAYER = re.compile(r"(?P<stack>.+)\[\d+\]")


class _Piece(NamedTuple):
    """A variable, or a part of one."""

    variable: BundleEntryProto
    part: Part


class _Weight(NamedTuple):
    """A stored weight. It is in one piece, or it is a stack with a piece for each layer."""

    shape: tuple[int, ...]
    crc32c: int
    pieces: Sequence[_Piece]

    @property
    def dtype(self) -> int:
        return self.pieces[0].variable.dtype

    @property
    def bytes(self) -> int:
        return sum(piece.part.bytes for piece in self.pieces)

    @property
    def type(self) -> str:
        return f"{dtypes.describe_enum(self.dtype)}{list(self.shape)}"


def _both(before: SavedModel, after: SavedModel) -> tuple[dict[str, _Weight], dict[str, _Weight]]:
    """The weights of two models, under names that can be compared."""
    old = _weights(before)
    new = _weights(after)
    return _stacked_as(old, new), _stacked_as(new, old)


def _weights(model: SavedModel) -> dict[str, _Weight]:
    """A model's weights by name, however they are grouped into variables."""
    joined = joined_weights.read(model)
    weights = {}
    for name, entry in model.variables.items():
        shape = tuple(tensors.shape_of(entry.shape))
        whole = Part(name, shape, entry.size, start=0, run=entry.size, stride=entry.size, crc32c=entry.crc32c)
        for part in joined.get(name, [whole]):
            weights[part.name] = _Weight(part.shape, part.crc32c, [_Piece(entry, part)])
    return dict(sorted(weights.items()))


def _stacked_as(weights: Mapping[str, _Weight], others: Mapping[str, _Weight]) -> dict[str, _Weight]:
    """These weights, with layers such as `kernel[07]` in one stack where the others have that stack whole."""
    names_by_stack = defaultdict(list)
    for name in weights:
        layer = _LAYER.fullmatch(name)
        if layer and name not in others and _is_part_of(layer["stack"], others) and layer["stack"] not in weights:
            names_by_stack[layer["stack"]].append(name)
    result = dict(weights)
    for stack, names in names_by_stack.items():
        if len({weights[name].type for name in names}) == 1:
            result[stack] = _stack([result.pop(name) for name in names])
    result = dict(sorted(result.items()))
    return result if result.keys() == weights.keys() else _stacked_as(result, others)


def _is_part_of(name: str, weights: Mapping[str, _Weight]) -> bool:
    """Whether a name is that of a weight, or of a block of its layers."""
    layer = _LAYER.fullmatch(name)
    return name in weights or (layer is not None and _is_part_of(layer["stack"], weights))


def _stack(layers: Sequence[_Weight]) -> _Weight:
    crc = 0
    for layer in layers:
        crc = checksum.joined(crc, checksum.unmask(layer.crc32c), layer.bytes)
    pieces = [piece for layer in layers for piece in layer.pieces]
    return _Weight((len(layers), *layers[0].shape), checksum.mask(crc), pieces)


def _are_comparable(old: _Weight, new: _Weight) -> bool:
    """Whether two weights have one type, or differ as a large kernel does from the matrix that it is stored as."""
    if old.type == new.type:
        return True
    elements = math.prod(old.shape)
    if old.dtype != new.dtype or elements != math.prod(new.shape) or elements <= _SMALL_ELEMENTS:
        return False
    return len(old.shape) != len(new.shape) or old.crc32c == new.crc32c


def summary(before: SavedModel, after: SavedModel) -> list[Change]:
    """The weights that are added, removed, reshaped and changed. Only their checksums are read."""
    old, new = _both(before, after)
    reshaped = []
    changed = []
    for name in old:
        if name not in new:
            continue
        if not _are_comparable(old[name], new[name]):
            reshaped.append(f"{name} ({old[name].type} to {new[name].type})")
        elif old[name].crc32c != new[name].crc32c:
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
    old_weights, new_weights = _both(before, after)
    found = []
    for name, old in old_weights.items():
        new = new_weights.get(name)
        if new is None or new.crc32c == old.crc32c:
            continue
        if not _are_comparable(old, new) or new.bytes != old.bytes:
            continue
        dtype = dtypes.from_enum(old.dtype)
        if dtype is None or not dtypes.is_numeric(dtype):
            continue
        layer_bytes = max(dtype.itemsize, math.gcd(*(piece.part.bytes for piece in (*old.pieces, *new.pieces))))
        old_chunks = _chunks(old_files, old, dtype, layer_bytes)
        new_chunks = _chunks(new_files, new, dtype, layer_bytes)
        found.append((name, _relative_change(old_chunks, new_chunks)))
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


def _chunks(files: Mapping[str, Path], weight: _Weight, dtype: DType, layer_bytes: int) -> Iterator[Array]:
    """A weight's values in double precision, in chunks whose sizes do not depend on how it is stored."""
    wide = complex if dtype.kind == "c" else float
    for piece in weight.pieces:
        for content in _contents(files, piece, layer_bytes):
            yield np.frombuffer(content, dtype, len(content) // dtype.itemsize).astype(wide)


def _contents(files: Mapping[str, Path], piece: _Piece, layer_bytes: int) -> Iterator[bytes]:
    """The bytes of a piece, in chunks that each lie within one layer."""
    shard = f"variables/variables.data-{piece.variable.shard_id:05}"
    for name, path in files.items():
        if not name.startswith(shard):
            continue
        with path.open("rb") as file:
            size = min(piece.part.bytes, path.stat().st_size)  # A damaged index may claim any size.
            for layer in range(0, size, layer_bytes):
                end = min(layer + layer_bytes, size)
                for start in range(layer, end, CHUNK_BYTES):
                    yield _read(file, piece, start, min(start + CHUNK_BYTES, end))


def _read(file: io.BufferedReader, piece: _Piece, start: int, stop: int) -> bytes:
    """A range of a piece's bytes, from the runs that it lies in."""
    part = piece.part
    found = []
    while start < stop:
        run, within = divmod(start, part.run)
        length = min(part.run - within, stop - start)
        file.seek(piece.variable.offset + part.start + run * part.stride + within)
        found.append(file.read(length))
        start += length
    return b"".join(found)

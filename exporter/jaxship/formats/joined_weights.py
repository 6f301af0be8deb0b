"""`assets.extra/jaxship_weights.json`: the weights that share a variable, with their names and their places in it.

TensorFlow does not read it. With it, a model's weights can be listed and compared by name however they are grouped.
"""

import json
import math
from collections.abc import Mapping, Sequence

import msgspec

from jaxship.core import JaxshipError, dtypes
from jaxship.formats.reader import MAX_INDEX_BYTES, SavedModel
from jaxship.formats.wire_pb2 import BundleEntryProto

FILE = "assets.extra/jaxship_weights.json"


class Part(msgspec.Struct, frozen=True):
    """A weight in a variable. Its bytes lie in runs of `run`, the first at `start` and each further `stride` later."""

    name: str
    shape: tuple[int, ...]
    bytes: int
    start: int
    run: int
    stride: int
    crc32c: int
    """The checksum that the bundle's index would hold if it were a variable of its own."""


def encode(parts: Mapping[str, Sequence[Part]]) -> bytes:
    """The file, for the parts of each variable that has any."""
    return json.dumps(msgspec.to_builtins(parts)).encode() + b"\n"


def read(model: SavedModel) -> dict[str, list[Part]]:
    """The parts of each of a model's variables that has any."""
    if not model.has(FILE):
        return {}
    corrupt = f"{model.folder / FILE} is corrupt"
    try:
        found = msgspec.convert(json.loads(model.read(FILE, MAX_INDEX_BYTES)), dict[str, list[Part]])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise JaxshipError(f"{corrupt}: {str(error)[:200]}") from None
    described = {}
    for name, entry in model.variables.items():
        parts = found.get(name)
        if not parts:
            continue
        if sum(part.bytes for part in parts) != entry.size or not all(_fits(part, entry) for part in parts):
            raise JaxshipError(f"{corrupt}: its weights do not fit variable {name!r}")
        described[name] = parts
    return described


def _fits(part: Part, entry: BundleEntryProto) -> bool:
    dtype = dtypes.from_enum(entry.dtype)
    if dtype is None or part.start < 0 or not 0 < part.run <= min(part.stride, part.bytes) or part.bytes % part.run:
        return False
    end = part.start + (part.bytes // part.run - 1) * part.stride + part.run
    return end <= entry.size and part.bytes == math.prod(part.shape) * dtype.itemsize

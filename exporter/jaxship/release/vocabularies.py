"""How the vocabularies of two versions differ, and the requests on which that shows."""

import io
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from jaxship.core import Array, DType, dtypes, samples
from jaxship.core.coverage import MAX_REQUESTS, Coverage
from jaxship.formats import SavedModel
from jaxship.formats.manifest import LookupInfo, SignatureInfo
from jaxship.release.compatibility import Change

_MAX_FILE_BYTES = 2**32
_MOST_ROWS = 1024
_FEW_REQUESTS = 4
_UNKNOWN_VALUES = 256


def changed(old: SignatureInfo, new: SignatureInfo) -> dict[str, tuple[LookupInfo, LookupInfo]]:
    """The lookups that both versions of a signature have, and that give some value another id."""
    pairs = {name: (was, new.lookups[name]) for name, was in old.lookups.items() if name in new.lookups}
    return {name: (was, now) for name, (was, now) in pairs.items() if was != now}


def changes(before: SavedModel, after: SavedModel) -> list[Change]:
    """Each input whose vocabulary, or whose rule for other values, has changed."""
    found = set()
    for name in before.signatures.keys() & after.signatures.keys():
        for was, now in changed(before.signatures[name], after.signatures[name]).values():
            if was.file != now.file:
                found.add(f"the vocabulary of input {was.input!r} has changed")
            if was.rule != now.rule:
                found.add(f"input {was.input!r} had {was.rule}, and has {now.rule}")
    return [Change("vocabulary", description) for description in sorted(found)]


def requests(
    before: SavedModel,
    after: SavedModel,
    lookups: tuple[LookupInfo, LookupInfo],
    coverage: Coverage,
    *,
    thorough: bool,
) -> Iterator[Mapping[str, Array]]:
    """Requests in which each row holds one value whose id may have changed, since a mean of many could hide it."""
    was, now = lookups
    name = was.input
    if name not in coverage.request.inputs:
        return
    base = samples.resized(coverage.template, coverage.request, coverage.many_rows(1, _MOST_ROWS))
    shape = base[name].shape
    if not base[name].size:
        return
    rows = shape[0] if shape else 1
    most = rows * (MAX_REQUESTS if thorough else _FEW_REQUESTS)
    entries = _moved_entries(_content(before, was), _content(after, now), was.rule == now.rule, most)
    values = _as_sent(entries, base[name].dtype)
    for start in range(0, len(values), rows):
        column = values.take(range(start, start + rows), mode="wrap").reshape(shape[:1] + (1,) * len(shape[1:]))
        yield base | {name: np.broadcast_to(column, shape).copy()}


def _content(model: SavedModel, lookup: LookupInfo) -> bytes:
    return b"" if lookup.file is None else model.read(f"assets/{lookup.file}", _MAX_FILE_BYTES)


def _moved_entries(old: bytes, new: bytes, has_same_rule: bool, most: int) -> list[bytes]:
    """The entries on each line that differs, or about `most` of them at even steps. A new rule may move any."""

    def differing() -> Iterator[bytes]:
        for was, now in itertools.zip_longest(io.BytesIO(old), io.BytesIO(new)):
            if was != now or not has_same_rule:
                yield from (line.removesuffix(b"\n") for line in (was, now) if line)

    step = sum(1 for _ in differing()) // most + 1
    unknown = [] if has_same_rule else [b"%d" % -number for number in range(_UNKNOWN_VALUES)]
    return list(dict.fromkeys([*unknown, *itertools.islice(differing(), 0, None, step)]))


def _as_sent(entries: list[bytes], dtype: DType) -> Array:
    if dtype == dtypes.STRING:
        return np.array(entries, dtype)
    numbers = [int(entry) % 2**64 for entry in entries if entry.removeprefix(b"-").isdigit() and len(entry) <= 20]
    return np.array(numbers, np.uint64).astype(np.int64).astype(dtype)

"""The requests that the benchmarks send: one for each shape, or a mix such as real clients make."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxship.core import Array, UsageError, dtypes, samples, suggest
from jaxship.core.buckets import parse_buckets
from jaxship.core.names import warmup_signature
from jaxship.formats import Probe, SavedModel, layout, stored_buckets
from jaxship.formats.manifest import SignatureInfo
from jaxship.serve import compiles
from jaxship.verification import replay

_DRAWS = 256
"""How many requests a mix has. A model without buckets keeps each shape, and some hundreds more can crash a server."""
_MOST_BYTES = 2**28
"""A mix of large requests has fewer, since all of them are held in memory."""
_LARGEST_REQUEST_BYTES = 2**26
"""Bounds that allow a larger request than this were not written for real traffic."""
_USUAL_LENGTH = 128
_USUAL_ROWS = 32
"""How far a length, and a number of rows, go where neither a constraint nor a bucket says."""
_MOST_SIZES = 2**17
"""A dimension that may take more sizes than this counts as unbounded."""
_SECOND_CHOICES = 32
"""How many sizes are drawn for a dimension, in case the first breaks a constraint that it shares with another."""


def by_shape(model: SavedModel, signatures: Sequence[str], sizes: Mapping[str, Sequence[int]]) -> list[Probe]:
    """One request for each combination of `sizes`. Without any, the warmup requests, which are one for each bucket."""
    aliases = model.manifest.aliases if model.manifest else {}
    names = set()
    for signature in signatures:
        name = aliases.get(signature, signature)
        if not model.signatures[name].takes_synthetic:
            name = warmup_signature(name)
        names.add(name)

    probes = [probe for probe in model.records(layout.WARMUP) if probe.signature in names]
    if not probes:
        probes = [probe for probe in replay.unanswered_probes(model) if probe.signature in names]
    if sizes:
        return _at_sizes(model, probes, sizes)
    return distinct(probes)


def mixed(model: SavedModel, signature: str, sizes: Mapping[str, Sequence[int]]) -> list[Probe]:
    """Requests at the given sizes. Without any, at random sizes, which do not favour the buckets or the warm shapes.

    A request has one row, unless its rows are all that can vary.
    """
    if sizes:
        return by_shape(model, [signature], sizes)

    template = by_shape(model, [signature], {})[0]
    draw = random.Random(0)
    if model.entrances[template.signature].tokenized:
        requests = _of_mixed_texts(model, template, draw)
    else:
        requests = _of_mixed_sizes(model, template, draw)

    probes = []
    total_bytes = 0
    for inputs in itertools.islice(requests, _DRAWS):
        probes.append(Probe(template.signature, inputs))
        total_bytes += sum(array.nbytes for array in inputs.values())
        if total_bytes > _MOST_BYTES:
            break
    return probes


def distinct(probes: Iterable[Probe]) -> list[Probe]:
    """The first request of each signature and shape. Texts of other lengths count as another shape."""
    first: dict[object, Probe] = {}
    for probe in probes:
        shapes = frozenset((name, _extent(array)) for name, array in probe.inputs.items())
        first.setdefault((probe.signature, shapes), probe)
    return list(first.values())


def _extent(array: Array) -> tuple[int, ...]:
    if array.dtype == dtypes.STRING:
        return (*array.shape, max(map(len, array.flat), default=0))
    return tuple(array.shape)


def _at_sizes(model: SavedModel, probes: Sequence[Probe], sizes: Mapping[str, Sequence[int]]) -> list[Probe]:
    """Each signature's first request, resized to every valid combination of `sizes`."""
    templates: dict[str, Probe] = {}
    for probe in probes:
        templates.setdefault(probe.signature, probe)
    specs = {signature: model.entrances[signature].request for signature in templates}

    grid = parse_buckets(sizes, None)
    known: set[str] = set()
    for spec in specs.values():
        known.update(spec.variables)
    for name in sizes:
        if name not in known:
            raise UsageError(f"the model has no dimension {name!r} (it has {sorted(known)}){suggest(name, known)}")
    grid.validate(list(specs.values()))

    resized = []
    for signature in sorted(templates):
        inputs = templates[signature].inputs
        spec = specs[signature]
        for combination in grid.combinations(spec, samples.sizes_of(inputs, spec)):
            resized.append(Probe(signature, samples.resized(inputs, spec, combination)))
    return resized


def _of_mixed_sizes(model: SavedModel, template: Probe, draw: random.Random) -> Iterator[dict[str, Array]]:
    """Endless copies of a request, each at random sizes."""
    info = model.entrances[template.signature]
    rows = compiles.row_dimensions(info)
    lengths = [name for name in info.request.variables if name not in rows]
    choices = {}
    for name in info.request.variables:
        choices[name] = _possible_sizes(info, name, _USUAL_ROWS if name in rows else _USUAL_LENGTH)
        if lengths and name in rows:
            choices[name] = choices[name][:1]
    choices = _of_sendable_requests(info, choices)

    while True:
        wishes = {}
        for name, sizes in choices.items():
            if name in lengths:
                wishes[name] = draw.choices(sizes, k=_SECOND_CHOICES)
            else:
                wishes[name] = [_mostly_small(sizes, draw)]
        if model.manifest is None:  # Its graph does not say which dimensions must be equal.
            for alike in (rows, lengths):
                for name in alike:
                    wishes[name] = wishes[alike[0]]
        yield samples.resized(template.inputs, info.request, next(info.request.sizes(wishes)))


def _of_mixed_texts(model: SavedModel, template: Probe, draw: random.Random) -> Iterator[dict[str, Array]]:
    """Endless requests of one text, each of a random number of tokens."""
    outer = model.entrances[template.signature]
    one_row = next(outer.request.sizes({}))
    inputs = samples.resized(template.inputs, outer.request, one_row)

    inner = model.entrances[stored_buckets.inner_signature(model, template.signature)]
    rows = compiles.row_dimensions(inner)
    longest = [_possible_sizes(inner, name, _USUAL_LENGTH)[-1] for name in inner.request.variables if name not in rows]
    most_tokens = max(longest, default=_USUAL_LENGTH)
    while True:
        words = max(1, draw.randint(1, most_tokens) - compiles.SPECIAL_TOKENS)
        yield inputs | {"text": np.full_like(inputs["text"], b"the " * words)}


def _possible_sizes(info: SignatureInfo, name: str, usual: int) -> list[int]:
    """The sizes that clients may give a dimension: up to its bound, or else its last bucket, or else `usual` more."""
    request = info.request
    bounded = request.values_of(name, 0, _MOST_SIZES)
    if bounded:
        return bounded
    least = next(request.sizes({}))[name]
    most = least + usual - 1
    if info.buckets.get(name):
        most = info.buckets[name][-1]
    stride = max(1, most // _MOST_SIZES)
    allowed = [size for size in range(least, most + 1, stride) if stored_buckets.allows(request, name, size)]
    return allowed or [least]


def _of_sendable_requests(info: SignatureInfo, choices: Mapping[str, list[int]]) -> dict[str, list[int]]:
    """The choices of each dimension, with the widest halved until the largest request is not too large."""
    kept = dict(choices)
    while kept:
        largest = {name: sizes[-1] for name, sizes in kept.items()}
        widest = max(kept, key=lambda name: len(kept[name]))
        if info.request.nbytes(largest) <= _LARGEST_REQUEST_BYTES or len(kept[widest]) == 1:
            break
        kept[widest] = kept[widest][: len(kept[widest]) // 2]
    return kept


def _mostly_small(sizes: Sequence[int], draw: random.Random) -> int:
    """One of the ascending `sizes`, such that each doubling of their number is as likely as the next."""
    place = int((len(sizes) + 1) ** draw.random())
    return sizes[place - 1]

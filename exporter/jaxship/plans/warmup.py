"""Warmup requests. They compile every bucket before traffic, and make a model that cannot run fail its load."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxship.core import JaxshipError, RequestSpec, dtypes, samples
from jaxship.core.buckets import MAX_WARMUP_RECORDS, Buckets
from jaxship.core.names import warmup_signature
from jaxship.formats import Probe
from jaxship.lower.compiled import Entry
from jaxship.reference import stand_ins
from jaxship.reference.answers import Arrays
from jaxship.reference.trials import Trials
from jaxship_versions import Stamp


@dataclass(frozen=True)
class Warmup:
    """How one signature is warmed."""

    entry: Entry
    buckets: Buckets
    template: Arrays | None
    """A request that its processors take, to be resized for each bucket. None if we could not make one up."""

    @property
    def skips_stages(self) -> bool:
        """Whether some buckets can be reached only around the processors."""
        return self.template is None or hidden_by_preprocessor(self.entry, self.buckets)

    @functools.cached_property
    def count(self) -> int:
        """How many requests it takes."""
        through_the_preprocessor = 1 if self.template is not None and self.skips_stages else 0
        return through_the_preprocessor + len(_shapes(self.entry.trace.inputs.request, self.buckets, {}))

    def requests(self, *, backwards: bool = False) -> Iterator[Probe]:
        """The warmup requests: one for each combination of buckets, from the smallest unless `backwards`."""
        entry = self.entry
        step = -1 if backwards else 1
        inner = entry.trace.inputs.request
        if self.template is None:
            for sizes in _shapes(inner, self.buckets, {})[::step]:
                yield Probe(inner_name(entry), samples.ones(inner, sizes) | entry.bare_defaults)
            return
        outer_shapes = _shapes(entry.request, self.buckets, samples.sizes_of(self.template, entry.request))
        if not (entry.pre and self.skips_stages):
            for sizes in outer_shapes[::step]:
                yield Probe(entry.trace.name, samples.resized(self.template, entry.request, sizes))
            return
        first = Probe(entry.trace.name, samples.resized(self.template, entry.request, outer_shapes[0]))
        yield first
        made = entry.pre.call(first.inputs)
        made = {name: _compact(made[name]) for name in inner.inputs}
        for sizes in _shapes(inner, self.buckets, samples.sizes_of(made, inner))[::step]:
            yield Probe(inner_name(entry), samples.resized(made, inner, sizes))


def requests(warmups: Sequence[Warmup], stamp: Stamp, *, has_queues: bool) -> Iterator[Probe]:
    """A model's warmup requests. They can be large, so each is made as it is needed.

    On a GPU each compile evicts the CUDA graphs of the shapes before it, so all are sent again after the last. Queues
    are warmed by the second round too, since the first goes around them. The second goes backwards, so that a server
    which warms on several threads waits for the last compiles before it sends the others again.
    """
    count = sum(each.count for each in warmups)
    rounds = [each.requests() for each in warmups]
    if has_queues or ("cuda" in stamp.platforms and count > 1):
        rounds += [each.requests(backwards=True) for each in reversed(warmups)]
    return itertools.islice(itertools.chain.from_iterable(rounds), MAX_WARMUP_RECORDS)


def _shapes(request: RequestSpec, buckets: Buckets, others: Mapping[str, int]) -> list[dict[str, int]]:
    """The sizes to warm. If the constraints allow no combination of buckets, there is still one."""
    return list(buckets.combinations(request, others)) or [next(request.sizes({}))]


def _compact(array: np.ndarray) -> np.ndarray:
    """An array that holds one value, in the form that takes no room at any size."""
    if array.size and array.tobytes() == array.flat[:1].tobytes() * array.size:
        return np.broadcast_to(array.flat[:1].reshape(()), array.shape)
    return array


def inner_name(entry: Entry) -> str:
    """The name of a signature's way around its stages."""
    return entry.bare_name or warmup_signature(entry.trace.name)


def hidden_by_preprocessor(entry: Entry, buckets: Buckets) -> bool:
    """Whether some bucket depends on what a request holds, so that no request can be made to reach it."""
    return not set(buckets.of(entry.trace.inputs.request)) <= set(entry.request.variables)


def plan(trials: Trials, buckets: Buckets, *, store_examples: bool) -> Warmup:
    """Choose the request that a signature is warmed with. It is the user's own only with `store_examples`."""
    entry = trials.entry
    if store_examples and trials.given:
        return Warmup(entry, buckets, trials.given[0])
    for template in _synthetic_requests(entry):
        if _passes_the_processors(template, trials, buckets):
            return Warmup(entry, buckets, template)
    return Warmup(entry, buckets, None)


def _synthetic_requests(entry: Entry) -> Iterator[Arrays]:
    """Requests to try on a signature's processors, in order of preference."""
    request = entry.request
    sizes = next(request.sizes({}))
    ones = samples.ones(request, sizes)
    empty_strings = {name: np.full(x.shape, b"", x.dtype) for name, x in ones.items() if x.dtype == dtypes.STRING}
    yield from stand_ins.examples(entry)
    for arrays in (ones, samples.seeded(request, sizes, gentle=True), ones | empty_strings):
        yield arrays | dict(entry.defaults)


def _resized(template: Arrays, entry: Entry, buckets: Buckets) -> Iterator[Mapping[str, np.ndarray]]:
    for sizes in _shapes(entry.request, buckets, samples.sizes_of(template, entry.request)):
        yield samples.resized(template, entry.request, sizes)


def _passes_the_processors(template: Arrays, trials: Trials, buckets: Buckets) -> bool:
    """Whether the processors take `template` at every bucket. A warmup request that fails would fail the load."""
    entry = trials.entry
    if not entry.stages:
        return True
    try:
        for number, arrays in enumerate(_resized(template, entry, buckets)):
            if entry.pre:
                samples.sizes_of(entry.pre.call(arrays), entry.trace.inputs.request)
            # Only JAX can tell what a postprocessor would get. With examples, its weights have been read anyway.
            if entry.post and trials.given and number == 0:
                trials.answer(arrays)
    except JaxshipError:
        return False
    return True

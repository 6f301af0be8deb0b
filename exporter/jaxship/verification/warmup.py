"""Warmup requests. They compile every bucket before traffic, and make a model that cannot run fail its load."""

from collections.abc import Iterable, Iterator

from jaxship.core import JaxshipError, samples
from jaxship.core.buckets import Buckets
from jaxship.formats import Probe
from jaxship.verification.trials import Trials


def requests(signatures: Iterable[Trials], buckets: Buckets) -> Iterator[Probe]:
    """One per signature and combination of buckets, from the signature's first example, or all ones."""
    for trials in signatures:
        name, entry, examples = trials.name, trials.entry, trials.examples
        request = entry.request
        others = samples.sizes_of(examples[0], request) if examples else {}
        for sizes in buckets.combinations(request, others):
            if examples:
                yield Probe(name, samples.resized(examples[0], request, sizes))
                continue
            arrays = samples.ones(request, sizes) | dict(entry.defaults)
            if entry.pre:
                try:
                    entry.pre.call(arrays)
                except JaxshipError as error:
                    raise JaxshipError(
                        f"signature {name!r} needs an example to warm up with: made-up inputs fail\n  {error}",
                        fix="pass --example",
                    ) from None
            yield Probe(name, arrays)

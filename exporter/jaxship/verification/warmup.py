"""Warmup requests. They compile every bucket before traffic, and make a model that cannot run fail its load."""

from collections.abc import Iterator

from jaxship.assemble.compiled import Compiled
from jaxship.core import JaxshipError, samples
from jaxship.core.buckets import Buckets
from jaxship.formats import Probe
from jaxship.verification.trials import Trials


def requests(compiled: Compiled, buckets: Buckets, trials: Trials) -> Iterator[Probe]:
    """One per signature and combination of buckets, from the signature's first example, or all ones."""
    for name, entry in compiled.entries.items():
        request, examples = entry.request, trials.examples[name]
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

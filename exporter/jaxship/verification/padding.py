"""Padding can change a model's answer, so JAX is asked with it and without it before buckets are accepted."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from jaxship.assemble.compiled import Compiled
from jaxship.core import Array, JaxshipError, RequestSpec, dtypes, samples
from jaxship.core.buckets import Buckets
from jaxship.core.compare import compare
from jaxship.core.sources import block
from jaxship.verification.trials import Trials


def require_harmless(compiled: Compiled, buckets: Buckets, trials: Trials) -> None:
    for name, entry in compiled.entries.items():
        request, outputs = entry.trace.inputs.request, entry.trace.outputs
        for sizes in _sizes_that_pad(request, buckets):
            padded, fill = buckets.padded(request, sizes), buckets.fill(request)
            changed = [variable for variable in sizes if padded[variable] != sizes[variable]]
            where = ", ".join(f"{variable} from {sizes[variable]} to {padded[variable]}" for variable in changed)
            for key, spec in (*request.inputs.items(), *outputs.items()):
                if any(big < small for big, small in zip(spec.shape(padded), spec.shape(sizes))):
                    raise JaxshipError(f"signature {name!r} cannot be padded: {key!r} ({spec}) shrinks with {where}")
            for arrays in _requests(name, request, sizes, trials):
                widened = {
                    key: _pad(array, request.inputs[key].shape(padded), fill.get(key, 0))
                    for key, array in arrays.items()
                }
                answer = trials.core(name, widened)
                trimmed = {key: block(answer[key], map(slice, spec.shape(sizes))) for key, spec in outputs.items()}
                if mismatch := compare(
                    trimmed, trials.core(name, arrays), trials.tolerance(name), "no padding"
                ).mismatch:
                    raise JaxshipError(
                        f"padding changes the answer of signature {name!r}\n  with {where}, {mismatch}",
                        fix="mask the padding in the function, choose a neutral --pad-value, or drop "
                        f"--bucket {changed[0]}; "
                        "if these made-up inputs are unlike real ones, pass --example",
                    )


def _requests(
    name: str, request: RequestSpec, sizes: Mapping[str, int], trials: Trials
) -> Iterator[Mapping[str, Array]]:
    """The example, and floats of each sign, which give away a padded mean, maximum or minimum.

    Made-up integers are 0 or 1, which are valid as masks, lengths and indices alike. Masks stay as they are.
    """
    positive = samples.seeded(request, sizes, gentle=True)
    given = trials.core_request(name, sizes) if trials.examples[name] else positive
    masks = [key for key, x in given.items() if "mask" in key.lower() or (x.any() and np.isin(x, (0, 1)).all())]
    floats = [key for key, x in given.items() if dtypes.is_inexact(x.dtype) and key not in masks]
    yield given
    if trials.examples[name] and floats:
        yield given | {key: positive[key] for key in floats}
    others = given if trials.examples[name] else {key: np.ones_like(x) for key, x in given.items()}
    yield others | {key: -positive[key] for key in floats}


def _pad(array: Array, shape: tuple[int, ...], value: object) -> Array:
    padded = np.full(shape, value, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _sizes_that_pad(request: RequestSpec, buckets: Buckets) -> Iterator[Mapping[str, int]]:
    """For each dimension, the least and the most padding in its first bucket that has room for any.

    The other dimensions are small, and padded too where they happen to be.
    """
    edges, seen = buckets.of(request), []
    others = {name: 2 + index for index, name in enumerate(request.variables)}
    others |= {name: next((e for e in sizes if e > 1), 1) for name, sizes in edges.items()}
    for name, sizes in edges.items():
        for low, high in itertools.pairwise((0, *sizes)):
            inside = range(low + 1, high)
            # A size of 1 hides mixing along the axis, so it comes last.
            orders = [
                [*(s for s in order[:1024] if s > 1), *([1] if low == 0 and high > 1 else [])]
                for order in (inside, inside[::-1])
            ]
            candidates = (samples.sizes_where(request, {name: order}, others) for order in orders)
            found = [
                next((s for s in itertools.islice(c, 5000) if buckets.padded(request, s) != s), None)
                for c in candidates
            ]
            for choice in filter(None, found):
                if choice not in seen:
                    seen.append(choice)
                    yield choice
            if any(choice and choice[name] > 1 for choice in found):
                break

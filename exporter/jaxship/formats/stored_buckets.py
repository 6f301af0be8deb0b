"""What a stored model's buckets do to a request: the sizes that it runs at, and how much of that is padding."""

import itertools
import math
from collections.abc import Mapping

from jaxship.core import RequestSpec
from jaxship.core.buckets import Buckets
from jaxship.core.names import IDS_SIGNATURE, warmup_signature
from jaxship.formats.inspection import Waste
from jaxship.formats.manifest import SignatureInfo
from jaxship.formats.reader import SavedModel

_SIZES_TRIED = 1024
"""How far past a bucket to look for a size that the constraints allow."""


def inner_signature(model: SavedModel, signature: str) -> str:
    """The signature that takes the JAX function's own inputs: the way around this one's processors, or itself."""
    if model.manifest:
        signature = model.manifest.aliases.get(signature, signature)
    if warmup_signature(signature) in model.entrances:
        return warmup_signature(signature)
    takes_text = signature in model.entrances and model.entrances[signature].tokenized
    if takes_text and IDS_SIGNATURE in model.entrances:
        return IDS_SIGNATURE
    return signature


def edges(info: SignatureInfo) -> dict[str, tuple[int, ...]]:
    """Every size that each dimension is rounded up to, in ascending order: its buckets, and the sizes past them."""
    found = {}
    for name, buckets in info.buckets.items():
        sizes = {size for size in [*buckets, *info.overflow.get(name, ())] if size > 0}
        if sizes:
            found[name] = tuple(sorted(sizes))
    return found


def padded(info: SignatureInfo, sizes: Mapping[str, int]) -> dict[str, int]:
    """The sizes that a request of `sizes` runs at."""
    rounding = edges(info)
    sizes = dict(sizes)
    if info.batched in sizes and info.buckets.get(info.batched):
        # More rows than the last bucket holds are split into batches.
        sizes[info.batched] = min(sizes[info.batched], info.buckets[info.batched][-1])
    return Buckets(rounding).padded(info.request, sizes)


def allows(request: RequestSpec, name: str, size: int) -> bool:
    """Whether the constraints that name no other dimension let this one have `size`."""
    own = [constraint for constraint in request.constraints if constraint.variables == [name]]
    return all(constraint.holds({name: size}) for constraint in own)


def worst_waste(info: SignatureInfo, request: RequestSpec) -> Waste | None:
    """How much larger padding can make a request, or None if nothing is padded.

    `request` holds the inputs that are padded, which come after any preprocessor.
    """
    real = dict.fromkeys(request.variables, 1) | next(request.sizes({}), {})
    rounded = dict(real)
    by_dimension = {}
    for name, sizes in edges(info).items():
        real[name], rounded[name] = _worst_step(request, name, sizes)
        by_dimension[name] = rounded[name] / real[name]
    if not by_dimension:
        return None

    by_input = []
    for spec in request.inputs.values():
        elements = math.prod(spec.shape(real))
        if elements > 0:
            by_input.append(math.prod(spec.shape(rounded)) / elements)
    is_in_the_inputs = set(by_dimension) <= set(request.variables)
    if by_input and is_in_the_inputs:
        return Waste(by_dimension, max(by_input))
    return Waste(by_dimension, math.prod(by_dimension.values()))


def _worst_step(request: RequestSpec, name: str, sizes: tuple[int, ...]) -> tuple[int, int]:
    """The size above the first bucket that grows by the largest factor, and what it grows to."""
    steps = [(sizes[0], sizes[0])]
    for below, bucket in itertools.pairwise(sizes):
        candidates = range(below + 1, bucket)[:_SIZES_TRIED]
        smallest = next((size for size in candidates if allows(request, name, size)), bucket)
        steps.append((smallest, bucket))
    return max(steps, key=lambda step: step[1] / step[0])

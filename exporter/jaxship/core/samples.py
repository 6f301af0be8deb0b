"""Requests to try a model on: at which sizes, and with which values."""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxship.core import dtypes
from jaxship.core.dtypes import Array
from jaxship.core.specs import RequestSpec, TensorSpec


def varied_sizes(request: RequestSpec, covered: Sequence[Mapping[str, int]] = ()) -> list[dict[str, int]]:
    """More sizes, until each variable has taken two, as far as the constraints allow.

    Variables differ from each other and from 1 where they can, since equal sizes and ones hide mixed-up axes.
    """
    chosen = [dict(sizes) for sizes in covered]
    if not chosen:
        wishes = {name: [size] for name, size in _distinct_small_sizes(request).items()}
        chosen += itertools.islice(request.sizes(wishes), 1)
    for name in request.variables:
        taken = {sizes[name] for sizes in chosen}
        if len(taken) < 2:
            wishes = _wishes_to_vary(name, request.variables, chosen[0])
            chosen += itertools.islice(request.sizes(wishes, fixed=[name]), 1)
    return chosen[len(covered) :]


def _distinct_small_sizes(request: RequestSpec) -> dict[str, int]:
    return {name: 2 + position for position, name in enumerate(request.variables)}


def _wishes_to_vary(varied: str, names: Sequence[str], first: Mapping[str, int]) -> dict[str, list[int]]:
    """Sizes to try for each variable, none of which is its `first` size. The `varied` one gets the most."""
    wishes = {}
    for position, name in enumerate(names):
        start = 3 + 4 * position  # Each variable starts elsewhere, so that they differ.
        candidates = [*range(start, start + 33), first[name] + 1, 1]
        if name == varied:
            candidates += [*range(2, 1025), 2 * first[name]]
        wishes[name] = [size for size in candidates if size != first[name]]
    return wishes


def empty_sizes(request: RequestSpec) -> list[dict[str, int]]:
    """Sizes in which one variable is 0, for each that may be."""
    usual = _distinct_small_sizes(request)
    found: list[dict[str, int]] = []
    for name in request.variables:
        if request.may_be_empty(name):
            found += itertools.islice(sizes_where(request, {name: [0]}, usual), 1)
    return found


def sizes_where(
    request: RequestSpec, choices: Mapping[str, Sequence[int]], others: Mapping[str, int]
) -> Iterator[dict[str, int]]:
    """Valid sizes in which some variables take one of their `choices`, and the rest stay near `others`."""
    wishes: dict[str, Sequence[int]] = {name: [size] for name, size in others.items()}
    wishes.update(choices)
    return request.sizes(wishes, fixed=list(choices))


def seeded(request: RequestSpec, sizes: Mapping[str, int], *, gentle: bool = False, seed: int = 0) -> dict[str, Array]:
    """A request of random values, which depend only on the seed and on each input's name.

    `gentle` values are in the domain of nearly everything: floats in (0, 1), and integers 0 or 1. Masks always are.
    """
    arrays = {}
    for name, spec in request.inputs.items():
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        arrays[name] = _random(spec, sizes, gentle or "mask" in name.lower(), rng)
    return arrays


def _random(spec: TensorSpec, sizes: Mapping[str, int], gentle: bool, rng: np.random.Generator) -> Array:
    shape = spec.shape(sizes)
    if spec.dtype == dtypes.STRING:
        return np.full(shape, b"a", spec.dtype)
    if dtypes.is_inexact(spec.dtype):
        real, imaginary = rng.uniform(0.1, 0.9, (2, *shape)) if gentle else rng.standard_normal((2, *shape))
        if spec.dtype.kind == "c":
            return np.asarray(real + 1j * imaginary).astype(spec.dtype)
        return np.asarray(real).astype(spec.dtype)

    is_binary = gentle or spec.dtype.kind == "b"
    values = np.asarray(rng.integers(0, 2 if is_binary else 8, shape))
    if gentle and values.size:  # No row of a mask is empty.
        first_of_each_row = (..., 0) if shape else ()
        values[first_of_each_row] = 1
    return values.astype(spec.dtype)


def ones(request: RequestSpec, sizes: Mapping[str, int]) -> dict[str, Array]:
    """A request of ones that takes no memory, whatever its size."""
    arrays = {}
    for name, spec in request.inputs.items():
        one = np.array(b"1" if spec.dtype == dtypes.STRING else 1, spec.dtype)
        arrays[name] = np.broadcast_to(one, spec.shape(sizes))
    return arrays


def resized(example: Mapping[str, Array], request: RequestSpec, sizes: Mapping[str, int]) -> dict[str, Array]:
    """An example cut or repeated to other sizes, which keeps its values plausible."""
    return {name: _resized(array, request.inputs[name].shape(sizes)) for name, array in example.items()}


def _resized(array: Array, shape: tuple[int, ...]) -> Array:
    if array.size and not any(array.strides):  # One value, which takes no memory at any size.
        return np.broadcast_to(array.flat[:1].reshape(()), shape)
    for axis, size in enumerate(shape):
        if array.shape[axis] == size:
            continue
        if array.shape[axis] == 0:  # There is nothing to repeat.
            array = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
        else:
            array = np.take(array, np.arange(size), axis, mode="wrap")
    return array


def sizes_of(example: Mapping[str, Array], request: RequestSpec) -> dict[str, int]:
    """The variables' sizes in a request, or an error that names the input that does not fit."""
    return request.match({name: array.shape for name, array in example.items()})

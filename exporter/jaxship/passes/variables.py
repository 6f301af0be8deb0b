"""How each weight of the finished program is stored as a TensorFlow variable: under what name, and in what dtype."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxship.core import Array, DType, dtypes, regrouped
from jaxship.core.regrouped import Joined, Layer
from jaxship.core.sources import Bits, Converted, Source
from jaxship.ir.records import Program, Region


@dataclass(frozen=True)
class Variable:
    """A weight as it is stored."""

    name: str
    source: Source
    """The stored values."""
    dtype: DType
    """What the function computes with."""
    origin: Source
    """The weight that its values were in, before any were joined or split."""
    origin_regions: Sequence[Region]
    """The signatures at that point, where it is plain what each weight reaches. Their loops may be open."""
    parts: Sequence[Variable] = ()
    """If several weights share it, each as it would be stored alone. Their sources are the leaves of its own."""

    def restore(self, stored: jax.Array) -> jax.Array:
        """Turn the stored values into those that the function computes with."""
        if isinstance(self.source, Bits):
            return jax.lax.bitcast_convert_type(stored, self.dtype)
        return stored.astype(self.dtype)


def plan(program: Program, before_regrouping: Program) -> dict[Source, Variable]:
    """The variable for each weight of a program."""
    nested = program.nested_weights()
    names = _Names()
    regions = list(before_regrouping.regions.values())
    origins = set(before_regrouping.sources())

    @functools.cache
    def name_of(source: Source) -> str:
        """Layers are named after their stack, so those of two stacks with one name are told apart as the stacks are."""
        if isinstance(source, Layer):
            return names.take(name_of(source.stack) + source.subscript)
        return names.take(program.weight_name(source))

    def variable(source: Source, stored: Source) -> Variable:
        name = name_of(source)
        origin = source.stack if isinstance(source, Layer) and source not in origins else source
        if not isinstance(stored, Joined):
            return Variable(name, stored, source.dtype, origin, regions)
        parts = []
        for leaf, stored_leaf in zip(regrouped.leaves(source), regrouped.leaves(stored)):
            part = variable(leaf, stored_leaf)
            parts.append(dataclasses.replace(part, source=_Named(part.name, stored_leaf)))
        joined = stored.with_leaves(part.source for part in parts)
        return Variable(name, joined, source.dtype, origin, regions, parts)

    variables = {}
    for source in program.sources():
        if source in program.stored_as:
            stored = program.stored_as[source]
        else:
            stored = _in_a_tensorflow_type(source, is_nested=source in nested)
        variables[source] = variable(source, stored)
    return variables


class _Named(Source):
    """Another source, under the name that the artifact gives it."""

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.shape, source.dtype)
        self._source = source

    def chunks(self) -> Iterator[Array]:
        return self._source.chunks()


class _Names:
    """Hands out distinct names that a bundle can hold."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}

    def take(self, wish: str) -> str:
        # The bundle keeps the empty key for its header, and keys that start with NUL for slices.
        wish = wish.lstrip("\0") or "weight"
        name = wish
        while name in self._taken:
            self._counts[wish] = self._counts.get(wish, 1) + 1
            name = f"{wish}~{self._counts[wish]}"
        self._taken.add(name)
        return name


def _in_a_tensorflow_type(source: Source, *, is_nested: bool) -> Source:
    """A weight in a type that TensorFlow has. A nested one can only be restored by a plain conversion."""
    if dtypes.in_tensorflow(source.dtype):
        return source
    if dtypes.is_integer(source.dtype):
        return Converted(source, np.dtype(np.int8))
    if source.dtype.name.startswith("float8") and not is_nested:
        return Bits(source)
    return Converted(source, dtypes.BFLOAT16)

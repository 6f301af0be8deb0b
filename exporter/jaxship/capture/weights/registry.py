"""The weights of one export: each once, however many paths, signatures or closures reach it."""

from collections.abc import Hashable
from typing import Any

import jax

from jaxship.capture.weights import memory
from jaxship.core.sources import Converted, Source
from jaxship.jax_compat import jaxprs


class Weights:
    def __init__(self) -> None:
        # Holding each value keeps its identity from being reused.
        self._known: dict[Hashable, tuple[Any, Source]] = {}
        self._originals: dict[Source, Source] = {}
        self._names: dict[Source, str] = {}

    def __len__(self) -> int:
        return len(self._known)

    def add(self, value: Any, name: str, *, narrow: bool = True) -> Source:
        """The source for an array or a PRNG key's data. With `narrow`, in the dtype that JAX would give an argument."""
        key = memory.identity(value)
        if key not in self._known:
            memory.require_alive(value, name)
            data = jax.random.key_data(value) if is_key(value) else value
            original = source = data if isinstance(data, Source) else memory.source_of(data, name)
            dtype = jax.dtypes.canonicalize_dtype(original.dtype)
            if narrow and dtype != original.dtype:
                source = Converted(original, dtype, fix="export with --x64")
            self._known[key] = value, source
            self._originals[source], self._names[source] = original, name
        return self._known[key][1]

    def name(self, source: Source) -> str:
        """The first path that reached it."""
        return self._names.get(source, source.name)

    def original(self, source: Source) -> Source:
        """Before it was narrowed to 32 bits."""
        return self._originals[source]


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct) and bool(
        jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
    )


def key_implementation(value: Any) -> Any:
    """Which generator a PRNG key is for, whether it is in memory or in a file. None for anything else."""
    if isinstance(value, Source):
        return value.key_implementation
    return jaxprs.key_implementation(value.dtype) if is_key(value) else None

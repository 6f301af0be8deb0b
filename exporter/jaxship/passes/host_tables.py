"""A table that stays in host memory, in the type that it is stored in."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxship.core import Array, DType, Source, dtypes
from jaxship.core.options import INT8
from jaxship.core.sources import CHUNK_BYTES, Converted, pieces

_LEVELS = 127
_SHORTEST_QUANTIZED_ROW = 8  # In a shorter one, the scale takes much of what is saved.
_FIX_FOR_OVERFLOW = "store weights as bfloat16, which has the range of float32"


@dataclass(frozen=True)
class HostTable:
    """The arrays that a table is stored as. They are indexed alike."""

    name: str
    original: Source
    stored: Sequence[Source]
    """The table itself or a narrower copy; or else 8-bit levels, and a scale for each vector along the last axis."""

    def restore(self, rows: Sequence[jax.Array]) -> jax.Array:
        """The table's rows, from those of the stored arrays."""
        if len(rows) == 1:
            return rows[0].astype(self.original.dtype)
        levels, scales = rows
        return (levels.astype(np.float32) * scales).astype(self.original.dtype)


def stored_as(name: str, source: Source, dtype: DType | None) -> HostTable:
    """A table under `--weights-dtype`."""
    if dtype is None or not dtypes.is_float(source.dtype) or source.dtype.itemsize <= dtype.itemsize:
        return HostTable(name, source, [source])
    if dtype != INT8:
        return HostTable(name, source, [Converted(source, dtype, _FIX_FOR_OVERFLOW)])
    if len(source.shape) < 2 or source.shape[-1] < _SHORTEST_QUANTIZED_ROW:
        return HostTable(name, source, [source])
    return HostTable(name, source, [_Levels(source), _Scales(source)])


class _Levels(Source):
    """A table as whole multiples of its rows' scales."""

    def __init__(self, table: Source) -> None:
        super().__init__(table.name, table.shape, INT8)
        self._table = table

    def chunks(self) -> Iterator[Array]:
        for rows, scales in _with_scales(self._table):
            with np.errstate(invalid="ignore"):  # A row that is not finite shows in its scale.
                levels = np.rint(rows / scales).astype(np.int8)
            yield levels


class _Scales(Source):
    """The scale of each row. They are worked out as they are read, since a large table has very many."""

    def __init__(self, table: Source) -> None:
        super().__init__(table.name, (*table.shape[:-1], 1), np.dtype(np.float32))
        self._table = table

    def chunks(self) -> Iterator[Array]:
        return (scales for _, scales in _with_scales(self._table))


def _with_scales(table: Source) -> Iterator[tuple[Array, Array]]:
    count = math.prod(table.shape[:-1])
    width = table.shape[-1]
    step = max(1, CHUNK_BYTES // (width * table.dtype.itemsize))
    for piece in pieces(table, ((min(step, count - start), width) for start in range(0, count, step))):
        rows = piece.astype(np.float32, copy=False)
        largest = np.abs(rows).max(-1, keepdims=True)
        yield rows, np.maximum(largest / np.float32(_LEVELS), np.finfo(np.float32).tiny)

"""Sources that regroup the values of others: several weights as one, or a stack rearranged or split into layers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxship.core.dtypes import Array
from jaxship.core.sources import CHUNK_BYTES, Source, array_chunks, boxes, pieces

# Layers that do not lie one after another are gathered this much at a time, with one reading of their stack for each.
_GATHERED_BYTES = 2**26


class Place(NamedTuple):
    """Where a weight lies in a joined one, in elements. It is in runs of one length, at equal distances."""

    start: int
    run: int
    stride: int


class Joined(Source):
    """Weights of one type, concatenated along `axis`. With no axis they are flattened first, and may be joined ones.

    Its *leaves* are the weights that the user knows: the parts, and the parts of those that are joined themselves.
    """

    def __init__(self, name: str, parts: Sequence[Source], axis: int | None = None) -> None:
        if axis is None:
            shape = [sum(math.prod(part.shape) for part in parts)]
        else:
            shape = list(parts[0].shape)
            shape[axis] = sum(part.shape[axis] for part in parts)
        super().__init__(name, tuple(shape), parts[0].dtype)
        self.parts = parts
        self.axis = axis
        self._rows = math.prod(shape[: axis or 0])
        self._runs = [math.prod(part.shape) // self._rows for part in parts]

    def places(self) -> list[Place]:
        """The place of each leaf."""
        places = []
        stride = sum(self._runs)
        for part, run, start in zip(self.parts, self._runs, itertools.accumulate(self._runs, initial=0)):
            if isinstance(part, Joined):
                places += [inner._replace(start=start + inner.start) for inner in part.places()]
            else:
                places.append(Place(start, run, stride))
        return places

    def with_leaves(self, leaves: Iterable[Source]) -> Joined:
        """The same arrangement of other leaves, which have the shapes of its own."""
        remaining = iter(leaves)
        parts = []
        for part in self.parts:
            parts.append(part.with_leaves(remaining) if isinstance(part, Joined) else next(remaining))
        return Joined(self.name, parts, self.axis)

    def chunks(self) -> Iterator[Array]:
        rows_in_a_chunk = CHUNK_BYTES // (sum(self._runs) * self.dtype.itemsize)
        if self._rows == 1:
            for part in self.parts:
                yield from (chunk.reshape(-1) for chunk in part.chunks())
        elif rows_in_a_chunk:
            yield from self._whole_rows(_lengths(self._rows, rows_in_a_chunk))
        else:
            yield from self._pieces_of_rows()

    def _whole_rows(self, counts: Sequence[int]) -> Iterator[Array]:
        readers = []
        for part, run in zip(self.parts, self._runs):
            readers.append(pieces(part, [(count, run) for count in counts]))
        for blocks in zip(*readers, strict=True):
            yield np.concatenate(blocks, axis=1)

    def _pieces_of_rows(self) -> Iterator[Array]:
        readers = [_RowReader(part, self._rows) for part in self.parts]
        for row in range(self._rows):
            for reader in readers:
                yield from reader.row(row)


class Run(Source):
    """Consecutive elements of another weight, from `start` on, in a shape of their own."""

    def __init__(self, name: str, source: Source, shape: tuple[int, ...], *, start: int) -> None:
        super().__init__(name, shape, source.dtype)
        self._source = source
        self._start = start

    def chunks(self) -> Iterator[Array]:
        stop = self._start + math.prod(self.shape)
        position = 0
        for chunk in self._source.chunks():
            wanted = chunk.reshape(-1)[max(self._start - position, 0) : max(stop - position, 0)]
            position += chunk.size
            if wanted.size:
                yield wanted


class Restacked(Source):
    """A weight with the axis of its layers moved to the front, and with those in reverse order if asked."""

    def __init__(self, name: str, source: Source, *, axis: int, reverse: bool = False) -> None:
        others = source.shape[:axis] + source.shape[axis + 1 :]
        super().__init__(name, (source.shape[axis], *others), source.dtype)
        self._source = source
        self._axis = axis
        self._step = -1 if reverse else 1

    def chunks(self) -> Iterator[Array]:
        count = self.shape[0]
        at_once = max(1, _GATHERED_BYTES // (self.nbytes // count))
        for first in range(0, count, at_once)[:: self._step]:
            yield from array_chunks(self._gathered(range(first, min(first + at_once, count)))[:: self._step])

    def _gathered(self, wanted: range) -> Array:
        """Some consecutive layers."""
        gathered = np.empty((len(wanted), *self.shape[1:]), self.dtype)
        places = list(boxes(self._source.shape, self.dtype.itemsize, CHUNK_BYTES))
        shapes = [tuple(span.stop - span.start for span in box) for box in places]
        for box, piece in zip(places, pieces(self._source, shapes), strict=True):
            held = box[self._axis]
            start = max(held.start, wanted.start)
            stop = min(held.stop, wanted.stop)
            if start < stop:
                within = box[: self._axis] + box[self._axis + 1 :]
                found = np.moveaxis(piece, self._axis, 0)[start - held.start : stop - held.start]
                gathered[start - wanted.start : stop - wanted.start, *within] = found
        return gathered


class Layer(Source):
    """One row of a stack of weights."""

    def __init__(self, name: str, reader: _RowReader, index: int) -> None:
        super().__init__(name, reader.source.shape[1:], reader.source.dtype)
        self.stack = reader.source
        self._reader = reader
        self._index = index

    def chunks(self) -> Iterator[Array]:
        return self._reader.row(self._index)


def layers(stack: Source, name: str) -> list[Source]:
    """The rows of a stack. Their names sort in their order, in which reading them all reads the stack once."""
    count = stack.shape[0]
    digits = len(str(count - 1))
    reader = _RowReader(stack, count)
    return [Layer(f"{name}[{index:0{digits}}]", reader, index) for index in range(count)]


def leaves(source: Source) -> list[Source]:
    """The leaves of a joined weight. Any other is its own."""
    if not isinstance(source, Joined):
        return [source]
    return [leaf for part in source.parts for leaf in leaves(part)]


class _RowReader:
    """Reads a source as rows of equal size, and goes on from where it was if it can."""

    def __init__(self, source: Source, rows: int) -> None:
        self.source = source
        self._rows = rows
        lengths = _lengths(math.prod(source.shape) // rows, CHUNK_BYTES // source.dtype.itemsize)
        self._shapes = [(length,) for length in lengths]
        self._paused: dict[int, Iterator[Array]] = {}
        """The pieces that are left, under the number of the row that they start with."""

    def row(self, index: int) -> Iterator[Array]:
        rest = self._paused.pop(index, None)
        self._paused.clear()
        if rest is None:
            everything = pieces(self.source, self._shapes * self._rows)
            rest = itertools.islice(everything, index * len(self._shapes), None)
        yield from itertools.islice(rest, len(self._shapes))
        if index + 1 < self._rows:
            self._paused[index + 1] = rest
        else:
            next(rest, None)  # A reader may check its file at the end.


def _lengths(total: int, most: int) -> list[int]:
    """Lengths of at most `most` that add up to `total`."""
    return [min(most, total - start) for start in range(0, total, most)]

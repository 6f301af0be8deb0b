"""Sources that regroup the values of others: several weights as one, or a stack rearranged or split into layers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxship.core.dtypes import Array
from jaxship.core.sources import CHUNK_BYTES, Source, array_chunks, boxes, pieces

# Layers that do not lie one after another are gathered this much at a time, with one reading of their stack for each.
_GATHERED_BYTES = 2**26
# More is gathered from a large stack, or the time to read it would grow with the square of its size.
_MAX_READINGS = 8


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
        readers = [_Reader(part) for part in self.parts]
        for row in range(self._rows):
            for reader, run in zip(readers, self._runs):
                yield from reader.read(row * run, (row + 1) * run)


class Reshaped(Source):
    """Another weight in a new shape."""

    def __init__(self, name: str, source: Source, shape: tuple[int, ...]) -> None:
        super().__init__(name, shape, source.dtype)
        self._source = source

    def chunks(self) -> Iterator[Array]:
        return self._source.chunks()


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
        layer_bytes = self.nbytes // count
        at_once = max(_GATHERED_BYTES // layer_bytes, math.ceil(count / _MAX_READINGS))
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


class _Run(Source):
    """Consecutive elements of a stack, from `start` on."""

    def __init__(self, name: str, reader: _Reader, shape: tuple[int, ...], *, start: int) -> None:
        super().__init__(name, shape, reader.source.dtype)
        self.stack = reader.source
        self._reader = reader
        self._start = start

    def chunks(self) -> Iterator[Array]:
        return self._reader.read(self._start, self._start + math.prod(self.shape))


class Layer(_Run):
    """One row of a stack of weights."""

    def __init__(self, stack_name: str, reader: _Reader, index: int) -> None:
        count, *shape = reader.source.shape
        digits = len(str(count - 1))
        self.subscript = f"[{index:0{digits}}]"
        """What its name adds to that of its stack."""
        super().__init__(stack_name + self.subscript, reader, tuple(shape), start=index * math.prod(shape))


def layers(stack: Source, name: str) -> list[Source]:
    """The rows of a stack. Their names sort in their order, in which reading them all reads the stack once."""
    reader = _Reader(stack)
    return [Layer(name, reader, index) for index in range(stack.shape[0])]


def slices(stack: Source, name: str, spans: Collection[range]) -> dict[range, Source]:
    """The rows of a stack in each of these spans. Reading them all in their order reads the stack once."""
    row_shape = stack.shape[1:]
    row_size = math.prod(row_shape)
    reader = _Reader(stack, end=max(span.stop for span in spans) * row_size)
    return {span: _Run(name, reader, (len(span), *row_shape), start=span.start * row_size) for span in spans}


def leaves(source: Source) -> list[Source]:
    """The leaves of a joined weight. Any other is its own."""
    if not isinstance(source, Joined):
        return [source]
    return [leaf for part in source.parts for leaf in leaves(part)]


class _Progress(NamedTuple):
    """How far a source has been read."""

    position: int
    unread: Array
    """What is left of the latest chunk."""
    chunks: Iterator[Array]


class _Reader:
    """Reads runs of a source's elements, and goes on from where it was if it can. No run goes past `end`."""

    def __init__(self, source: Source, *, end: int | None = None) -> None:
        self.source = source
        self._end = math.prod(source.shape) if end is None else end
        self._paused: _Progress | None = None

    def read(self, start: int, stop: int) -> Iterator[Array]:
        position, unread, chunks = self._resume(start)
        chunk_size = CHUNK_BYTES // self.source.dtype.itemsize
        while position < stop:
            if not unread.size:
                unread = next(chunks).reshape(-1)
            taken = unread[: min(stop - position, chunk_size)]
            wanted = taken[max(start - position, 0) :]
            unread = unread[taken.size :]
            position += taken.size
            if wanted.size:
                yield wanted
        if stop < self._end:
            self._paused = _Progress(position, unread, chunks)
            return
        for _ in chunks:  # A source may check its file at the end.
            pass

    def _resume(self, start: int) -> _Progress:
        paused = self._paused
        self._paused = None
        if paused is not None and paused.position <= start:
            return paused
        return _Progress(0, np.empty(0, self.source.dtype), self.source.chunks())


def _lengths(total: int, most: int) -> list[int]:
    """Lengths of at most `most` that add up to `total`."""
    return [min(most, total - start) for start in range(0, total, most)]

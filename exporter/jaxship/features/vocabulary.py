"""A vocabulary: its entries as the lines of one text, with an index that needs no Python object for each."""

import codecs
import hashlib
import io
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxship.core import PathLike, UsageError, existing

MAX_FILE_BYTES = 2**31
_SHOWN_BYTES = 80
_NAME_DIGITS = 16
_SCANNED_BYTES = 2**22


class Vocabulary:
    """Distinct entries in order. `content` has each on a line of its own, as TensorFlow's loader reads them."""

    def __init__(self, content: bytes, exact: Sequence[bytes] | None = None) -> None:
        self.content = content
        self.exact = exact
        """The entries, if some cannot be a line. The text then only describes them."""
        self.filename = f"vocabulary-{hashlib.sha256(content).hexdigest()[:_NAME_DIGITS]}.txt"
        self._starts = _line_starts(content)
        hashes = np.fromiter(map(hash, io.BytesIO(content)), np.int64, len(self))
        self._order = np.argsort(hashes)
        hashes.sort()
        self._hashes = hashes

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """The vocabulary in a file of one entry a line."""
        file = existing(path, "vocabulary")
        try:
            if file.stat().st_size > MAX_FILE_BYTES:
                raise UsageError(f"vocabulary {file} is over the limit of {MAX_FILE_BYTES} bytes")
            content = file.read_bytes()
            if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                content = content.decode("utf-16").encode()
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot read vocabulary {file}: {error}") from None
        content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if not content.endswith(b"\n") or content.endswith(b"\n\n"):
            content = content.rstrip(b"\n") + b"\n"
        if content == b"\n":
            raise UsageError(f"vocabulary {file} has no entries", fix="write one entry on each line")

        vocabulary = cls(content)
        empty = vocabulary._place_of_line(b"\n")
        if empty is not None:
            raise UsageError(
                f"line {empty + 1} of vocabulary {file} is empty",
                location=f"{file}:{empty + 1}",
                fix="put a placeholder there to keep the later ids, or else remove the line",
            )
        repeated = vocabulary._first_repeat()
        if repeated is not None:
            first = vocabulary._place_of_line(vocabulary._line(repeated)) or 0
            shown = vocabulary[repeated][:_SHOWN_BYTES].decode(errors="replace")
            raise UsageError(
                f"line {repeated + 1} of vocabulary {file} repeats {shown!r}, which is on line {first + 1}",
                location=f"{file}:{repeated + 1}",
                fix="give each entry one line, since that is its id",
            )
        return vocabulary

    @classmethod
    def of(cls, entries: Sequence[bytes]) -> Self:
        """The vocabulary of these distinct entries."""
        lines = [entry.replace(b"\r", b"\\r").replace(b"\n", b"\\n") + b"\n" for entry in entries]
        is_plain = all(entry and len(line) == len(entry) + 1 for entry, line in zip(entries, lines))
        return cls(b"".join(lines), None if is_plain and entries else entries)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, place: int) -> bytes:
        if self.exact is not None:
            return self.exact[place]
        return self._line(place)[:-1]

    def place(self, entry: bytes) -> int | None:
        """The number of an entry's line, from 0, or None if it has none."""
        return self._place_of_line(entry + b"\n")

    def _line(self, place: int) -> bytes:
        return self.content[self._starts[place] : self._starts[place + 1]]

    def _place_of_line(self, line: bytes) -> int | None:
        start = self._hashes.searchsorted(hash(line), "left")
        stop = self._hashes.searchsorted(hash(line), "right")
        return next((int(place) for place in np.sort(self._order[start:stop]) if self._line(place) == line), None)

    def _first_repeat(self) -> int | None:
        (equal,) = np.nonzero(self._hashes[1:] == self._hashes[:-1])
        seen = set()
        for place in np.union1d(self._order[equal], self._order[equal + 1]):
            if self._line(place) in seen:
                return int(place)
            seen.add(self._line(place))
        return None


def _line_starts(content: bytes) -> np.ndarray:
    """Where each line starts, and then where the last one ends."""
    characters = np.frombuffer(content, np.uint8)
    parts = [np.zeros(1, np.uint32)]
    for start, stop in itertools.pairwise(range(0, len(content) + _SCANNED_BYTES, _SCANNED_BYTES)):
        (ends,) = np.nonzero(characters[start:stop] == ord("\n"))
        parts.append((ends + start + 1).astype(np.uint32))
    return np.concatenate(parts)

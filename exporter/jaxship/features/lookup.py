"""How one input's strings or integers become ids: by a vocabulary, by a hash, or by both."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxship.core import Array, DType, dtypes
from jaxship.features.fingerprint import fingerprint
from jaxship.features.vocabulary import Vocabulary
from jaxship.formats.graph import INT, STRING, Opaque, Tensor
from jaxship.formats.meta_graph import MetaGraph

# What TensorFlow's reader of text files takes in place of a column.
_WHOLE_LINE = -2
_LINE_NUMBER = -1
_NOT_FOUND = -1
_UNKNOWN_SHARE = 4  # One sample in so many is no entry.


@dataclass(frozen=True, kw_only=True)
class Lookup:
    """The ids are laid out as in Keras: that of the mask, if there is one, then the buckets, then the entries."""

    dtype: DType = STRING
    """What clients send."""
    vocabulary: Vocabulary | None = None
    buckets: int = 1
    """How many ids the values share that are no entries. With none, such a value fails its request."""
    mask: bytes | int | None = None
    salt: tuple[int, ...] | None = None
    """The key of a strong hash, in place of the fast one."""
    by_remainder: bool = False
    """Whether an integer's bucket is its remainder, and not the hash of its digits."""
    original: Callable[[Array], Array] | None = None
    """The user's own layer, which is then the reference. It must be given for anything but a plain vocabulary."""

    @property
    def count(self) -> int:
        """How many ids there are."""
        return self._first_entry + len(self.vocabulary or ())

    @property
    def _first_bucket(self) -> int:
        return 0 if self.mask is None else 1

    @property
    def _first_entry(self) -> int:
        return self._first_bucket + self.buckets

    @property
    def _key_dtype(self) -> DType:
        return STRING if self.dtype == STRING else INT

    @property
    def rule(self) -> str:
        """All that decides an id besides the entries, in words."""
        parts = [f"{self.buckets} unknown buckets"]
        if self.mask is not None:
            parts.append(f"the mask {self.mask!r}")
        if self.salt is not None:
            parts.append(f"a salt of fingerprint {fingerprint(repr(self.salt).encode()):x}")
        if self.by_remainder:
            parts.append("by remainder")
        return ", ".join(parts)

    def add_to(self, meta: MetaGraph, name: str, values: Tensor, after: list[str]) -> Tensor:
        """The ids of the input `name`, as 64-bit integers."""
        keys = values.cast(self._key_dtype)
        if self.vocabulary is None:
            ids = self._bucket(keys)
        elif self.buckets == 1:
            ids = self._find(meta, keys, self._first_bucket)
        elif self.buckets > 1:
            ids = self._find(meta, keys, _NOT_FOUND)
            ids = (ids < 0).where(self._bucket(keys), ids)
        else:
            ids = self._find(meta, keys, _NOT_FOUND)
        if self.mask is not None:
            ids = keys.equals(self.mask).where(0, ids)
        if self.buckets == 0:
            is_known = (ids.reshape(-1, after=after) >= 0).reduce("All")
            ids = ids.checked(is_known, f"input {name} holds a value that is not in its vocabulary")
        return ids

    def _find(self, meta: MetaGraph, keys: Tensor, otherwise: int) -> Tensor:
        vocabulary = self.vocabulary
        assert vocabulary is not None
        host = keys.graph
        types = {"Tin": keys.dtype, "Tout": INT}
        name = f"{vocabulary.filename}_{dtypes.short_name(keys.dtype)}_{self._first_entry}"
        table = host.call("HashTableV2", [], Opaque.RESOURCE, key_dtype=keys.dtype, value_dtype=INT, shared_name=name)
        if vocabulary.exact is None:
            attrs = {"key_index": _WHOLE_LINE, "value_index": _LINE_NUMBER, "offset": self._first_entry}
            operands = [table, meta.asset(vocabulary.filename)]
            host.initialize_once("InitializeTableFromTextFileV2", operands, vocab_size=len(vocabulary), **attrs)
        else:
            entries = np.array(vocabulary.exact, STRING).astype(keys.dtype)
            ids = np.arange(self._first_entry, self.count, dtype=INT)
            host.initialize_once("LookupTableImportV2", [table, entries, ids], **types)
        return host.call("LookupTableFindV2", [table, keys, otherwise], INT, **types)

    def _bucket(self, keys: Tensor) -> Tensor:
        host = keys.graph
        texts = keys
        if keys.dtype != STRING and not self.by_remainder:
            texts = host.call("AsString", [keys], STRING, T=keys.dtype)
        if self.by_remainder:
            bucket = keys % self.buckets
        elif self.salt is None:
            bucket = host.call("StringToHashBucketFast", [texts], INT, num_buckets=self.buckets)
        else:
            bucket = host.call("StringToHashBucketStrong", [texts], INT, num_buckets=self.buckets, key=list(self.salt))
        return bucket + self._first_bucket if self._first_bucket else bucket

    def call(self, values: Array) -> Array:
        """The ids, worked out without the graph."""
        if self.original is not None:
            return self.original(values)
        id_of = functools.cache(self._id_of)
        return np.fromiter(map(id_of, values.flat), INT, values.size).reshape(values.shape)

    def _id_of(self, value: bytes) -> int:
        assert self.vocabulary is not None
        place = self.vocabulary.place(value)
        if place is None:
            return fingerprint(value) % self.buckets
        return self._first_entry + place

    def samples(self, count: int) -> Array:
        """Values to try: entries from the last to the first, and some that are none."""
        entries = len(self.vocabulary or ())
        values = []
        for turn, place in enumerate(np.linspace(entries - 1, 0, count).round()):
            is_unknown = self.buckets > 0 and turn % _UNKNOWN_SHARE == 1
            if self.vocabulary and not is_unknown:
                values.append(self.vocabulary[int(place)])
            else:
                values.append(b"unknown %d" % turn if self.dtype == STRING else b"%d" % (turn % 2**7))
        if self.dtype == STRING:
            return np.array(values, STRING)
        return np.array([int(value) for value in values], INT).astype(self.dtype)

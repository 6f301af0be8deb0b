"""The variables bundle: one data file of raw tensors, and a table that says where each lies."""

from collections.abc import Iterator, Mapping, Sequence

from jaxship.core import Array, Source, dtypes, regrouped
from jaxship.core.regrouped import Joined
from jaxship.formats import checksum, joined_weights, layout, table, tensors
from jaxship.formats import wire_pb2 as wire
from jaxship.formats.joined_weights import Part
from jaxship.formats.storage.folder import Chunks


class _Summed(Source):
    """Another source, with the checksum of what has been read of it."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.name, source.shape, source.dtype)
        self._source = source
        self.crc = 0

    def chunks(self) -> Iterator[Array]:
        for chunk in self._source.chunks():
            self.crc = checksum.extend(self.crc, dtypes.raw_bytes(chunk))
            yield chunk


def files(variables: Mapping[str, Source]) -> dict[str, Chunks]:
    """The bundle's files, streamed. The others are known only once the data has been taken."""
    entries = {b"": wire.BundleHeaderProto(num_shards=1, version={"producer": 1}).SerializeToString()}
    parts: dict[str, list[Part]] = {}

    def data() -> Iterator[Array]:
        offset = 0
        for name, source in sorted(variables.items()):
            leaves = [_Summed(leaf) for leaf in regrouped.leaves(source)]
            whole = _Summed(source.with_leaves(leaves) if isinstance(source, Joined) else source)
            yield from map(dtypes.raw_bytes, whole.chunks())
            entries[name.encode()] = wire.BundleEntryProto(
                dtype=dtypes.to_enum(source.dtype),
                shape=tensors.shape_proto(source.shape),
                offset=offset,
                size=source.nbytes,
                crc32c=checksum.mask(whole.crc),
            ).SerializeToString()
            offset += source.nbytes
            if isinstance(source, Joined):
                parts[name] = _parts(source, leaves)

    def index() -> Iterator[bytes]:
        yield table.write_table(entries)

    def names() -> Iterator[bytes]:
        yield joined_weights.encode(parts)

    written: dict[str, Chunks] = {layout.DATA: data(), layout.INDEX: index()}
    if any(isinstance(source, Joined) for source in variables.values()):
        written[joined_weights.FILE] = names()
    return written


def _parts(joined: Joined, leaves: Sequence[_Summed]) -> list[Part]:
    parts = []
    for leaf, place in zip(leaves, joined.places(), strict=True):
        start, run, stride = (elements * joined.dtype.itemsize for elements in place)
        parts.append(Part(leaf.name, leaf.shape, leaf.nbytes, start, run, stride, checksum.mask(leaf.crc)))
    return parts

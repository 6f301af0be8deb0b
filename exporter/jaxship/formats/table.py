"""The sorted string table (LevelDB's layout, uncompressed) that indexes a variables bundle."""

import struct
from collections.abc import Iterator, Mapping

from jaxship.formats import checksum

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_BLOCK_BYTES = 64 * 1024
# Keys share prefixes, so a small hostile table could spell out gigabytes of them.
_MAX_KEY_BYTES = 2**28


def write_table(entries: Mapping[bytes, bytes]) -> bytes:
    out = bytearray()

    def block(rows: list[tuple[bytes, bytes]]) -> bytes:
        body, restarts = bytearray(), []
        for key, value in rows:
            restarts.append(len(body))
            body += b"\0" + _varint(len(key)) + _varint(len(value)) + key + value
        restarts = restarts or [0]
        body += struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
        handle = _varint(len(out)) + _varint(len(body))
        uncompressed = bytes(body) + b"\0"
        out.extend(uncompressed + checksum.masked(uncompressed))
        return handle

    index, rows, size = [], [], 0
    for position, (key, value) in enumerate(sorted(entries.items()), 1):
        rows.append((key, value))
        size += len(key) + len(value)
        if size >= _BLOCK_BYTES or position == len(entries):
            index.append((key, block(rows)))
            rows, size = [], 0
    handles = block([]) + block(index)
    return bytes(out) + handles.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC


def read_table(data: bytes) -> dict[bytes, bytes]:
    """Raises ValueError if `data` is not a whole table."""
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise ValueError("it does not end as a table does")
    _, _, position = _read_handle(data, len(data) - _FOOTER_BYTES)
    index_offset, index_size, _ = _read_handle(data, position)
    entries, end = {}, 0
    budget = [_MAX_KEY_BYTES]
    for _, handle in _read_block(data, index_offset, index_size, budget):
        offset, size, _ = _read_handle(handle, 0)
        if offset < end:
            raise ValueError("its blocks overlap")
        end = offset + size
        entries.update(dict(_read_block(data, offset, size, budget)))
    return entries


def _read_block(data: bytes, offset: int, size: int, budget: list[int]) -> Iterator[tuple[bytes, bytes]]:
    block = data[offset : offset + size + 1]
    if size < 4 or len(block) != size + 1 or checksum.masked(block) != data[offset + size + 1 : offset + size + 5]:
        raise ValueError("a block fails its checksum")
    if block[-1]:
        raise ValueError("a block is compressed")
    end = size - 4 * (1 + int.from_bytes(block[size - 4 : size], "little"))
    position, key = 0, b""
    while position < end:
        shared, position = _read_varint(block, position)
        fresh, length, position = _read_handle(block, position)
        if shared > len(key) or position + fresh + length > end:
            raise ValueError("an entry overruns its block")
        key = key[:shared] + block[position : position + fresh]
        budget[0] -= len(key)
        if budget[0] < 0:
            raise ValueError("its names are too long")
        position += fresh + length
        yield key, block[position - length : position]


def _varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return number, position + index + 1
    raise ValueError("a number is cut short")


def _read_handle(data: bytes, position: int) -> tuple[int, int, int]:
    first, position = _read_varint(data, position)
    second, position = _read_varint(data, position)
    return first, second, position

"""TensorFlow's masked CRC32C, used by the variables bundle and by TFRecord files."""

import google_crc32c

from jaxship.core import Array


def extend(crc: int, data: bytes | Array) -> int:
    return int(google_crc32c.extend(crc, data))


def mask(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def masked(data: bytes) -> bytes:
    """The four bytes that follow `data` on disk."""
    return mask(extend(0, data)).to_bytes(4, "little")

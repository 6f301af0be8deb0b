"""TensorFlow's masked CRC32C, used by the variables bundle and by TFRecord files."""

import google_crc32c

from jaxship.core import Array

_MASK_OFFSET = 0xA282EAD8
# A checksum is a polynomial over the two bits, with its lowest power in the highest bit.
_POLYNOMIAL = 0x82F63B78
_ONE_BYTE_LATER = 1 << 23


def extend(crc: int, data: bytes | Array) -> int:
    """The checksum of some bytes whose checksum is `crc`, followed by `data`."""
    return int(google_crc32c.extend(crc, data))


def joined(first: int, second: int, length: int) -> int:
    """The checksum of two runs of bytes together, from that of each and the length of the second."""
    shift = _ONE_BYTE_LATER
    while length > 0:
        if length & 1:
            first = _product(first, shift)
        shift = _product(shift, shift)
        length >>= 1
    return first ^ second


def _product(left: int, right: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        if left >> bit & 1:
            product ^= right
        right = (right >> 1) ^ (_POLYNOMIAL * (right & 1))
    return product


def mask(crc: int) -> int:
    """A checksum as it is stored: rotated and offset, so that data which holds checksums gets a good one too."""
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + _MASK_OFFSET) & 0xFFFFFFFF


def unmask(stored: int) -> int:
    """The checksum that `mask` was given."""
    rotated = (stored - _MASK_OFFSET) & 0xFFFFFFFF
    return ((rotated >> 17) | (rotated << 15)) & 0xFFFFFFFF


def masked(data: bytes) -> bytes:
    """The four bytes that follow `data` on disk."""
    return mask(extend(0, data)).to_bytes(4, "little")

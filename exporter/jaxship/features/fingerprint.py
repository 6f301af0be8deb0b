"""FarmHash's 64-bit fingerprint, by which TensorFlow puts a string into a bucket. It gives the reference its ids."""

_MASK = 2**64 - 1
_K0 = 0xC3A5C85C97CB3127
_K1 = 0xB492B66FBE98F273
_K2 = 0x9AE16A3B2F90404F
_SEED = 81
_BLOCK = 64


def fingerprint(data: bytes) -> int:
    """The same number as `tf.fingerprint` gives."""
    size = len(data)
    if size > _BLOCK:
        return _of_blocks(data)
    if size > 16:
        return _of_up_to_a_block(data)
    factor = _K2 + 2 * size
    if size >= 8:
        first = _word(data, 0) + _K2
        last = _word(data, size - 8)
        return _combined(_rotated(last, 37) * factor + first, (_rotated(first, 25) + last) * factor, factor)
    if size >= 4:
        first = int.from_bytes(data[:4], "little")
        last = int.from_bytes(data[-4:], "little")
        return _combined(size + (first << 3), last, factor)
    if size == 0:
        return _K2
    low = data[0] + (data[size // 2] << 8)
    high = size + (data[-1] << 2)
    return _mixed(low * _K2 ^ high * _K0) * _K2 & _MASK


def _of_up_to_a_block(data: bytes) -> int:
    size = len(data)
    factor = _K2 + 2 * size
    is_short = size <= 32
    a = _word(data, 0) * (_K1 if is_short else _K2)
    b = _word(data, 8)
    c = _word(data, size - 8) * factor
    d = _word(data, size - 16) * _K2
    y = _rotated(a + b, 43) + _rotated(c, 30) + d
    z = _combined(y, a + _rotated(b + _K2, 18) + c, factor)
    if is_short:
        return z
    e = _word(data, 16) * factor
    f = _word(data, 24)
    g = (y + _word(data, size - 32)) * factor
    h = (z + _word(data, size - 24)) * factor
    return _combined(_rotated(e + f, 43) + _rotated(g, 30) + h, e + _rotated(f + a, 18) + g, factor)


def _of_blocks(data: bytes) -> int:
    y = _SEED * _K1 + 113
    z = _mixed(y * _K2 + 113) * _K2
    x = _SEED * _K2 + _word(data, 0)
    v = w = (0, 0)
    factor = _K1
    weight = 1
    whole_blocks = range(0, (len(data) - 1) // _BLOCK * _BLOCK, _BLOCK)
    for turn, start in enumerate([*whole_blocks, len(data) - _BLOCK]):
        if turn == len(whole_blocks):  # The last block overlaps the one before it, and is mixed in its own way.
            factor = _K1 + ((z & 0xFF) << 1)
            weight = 9
            w = (w[0] + (len(data) - 1) % _BLOCK, w[1])
            v = (v[0] + w[0], v[1])
            w = (w[0] + v[0], w[1])
        x = _rotated(x + y + v[0] + _word(data, start + 8), 37) * factor ^ w[1] * weight
        y = _rotated(y + v[1] + _word(data, start + 48), 42) * factor + v[0] * weight + _word(data, start + 40)
        z = _rotated(z + w[0], 33) * factor
        v = _of_half_a_block(data, start, v[1] * factor, x + w[0])
        w = _of_half_a_block(data, start + 32, z + w[1], y + _word(data, start + 16))
        x, z = z, x
    return _combined(_combined(v[0], w[0], factor) + _mixed(y) * _K0 + z, _combined(v[1], w[1], factor) + x, factor)


def _of_half_a_block(data: bytes, start: int, a: int, b: int) -> tuple[int, int]:
    last = _word(data, start + 24)
    begun = a + _word(data, start)
    total = begun + _word(data, start + 8) + _word(data, start + 16)
    stirred = _rotated(b + begun + last, 21) + _rotated(total, 44)
    return (total + last) & _MASK, (stirred + begun) & _MASK


def _word(data: bytes, start: int) -> int:
    return int.from_bytes(data[start : start + 8], "little")


def _rotated(number: int, bits: int) -> int:
    number &= _MASK
    return (number >> bits | number << (64 - bits)) & _MASK


def _mixed(number: int) -> int:
    number &= _MASK
    return number ^ number >> 47


def _combined(first: int, second: int, factor: int) -> int:
    mixed = _mixed((first ^ second) * factor)
    return _mixed((second ^ mixed) * factor) * factor & _MASK

"""SentencePiece's precompiled map from strings to their replacements.

It is the size of a trie, that trie as a double array of 32-bit units, and values that end in NUL.
"""

import functools

import numpy as np

from jaxship.text.characters import Unsupported

_UNIT_BYTES = 4
# The fields of a unit. A leaf has the top bit, so that it matches no label, and the place of a value in the others.
_LABEL = 0xFF
_HAS_LEAF = 1 << 8
_OFFSET_IS_SCALED = 1 << 9
_OFFSET_SHIFT = 10
_IS_LEAF = 1 << 31

_MAX_KEYS = 2**21
"""Ten times as many as NFKC's map has. A trie with a cycle has no end of them."""
_MAX_KEY_BYTES = 256


@functools.lru_cache(2)
def entries(charsmap: bytes) -> dict[bytes, bytes]:
    """The map's keys, shortest first, with their values."""
    if not charsmap:
        return {}
    try:
        return _walk_trie(charsmap)
    except (ValueError, IndexError):
        raise Unsupported("the normalizer Precompiled, whose map is damaged,") from None


def _walk_trie(charsmap: bytes) -> dict[bytes, bytes]:
    """Level by level. A node's child for a byte is the unit at `node ^ byte`, if that unit has the byte as label."""
    trie_bytes = int.from_bytes(charsmap[:_UNIT_BYTES], "little")
    units = np.frombuffer(charsmap, "<u4", count=trie_bytes // _UNIT_BYTES, offset=_UNIT_BYTES).astype(np.int64)
    values = charsmap[_UNIT_BYTES + trie_bytes :]
    offsets = ((units >> _OFFSET_SHIFT) << np.where(units & _OFFSET_IS_SCALED, 8, 0)).tolist()
    fields = units.tolist()
    children: dict[int, list[int]] = {}
    for place, unit in enumerate(fields):
        if unit & _LABEL and not unit & _IS_LEAF:
            children.setdefault(place ^ (unit & _LABEL), []).append(place)

    found = {}
    level = {b"": offsets[0]}
    for _ in range(_MAX_KEY_BYTES):
        next_level = {}
        for prefix, node in level.items():
            for child in children.get(node, ()):
                key = prefix + bytes([child ^ node])
                next_level[key] = child ^ offsets[child]
                if fields[child] & _HAS_LEAF:
                    start = fields[next_level[key]] & ~_IS_LEAF
                    found[key] = values[start : values.index(0, start)]
            if len(found) + len(next_level) > _MAX_KEYS:
                raise ValueError("the trie has too many keys")
        level = next_level
    if level:
        raise ValueError("the trie has a cycle")
    return found


def that_drops_a() -> bytes:
    """A map whose one key is "a", with an empty value."""
    root = 256
    child = root ^ ord("a")
    leaf = 512
    units = np.zeros(1024, "<u4")
    units[0] = root << _OFFSET_SHIFT
    units[child] = (child ^ leaf) << _OFFSET_SHIFT | _HAS_LEAF | ord("a")
    units[leaf] = _IS_LEAF
    return units.nbytes.to_bytes(_UNIT_BYTES, "little") + units.tobytes() + b"\0"

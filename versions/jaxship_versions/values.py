"""Readers for the values of options, as `options.py` names them."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxship_versions.declarations import parse_number
from jaxship_versions.errors import UsageError

_PYTHON_WORDS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}
_SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6}


def whole_numbers(text: str) -> list[int]:
    """Read a list such as `1,8,32` or `[1, 8, 32]`."""
    parts = re.split(r"[,;\s]+", text.strip("[]() "))
    return [int(part) for part in parts if part]


def duration(text: str) -> float:
    """Read a time with its unit, such as `20ms` or `1.5 s`, as seconds."""
    match = re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+)\s*(\D+)", text.strip().lower())
    if not match or match[2] not in _SECONDS_IN or float(match[1]) == 0:
        raise UsageError(f"{text[:80]!r} is not a time above zero with its unit, such as 20ms or 1.5s")
    return float(match[1]) * _SECONDS_IN[match[2]]


def json_value(text: str) -> Any:
    """Read JSON, or one of Python's words for truth, infinity and NaN."""
    if text.lower() in _PYTHON_WORDS:
        return _PYTHON_WORDS[text.lower()]
    return json.loads(text)


def folder(given: object) -> Path:
    """The path of a folder to write to, with `~` expanded."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given).strip():
        raise UsageError(f"expected the path of a folder, not {given!r}")
    return Path(given).expanduser()


def requests(given: Any) -> list[object]:
    """A list of requests. One file, mapping or array stands for a list of one."""
    if isinstance(given, str | os.PathLike | Mapping) or hasattr(given, "shape"):
        return [given]
    return list(given)


def names(given: str | Sequence[str]) -> list[str]:
    """A list of distinct names. One string stands for a list of one."""
    if isinstance(given, str):
        given = [given]
    return [name.strip() for name in dict.fromkeys(given)]


def relative_error(given: object) -> float:
    """A number from 0 up to 1."""
    error = parse_number("a tolerance", given)
    if not 0 <= error < 1:
        raise UsageError(f"a tolerance is a relative error from 0 to 1, not {given!r}")
    return error


def bucket_count(given: object) -> int:
    """A whole number from 1, which a 32-bit id can count to."""
    text = str(given).strip()
    if not re.fullmatch(r"[0-9]{1,10}", text) or not 1 <= int(text) < 2**31:
        raise UsageError(f"the number of unknown buckets is a whole number from 1, not {given!r}")
    return int(text)

"""Showing how far a benchmark has come through a long list of requests."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from jaxship.core import progress

T = TypeVar("T")

_WORTH_SHOWING = 8
_STEPS = 8
"""Each step is a line in a log, so there are few."""


def counted(doing: str, requests: Sequence[T]) -> Iterator[T]:
    """Yield the requests, and if they are many, show which of them the caller is `doing`."""
    if len(requests) < _WORTH_SHOWING:
        yield from requests
        return
    stride = math.ceil(len(requests) / _STEPS)
    for start in range(0, len(requests), stride):
        with progress.step(f"{doing}: {start} of {len(requests)} requests done"):
            yield from requests[start : start + stride]

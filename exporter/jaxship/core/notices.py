"""Things that the user should know but that stop nothing. They are warnings of the `jaxship` logger."""

import logging
from collections.abc import Callable
from typing import TypeAlias

Notify: TypeAlias = Callable[[str], None]

LOGGER = logging.getLogger("jaxship")


def log(message: str) -> None:
    LOGGER.warning("%s", message)


class Notices:
    """Logs each notice once, and keeps them for a result."""

    def __init__(self) -> None:
        self._seen: dict[str, None] = {}

    def __call__(self, message: str) -> None:
        if message not in self._seen:
            self._seen[message] = None
            log(message)

    @property
    def all(self) -> tuple[str, ...]:
        return tuple(self._seen)

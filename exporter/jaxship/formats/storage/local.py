"""A base folder on a file system with an atomic rename."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from jaxship.core import JaxshipError, UsageError
from jaxship.formats import layout
from jaxship.formats.storage.destination import MAX_MODEL_VERSION, Destination
from jaxship.formats.storage.staging import locked, reporting_errors, reveal, staging


class LocalFolder(Destination):
    def __init__(self, path: Path) -> None:
        self.path = path
        if os.path.exists(path / layout.GRAPH):
            raise UsageError(f"{path} is itself a model version; name its base folder, which holds the numbered ones")

    def __str__(self) -> str:
        return str(self.path)

    def numbers(self) -> list[int]:
        with reporting_errors(self):
            return list(layout.model_versions(self.path))

    @contextlib.contextmanager
    def newest(self) -> Iterator[Path | None]:
        versions = layout.model_versions(self.path)
        yield versions[max(versions)] if versions else None

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        with reporting_errors(self), staging(self.path) as staged:
            yield staged

    def publish(self, staged: Path, number: int | None) -> tuple[int, Path]:
        with locked(self.path):
            self.require_free(number)
            number = max(self.numbers(), default=0) + 1 if number is None else number
            if number > MAX_MODEL_VERSION:
                raise JaxshipError(f"{self} already holds the highest version that TF Serving can read")
            reveal(staged, self.path / str(number))
        return number, self.path / str(number)

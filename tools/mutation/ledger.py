"""What the workers of one run share, as small files: the lines that each test reaches, and each mutant's fate."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tools.mutation import mutants


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


class Records:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def _path(self, name: str) -> Path:
        return self.folder / _digest(name)

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def __getitem__(self, name: str) -> Any:
        return json.loads(self._path(name).read_text())

    def __setitem__(self, name: str, value: object) -> None:
        self._path(name).write_text(json.dumps(value))

    def __delitem__(self, name: str) -> None:
        self._path(name).unlink()

    def claim(self, name: str, meanwhile: object) -> bool:
        """True for one worker alone. `meanwhile` stands if that worker dies."""
        try:
            with self._path(name).open("x") as file:
                json.dump(meanwhile, file)
        except FileExistsError:
            return False
        return True

    def lacking(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self]


def reach(folder: Path) -> Records:
    """Line numbers hold for one state of the source."""
    return Records(folder / f"reach-{_digest(''.join(path.read_text() for _, path in mutants.files()))}")


def killers(folder: Path) -> Records:
    """By mutant: the test that failed, or None."""
    return Records(folder / "killers")

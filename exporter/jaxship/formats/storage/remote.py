"""A base folder in an object store, through fsspec. With no rename there, `saved_model.pb` is written last."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxship.core import JaxshipError, UsageError, progress
from jaxship.formats import layout
from jaxship.formats.storage.destination import Destination
from jaxship.formats.storage.staging import reporting_errors


class ObjectStore(Destination):
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        try:
            import fsspec

            self._store, self._root = fsspec.url_to_fs(self._url)
        except ImportError as error:
            raise UsageError(
                f"writing to {url} needs jaxship's 'remote' extra and the store's driver: {error}"
            ) from None
        except ValueError as error:
            raise UsageError(f"cannot write to {url}: {error}") from None

    def __str__(self) -> str:
        return self._url

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except JaxshipError:
            raise
        except Exception as error:  # Each store's driver has exceptions of its own.
            raise JaxshipError(f"cannot write to {self}: {type(error).__name__}: {error}") from None

    def numbers(self) -> list[int]:
        with self._talking(), contextlib.suppress(FileNotFoundError):
            self._store.invalidate_cache()
            names = [name.rstrip("/").rpartition("/")[2] for name in self._store.ls(self._root, detail=False)]
            return sorted({number for name in names if (number := layout.version_number(name)) is not None})
        return []

    @contextlib.contextmanager
    def newest(self) -> Iterator[Path | None]:
        numbers = self.numbers()
        with tempfile.TemporaryDirectory(prefix="jaxship-") as scratch:
            for name in (layout.GRAPH, layout.MANIFEST) if numbers else ():
                (Path(scratch) / name).parent.mkdir(exist_ok=True)
                with self._talking(), contextlib.suppress(FileNotFoundError):
                    (Path(scratch) / name).write_bytes(self._store.cat_file(f"{self._root}/{numbers[-1]}/{name}"))
            yield Path(scratch) if numbers else None

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        with reporting_errors(self), tempfile.TemporaryDirectory(prefix="jaxship-") as scratch:
            yield Path(scratch)

    def publish(self, staged: Path, number: int | None) -> tuple[int, str]:
        names = sorted(path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file())
        names = [*(name for name in names if name not in (layout.MANIFEST, layout.GRAPH)), layout.GRAPH]
        with self._talking():
            number = self._claim((staged / layout.MANIFEST).read_bytes(), number)
            folder = f"{self._root}/{number}"
            try:
                with progress.transfer("uploading", sum((staged / name).stat().st_size for name in names)) as advance:
                    for name in names:
                        self._store.makedirs(f"{folder}/{name}".rpartition("/")[0], exist_ok=True)
                        self._store.put_file(str(staged / name), f"{folder}/{name}")
                        advance((staged / name).stat().st_size)
            except BaseException:
                with contextlib.suppress(Exception):
                    self._store.rm(folder, recursive=True)
                raise
        return number, f"{self._url}/{number}"

    def _claim(self, manifest: bytes, wanted: int | None) -> int:
        """Writing the manifest only if it does not exist settles a race for a number."""
        self.require_free(wanted)
        number = max(self.numbers(), default=0) + 1 if wanted is None else wanted
        while True:
            try:
                self._store.pipe_file(f"{self._root}/{number}/{layout.MANIFEST}", manifest, mode="create")
                return number
            except FileExistsError:
                self.require_free(wanted)
                number += wanted is None

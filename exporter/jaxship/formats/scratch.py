"""A SavedModel whose graph has been changed in memory, as a folder that TensorFlow can load."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxship.formats import layout
from jaxship.formats.reader import SavedModel


@contextlib.contextmanager
def written(changed: SavedModel) -> Iterator[Path]:
    """A temporary SavedModel with a changed graph, and links to the original's variables and assets."""
    with tempfile.TemporaryDirectory(prefix="jaxship-") as folder:
        Path(folder, layout.GRAPH).write_bytes(changed.proto.SerializeToString())
        for name in ("variables", "assets"):
            if changed.has(name):
                Path(folder, name).symlink_to((changed.folder / name).absolute())
        yield Path(folder)

"""Running another platform's branch of a model on the CPU."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxship.formats import SavedModel, call_module, layout


def platforms(model: SavedModel) -> list[str]:
    """The CPU first, if the model is for it."""
    names = {name: None for stamp in model.stamps() for name in stamp.platforms}
    return sorted(names, key=lambda name: name != "cpu") or ["cpu"]


def label(platform: str) -> str:
    return platform if platform == "cpu" else f"{platform} branch on CPU"


@contextlib.contextmanager
def view(model: SavedModel, platform: str) -> Iterator[Path]:
    """A folder in which a runtime with the platform opt-out takes `platform`'s branch. The modules are untouched.

    The opt-out takes the first branch only where the CPU is not listed, so the copy hides it. A later branch is
    reached by listing it as the CPU's.
    """
    if platform == "cpu":
        yield model.folder
        return
    copy = SavedModel(model.folder)
    for _, node in copy.call_modules():
        listed = call_module.read_stamp(node).platforms
        if platform in listed:
            index = listed.index(platform)
            node.attr["platforms"].list.s[:] = [b"CPU" if 0 < i == index else b"OTHER" for i in range(len(listed))]
    with tempfile.TemporaryDirectory(prefix="jaxship-") as scratch:
        Path(scratch, layout.GRAPH).write_bytes(copy.proto.SerializeToString())
        for name in ("variables", "assets"):
            if model.has(name):
                Path(scratch, name).symlink_to((model.folder / name).absolute())
        yield Path(scratch)

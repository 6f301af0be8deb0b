"""Making a model take one platform's branch: another platform's on the CPU, or CUDA's on a GPU and nowhere else."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxship.core import JaxshipError
from jaxship.formats import SavedModel, call_module, scratch
from jaxship.formats.graph import set_attrs
from jaxship_versions import PLATFORM_CHECK, Stamp


def platforms(model: SavedModel) -> list[str]:
    """The platforms that a model's modules list, with the CPU first. A model that lists none runs on the CPU."""
    names: list[str] = []
    for stamp in model.stamps():
        names.extend(stamp.platforms)
    if not names:
        return ["cpu"]
    return sorted(dict.fromkeys(names), key=lambda name: name != "cpu")


def label(platform: str) -> str:
    """How a report names a platform's branch that runs on the CPU."""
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
            disguised = [b"OTHER"] * len(listed)
            if index > 0:
                disguised[index] = b"CPU"
            node.attr["platforms"].list.s[:] = disguised
    with scratch.written(copy) as folder:
        yield folder


def require_cuda(stamps: Sequence[Stamp]) -> None:
    """Refuse a model that could not be shown to run on a GPU."""
    if not stamps:
        raise JaxshipError("the model holds no XlaCallModule, so nothing could confirm that it ran on the GPU")
    for stamp in stamps:
        if stamp.platforms and "cuda" not in stamp.platforms and not stamp.disables(PLATFORM_CHECK):
            message = f"the model cannot run on a GPU: it is for {' and '.join(stamp.platforms)}"
            raise JaxshipError(message, fix="export or retarget it with --platform cuda")


def on_the_gpu(model: SavedModel) -> contextlib.AbstractContextManager[Path]:
    """A folder in which each module lists CUDA alone, with its check on. If it is placed on the CPU, it fails."""
    require_cuda(model.stamps())
    copy = SavedModel(model.folder)
    for _, node in copy.call_modules():
        stamp = call_module.read_stamp(node)
        index = stamp.platforms.index("cuda") if "cuda" in stamp.platforms else 0
        only_cuda = ["OTHER"] * max(1, len(stamp.platforms))
        only_cuda[index] = "CUDA"
        set_attrs(node, platforms=only_cuda)
        if stamp.disables(PLATFORM_CHECK):
            set_attrs(node, disabled_checks=[name for name in stamp.disabled_checks if name != PLATFORM_CHECK])
    return scratch.written(copy)

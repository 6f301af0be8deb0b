"""Orbax checkpoints, read block by block through TensorStore, whatever devices saved them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxship.capture.weights.streams import File
from jaxship.core import Array, JaxshipError, UsageError, dtypes
from jaxship.core.sources import Source, array_chunks, boxes
from jaxship.formats.layout import model_versions

_METADATA = "_METADATA"
_SEQUENCE_KEY = 1
# TensorStore decodes a whole stored chunk for any read in it, so reads follow the stored chunks up to this size.
_READ_BYTES = (64 * 2**20, 2**30)


def find_checkpoint(folder: Path) -> Path | None:
    """The checkpoint in a folder: itself, its one item, or the newest step of a CheckpointManager."""
    if (folder / _METADATA).is_file():
        return folder
    if items := sorted(path.parent for path in folder.glob(f"*/{_METADATA}")):
        steps = model_versions(folder)
        if steps:
            return steps[max(steps)]
        if len(items) > 1:
            raise UsageError(f"{folder} holds several items ({', '.join(item.name for item in items)}); name one")
        return items[0]
    steps = model_versions(folder)
    return find_checkpoint(steps[max(steps)]) if steps else None


def open_checkpoint(folder: Path) -> Any:
    try:
        import tensorstore
    except ImportError:
        raise UsageError(f"{folder} is an Orbax checkpoint; reading it needs jaxship's 'orbax' extra") from None
    file = File(folder / _METADATA)
    metadata = json.loads(file.path.read_bytes())
    context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 16 * 2**20}})

    def leaf(keys: list[str], kind: str) -> Any:
        name = ".".join(keys)
        if kind == "string":
            return json.loads((folder / "_strings.json").read_bytes())[name]
        store: dict[str, Any] = {"driver": "file", "path": str(folder.absolute() / name)}
        if (folder / "manifest.ocdbt").exists():
            base = {"driver": "file", "path": f"{folder.absolute()}/"}
            store = {"driver": "ocdbt", "base": base, "path": name, "cache_pool": "cache_pool#index"}
        elif folder.resolve() not in Path(store["path"]).resolve().parents:
            raise ValueError(f"{name!r} lies outside the checkpoint")
        spec = {"driver": "zarr3" if metadata.get("use_zarr3") else "zarr", "kvstore": store}
        spec["fill_missing_data_reads"] = not metadata.get("store_array_data_equal_to_fill_value", False)  # type: ignore[assignment]
        array = _Array("/".join(keys), tensorstore.open(spec, read=True, open=True, context=context).result(), file)
        return array.read().item() if kind == "scalar" else array

    root: dict[Any, Any] = {}
    try:
        for entry in metadata["tree_metadata"].values():
            steps, value, node = entry["key_metadata"], entry["value_metadata"], root
            keys = [_Index(step["key"]) if step["key_type"] == _SEQUENCE_KEY else step["key"] for step in steps]
            for key in keys[:-1]:
                node = node.setdefault(key, {})
            if value.get("skip_deserialize"):
                node[keys[-1]] = {"Dict": {}, "List": [], "Tuple": ()}.get(value["value_type"])
            else:
                node[keys[-1]] = leaf([str(key) for key in keys], value["value_type"])
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"its {_METADATA} is not what Orbax writes ({error!r})") from None
    return _with_lists(root)


class _Index(int):
    """A position in a list, while the tree is still made of dicts."""


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(isinstance(key, _Index) for key in node):
        return [_with_lists(node[key]) for key in sorted(node)]
    return {key: _with_lists(value) for key, value in node.items()}


class _Array(Source):
    def __init__(self, name: str, store: Any, metadata: File) -> None:
        super().__init__(name, store.shape, dtypes.parse_dtype(store.dtype.name))
        self._store, self._metadata = store, metadata

    def check_unchanged(self) -> None:
        self._metadata.check_unchanged()

    def chunks(self) -> Iterator[Array]:
        stored = int(np.prod(self._store.chunk_layout.read_chunk.shape or ())) * self.dtype.itemsize
        for box in boxes(self.shape, self.dtype.itemsize, int(np.clip(stored, *_READ_BYTES))):
            try:
                block = np.asarray(self._store[box].read().result())
            except ValueError as error:
                reason = str(error).split(" [")[0]
                raise JaxshipError(f"cannot read weight {self.name!r} from its checkpoint: {reason}") from None
            yield from array_chunks(block.view(self.dtype))
            del block

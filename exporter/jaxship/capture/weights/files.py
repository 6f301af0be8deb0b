"""Weights files. Opening one reads only its table of contents; each tensor is streamed when it is needed."""

import contextlib
import functools
import json
import math
import operator
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors

from jaxship.capture.weights import numerals
from jaxship.capture.weights.checkpoints import find_checkpoint
from jaxship.capture.weights.flax_msgpack import open_msgpack
from jaxship.capture.weights.orbax import open_checkpoint, with_arrays_from
from jaxship.capture.weights.streams import File, Opener, Stored
from jaxship.core import DType, JaxshipError, PathLike, Source, UsageError, dtypes, existing

_MAX_INDEX_BYTES = 100 * 2**20
_SAFETENSORS_FLOAT8 = {"F8_E4M3": "e4m3fn", "F8_E5M2": "e5m2", "F8_E8M0": "e8m0fnu"}
_SAFETENSORS_FLOAT8 |= {"F8_E4M3FNUZ": "e4m3fnuz", "F8_E5M2FNUZ": "e5m2fnuz"}
_CORRUPT = (OSError, ValueError, EOFError, RecursionError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)
_UNUSABLE = np.dtype("V1")


def load_params(path: PathLike) -> Any:
    """Open a weights file as a nest of lazy arrays, for `Model(params=...)`.

    Reads safetensors and Flax msgpack (one file, or shards through their index or folder), npz and Orbax checkpoints.
    Safetensors and npz give a flat dict under the file's own names. Exporting streams each array from the file;
    `numpy.asarray(leaf)` reads one into memory.
    """
    found = existing(path, "weights file")
    try:
        return numerals.in_order(_open_folder(found) if found.is_dir() else _open_file(found))
    except _CORRUPT as error:
        raise JaxshipError(f"cannot read weights file {found}; it may be truncated or corrupt: {error}") from None


def _open_file(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _open_safetensors(path)
    if suffix == ".npz":
        return _open_npz(path)
    if suffix == ".json":
        return _open_shards(path)
    if suffix in (".msgpack", ".flax") or path.name.startswith("checkpoint_"):
        return with_arrays_from(path.with_name(f"{path.name}_gda"), open_msgpack(path), File(path))
    pickled = suffix in (".pkl", ".pickle", ".pt", ".pth", ".bin", ".ckpt")
    raise UsageError(
        f"{path} {'is a pickle, which could run code when read' if pickled else 'is not a known kind of weights file'}",
        fix="use .safetensors, .safetensors.index.json, .npz, .msgpack, or an Orbax checkpoint folder",
    )


def _open_folder(folder: Path) -> Any:
    if checkpoint := find_checkpoint(folder):
        return open_checkpoint(checkpoint) if checkpoint.is_dir() else _open_file(checkpoint)
    patterns = ("*.safetensors.index.json", "*.safetensors", "*.msgpack.index.json", "*.msgpack")
    found = next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])
    if len(found) != 1:
        several = f"several weights files ({', '.join(p.name for p in found[:3])})"
        holds = several if found else "no checkpoint, safetensors or msgpack"
        raise UsageError(f"{folder} holds {holds}; name the file")
    return _open_file(found[0])


def _open_safetensors(path: Path) -> dict[str, Source]:
    file = File(path)
    # The library validates the layout. Its readers map the file, which would count against our memory.
    with safetensors.safe_open(path, "numpy"), path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)

    def tensor(name: str, entry: dict[str, Any]) -> Source:
        begin, end = entry["data_offsets"]
        parts: list[tuple[Opener, int]] = [(lambda: file.at(start + begin), end - begin)]
        return Stored(name, entry["shape"], _safetensors_dtype(entry["dtype"]), file, parts)

    return {name: tensor(name, entry) for name, entry in sorted(header.items())}


def _safetensors_dtype(name: str) -> DType:
    if name in _SAFETENSORS_FLOAT8:
        return dtypes.parse_dtype(f"float8_{_SAFETENSORS_FLOAT8[name]}")
    try:
        return dtypes.parse_dtype(name)
    except UsageError:
        return _UNUSABLE


def _open_shards(index: Path) -> dict[str, Any]:
    if index.stat().st_size > _MAX_INDEX_BYTES:
        raise ValueError(f"an index is at most {_MAX_INDEX_BYTES} bytes")
    content = json.loads(index.read_bytes())
    places = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise UsageError(f"{index} is not an index of shards: it has no weight_map of names to files")
    shards = {}
    for shard in dict.fromkeys(places.values()):
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise JaxshipError(f"{index} names a shard outside its folder: {shard!r}")
        known = shard.endswith((".safetensors", ".msgpack"))
        shards[shard] = load_params(existing(index.parent / shard, "shard")) if known else {}
    tree: dict[str, Any] = {}
    for name, shard in sorted(places.items()):
        # A msgpack shard is nested, and the index joins its keys with slashes.
        *outer, last = name.split("/") if shard.endswith(".msgpack") and name not in shards[shard] else [name]
        try:
            leaf = functools.reduce(operator.getitem, (*outer, last), shards[shard])
            functools.reduce(lambda node, key: node.setdefault(key, {}), outer, tree)[last] = leaf
        except (KeyError, TypeError, AttributeError):
            raise JaxshipError(f"{index} places {name!r} in {shard}, which does not hold it") from None
    return tree


def _open_npz(path: Path) -> dict[str, Source]:
    file = File(path)
    archive = zipfile.ZipFile(path)  # Stays open with its tensors: opening it for each would be quadratic.

    def tensor(member: zipfile.ZipInfo) -> Source:
        with archive.open(member) as stream:
            shape, fortran, dtype = read_npy_header(stream)
            start = stream.tell()
        size = math.prod(shape) * dtype.itemsize
        if not dtype.hasobject and start + size > member.file_size:
            raise EOFError(f"{member.filename} is shorter than its shape")

        @contextlib.contextmanager
        def opener() -> Iterator[IO[bytes]]:
            with archive.open(member) as stream:
                stream.read(start)
                yield stream

        return Stored(member.filename.removesuffix(".npy"), shape, dtype, file, [(opener, size)], fortran)

    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    return {source.name: source for source in map(tensor, members)}


def read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, DType]:
    major, _ = np.lib.format.read_magic(stream)
    return (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(stream)

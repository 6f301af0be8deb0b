"""A request's inputs as users give them: arrays, or .npy, .npz and JSON files."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxship.core import Array, JaxshipError, PathLike, RequestSpec, TensorSpec, UsageError, dtypes, existing, suggest
from jaxship.formats import examples, json_tensors

MAX_FILE_BYTES = 2**31

_MAX_NESTING = 100
_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # The second starts an empty archive.
_NOT_PLAIN_ARRAYS = "it holds pickled objects, or is not a NumPy file"
_READ_ERRORS = (OSError, ValueError, EOFError, RecursionError, MemoryError, zipfile.BadZipFile, zlib.error)


class Wrapped(NamedTuple):
    """The content of a TF Serving request body. `key` is what it came under, which may also be an input's name."""

    value: object
    key: str
    signature: object


def load(value: object) -> object:
    """The content of the file, if `value` is a path, and otherwise `value` itself."""
    return read_file(value) if isinstance(value, str | os.PathLike) else value


def read_file(path: PathLike) -> object:
    """A mapping of names to values, or one value with no name. JSON may be a TF Serving request body."""
    found = existing(path, "input file")
    suffix = found.suffix.lower()
    if suffix not in (".npy", ".npz", ".json"):
        raise UsageError(f"{found} is not a .npy, .npz or .json file")
    try:
        if found.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES} bytes")
        if suffix == ".json":
            return _unwrap(json_tensors.loads(found.read_bytes()))
        return _read_numpy(found)
    except _READ_ERRORS as error:
        raise UsageError(f"cannot read input file {found}: {error}") from None


def _read_numpy(path: Path) -> object:
    """Like NumPy, this tells an array from an archive by the file's content, and not by its suffix."""
    with path.open("rb") as file:
        start = file.read(len(_NPY_MAGIC))
        file.seek(0)
        is_numpy = start.startswith((_NPY_MAGIC, *_ZIP_MAGICS))
        if not is_numpy or _holds_objects(file):
            raise ValueError(_NOT_PLAIN_ARRAYS)
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        members = loaded.zip.infolist()
        if sum(member.file_size for member in members) > MAX_FILE_BYTES:
            raise ValueError(f"it unpacks to over the limit of {MAX_FILE_BYTES} bytes")
        for member in members:
            with loaded.zip.open(member) as file:
                if _holds_objects(file):
                    raise ValueError(_NOT_PLAIN_ARRAYS)
        if list(loaded) == ["arr_0"]:  # What `numpy.savez` calls an array that was given no name.
            return loaded["arr_0"]
        return dict(loaded)


def _holds_objects(file: IO[bytes]) -> bool:
    """Whether the file is a .npy whose header says that its content is pickled."""
    if file.read(len(_NPY_MAGIC)) != _NPY_MAGIC:
        return False
    version = file.read(2)
    if version == b"\x01\x00":
        _, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        _, _, dtype = np.lib.format.read_array_header_2_0(file)
    return bool(dtype.hasobject)


def _unwrap(body: object) -> object:
    """TF Serving's two request forms: columns under "inputs", or rows under "instances"."""
    if not isinstance(body, dict):
        return body
    keys = set(body) - {"signature_name"}
    if keys == {"inputs"}:
        return Wrapped(body["inputs"], "inputs", body.get("signature_name"))
    if keys == {"instances"}:
        return Wrapped(json_tensors.columns(body["instances"]), "instances", body.get("signature_name"))
    return body


def signature_of(given: object, named: str | None = None) -> str | None:
    """The signature that a TF Serving request names, which must not be another than `named`."""
    if not isinstance(given, Wrapped) or not given.signature:
        return named
    own = given.signature
    if isinstance(own, str) and named in (None, own):
        return own
    conflict = f", but you ask for {named!r}" if named else ""
    raise UsageError(f"the request's signature_name is {own!r}{conflict}")


def conform(given: object, request: RequestSpec, optional: Iterable[str] = ()) -> dict[str, Array]:
    """The request as arrays of the right dtypes and shapes. A sole input needs no name."""
    required = [name for name in request.inputs if name not in optional]
    values = _flatten(_by_name(given, request, required), prefix="", depth=0)
    for name in values:
        if name not in request.inputs:
            hint = suggest(name, request.inputs)
            raise UsageError(f"the model has no input {name!r} (it takes {list(request.inputs)}){hint}")
    for name in required:
        if name not in values:
            raise UsageError(f"input {name!r} ({request.inputs[name]}) is missing")
    arrays = {}
    for name, spec in request.inputs.items():
        if name in values:
            arrays[name] = dtypes.to_array(_opened(values[name], spec), spec.dtype, name)
    request.match({name: array.shape for name, array in arrays.items()})
    return arrays


def _by_name(given: object, request: RequestSpec, required: list[str]) -> Mapping[Any, object]:
    if isinstance(given, Wrapped):
        if given.key in request.inputs and not isinstance(given.value, Mapping):
            return {given.key: given.value}
        given = given.value
    if isinstance(given, Mapping):
        return given
    candidates = required or list(request.inputs)
    if len(candidates) != 1:
        raise UsageError(f"the model takes {list(request.inputs)}, so each input needs its name")
    return {candidates[0]: given}


def _opened(value: object, spec: TensorSpec) -> object:
    """A path stands for its file's array or, for a string input, for its bytes as the only element.

    A list of mappings stands for `tf.Example`s.
    """
    if spec.dtype == dtypes.STRING and isinstance(value, list) and value and isinstance(value[0], Mapping):
        return examples.from_json(value)
    if not isinstance(value, Path):
        return value
    if spec.dtype == dtypes.STRING and value.suffix.lower() not in (".npy", ".json"):
        content = np.array(existing(value, "input file").read_bytes(), dtypes.STRING)
        return np.full([1] * len(spec.dims), content, dtypes.STRING)
    return read_file(value)


def _flatten(values: Mapping[Any, object], prefix: str, depth: int) -> dict[str, object]:
    """Nested mappings as one, whose keys are joined with dots."""
    flat: dict[str, object] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and depth < _MAX_NESTING:
            flat |= _flatten(value, f"{prefix}{key}.", depth + 1)
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def conform_example(
    example: object, requests: Mapping[str, tuple[RequestSpec, Iterable[str]]], aliases: Mapping[str, str]
) -> dict[str, dict[str, Array]]:
    """An example's inputs for each signature that it fits. It must fit one, or the one that it names.

    `requests` has each signature's inputs, and the names of those that are optional.
    """
    given = load(example)
    named = signature_of(given)
    if named:
        name = aliases.get(named, named)
        if name not in requests:
            raise UsageError(
                f"example {example} is for signature {named!r}, which the model does not have{suggest(named, requests)}"
            )
        requests = {name: requests[name]}

    fitting = {}
    errors = []
    for name, (request, optional) in requests.items():
        try:
            fitting[name] = conform(given, request, optional)
        except JaxshipError as error:
            errors.append(f"{error} (signature {name!r})" if len(requests) > 1 else str(error))
    if not fitting:
        label = f" {example}" if isinstance(example, str | os.PathLike) else ""
        raise UsageError(f"example{label}: " + "\n  ".join(errors))
    return fitting

"""A request's inputs as users give them: arrays, or .npy, .npz and JSON files."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxship.core import Array, JaxshipError, PathLike, RequestSpec, TensorSpec, UsageError, dtypes, existing, suggest
from jaxship.formats import json_tensors

MAX_FILE_BYTES = 2**31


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
        loaded = np.load(found, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > MAX_FILE_BYTES:
                raise ValueError(f"it unpacks to over the limit of {MAX_FILE_BYTES} bytes")
            return loaded["arr_0"] if list(loaded) == ["arr_0"] else dict(loaded)
    except (OSError, ValueError, EOFError, RecursionError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = "it holds pickled objects, or is not a NumPy file" if "pickle" in str(error) else error
        raise UsageError(f"cannot read input file {found}: {reason}") from None


class Wrapped(NamedTuple):
    """What a request body holds under `key`, unless the model has an input of that very name."""

    value: object
    key: str
    signature: object


def _unwrap(body: object) -> object:
    """TF Serving's two request forms: columns under "inputs", or rows under "instances"."""
    if isinstance(body, dict) and set(body) - {"signature_name"} == {"inputs"}:
        return Wrapped(body["inputs"], "inputs", body.get("signature_name"))
    if isinstance(body, dict) and set(body) - {"signature_name"} == {"instances"}:
        return Wrapped(json_tensors.columns(body["instances"]), "instances", body.get("signature_name"))
    return body


def load(value: object) -> object:
    return read_file(value) if isinstance(value, str | os.PathLike) else value


def signature_of(given: object, named: str | None = None) -> str | None:
    """The signature that a TF Serving request names, which must not be another than `named`."""
    own = given.signature if isinstance(given, Wrapped) else None
    if own and (not isinstance(own, str) or named not in (None, own)):
        raise UsageError(f"the request's signature_name is {own!r}" + (f", but you ask for {named!r}" if named else ""))
    return str(own) if own else named


def conform(given: object, request: RequestSpec, optional: Iterable[str] = ()) -> dict[str, Array]:
    """The request as arrays of the right dtypes and shapes. A sole input needs no name."""
    required = [name for name in request.inputs if name not in optional]
    if isinstance(given, Wrapped):
        named = given.key in request.inputs and not isinstance(given.value, Mapping)
        given = {given.key: given.value} if named else given.value
    if not isinstance(given, Mapping):
        sole = required or list(request.inputs)
        if len(sole) != 1:
            raise UsageError(f"the model takes {list(request.inputs)}, so each input needs its name")
        given = {sole[0]: given}
    values = _flatten(given, "", 0)
    for name in values:
        if name not in request.inputs:
            raise UsageError(
                f"the model has no input {name!r} (it takes {list(request.inputs)}){suggest(name, request.inputs)}"
            )
    if missing := [name for name in required if name not in values]:
        raise UsageError(f"input {missing[0]!r} ({request.inputs[missing[0]]}) is missing")
    specs = {name: spec for name, spec in request.inputs.items() if name in values}
    arrays = {name: dtypes.to_array(_opened(values[name], spec), spec.dtype, name) for name, spec in specs.items()}
    request.match({name: array.shape for name, array in arrays.items()})
    return arrays


def _opened(value: object, spec: TensorSpec) -> object:
    """A path stands for its file's array or, for a string input, for its bytes as the only element."""
    if not isinstance(value, Path):
        return value
    if spec.dtype == dtypes.STRING and value.suffix.lower() not in (".npy", ".json"):
        return np.full(
            [1] * len(spec.dims), np.array(existing(value, "input file").read_bytes(), dtypes.STRING), dtypes.STRING
        )
    return read_file(value)


def _flatten(values: Mapping[Any, object], prefix: str, depth: int) -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and depth < 100:
            flat |= _flatten(value, f"{prefix}{key}.", depth + 1)
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def conform_example(
    example: object, requests: Mapping[str, tuple[RequestSpec, Iterable[str]]], aliases: Mapping[str, str]
) -> dict[str, dict[str, Array]]:
    """An example's inputs for each signature that it fits. It must fit one, or the one that it names."""
    given, fitting, errors = load(example), {}, []
    if named := signature_of(given):
        if (name := aliases.get(named, named)) not in requests:
            raise UsageError(
                f"example {example} is for signature {named!r}, which the model does not have{suggest(named, requests)}"
            )
        requests = {name: requests[name]}
    for name, (request, optional) in requests.items():
        try:
            fitting[name] = conform(given, request, optional)
        except JaxshipError as error:
            errors.append(f"{error} (signature {name!r})" if len(requests) > 1 else str(error))
    if not fitting:
        label = f" {example}" if isinstance(example, str | os.PathLike) else ""
        raise UsageError(f"example{label}: " + "\n  ".join(errors))
    return fitting

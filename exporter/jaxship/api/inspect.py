"""`inspect`: what a model holds."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from jaxship.core import DEFAULT_SIGNATURE, PathLike, UsageError, dtypes
from jaxship.formats import SavedModel, function_signatures, joined_weights, stored, stored_buckets, tensors
from jaxship.formats.inspection import InspectedSignature, Inspection, ManifestInfo, WeightInfo
from jaxship.hlo.gate import graph
from jaxship.pipeline import isolation
from jaxship.pipeline.replies import Described
from jaxship.serve import openapi as contracts
from jaxship.serve import sample_request
from jaxship_versions import all_targets

_MAX_SIZE = 2**31 - 1  # A module takes its dimensions as 32-bit integers.


def inspect(
    path: PathLike,
    *,
    sizes: Mapping[str, int] | None = None,
    stablehlo: bool = False,
    hashes: bool = True,
    openapi: bool = False,
    request: bool = False,
    signature: str | None = None,
) -> dict[str, Any]:
    """Describe a stored model, as `jaxship inspect --json` does. Nothing in it is run.

    Args:
        path: A version folder, a base folder for its newest version, a jax.export file, or a StableHLO file.
        sizes: The symbolic dimensions' sizes, to estimate a request's cost at. Pass {} for a static model.
        stablehlo: Include each module's text.
        hashes: Check the files against our manifest's hashes, and not only its sizes.
        openapi: Return the model's REST contract instead, as an OpenAPI document.
        request: Return the body of one valid predict request instead.
        signature: The signature that the request calls. By default, `serving_default`.
    """
    if signature is not None and not request:
        raise UsageError("--signature chooses the signature for --request")
    if openapi + request + (sizes is not None or stablehlo) > 1:
        raise UsageError("--openapi and --request each print one document, and nothing beside it")
    if openapi:
        return contracts.document(_served_model(path))
    if request:
        return sample_request.body(_served_model(path), signature)

    if sizes is not None:
        if not all(isinstance(size, int) and 0 < size <= _MAX_SIZE for size in sizes.values()):
            raise UsageError(f"sizes must be positive whole numbers, not {sizes}")
        sizes = dict(sizes)
    describe_modules = functools.partial(isolation.call, "describe", Described, sizes=sizes, text=stablehlo)
    file = stored.export_file(path)
    if file:
        inspection = _inspect_file(file, describe_modules(file))
    else:
        inspection = _inspect_saved_model(SavedModel(path), describe_modules, hashes)
    return dict(msgspec.to_builtins(inspection))


def _served_model(path: PathLike) -> SavedModel:
    if stored.export_file(path):
        raise UsageError(f"{path} is not a SavedModel, so it has no REST API", fix="give it to jaxship retarget first")
    return SavedModel(path)


def _inspect_file(file: Path, described: Described) -> Inspection:
    signatures = {}
    if described.signature:
        signatures[DEFAULT_SIGNATURE] = InspectedSignature(**msgspec.structs.asdict(described.signature))
    return Inspection(
        path=str(file),
        format="stablehlo" if stored.is_stablehlo(file) else "jax-export",
        bytes=file.stat().st_size,
        signatures=signatures,
        weights=[],
        manifest=None,
        modules=described.modules,
        targets=described.modules[0].targets,
    )


def _inspect_saved_model(model: SavedModel, describe_modules: Callable[[Path], Described], hashes: bool) -> Inspection:
    size = sum(file.stat().st_size for file in model.files().values())
    own = model.manifest
    # The child loads JAX and parses the modules while this process hashes the files.
    with ThreadPoolExecutor(1) as pool:
        described = pool.submit(describe_modules, model.folder)
        damaged = model.damaged_files(hashes=hashes)
        weights = _weights(model)
        targets = _targets_that_run_the_graph(model)
        modules = described.result().modules
    for module in modules:
        if module.signatures:
            targets = [name for name in targets if name in module.targets]
    manifest = None
    if own:
        manifest = ManifestInfo(own.target, own.producer, list(own.passes), own.batching, hashes, damaged)
    return Inspection(
        path=str(model.folder),
        format="savedmodel",
        bytes=size,
        signatures=_signatures(model),
        weights=weights,
        manifest=manifest,
        modules=modules,
        targets=targets,
        functions=function_signatures.described(model),
    )


def _signatures(model: SavedModel) -> dict[str, InspectedSignature]:
    signatures = {}
    for name, info in model.signatures.items():
        inner = model.entrances.get(stored_buckets.inner_signature(model, name), info)
        waste = stored_buckets.worst_waste(info, inner.request)
        signatures[name] = InspectedSignature(**msgspec.structs.asdict(info), worst_waste=waste)
    return signatures


def _weights(model: SavedModel) -> list[WeightInfo]:
    joined = joined_weights.read(model)
    weights = []
    for name, entry in model.variables.items():
        dtype = dtypes.describe_enum(entry.dtype)
        parts = [WeightInfo(part.name, dtype, list(part.shape), part.bytes) for part in joined.get(name, [])]
        weights.append(WeightInfo(name, dtype, list(tensors.shape_of(entry.shape)), entry.size, parts))
    return weights


def _targets_that_run_the_graph(model: SavedModel) -> list[str]:
    names = []
    for target in all_targets():
        if not graph.problems(model, target) and not graph.batching_problems(model, target):
            names.append(target.name)
    return names

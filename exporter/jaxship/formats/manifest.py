"""`assets.extra/jaxship.json`: what an artifact holds, and what it was made for."""

import functools
import importlib.metadata
import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

import msgspec
from msgspec import Struct, field

from jaxship.core import JaxshipError, __version__, dims, dtypes
from jaxship.core.compare import Tolerance, Tolerances
from jaxship.core.specs import RequestSpec, TensorSpec, parse_stored_spec
from jaxship_versions import Stamp

FORMAT_VERSION = 1
MAX_BYTES = 64 * 2**20
PROVED = "proved"
MASKED = "masked"


class LookupInfo(Struct, frozen=True):
    """How an input's values become ids."""

    input: str
    """The input that holds the values."""
    file: str | None
    """The vocabulary in `assets/`, whose name follows from its content. None for a plain hash."""
    rule: str
    """All else that decides an id, in words."""


class SignatureInfo(Struct, frozen=True, dict=True, kw_only=True):
    """A signature as it is stored, in text. `request` and `outputs` are that text parsed."""

    inputs: dict[str, str]
    constraints: list[str]
    optional: list[str]
    """The inputs that have defaults."""
    output_types: dict[str, str] = field(name="outputs")
    buckets: dict[str, list[int]] = {}
    tolerance: float | None = None
    """One relative tolerance for all outputs. It is only read, from artifacts that have no `tolerances`."""
    tolerances: dict[str, Tolerance] = {}
    padding: dict[str, str] = {}
    """For each dimension with buckets, "proved" if the program only maps over it, or else "masked"."""
    overflow: dict[str, list[int]] = {}
    """The sizes that a dimension is padded up to past its last bucket. They compile when they are first needed."""
    largest_bytes: int | None = None
    """The size of the largest array that a request of a warm shape computes. None if that was not recorded."""
    unpadded: dict[str, str] = {}
    """For each dimension that cannot be padded, why not."""
    gpu_tolerances: dict[str, Tolerance] | None = None
    """For the outputs that TF32 products may move. None if that was not recorded."""
    batched: str | None = None
    """The dimension along which the graph merges requests."""
    tokenized: bool = False
    """Whether its input `text` goes through a tokenizer."""
    random: bool = False
    """Whether it draws a fresh key, so that its answers differ from request to request."""
    index_ranges: dict[str, list[tuple[int, int | str]]] | None = None
    """For each input that is used as an index, the lowest and highest value of each use. None if not recorded."""
    takes_synthetic: bool = True
    """False if its processors fail on every request that we could make up."""
    lookups: dict[str, LookupInfo] = {}
    """By input of ids, those that the graph looks up."""
    host_weights: list[str] = []
    """The variables that it gathers from in host memory."""
    view_of: str | None = None
    """The signature that it is, under the names which `regress` or `classify` requires."""

    @classmethod
    def of(
        cls, request: RequestSpec, outputs: Mapping[str, TensorSpec], optional: Iterable[str] = (), **more: Any
    ) -> Self:
        """The stored form of a signature. `more` are the other fields."""
        inputs = {name: str(spec) for name, spec in request.inputs.items()}
        results = {name: str(spec) for name, spec in outputs.items()}
        constraints = list(map(str, request.constraints))
        return cls(inputs=inputs, constraints=constraints, optional=list(optional), output_types=results, **more)

    @functools.cached_property
    def request(self) -> RequestSpec:
        specs = {name: parse_stored_spec(text) for name, text in self.inputs.items()}
        return RequestSpec(specs, dims.parse_constraints(self.constraints))

    @functools.cached_property
    def outputs(self) -> dict[str, TensorSpec]:
        return {name: parse_stored_spec(text) for name, text in self.output_types.items()}

    @property
    def accepted(self) -> Tolerances:
        """Each output's tolerance. An artifact that has one for all is judged as it was when it was made."""
        if self.tolerances or self.tolerance is None:
            return self.tolerances
        return dict.fromkeys(self.output_types, Tolerance(self.tolerance, self.tolerance / 100))

    @property
    def loosened_on_a_gpu(self) -> Tolerances:
        """The tolerances that are looser on a GPU.

        Where it was not recorded which outputs TF32 products feed, all those of float32's precision get one.
        """
        if self.gpu_tolerances is not None:
            return self.gpu_tolerances
        of_float32 = Tolerance.of([]).relative
        loosened = {}
        for name, spec in self.outputs.items():
            if not dtypes.is_inexact(spec.dtype):
                continue
            usual = self._tolerance_of(name)
            if usual.relative == of_float32:
                loosened[name] = usual.with_tf32()
        return loosened

    def _tolerance_of(self, output: str) -> Tolerance:
        return self.accepted.get(output) or Tolerance.of([self.outputs[output].dtype])

    def with_tolerance(self, relative: float) -> Self:
        """The same signature, with one relative tolerance for every output and on every device."""
        tolerances = {}
        for name in self.outputs:
            usual = self._tolerance_of(name)
            tolerances[name] = Tolerance(relative, usual.absolute, usual.ties)
        return msgspec.structs.replace(self, tolerance=None, tolerances=tolerances, gpu_tolerances={})


class StampInfo(Struct, frozen=True):
    """A `Stamp` as it is stored."""

    version: int = field(name="serialization_version")
    platforms: list[str]
    disabled_checks: list[str]

    @classmethod
    def of(cls, stamp: Stamp) -> Self:
        return msgspec.convert(stamp.to_json(), cls)


class FileInfo(Struct, frozen=True):
    """What a file of the artifact held when it was written."""

    sha256: str
    size: int


class Manifest(Struct, frozen=True, kw_only=True):
    """What an artifact holds, and what it was made for. The fields are the keys of its JSON."""

    format_version: int = FORMAT_VERSION
    target: str
    stamp: StampInfo
    producer: dict[str, str] = field(default_factory=lambda: producer())
    passes: tuple[str, ...]
    signatures: dict[str, SignatureInfo]
    aliases: dict[str, str]
    notices: tuple[str, ...] = ()
    batching: str
    """The word "enabled", or why some signature's requests are not batched."""
    files: dict[str, FileInfo] = {}
    """Every other file."""

    def encode(self) -> bytes:
        # msgspec's own JSON cannot hold a name that is not Unicode, as a file's may be.
        return json.dumps(msgspec.to_builtins(self), indent=2).encode() + b"\n"

    @classmethod
    def decode(cls, content: bytes, where: str) -> Self:
        """Parse and check a manifest. `where` names its file in errors."""
        try:
            data = json.loads(content)
            if data["format_version"] <= FORMAT_VERSION:
                manifest = msgspec.convert({name: data[name] for name in cls.__struct_fields__}, cls)
                for info in manifest.signatures.values():
                    _ = info.request, info.outputs  # They are parsed now, so that a fault is blamed on the file.
                return manifest
        except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError, JaxshipError) as error:
            raise JaxshipError(f"{where} is corrupt: {type(error).__name__}: {str(error)[:200]}") from None
        raise JaxshipError(f"{where} has format version {data['format_version']}; upgrade jaxship to read it")


def producer() -> dict[str, str]:
    """The versions of the packages that are making an artifact."""
    return {"jaxship": __version__, "jax": importlib.metadata.version("jax")}

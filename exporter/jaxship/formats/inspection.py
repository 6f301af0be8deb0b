"""What `inspect` reports. The fields are the keys of its JSON."""

from msgspec import Struct

from jaxship.formats.manifest import SignatureInfo, StampInfo


class Cost(Struct, frozen=True):
    """XLA's estimate of one run of a module."""

    source: str
    """What XLA's estimate is of: the "executable" or the "lowering"."""
    flops: int
    bytes_accessed: int
    memory_bytes: int | None


class ModuleInfo(Struct, frozen=True, kw_only=True):
    """One StableHLO module: what it holds, and the targets that can run it."""

    name: str
    signatures: list[str]
    stamp: StampInfo
    bytecode_version: str | None
    bytecode_bytes: int
    dimensions: list[str]
    custom_calls: dict[str, int]
    ops: dict[str, int]
    targets: list[str]
    cost: Cost | None
    stablehlo: str | None


class WeightInfo(Struct, frozen=True):
    """One stored variable."""

    name: str
    dtype: str
    shape: list[int]
    bytes: int
    parts: list["WeightInfo"] = []
    """The weights that share it, if it is a packed or a merged one."""


class Waste(Struct, frozen=True):
    """How many times larger than a request its padded form can be, for sizes above the first bucket."""

    dimensions: dict[str, float]
    total: float
    """For the input that grows most, with every dimension at its worst."""


class InspectedSignature(SignatureInfo, frozen=True, kw_only=True):
    """A signature as it is stored, with what follows from its buckets."""

    worst_waste: Waste | None = None
    """None if nothing is padded."""


class ManifestInfo(Struct, frozen=True):
    """What our manifest says about a model, and the files that no longer agree with it."""

    target: str
    producer: dict[str, str]
    passes: list[str]
    batching: str
    hashes_checked: bool
    damaged_files: list[str]


class Inspection(Struct, frozen=True):
    """Everything that `inspect` found in a stored model."""

    path: str
    format: str
    bytes: int
    signatures: dict[str, InspectedSignature]
    weights: list[WeightInfo]
    manifest: ManifestInfo | None
    modules: list[ModuleInfo]
    targets: list[str]
    """Those that can run it."""
    functions: dict[str, SignatureInfo] = {}
    """In a SavedModel without signatures, the functions that `retarget` would give one."""

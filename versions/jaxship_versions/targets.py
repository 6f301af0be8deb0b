"""Targets: one measured record per TensorFlow release, read from `targets.json` and, for a GPU, `gpu.json`."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from jaxship_versions.errors import UsageError, suggest
from jaxship_versions.images import Image, all_images

# The oldest TF Serving that has XLA for the GPU. It never follows what is installed.
DEFAULT_TARGET = "tf-2.18"

# A release as people write it: a name, a requirement or an image tag, around the major and minor numbers.
_SPELLING = re.compile(
    r"(?:(?:[\w.:-]+/)*(?:tf|tensorflow)?[-_/ ]?(?:serving|cpu|gpu)?\s*(?:[-_: ]|==)?\s*v?)"
    r"(\d{1,3})\.(\d{1,3})(?:\.(?:\d+|x|\*))?(?:[-.+]?[a-z][\w.-]*)?(?:@sha256:\w+)?"
)
_MAX_SPELLING_LENGTH = 300


class Capability(StrEnum):
    """Something that only some releases compile correctly. `tools/probe` holds the program that measures each."""

    COMPOSITE = "composite"
    DYNAMIC_COMPOSITE = "dynamic_composite"
    DYNAMIC_MHLO_CALLS = "dynamic_mhlo_calls"
    TAN = "tan"
    BATCHING_DIMENSIONS = "batching_dimensions"
    RESULT_ACCURACY = "result_accuracy"
    DOT_ALGORITHM = "dot_algorithm"
    DYNAMIC_OPTIMIZATION_BARRIER = "dynamic_optimization_barrier"
    WIDE_PLATFORM_INDEX = "wide_platform_index"
    NO_ARGUMENTS = "no_arguments"
    SHARDY = "shardy"
    LOCATION_RANGES = "location_ranges"
    WIDENED_RESULTS = "widened_results"
    FLOAT8_ROUNDING = "float8_rounding"
    NAN_EXTREMES = "nan_extremes"
    INTEGER_CONVOLUTION = "integer_convolution"
    NARROW_INTEGER_PRODUCT = "narrow_integer_product"
    CUDNN_ATTENTION = "cudnn_attention"
    TRITON_KERNEL = "triton_kernel"


GPUS = ("cuda", "rocm")
GPU_KERNELS = (Capability.CUDNN_ATTENTION, Capability.TRITON_KERNEL)
OF_THE_BACKEND = (
    Capability.NAN_EXTREMES,
    Capability.INTEGER_CONVOLUTION,
    Capability.NARROW_INTEGER_PRODUCT,
    *GPU_KERNELS,
)
"""These follow the device more than the release, and matter only on the branch that runs. The rest are the reverse."""


@dataclass(frozen=True)
class Target:
    """What one TensorFlow release, and the TF Serving built on it, can run."""

    name: str
    release: str
    """The wheel that was measured, and that verification fetches."""
    serialization_versions: tuple[int, ...]
    stablehlo_version: str
    """The StableHLO version that the release reports."""
    bytecode_version: str
    """The StableHLO version that we write for it: patch versions of StableHLO are not serialization targets."""
    graph_def_version: int
    op_attributes: frozenset[str]
    """The attributes that its XlaCallModule op declares."""
    element_types: frozenset[str]
    """The StableHLO element types that it can compute with."""
    custom_calls: Mapping[str, frozenset[str]]
    """For each platform, the custom calls that it has."""
    capabilities: Mapping[str, frozenset[str]]
    """For each platform, what it can do. ROCm is taken to be like CUDA, and any other to be like the CPU."""
    transposes_matrices: bool
    """Whether its CPU kernels are slower on an [out, in] matrix than on an [in, out] one, so that folding pays."""
    starts_work_early: bool
    """Whether its CPU compiler starts at once whatever waits for no other result, and keeps all that in memory."""
    image: Image
    """The official image of the TF Serving that is built on it."""
    serving_gpu: bool
    """Whether TF Serving of this release links XLA for the GPU."""
    attention_fields: frozenset[str] = frozenset()
    """What its XLA accepts in the configuration of cuDNN's attention call."""
    persistent_cache: bool = False
    """Whether it can keep what XLA compiles in a folder, for the next process."""
    safe_batching: bool = False
    """Whether its BatchFunction can keep one client's deadline from failing the others in the batch."""
    xla_flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For "cpu" and "cuda", what goes into `XLA_FLAGS` on that device. A flag that a release does not know stops it."""
    mappings_per_shape: int = 0
    """The memory mappings that each compiled shape of a small encoder takes for good on a CPU, under those flags."""
    op_wheels: Mapping[str, str] = field(default_factory=dict)
    """For the packages whose ops its image links, the version of the wheel that loads into this release."""
    gpu_evidence: Mapping[str, str] = field(default_factory=dict)
    """For each capability that has been tried on a GPU, the target whose result stands for this one."""

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def highest_version(self) -> int:
        return self.serialization_versions[-1]

    @property
    def defects(self) -> tuple[str, ...]:
        """The capabilities that this release lacks on the CPU."""
        return tuple(each.value for each in Capability if not self.can(each, "cpu") and each not in GPU_KERNELS)

    def xla_flags_for(self, *, gpu: bool) -> tuple[str, ...]:
        """The flags for a process. One with a GPU gets the CPU's too, since it compiles what is placed on the host."""
        if gpu:
            return self.xla_flags["cpu"] + self.xla_flags["cuda"]
        return self.xla_flags["cpu"]

    def can(self, capability: Capability, platform: str) -> bool:
        """Whether the release has `capability` on `platform`, as measured or as assumed."""
        return capability in self.capabilities.get(platform, self.capabilities["cpu"])

    def measured(self, capability: Capability, platform: str) -> bool:
        """Whether `capability` was tried in this very release, on `platform`."""
        return platform == "cpu" or (platform == "cuda" and self.gpu_evidence.get(capability) == self.name)

    def evidence(self, capability: Capability, platform: str) -> str:
        """Where the answer of `can` comes from, in words for the user."""
        if self.measured(capability, platform):
            return "measured"
        if platform in GPUS and capability in self.gpu_evidence:
            return f"assumed from {self.gpu_evidence[capability]} on cuda"
        return f"assumed from {self.name} on cpu"

    def to_json(self) -> dict[str, Any]:
        """The record as `jaxship targets --json` prints it, with each platform's capabilities under `platforms`."""
        record: dict[str, Any] = json.loads(json.dumps(asdict(self), default=sorted))
        del record["capabilities"]
        del record["gpu_evidence"]
        record["serving_release"] = self.image.tag
        record["image"]["runs_cudnn_attention"] = self.image.runs_cudnn_attention
        record["platforms"] = {platform: self._answers(platform) for platform in self.custom_calls}
        return record

    def _answers(self, platform: str) -> dict[str, dict[str, object]]:
        answers: dict[str, dict[str, object]] = {}
        for capability in Capability:
            evidence = self.evidence(capability, platform)
            answers[capability.value] = {"can": self.can(capability, platform), "evidence": evidence}
        return answers


@functools.cache
def all_targets() -> tuple[Target, ...]:
    """Every known target, oldest first."""
    gpu_results = _read_json("gpu.json")
    return tuple(_target(record, gpu_results) for record in _read_json("targets.json"))


def _read_json(name: str) -> Any:
    return json.loads(Path(__file__).with_name(name).read_bytes())


def _target(record: Mapping[str, Any], gpu_results: Mapping[str, Any]) -> Target:
    """A target from its measurements on the CPU, and those of every release that has been tried on a GPU."""
    evidence = _gpu_evidence(record["name"], gpu_results)
    on_cuda = set(record["capabilities"]["cpu"]) - set(evidence)
    for capability, source in evidence.items():
        if gpu_results[source]["capabilities"][capability]:
            on_cuda.add(capability)
    on_rocm = on_cuda - {Capability.CUDNN_ATTENTION.value}
    capabilities = {**record["capabilities"], "cuda": on_cuda, "rocm": on_rocm}

    fields = dict(record)
    fields["gpu_evidence"] = evidence
    fields["image"] = all_images()[record["name"]]
    fields["serialization_versions"] = tuple(record["serialization_versions"])
    fields["capabilities"] = {platform: frozenset(names) for platform, names in capabilities.items()}
    fields["custom_calls"] = {platform: frozenset(names) for platform, names in record["custom_calls"].items()}
    fields["xla_flags"] = {platform: tuple(flags) for platform, flags in record["xla_flags"].items()}
    for key in ("op_attributes", "element_types", "attention_fields"):
        fields[key] = frozenset(record[key])
    return Target(**fields)


def _gpu_evidence(name: str, gpu_results: Mapping[str, Any]) -> dict[str, str]:
    """For each capability that has been tried on a GPU, the target whose result stands for the target `name`.

    That is the target itself. For what the backend decides, it may be the nearest older one, or else the nearest newer.
    """
    tried = sorted(gpu_results, key=version_tuple)
    up_to_this = [source for source in tried if version_tuple(source) <= version_tuple(name)]
    newer = [source for source in tried if source not in up_to_this]
    evidence = {}
    for source in [*reversed(newer), *up_to_this]:  # The best source comes last, and replaces the others.
        for capability in gpu_results[source]["capabilities"]:
            if source == name or capability in OF_THE_BACKEND:
                evidence[capability] = source
    return evidence


def target_names() -> list[str]:
    """What a target may be called, for a shell to offer."""
    return [target.name for target in all_targets()] + ["max"]


def oldest_target(accepts: Callable[[Target], bool]) -> Target | None:
    """The oldest target for which `accepts` holds, if there is one."""
    return next((target for target in all_targets() if accepts(target)), None)


def version_tuple(version: str) -> tuple[int, ...]:
    """The leading numbers of a dotted version: "2.15.0.post1" gives (2, 15, 0)."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def find_target(text: str) -> Target:
    """Look a target up as people write it: `tf-2.17`, `2.17`, `TF-2.17.1`, an image tag, or `max`."""
    targets = all_targets()
    spelled = text.strip().lower()
    if spelled == "max":
        return targets[-1]
    known = f"known targets are {targets[0].name} to {targets[-1].name}"
    match = _SPELLING.fullmatch(spelled) if len(spelled) < _MAX_SPELLING_LENGTH else None
    if not match:
        if "latest" in spelled or "nightly" in spelled:
            raise UsageError(f"target {text!r} is a moving tag; name the release that you run ({known})")
        hint = suggest(spelled, target_names())
        raise UsageError(f"unknown target {text!r} ({known}){hint}")
    wanted = (int(match[1]), int(match[2]))
    for target in targets:
        if version_tuple(target.release)[:2] == wanted:
            return target
    number = f"{wanted[0]}.{wanted[1]}"
    if wanted > version_tuple(targets[-1].release)[:2]:
        raise UsageError(
            f"TensorFlow {number} is newer than any release that this jaxship has measured ({known})",
            fix=f"upgrade jaxship, or export for {targets[-1].name} and try the model on your release first",
        )
    # YAML and shells turn the number 2.20 into 2.2.
    hint = f"; did you mean 'tf-{number}0'?" if any(target.name == f"tf-{number}0" for target in targets) else ""
    raise UsageError(f"TensorFlow {number} is too old to run today's JAX programs ({known}){hint}")

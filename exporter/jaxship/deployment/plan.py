"""What a deployment serves: which versions of which models, on which server, with what flags."""

import functools
import os
import re
import shlex
import urllib.parse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxship.core import JaxshipError, PathLike, UsageError, notices, suggest
from jaxship.deployment import server_flags
from jaxship.deployment.server_choice import Check, choose_server
from jaxship.formats import SavedModel, batch_function, early_requests, layout
from jaxship.formats.storage.local import LocalFolder
from jaxship.release.versions import Version, base_folder, examine, list_versions
from jaxship_versions.targets import Target, find_target

SERVER = "tensorflow_model_server"
GRPC_PORT = 8500
REST_PORT = 8501
REQUEST_THREADS = 128
"""A request holds a thread while it waits for its batch. With too few, gRPC refuses calls and batches stay small."""
REST_TIMEOUT_SECONDS = 120
WARMUP_THREADS = 4
"""Each compiles one shape at a time, and then holds that shape's arrays."""

_COMMON_FLAGS = (
    "--xla_cpu_compilation_enabled=true",  # Without it every request fails, on a GPU too.
    f"--rest_api_timeout_in_ms={REST_TIMEOUT_SECONDS * 1000}",
    f"--rest_api_num_threads={REQUEST_THREADS}",
    f"--grpc_max_threads={REQUEST_THREADS}",
    # A broken version is retried for five minutes, which a slow upload needs. Others must load beside it meanwhile.
    "--num_load_threads=4",
)
_LABEL = re.compile(r"[\w-]+", re.ASCII)


@dataclass(frozen=True)
class ServedModel:
    """One base folder, as the server will offer it."""

    name: str
    """The name that clients ask for."""
    base: Path
    """The base folder on this machine, as an absolute path."""
    versions: Sequence[Version]
    """The versions that the server will load, oldest first."""
    labels: Mapping[str, int]
    """Version numbers by label."""

    @property
    def folder(self) -> str:
        """Its base folder's name on the server, which TensorFlow must not take for a pattern."""
        if layout.is_globbed(self.name):
            return urllib.parse.quote(self.name, safe="")
        return self.name

    @property
    def path_on_the_server(self) -> str:
        return f"/models/{self.folder}"


@dataclass(frozen=True)
class Plan:
    """Some models, and a server that can run them all."""

    models: Sequence[ServedModel]
    target: Target
    gpu: bool
    user_flags: Sequence[str] = ()
    """Flags for the server, which replace any of ours of the same name."""

    @property
    def image(self) -> str:
        """The name of TF Serving's own image for the target."""
        return self.target.image.name(gpu=self.gpu)

    @functools.cached_property
    def saved(self) -> list[SavedModel]:
        """Every served version of every model, opened."""
        return _open_versions(self.models)

    @property
    def flags(self) -> list[str]:
        """The server's flags, apart from its ports and where its models are."""
        flags = list(_COMMON_FLAGS)
        if any(model.labels for model in self.models):
            flags.append("--allow_version_labels_for_unavailable_models=true")
        return flags

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables for a server of the target's release, apart from those of XLA's cache."""
        variables = {}
        xla_flags = self.target.xla_flags_for(gpu=self.gpu)
        if xla_flags:
            variables["XLA_FLAGS"] = " ".join(xla_flags)
        if self.gpu:
            # It takes what the weights and the warm shapes need. CUDA graphs and kernels live in what it leaves.
            variables["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
        return variables

    @functools.cached_property
    def warmup_threads(self) -> int:
        """How many of a version's warmup requests run at once."""
        may_overlap = all(early_requests.warms_side_by_side(model.meta.graph_def) for model in self.saved)
        if server_flags.of_the_session(self.user_flags) or not may_overlap:
            return 1
        return WARMUP_THREADS


def model_name(base: Path) -> str:
    """The name under which a base folder is served, which is the folder's own."""
    return Path(os.path.abspath(base)).name


def make_plan(
    bases: Sequence[PathLike],
    target: str | None,
    gpu: bool | None,
    keep: int,
    labels: Mapping[str, int],
    check: Check,
    *,
    user_flags: Sequence[str] = (),
    in_an_image: bool = True,
) -> Plan:
    """Plan to serve the newest `keep` versions of each base folder, and those that have a label.

    `labels` are keyed by `LABEL`, or by `MODEL:LABEL` when there are several models. Unless it is `in_an_image`, the
    server is the user's own, so the limits of the official images do not apply.
    """
    folders = [base_folder(base).path for base in bases]
    if not folders or keep < 1:
        raise UsageError("serve at least one version of at least one base folder")
    names = [model_name(folder) for folder in folders]
    _require_usable_names(names)
    labels_by_model = _labels_by_model(labels, names)
    models = [_served_model(name, folder, keep, labels_by_model[name]) for name, folder in zip(names, folders)]

    saved_models = _open_versions(models)
    for saved_model in saved_models:
        _warn_about_batching(saved_model)
    named_target = None if target is None else find_target(target)
    chosen_target, on_a_gpu = choose_server(saved_models, named_target, gpu, check, in_an_image=in_an_image)
    for flag in server_flags.of_the_session(user_flags):
        notices.log(
            f"shapes are compiled one at a time, since the setting for more would make the server ignore {flag}"
        )
    return Plan(models, chosen_target, on_a_gpu, user_flags)


def _require_usable_names(names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"two base folders are both named {name!r}, and a model is named after its folder")
        if not name or not name.isprintable():
            raise UsageError(f"{name!r} cannot be a model's name; rename its base folder")


def _labels_by_model(labels: Mapping[str, int], names: list[str]) -> dict[str, dict[str, int]]:
    by_model: dict[str, dict[str, int]] = {name: {} for name in names}
    for key, number in labels.items():
        name, _, label = key.rpartition(":")
        if not name and len(names) == 1:
            name = names[0]
        if name not in by_model or not _LABEL.fullmatch(label):
            raise UsageError(
                f"label {key!r} must be MODEL:LABEL, of letters and digits, for one of {names}{suggest(name, names)}"
            )
        by_model[name][label] = number
    return by_model


def _served_model(name: str, base: Path, keep: int, labels: Mapping[str, int]) -> ServedModel:
    """Choose a base folder's versions, and check each of them to the byte."""
    versions = list_versions(base, hashes=False)
    numbers = [version.number for version in versions]
    for label, number in labels.items():
        if number not in numbers:
            raise UsageError(f"label {label!r} names version {number}, which {base} does not have")

    served_numbers = {*numbers[-keep:], *labels.values()}
    served = [version for version in versions if version.number in served_numbers]
    for version in served:
        problem = examine(LocalFolder(base), version.number, hashes=True).problem
        if problem:
            raise JaxshipError(
                f"version {version.number} of {base} is broken, so the server would not start: {problem}",
                fix=f"jaxship rollback {shlex.quote(str(base))}, or export again",
            )
    return ServedModel(name, Path(os.path.abspath(base)), served, labels)


def _open_versions(models: Sequence[ServedModel]) -> list[SavedModel]:
    opened: list[SavedModel] = []
    for model in models:
        opened.extend(SavedModel(version.path) for version in model.versions)
    return opened


def _warn_about_batching(model: SavedModel) -> None:
    """Say so if a stored model batches in a way that the deployment leaves off."""
    if model.has(layout.BATCHING):
        notices.log(f"{model.folder} is served without batching; export it again to have its graph batch requests")
    if batch_function.unguarded_queues(model.meta.graph_def):
        notices.log(
            f"in {model.folder}, one client's deadline can fail the others in its batch, or stop the server. The "
            "Dockerfile's image gets a copy that does not batch. Before you serve the folder itself, as Compose "
            "does, export it again or run jaxship retarget"
        )

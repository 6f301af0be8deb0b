"""Writing a plan's deployment files, beside the versions that its image holds."""

import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from jaxship.core import JaxshipError, UsageError
from jaxship.deployment import compose, files, footprint, kserve, kubernetes
from jaxship.deployment.files import Choices
from jaxship.deployment.plan import Plan
from jaxship.formats import SavedModel, layout
from jaxship.formats.storage.folder import Folder, link_or_copy
from jaxship.formats.storage.staging import locked, reporting_errors, reveal, staging
from jaxship.formats.wire_pb2 import GraphDef

Mend = Callable[[GraphDef], bool]
"""Makes a graph safe to serve, in place, and says whether it had to."""


@dataclass(frozen=True)
class Deployment:
    """The files that `deploy` wrote, and the commands that put them to use."""

    files: tuple[Path, ...]
    """The server's configuration, the Dockerfile, `.dockerignore`, and the files for Compose, Kubernetes and KServe."""
    serving_image: str
    """TF Serving's own image, which Compose runs and the Dockerfile builds on."""
    commands: Mapping[str, str]
    """The shell command to run next, for "compose", for "kubernetes" and for "kserve"."""
    memory_mib: int
    """The host's memory that a server is estimated to need, during a rollout too."""
    gpu_memory_mib: int | None
    """The same for its GPU, if it uses one."""

    def to_json(self) -> dict[str, Any]:
        """The report that `jaxship deploy --json` prints."""
        return {
            "files": [str(path) for path in self.files],
            "serving_image": self.serving_image,
            "commands": dict(self.commands),
            "memory_mib": self.memory_mib,
            "gpu_memory_mib": self.gpu_memory_mib,
        }


def write(plan: Plan, out: Path, choices: Choices, mend: Mend) -> Deployment:
    """Write the deployment into the folder `out`, in place of any that we wrote there before."""
    commands = _next_commands(plan, out, choices)
    needs = footprint.estimate(plan)
    texts = {
        **files.configs(plan, choices.keep),
        "Dockerfile": files.dockerfile(plan),
        ".dockerignore": files.dockerignore(),
        "compose.yaml": compose.text(plan, choices, needs),
        "kubernetes.yaml": kubernetes.text(plan, choices, needs),
        "kserve.yaml": kserve.text(plan, choices, needs),
    }
    copies = Path(os.path.realpath(out / files.IMAGE_MODELS))
    for model in plan.models:
        base = model.base.resolve()
        if base.is_relative_to(copies) or copies.is_relative_to(base):
            raise UsageError(f"{out} and the base folder {model.base} must not lie inside each other")

    with reporting_errors(out):
        _require_ours(out, texts)
        # Everything is written first. Then there are only renames, which need no space.
        with staging(out) as staged:
            _stage(plan, texts, staged, mend)
            with locked(out):
                for name in texts:
                    (staged / name).replace(out / name)
                if copies.exists():
                    copies.rename(staged / "replaced")
                reveal(staged / files.IMAGE_MODELS, copies)
    return Deployment(tuple(out / name for name in texts), plan.image, commands, needs.host_mib, needs.gpu_mib)


def _next_commands(plan: Plan, out: Path, choices: Choices) -> dict[str, str]:
    if str(out).startswith("-"):  # A program would take it for a flag.
        out = out.absolute()
    image = files.image(plan, choices)
    to_the_registry = [["docker", "build", "-t", image, str(out)]]
    if choices.image:  # Our own name is in no registry.
        to_the_registry.append(["docker", "push", image])
    commands = {"compose": shlex.join(["docker", "compose", "-f", str(out / "compose.yaml"), "up"])}
    for name in ("kubernetes", "kserve"):
        apply = ["kubectl", "apply", "-f", str(out / f"{name}.yaml")]
        commands[name] = " && ".join(shlex.join(command) for command in (*to_the_registry, apply))
    return commands


def _stage(plan: Plan, texts: Mapping[str, str], staged: Path, mend: Mend) -> None:
    for model in plan.models:
        for version in model.versions:
            copy = staged / files.IMAGE_MODELS / model.folder / str(version.number)
            _copy_for_the_image(Path(version.path), Folder(copy), mend)
    for name, text in texts.items():
        Folder(staged).write(name, [text.encode()])


def _copy_for_the_image(version: Path, copy: Folder, mend: Mend) -> None:
    """Copy the files that a server reads, linking those that do not change. The copy's manifest describes the copy."""
    model = SavedModel(version)
    served = {name: path for name, path in model.files().items() if name not in layout.NOT_SERVED}
    if model.manifest:
        if mend(model.meta.graph_def):
            copy.write(layout.GRAPH, [model.proto.SerializeToString(deterministic=True)])
        known_files = model.manifest.files | copy.files
        listed = {name: info for name, info in known_files.items() if name in served}
        if listed != model.manifest.files:
            manifest = msgspec.structs.replace(model.manifest, files=listed)
            copy.write(layout.MANIFEST, [manifest.encode()])
    unchanged = {name: path for name, path in served.items() if name not in copy.files}
    link_or_copy(unchanged, copy.path)
    version.lstat()  # Had it been pruned while its files were listed, some would be missing.


def _require_ours(out: Path, names: Iterable[str]) -> None:
    """Refuse to replace anything in `out` that we did not write."""
    foreign = []
    for name in names:
        if os.path.lexists(out / name) and not _has_our_header(out / name):
            foreign.append(out / name)
    copies = out / files.IMAGE_MODELS
    if copies.is_symlink() or (copies.exists() and not (out / "Dockerfile").exists()):
        foreign.append(copies)
    if foreign:
        raise JaxshipError(
            f"{foreign[0]} was not written by jaxship deploy, so it is not replaced; choose another folder"
        )


def _has_our_header(path: Path) -> bool:
    """Whether a file starts with our header, or was cut off within it."""
    header = files.HEADER.encode()
    start = path.read_bytes()[: len(header)]
    return header.startswith(start)

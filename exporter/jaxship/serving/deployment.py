"""Writing a plan's deployment files, beside the versions that its image holds."""

import dataclasses
import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxship.core import JaxshipError, UsageError
from jaxship.formats import SavedModel
from jaxship.formats.storage.folder import link_or_copy
from jaxship.formats.storage.staging import locked, reporting_errors, reveal, staging
from jaxship.serving import deployment_files as files
from jaxship.serving.plan import Plan


@dataclass(frozen=True)
class Deployment:
    files: tuple[Path, ...]
    serving_image: str
    """TF Serving's own image, which the Dockerfile builds on."""
    commands: Mapping[str, str]
    """What to run next, for "compose" and for "kubernetes"."""

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"files": list(map(str, self.files))}


def write(plan: Plan, out: Path, keep: int, image: str | None, replicas: tuple[int, int]) -> Deployment:
    image = image or files.default_image(plan)
    contents = {
        "models.config": files.models_config(plan, keep),
        "Dockerfile": files.dockerfile(plan),
        ".dockerignore": f"{files.HEADER}*\n!{files.IMAGE_MODELS}\n!models.config\n",
        "compose.yaml": files.compose(plan),
        "kubernetes.yaml": files.kubernetes(plan, image, replicas),
    }
    copies = Path(os.path.realpath(out / files.IMAGE_MODELS))
    for model in plan.models:
        if model.base.resolve().is_relative_to(copies) or copies.is_relative_to(model.base.resolve()):
            raise UsageError(f"{out} and the base folder {model.base} must not lie inside each other")
    with reporting_errors(out):
        _require_ours(out, contents)
        with staging(out) as staged:
            for model in plan.models:
                for version in model.versions:
                    link_or_copy(SavedModel(version.path).files(), staged / model.folder / str(version.number))
            with locked(out):
                for name, text in contents.items():
                    (out / name).write_text(text, encoding="utf-8")  # In place, since Compose mounts models.config.
                shutil.rmtree(copies, ignore_errors=True)
                reveal(staged, copies)
    where = out if out.is_absolute() or not str(out).startswith("-") else out.absolute()
    steps = (
        ["docker", "build", "-t", image, str(where)],
        ["docker", "push", image],
        ["kubectl", "apply", "-f", str(where / "kubernetes.yaml")],
    )
    commands = {
        "compose": shlex.join(["docker", "compose", "-f", str(where / "compose.yaml"), "up"]),
        "kubernetes": " && ".join(map(shlex.join, steps)),
    }
    return Deployment(tuple(out / name for name in contents), plan.image, commands)


def _require_ours(out: Path, names: Mapping[str, str]) -> None:
    present = [name for name in names if os.path.lexists(out / name)]
    taken = [name for name in present if not (out / name).read_bytes().startswith(files.HEADER.encode())]
    if os.path.lexists(out / files.IMAGE_MODELS) and (
        not (out / "Dockerfile").exists() or (out / files.IMAGE_MODELS).is_symlink()
    ):
        taken.append(files.IMAGE_MODELS)
    if taken:
        raise JaxshipError(
            f"{out / taken[0]} was not written by jaxship deploy, so it is not replaced; choose another folder"
        )

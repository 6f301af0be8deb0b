"""`deploy`: the files that take base folders to Docker and Kubernetes."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxship.api.check import check
from jaxship.core import PathLike, UsageError
from jaxship.serving import deployment
from jaxship.serving.deployment import Deployment
from jaxship.serving.plan import make_plan

_IMAGE = re.compile(r"[a-z0-9][\w.:/@-]{0,400}", re.ASCII)


def deploy(
    bases: PathLike | Sequence[PathLike],
    folder: PathLike,
    *,
    target: str | None = None,
    gpu: bool | None = None,
    keep: int = 1,
    labels: Mapping[str, int] | None = None,
    image: str | None = None,
    min_replicas: int = 1,
    max_replicas: int = 4,
) -> Deployment:
    """Write `models.config`, a Dockerfile, a Compose file and Kubernetes manifests into `folder`.

    Args:
        bases: Base folders. Each is served under its own name.
        target: The TF Serving release to use. By default, the newest that any model was exported for.
        gpu: By default, a GPU if the release and every model can use one.
        keep: How many of the newest versions to serve.
        labels: Version numbers by label, or by `MODEL:LABEL` when there are several models.
        image: The name under which you will push the image that the Dockerfile builds.
    """
    if not 1 <= min_replicas <= max_replicas:
        raise UsageError(f"replicas must run from at least 1 upward, not from {min_replicas} to {max_replicas}")
    if image is not None and not _IMAGE.fullmatch(image):
        raise UsageError(f"{image!r} is not an image name, such as registry.example.com/team/model:7")
    plan = make_plan([bases] if isinstance(bases, str | os.PathLike) else bases, target, gpu, keep, labels or {}, check)
    return deployment.write(plan, Path(folder).expanduser(), keep, image, (min_replicas, max_replicas))

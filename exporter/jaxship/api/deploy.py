"""`deploy`: the files that take base folders to Docker and Kubernetes."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxship.api.check import check
from jaxship.core import PathLike, UsageError, notices
from jaxship.deployment import server_flags as flags
from jaxship.deployment import writing
from jaxship.deployment.files import Choices
from jaxship.deployment.plan import make_plan
from jaxship.deployment.writing import Deployment
from jaxship.graph.batching.removal import remove_unsafe_queues
from jaxship.release import versions

_IMAGE = re.compile(r"[a-z0-9][\w.:/@-]{0,400}", re.ASCII)
_CLAIM = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_USUAL_MAX_REPLICAS = 4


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
    max_replicas: int | None = None,
    cache_claim: str | None = None,
    server_flags: str | Sequence[str] = (),
) -> Deployment:
    """Write the server's configuration, a Dockerfile, and files for Compose, Kubernetes and KServe into `folder`.

    Args:
        bases: Base folders. Each is served under its own name.
        folder: Where to write the files.
        target: The TF Serving release to use. By default, the newest that any model was exported for.
        gpu: By default, a GPU if the release and every model can use one.
        keep: How many of the newest versions to serve.
        labels: Version numbers by label, or by `MODEL:LABEL` when there are several models.
        image: The name under which you will push the image that the Dockerfile builds. Leave out its tag, to get
            one that follows the image's content.
        min_replicas: The fewest pods that the cluster keeps.
        max_replicas: The most CPU pods that the cluster scales up to; by default, 4. GPU pods are not scaled.
        cache_claim: A PersistentVolumeClaim that all pods can write, for XLA's cache. By default each pod has its own.
        server_flags: More flags for `tensorflow_model_server`. Each replaces any of ours of the same name.
    """
    most_pods = max(min_replicas, _USUAL_MAX_REPLICAS) if max_replicas is None else max_replicas
    if not 1 <= min_replicas <= most_pods:
        raise UsageError(f"replicas must run from at least 1 upward, not from {min_replicas} to {most_pods}")
    if image is not None and not _IMAGE.fullmatch(image):
        raise UsageError(f"{image!r} is not an image name, such as registry.example.com/team/model")
    if cache_claim is not None and not _CLAIM.fullmatch(cache_claim):
        raise UsageError(f"{cache_claim!r} is not the name of a PersistentVolumeClaim")
    base_folders = [bases] if isinstance(bases, str | os.PathLike) else bases
    choices = Choices(keep, image, min_replicas, most_pods, cache_claim)
    given_flags = [server_flags] if isinstance(server_flags, str) else server_flags
    user_flags = [flags.parse(text) for text in given_flags]

    def attempt() -> Deployment:
        plan = make_plan(base_folders, target, gpu, keep, labels or {}, check, user_flags=user_flags)
        if plan.gpu and max_replicas not in (None, min_replicas):
            notices.log(f"GPU pods get no autoscaler, so there will be {min_replicas}; see --min-replicas")
        mend = functools.partial(remove_unsafe_queues, target=plan.target)
        return writing.write(plan, Path(folder).expanduser(), choices, mend)

    return versions.despite_pruning(list(map(versions.base_folder, base_folders)), attempt)

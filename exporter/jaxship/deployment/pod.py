"""The pod that runs the built image, under a Deployment or under KServe."""

import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

from jaxship.deployment import container, files
from jaxship.deployment.files import Choices
from jaxship.deployment.footprint import Footprint
from jaxship.deployment.plan import REST_PORT, REST_TIMEOUT_SECONDS, Plan

_STARTUP_PROBE_PERIOD = 5
_DRAIN_SECONDS = 10
"""Requests keep arriving for a moment after a pod is told to stop, and the server drops those that it holds."""
_GPU_MEMORY_LABEL = "nvidia.com/gpu.memory"
"""In MiB. NVIDIA's GPU feature discovery puts it on nodes."""


def annotations(plan: Plan, choices: Choices) -> dict[str, str]:
    """The pod's annotations."""
    return {
        # Pods are replaced when this changes, even under a tag that the user has fixed.
        "jaxship/content": files.image_content(plan, choices.keep),
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(REST_PORT),
        "prometheus.io/path": container.METRICS_PATH,
    }


def spec(plan: Plan, choices: Choices, footprint: Footprint, name: str, ports: Mapping[str, int]) -> dict[str, Any]:
    """The pod's spec. Its one container has this `name`, and declares these `ports`."""
    has_a_fixed_tag = choices.image is not None and files.is_tagged(choices.image)
    server: dict[str, Any] = {
        "name": name,
        "image": files.image(plan, choices),
        "imagePullPolicy": "Always" if has_a_fixed_tag else "IfNotPresent",
        "command": container.command(plan),
        "args": [_escaped(flag) for flag in container.arguments(plan)],
        "env": [{"name": variable, "value": value} for variable, value in container.environment(plan).items()],
        "ports": [{"name": port, "containerPort": number, "protocol": "TCP"} for port, number in ports.items()],
        "resources": {"requests": {"cpu": "1", "memory": f"{footprint.host_mib}Mi"}},
        **_health_probes(plan, footprint),
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_DRAIN_SECONDS)]}}},
    }
    pod: dict[str, Any] = {"containers": [server]}
    if footprint.gpu_mib:
        server["resources"]["limits"] = {"nvidia.com/gpu": 1}
        pod["affinity"] = _prefer_a_gpu_of(footprint.gpu_mib)
    if plan.target.persistent_cache:
        server["volumeMounts"] = [{"name": container.CACHE_VOLUME, "mountPath": container.CACHE_PATH}]
        pod["volumes"] = [_cache_volume(choices)]
    return pod


def _escaped(value: str) -> str:
    """The value, written so that Kubernetes substitutes no variable in it."""
    return re.sub(r"\$(?=[$(])", "$$", value)


def _health_probes(plan: Plan, footprint: Footprint) -> dict[str, Any]:
    """The container's startup, readiness and liveness probes."""
    status_route = f"/v1/models/{urllib.parse.quote(plan.models[0].name, safe='')}"
    return {
        # Metadata is served only for a loaded model, whereas the status route answers 200 for one that failed.
        "startupProbe": {
            "httpGet": {"path": f"{status_route}/metadata", "port": REST_PORT},
            "periodSeconds": _STARTUP_PROBE_PERIOD,
            "timeoutSeconds": _STARTUP_PROBE_PERIOD,
            "failureThreshold": footprint.startup_seconds // _STARTUP_PROBE_PERIOD,
        },
        # Every route waits behind requests, and a connection does not. The port opens once all models are warm.
        "readinessProbe": {"tcpSocket": {"port": REST_PORT}, "periodSeconds": 5, "timeoutSeconds": 5},
        # This finds a server that hangs. It fails only after ten minutes in which requests would have timed out too.
        "livenessProbe": {
            "httpGet": {"path": status_route, "port": REST_PORT},
            "periodSeconds": REST_TIMEOUT_SECONDS,
            "timeoutSeconds": REST_TIMEOUT_SECONDS,
            "failureThreshold": 5,
        },
    }


def _prefer_a_gpu_of(mib: int) -> dict[str, Any]:
    """An affinity for nodes whose GPU has this much memory. It is no requirement, since nodes may lack the label."""
    is_large_enough = {"key": _GPU_MEMORY_LABEL, "operator": "Gt", "values": [str(mib)]}
    preference = {"weight": 100, "preference": {"matchExpressions": [is_large_enough]}}
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}}


def _cache_volume(choices: Choices) -> dict[str, Any]:
    if choices.cache_claim:
        return {"name": container.CACHE_VOLUME, "persistentVolumeClaim": {"claimName": choices.cache_claim}}
    # A pod is evicted at this size, so it is well past that at which the container prunes.
    return {"name": container.CACHE_VOLUME, "emptyDir": {"sizeLimit": f"{4 * container.CACHE_LIMIT_MIB}Mi"}}

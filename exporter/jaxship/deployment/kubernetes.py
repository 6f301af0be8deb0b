"""The Kubernetes manifests: a Deployment of the built image, its Service and, on CPUs, its autoscaler."""

from typing import Any

from jaxship.deployment import files, pod
from jaxship.deployment.files import Choices
from jaxship.deployment.footprint import Footprint
from jaxship.deployment.plan import GRPC_PORT, REST_PORT, Plan

_PORTS = {"grpc": GRPC_PORT, "rest": REST_PORT}
_TARGET_CPU_PERCENT = 70


def text(plan: Plan, choices: Choices, footprint: Footprint) -> str:
    """The text of `kubernetes.yaml`."""
    name = files.application_name(plan)
    labels = {"app.kubernetes.io/name": name}
    metadata = {"name": name, "labels": labels}

    deployment: dict[str, Any] = {
        "selector": {"matchLabels": labels},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
        "progressDeadlineSeconds": footprint.startup_seconds,
        "template": {
            "metadata": {"labels": labels, "annotations": pod.annotations(plan, choices)},
            "spec": pod.spec(plan, choices, footprint, "serving", _PORTS),
        },
    }
    service = {
        "selector": labels,
        "ports": [{"name": port, "port": number, "targetPort": port} for port, number in _PORTS.items()],
    }
    documents = [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    ]
    if plan.gpu:  # The use of its CPU says nothing of how busy such a pod is.
        deployment["replicas"] = choices.min_replicas
    else:
        documents.append(_autoscaler(metadata, choices))
    return files.to_yaml(*documents)


def _autoscaler(metadata: dict[str, Any], choices: Choices) -> dict[str, Any]:
    cpu_use = {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": _TARGET_CPU_PERCENT}}
    spec = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": metadata["name"]},
        "minReplicas": choices.min_replicas,
        "maxReplicas": choices.max_replicas,
        "metrics": [{"type": "Resource", "resource": cpu_use}],
    }
    return {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": metadata, "spec": spec}

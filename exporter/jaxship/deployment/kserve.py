"""The KServe manifest: an InferenceService of the built image. KServe's own runtime starts the server without XLA."""

from jaxship.deployment import files, pod
from jaxship.deployment.files import Choices
from jaxship.deployment.footprint import Footprint
from jaxship.deployment.plan import REST_PORT, REST_TIMEOUT_SECONDS, Plan

_CONTAINER = "kserve-container"
"""The name by which KServe finds a predictor's container."""
_CPUS_AT_MOST = "8"


def text(plan: Plan, choices: Choices, footprint: Footprint) -> str:
    """The text of `kserve.yaml`."""
    spec = pod.spec(plan, choices, footprint, _CONTAINER, {"http": REST_PORT})
    # KServe fills in a limit that is left out, by default one CPU and 2 GiB, which may be less than the request.
    limits = spec["containers"][0]["resources"].setdefault("limits", {})
    limits["cpu"] = _CPUS_AT_MOST
    limits["memory"] = f"{2 * footprint.host_mib}Mi"

    predictor = {
        "annotations": pod.annotations(plan, choices),
        "minReplicas": choices.min_replicas,
        "maxReplicas": choices.min_replicas if plan.gpu else choices.max_replicas,  # It scales on the use of the CPU.
        "timeout": REST_TIMEOUT_SECONDS,
        **spec,
    }
    # A plain Deployment, under the name that old and new KServe both know. Knative refuses a pod's preStop hook.
    annotations = {"serving.kserve.io/deploymentMode": "RawDeployment"}
    service = {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": {"name": files.application_name(plan), "annotations": annotations},
        "spec": {"predictor": predictor},
    }
    return files.to_yaml(service)

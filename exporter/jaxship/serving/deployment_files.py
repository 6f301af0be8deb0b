"""The text of each deployment file. Names and paths reach them only through the format's own serializer."""

import hashlib
import json
import re
import urllib.parse
from typing import Any

import yaml
from google.protobuf import text_format

from jaxship.formats import wire_pb2 as wire
from jaxship.serving.plan import GRPC_PORT, REST_PORT, Plan

HEADER = "# Written by jaxship deploy, which replaces this file.\n"
IMAGE_MODELS = "image-models"
"""The folder of the build context that holds the served versions."""

_CONFIG = "/etc/tensorflow-serving/models.config"
_SERVER = "tensorflow_model_server"
_CONFIG_POLL_SECONDS = 30
_STARTUP_SECONDS = 1800  # Warmup compiles every bucket before the ports open.


def _arguments(plan: Plan) -> list[str]:
    config = [f"--model_config_file={_CONFIG}", f"--model_config_file_poll_wait_seconds={_CONFIG_POLL_SECONDS}"]
    return [f"--port={GRPC_PORT}", f"--rest_api_port={REST_PORT}", *config, *plan.flags]


def application_name(plan: Plan) -> str:
    """A name that Kubernetes, Compose and Docker all accept."""
    wish = "-".join(model.name for model in plan.models)
    name = re.sub(r"[^a-z0-9]+", "-", wish.lower()).strip("-")[:40].rstrip("-")
    if name != wish.replace("_", "-"):  # Two odd names must not end up as one.
        name = f"{name}-{hashlib.sha256(wish.encode()).hexdigest()[:6]}".lstrip("-")
    return name if name[0].isalpha() else f"model-{name}"


def default_image(plan: Plan) -> str:
    return f"{application_name(plan)}:{'-'.join(str(model.versions[-1].number) for model in plan.models)[:120]}"


def models_config(plan: Plan, keep: int) -> str:
    config = wire.ModelServerConfig()
    for model in plan.models:
        entry = config.model_config_list.config.add(
            name=model.name, base_path=f"/models/{model.folder}", model_platform="tensorflow"
        )
        if model.labels:  # A labelled version must stay loaded, however many newer ones appear.
            entry.model_version_policy.specific.versions.extend(version.number for version in model.versions)
            entry.version_labels.update(model.labels)
        else:
            entry.model_version_policy.latest.num_versions = keep
    return HEADER + text_format.MessageToString(config)


def dockerfile(plan: Plan) -> str:
    lines = [
        f"FROM {plan.image}",
        f"COPY {IMAGE_MODELS}/ /models/",
        f"COPY models.config {_CONFIG}",
        f"EXPOSE {GRPC_PORT} {REST_PORT}",
        f"ENTRYPOINT {json.dumps([_SERVER])}",
        f"CMD {json.dumps(_arguments(plan))}",
    ]
    return HEADER + "\n".join(lines) + "\n"


def compose(plan: Plan) -> str:
    """The stock image with the base folders mounted, so that it picks up each new export."""

    def mount(source: str, target: str) -> dict[str, Any]:
        source, target = (path.replace("$", "$$") for path in (source, target))
        return {"type": "bind", "source": source, "target": target, "read_only": True}

    service: dict[str, Any] = {
        "image": plan.image,
        "entrypoint": [_SERVER],
        "command": _arguments(plan),
        "ports": [f"127.0.0.1:{port}:{port}" for port in (GRPC_PORT, REST_PORT)],
        "volumes": [
            mount("./models.config", _CONFIG),
            *(mount(str(m.base), f"/models/{m.folder}") for m in plan.models),
        ],
        "restart": "unless-stopped",
    }
    if plan.gpu:
        service["deploy"] = {
            "resources": {"reservations": {"devices": [{"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}]}}
        }
    return _yaml({"name": application_name(plan), "services": {"serving": service}})


def kubernetes(plan: Plan, image: str, replicas: tuple[int, int]) -> str:
    name = application_name(plan)
    labels = {"app.kubernetes.io/name": name}
    weights = sum(version.bytes for model in plan.models for version in model.versions)
    # Metadata is served only for a loaded model, whereas the status route answers 200 for one that failed.
    ready = {
        "httpGet": {"path": f"/v1/models/{urllib.parse.quote(plan.models[0].name, safe='')}/metadata", "port": "rest"}
    }
    resources: dict[str, Any] = {"requests": {"cpu": "1", "memory": f"{1024 + 2 * weights // 2**20}Mi"}}
    container = {
        "name": "serving",
        "image": image,
        "command": [_SERVER],
        "args": _arguments(plan),
        "ports": [{"name": "grpc", "containerPort": GRPC_PORT}, {"name": "rest", "containerPort": REST_PORT}],
        "resources": resources | ({"limits": {"nvidia.com/gpu": 1}} if plan.gpu else {}),
        "startupProbe": ready | {"periodSeconds": 5, "failureThreshold": _STARTUP_SECONDS // 5},
        "readinessProbe": ready | {"periodSeconds": 10, "timeoutSeconds": 5},
        "livenessProbe": {"tcpSocket": {"port": "grpc"}, "periodSeconds": 20},
        # Requests keep arriving for a moment after a pod is told to stop.
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "10"]}}},
    }

    def resource(version: str, kind: str, spec: dict[str, Any]) -> dict[str, Any]:
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec}

    rollout = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    ports = [
        {"name": port, "port": number, "targetPort": port}
        for port, number in (("grpc", GRPC_PORT), ("rest", REST_PORT))
    ]
    use = {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 70}}
    scaling = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name},
        "minReplicas": replicas[0],
        "maxReplicas": replicas[1],
        "metrics": [{"type": "Resource", "resource": use}],
    }
    pods = {"selector": {"matchLabels": labels}, "strategy": rollout, "template": template}
    deployment, service = (
        resource("apps/v1", "Deployment", pods),
        resource("v1", "Service", {"selector": labels, "ports": ports}),
    )
    return _yaml(deployment, service, resource("autoscaling/v2", "HorizontalPodAutoscaler", scaling))


def _yaml(*documents: dict[str, Any]) -> str:
    # Through JSON, so that shared values are written out and not aliased.
    return HEADER + yaml.safe_dump_all(
        json.loads(json.dumps(documents)), sort_keys=False, allow_unicode=True, width=1000
    )

"""The Compose file: the stock image with the base folders mounted, so that it picks up each new export."""

from typing import Any

from jaxship.deployment import container, files
from jaxship.deployment.files import Choices
from jaxship.deployment.footprint import Footprint
from jaxship.deployment.plan import GRPC_PORT, REST_PORT, Plan


def text(plan: Plan, choices: Choices, footprint: Footprint) -> str:
    """The text of `compose.yaml`."""
    volumes = [_read_only_mount(f"./{name}", f"{container.CONFIG_FOLDER}/{name}") for name in container.CONFIGS]
    for model in plan.models:
        volumes.append(_read_only_mount(str(model.base), model.path_on_the_server))

    reservations: dict[str, Any] = {"memory": f"{footprint.host_mib}M"}
    if plan.gpu:
        reservations["devices"] = [{"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}]
    service: dict[str, Any] = {
        "image": plan.image,
        # Compose replaces the container when this changes, as it would not for a file that is mounted.
        "labels": {"jaxship.config": files.digest(files.configs(plan, choices.keep))},
        "entrypoint": [_escaped(part) for part in container.command(plan)],
        "command": [_escaped(flag) for flag in container.arguments(plan)],
        "environment": container.environment(plan),
        "ports": [f"127.0.0.1:{port}:{port}" for port in (GRPC_PORT, REST_PORT)],
        "volumes": volumes,
        "restart": "unless-stopped",
        "deploy": {"resources": {"reservations": reservations}},
    }

    project: dict[str, Any] = {"name": files.application_name(plan), "services": {"serving": service}}
    if plan.target.persistent_cache:
        volumes.append({"type": "volume", "source": container.CACHE_VOLUME, "target": container.CACHE_PATH})
        project["volumes"] = {container.CACHE_VOLUME: {}}
    return files.to_yaml(project)


def _read_only_mount(source: str, target: str) -> dict[str, Any]:
    return {"type": "bind", "source": _escaped(source), "target": _escaped(target), "read_only": True}


def _escaped(value: str) -> str:
    """The value, written so that Compose substitutes no variable in it."""
    return value.replace("$", "$$")

"""The server's configuration and its image, which the Compose and Kubernetes files share.

Names and paths reach every deployment file only through the format's own serializer.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from google.protobuf import text_format

from jaxship.deployment import container, yaml_text
from jaxship.deployment.plan import GRPC_PORT, REST_PORT, WARMUP_THREADS, Plan
from jaxship.formats import SavedModel
from jaxship.formats import wire_pb2 as wire

HEADER = "# Written by jaxship deploy, which replaces this file.\n"
IMAGE_MODELS = "image-models"
"""The folder of the build context that holds the served versions."""

_MONITORING = f"""\
prometheus_config {{
  enable: true
  path: "{container.METRICS_PATH}"
}}
"""
# The server has no flag for its warmup threads. The other three settings are what its flags default to.
_PLATFORM = f"""\
platform_configs {{
  key: "tensorflow"
  value {{
    source_adapter_config {{
      [type.googleapis.com/tensorflow.serving.SavedModelBundleSourceAdapterConfig] {{
        legacy_config {{
          saved_model_tags: "serve"
          enable_model_warmup: true
          remove_unused_fields_from_bundle_metagraph: true
          model_warmup_options {{
            num_model_warmup_threads {{ value: {WARMUP_THREADS} }}
          }}
        }}
      }}
    }}
  }}
}}
"""
# Both leave room for a digest: Kubernetes allows 63 characters in a name, and Docker 128 in a tag.
_MAX_NAME_LENGTH = 40
_MAX_TAG_LENGTH = 100


@dataclass(frozen=True)
class Choices:
    """What the user chose about a deployment, beyond its models and its server."""

    keep: int
    """How many of the newest versions to serve."""
    image: str | None
    """The name under which the user will push the image. None for a local name of our own."""
    min_replicas: int
    max_replicas: int
    """The most pods that an autoscaler makes. GPU pods have none."""
    cache_claim: str | None
    """A PersistentVolumeClaim for XLA's cache. None gives each pod a cache of its own."""


def application_name(plan: Plan) -> str:
    """A name that Kubernetes, Compose and Docker all accept. Other models get another."""
    model_names = [model.name for model in plan.models]
    name = re.sub(r"[^a-z0-9]+", "-", "-".join(model_names).lower())
    name = name.strip("-")[:_MAX_NAME_LENGTH].rstrip("-")
    if not name[:1].isalpha():
        name = f"model-{name}".rstrip("-")
    if [name] == model_names:
        return name
    return f"{name}-{digest(model_names)[:8]}"


def image(plan: Plan, choices: Choices) -> str:
    """The name of the image that the Dockerfile builds. Unless the user gave a tag, the tag follows its content."""
    name = choices.image or application_name(plan)
    if is_tagged(name):
        return name
    newest_numbers = "-".join(str(model.versions[-1].number) for model in plan.models)
    return f"{name}:{newest_numbers[:_MAX_TAG_LENGTH]}-{image_content(plan, choices.keep)}"


def is_tagged(image_name: str) -> bool:
    _, _, last_part = image_name.rpartition("/")  # A colon before this is a registry's port.
    return ":" in last_part


def image_content(plan: Plan, keep: int) -> str:
    """A digest of all that goes into the image."""
    numbers = []
    for model in plan.models:
        numbers.append([version.number for version in model.versions])
    hashes = [_file_hashes(model) for model in plan.saved]
    return digest(dockerfile(plan), configs(plan, keep), numbers, hashes)


def _file_hashes(model: SavedModel) -> dict[str, str]:
    """The SHA-256 of each file. Only those that no manifest lists are read."""
    listed = model.manifest.files if model.manifest else {}
    hashes = {}
    for name in model.files():
        hashes[name] = listed[name].sha256 if name in listed else model.sha256(name)
    return hashes


def digest(*parts: object) -> str:
    """A short digest of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def configs(plan: Plan, keep: int) -> dict[str, str]:
    """The text of each file that the server reads, by its name."""
    return {
        container.MODELS_CONFIG: _models_config(plan, keep),
        container.MONITORING_CONFIG: HEADER + _MONITORING,
        container.PLATFORM_CONFIG: HEADER + _PLATFORM,
    }


def _models_config(plan: Plan, keep: int) -> str:
    """The text of `models.config`, which tells the server what to load."""
    config = wire.ModelServerConfig()
    for model in plan.models:
        entry = config.model_config_list.config.add(
            name=model.name, base_path=model.path_on_the_server, model_platform="tensorflow"
        )
        if model.labels:  # A labelled version must stay loaded, however many newer ones appear.
            entry.model_version_policy.specific.versions.extend(version.number for version in model.versions)
            entry.version_labels.update(model.labels)
        else:
            entry.model_version_policy.latest.num_versions = keep
    return HEADER + text_format.MessageToString(config)


def dockerfile(plan: Plan) -> str:
    """The text of the Dockerfile: the stock image, with the served versions and their configuration."""
    lines = [
        f"FROM {plan.image}",
        f"COPY {IMAGE_MODELS}/ /models/",
        f"COPY {' '.join(container.CONFIGS)} {container.CONFIG_FOLDER}/",
        f"EXPOSE {GRPC_PORT} {REST_PORT}",
    ]
    for name, value in container.environment(plan).items():
        lines.append(f"ENV {name}={json.dumps(value)}")
    lines.append(f"ENTRYPOINT {json.dumps(container.command(plan))}")
    lines.append(f"CMD {json.dumps(container.arguments(plan))}")
    return HEADER + "\n".join(lines) + "\n"


def dockerignore() -> str:
    """The text of `.dockerignore`, which leaves out all that the Dockerfile does not copy."""
    kept = "".join(f"!{name}\n" for name in (IMAGE_MODELS, *container.CONFIGS))
    return f"{HEADER}*\n{kept}"


def to_yaml(*documents: dict[str, Any]) -> str:
    """The text of a YAML file of ours."""
    return HEADER + yaml_text.dump(*documents)

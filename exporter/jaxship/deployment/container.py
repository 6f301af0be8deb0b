"""How the server is started in its container, which the Dockerfile and every manifest share."""

from pathlib import Path

from jaxship.deployment.plan import GRPC_PORT, REST_PORT, SERVER, Plan
from jaxship.deployment.server_flags import merged

CONFIG_FOLDER = "/etc/tensorflow-serving"
MODELS_CONFIG = "models.config"
MONITORING_CONFIG = "monitoring.config"
PLATFORM_CONFIG = "platform.config"
CONFIGS = (MODELS_CONFIG, MONITORING_CONFIG, PLATFORM_CONFIG)
METRICS_PATH = "/monitoring/prometheus/metrics"

CACHE_PATH = "/var/cache/xla"
CACHE_VOLUME = "xla-cache"
CACHE_LIMIT_MIB = 1024
"""A shape's entry takes under 1 MB."""


def command(plan: Plan) -> list[str]:
    """What starts the server, without its arguments."""
    lines = _script_lines("supervise.sh")
    if plan.target.persistent_cache:
        lines += _script_lines("cache.sh")
    lines += ['run_server "$@"', 'finish "$status"']
    return ["sh", "-c", "\n".join(lines) + "\n", SERVER]


def arguments(plan: Plan) -> list[str]:
    """The server's flags.

    They have it read its configuration once. A live server would reject a label that moves to a version as that loads.
    """
    flags = [
        f"--port={GRPC_PORT}",
        f"--rest_api_port={REST_PORT}",
        f"--model_config_file={CONFIG_FOLDER}/{MODELS_CONFIG}",
        f"--monitoring_config_file={CONFIG_FOLDER}/{MONITORING_CONFIG}",
    ]
    if plan.warmup_threads > 1:
        flags.append(f"--platform_config_file={CONFIG_FOLDER}/{PLATFORM_CONFIG}")
    return merged([*flags, *plan.flags], plan.user_flags)


def environment(plan: Plan) -> dict[str, str]:
    """The server's environment variables, with those of XLA's cache if the release has one."""
    variables = plan.environment
    if plan.target.persistent_cache:
        _, _, tag = plan.image.rpartition(":")
        variables["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={CACHE_PATH}/{tag}"
        variables["XLA_CACHE_MIB"] = str(CACHE_LIMIT_MIB)
    return variables


def _script_lines(name: str) -> list[str]:
    """The lines of a shell script beside this file, without its comments and blank lines."""
    lines = Path(__file__).with_name(name).read_text().splitlines()
    return [line for line in lines if line and not line.lstrip().startswith("#")]

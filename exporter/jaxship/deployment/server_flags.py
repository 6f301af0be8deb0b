"""The flags that the user adds to the server's command line."""

import re
from collections.abc import Iterable, Sequence

from jaxship.core import UsageError

_FLAG = re.compile(r"-{0,2}(?P<name>[A-Za-z][\w-]*)(?:(?: *= *| +)(?P<value>.*))?", re.ASCII)
_FIXED = {
    "port": "the Service and the probes are written for the usual ports",
    "rest_api_port": "the Service and the probes are written for the usual ports",
    "model_config_file": "the image holds the models that deploy was given",
    "xla_cpu_compilation_enabled": "every request fails without XLA",
}
_OF_THE_SESSION = frozenset(
    {
        "batching_parameters_file",
        "enable_batching",
        "enable_model_warmup",
        "enable_per_model_batching_parameters",
        "mixed_precision",
        "num_request_iterations_for_warmup",
        "num_tflite_interpreters_per_pool",
        "num_tflite_pools",
        "per_process_gpu_memory_fraction",
        "platform_config_file",
        "prefer_tflite_model",
        "remove_unused_fields_from_bundle_metagraph",
        "saved_model_tags",
        "tensorflow_inter_op_parallelism",
        "tensorflow_intra_op_parallelism",
        "tensorflow_session_config_file",
        "tensorflow_session_parallelism",
    }
)


def parse(text: str) -> str:
    """A flag as the server reads it, `--name=value`. The server would pass over any other spelling, and run on."""
    match = _FLAG.fullmatch(text.strip())
    if not match or not text.strip().isprintable():
        raise UsageError(f"{text!r} is not a flag of the server", fix="write one flag, such as --grpc_max_threads=64")
    name = match["name"].replace("-", "_").lower()
    if name in _FIXED:
        raise UsageError(f"the server's flag --{name} cannot be changed: {_FIXED[name]}", fix="leave it out")
    if match["value"] is None:
        return f"--{name}"
    return f"--{name}={match['value']}"


def merged(ours: Iterable[str], given: Iterable[str]) -> list[str]:
    """Both lists of flags, with each name once. The last value that is given wins."""
    by_name = {_name(flag): flag for flag in (*ours, *given)}
    return list(by_name.values())


def of_the_session(flags: Sequence[str]) -> list[str]:
    """The flags that configure TensorFlow's sessions. The server ignores them if it has a platform configuration."""
    return [flag for flag in flags if _name(flag) in _OF_THE_SESSION]


def _name(flag: str) -> str:
    name, _, _ = flag.removeprefix("--").partition("=")
    return name

"""The command that starts the real TF Serving on a base folder, if this machine has it or has Docker."""

import csv
import dataclasses
import io
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from jaxship.core import JaxshipError, UsageError, notices
from jaxship.deployment.plan import GRPC_PORT, REST_PORT, SERVER, Plan
from jaxship.formats import layout
from jaxship_versions import find_target

_DOCKER = "docker"
_ANSWER_SECONDS = 10
_BASE_IN_THE_CONTAINER = "/models/model"
_ANY_PORT = 0
_LIBRARY_VERSION = re.compile(r"TensorFlow Library: (\S+)")


def available() -> str | None:
    """The program that can start a real server: the server's path, "docker" if an engine answers, or None."""
    installed = shutil.which(SERVER)
    if installed:
        return installed
    try:
        engine = subprocess.run([_DOCKER, "info"], capture_output=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return _DOCKER if engine.returncode == 0 else None


def endpoints(host: str, port: int) -> tuple[str, int, int]:
    """The host's address, which Docker needs in place of a name, and the ports for REST and gRPC.

    The server turns REST off if its port is 0 or is that of gRPC, so both get a real port of their own.
    """
    try:
        candidates = socket.getaddrinfo(host.strip("[] "), None)
    except (OSError, UnicodeError) as error:
        raise JaxshipError(f"cannot listen on {host}: {error}") from None
    addresses = [str(socket_address[0]) for *_, socket_address in candidates]
    address = min(addresses, key=_family)  # IPv4 comes first.

    rest_port = port or _free_port(address, [_ANY_PORT])
    if rest_port == GRPC_PORT:
        grpc_port = _free_port(address, [_ANY_PORT])
    else:
        grpc_port = _free_port(address, [GRPC_PORT, _ANY_PORT])
    return address, rest_port, grpc_port


def command(program: str, plan: Plan, address: str, port: int, grpc_port: int = GRPC_PORT) -> list[str]:
    """The command line that serves a plan's one model. `program` is what `available` returned."""
    if program == _DOCKER:
        return _docker_command(plan, address, port, grpc_port)
    (model,) = plan.models
    if layout.is_globbed(model.base):
        raise JaxshipError(
            f"TensorFlow would take the [ \\ * or ? in {model.base} for a pattern",
            fix="rename the folder, or pass --trial",
        )
    return [program, *_server_arguments(plan, model.base, port, grpc_port)]


def environment(server: str, plan: Plan) -> dict[str, str]:
    """The variables for an installed server. They follow its own release, which an unknown flag would stop."""
    try:
        answer = subprocess.run([server, "--version"], capture_output=True, text=True, timeout=_ANSWER_SECONDS)
        version = _LIBRARY_VERSION.search(answer.stdout)
        installed = find_target(version[1]) if version else None
    except (OSError, subprocess.TimeoutExpired, UsageError):
        installed = None
    if installed is None:
        notices.log(f"{server} is of no release that this jaxship has measured, so it gets no XLA flags")
        return {}
    variables = dataclasses.replace(plan, target=installed).environment
    if "XLA_FLAGS" in variables and "XLA_FLAGS" in os.environ:
        variables["XLA_FLAGS"] += " " + os.environ["XLA_FLAGS"]
    return variables


def _docker_command(plan: Plan, address: str, rest_port: int, grpc_port: int) -> list[str]:
    (model,) = plan.models
    mount = io.StringIO()  # Docker reads --mount as a row of CSV.
    fields = ["type=bind", f"source={model.base}", f"target={_BASE_IN_THE_CONTAINER}", "readonly"]
    csv.writer(mount, lineterminator="").writerow(fields)
    host = f"[{address}]" if ":" in address else address

    arguments = [_DOCKER, "run", "--rm", "--init", "--mount", mount.getvalue()]
    arguments += ["--publish", f"{host}:{rest_port}:{REST_PORT}"]
    arguments += ["--publish", f"{host}:{grpc_port}:{GRPC_PORT}"]
    if plan.gpu:
        arguments += ["--gpus", "all"]
    for name, value in plan.environment.items():
        arguments += ["--env", f"{name}={value}"]
    arguments += ["--entrypoint", SERVER, plan.image]
    return arguments + _server_arguments(plan, _BASE_IN_THE_CONTAINER, REST_PORT, GRPC_PORT)


def _server_arguments(plan: Plan, base: Path | str, rest_port: int, grpc_port: int) -> list[str]:
    (model,) = plan.models
    return [
        f"--port={grpc_port}",
        f"--rest_api_port={rest_port}",
        f"--model_name={model.name}",
        f"--model_base_path={base}",
        *plan.flags,
    ]


def _free_port(address: str, wishes: Sequence[int]) -> int:
    """The first of the wished ports that nothing listens on."""
    for port in wishes:
        try:
            with socket.create_server((address, port), family=_family(address)) as trial:
                return int(trial.getsockname()[1])
        except OSError:
            continue
    raise JaxshipError(f"cannot listen on {address}")


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET

"""The command that starts the real TF Serving on a base folder, if this machine has it or has Docker."""

import csv
import io
import shutil
import subprocess
from pathlib import Path

from jaxship.formats import layout
from jaxship.serving.plan import GRPC_PORT, REST_PORT, Plan
from jaxship_versions.errors import JaxshipError

_SERVER = "tensorflow_model_server"


def available() -> str | None:
    """The server's path, "docker" if an engine answers, or None."""
    if found := shutil.which(_SERVER):
        return found
    try:
        return "docker" if subprocess.run(["docker", "info"], capture_output=True, timeout=10).returncode == 0 else None
    except (OSError, subprocess.TimeoutExpired):
        return None


def command(program: str, plan: Plan, host: str, port: int) -> list[str]:
    (model,) = plan.models

    def arguments(base: Path | str, rest_port: int) -> list[str]:
        ports = [f"--port={GRPC_PORT}", f"--rest_api_port={rest_port}"]
        return [*ports, f"--model_name={model.name}", f"--model_base_path={base}", *plan.flags]

    if program != "docker":
        if layout.is_globbed(model.base):
            raise JaxshipError(
                f"TensorFlow would take the [ \\ * or ? in {model.base} for a pattern",
                fix="rename the folder, or pass --trial",
            )
        return [program, *arguments(model.base, port)]
    mount = io.StringIO()  # Docker reads --mount as a row of CSV.
    csv.writer(mount, lineterminator="").writerow(
        ["type=bind", f"source={model.base}", "target=/models/model", "readonly"]
    )
    options = ["--rm", "--init", "--publish", f"{host}:{port}:{REST_PORT}", "--mount", mount.getvalue()]
    options += ["--gpus", "all"] if plan.gpu else []
    return ["docker", "run", *options, "--entrypoint", _SERVER, plan.image, *arguments("/models/model", REST_PORT)]

"""jaxship serve"""

import os
import shlex
import signal
import urllib.parse
from typing import Any, NoReturn

import click

import jaxship
from jaxship_cli import options, output, recipes


@click.command("serve", short_help="Serve a base folder on this machine.")
@click.argument("base", type=recipes.BASE)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8501,
    metavar="N",
    show_default=True,
    help="The REST port; 0 for any.",
)
@options.target("The release to serve with.  [default: the model's own]")
@click.option("--gpu", is_flag=True, help="With Docker, use the GPU image.")
@click.option("--trial", is_flag=True, help="Use the trial server even if TF Serving or Docker is here.")
@click.option(
    "--max-request-mb",
    type=click.IntRange(1, 2047),
    default=64,
    metavar="N",
    show_default=True,
    help="The trial server's request size limit.",
)
@options.tensorflow
def command(
    base: str,
    host: str,
    port: int,
    target: str | None,
    gpu: bool,
    trial: bool,
    max_request_mb: int,
    tensorflow: str | None,
) -> None:
    """Serve the newest version of BASE, under the folder's name, and each newer one as it appears.

    It starts tensorflow_model_server if that, or Docker, is here. Otherwise it answers TF Serving's REST routes
    itself, with the target's own TensorFlow. That is for trials, not for production.
    """
    from jaxship.deployment import plan
    from jaxship.release import versions
    from jaxship.serve import real_server

    folder = versions.base_folder(base).path
    name = plan.model_name(folder)
    wants_trial = trial or bool(tensorflow)
    program = None if wants_trial else real_server.available()
    if program:
        _become_tf_serving(program, base, name, host, port, target, gpu)

    from jaxship.core import notices
    from jaxship.runtime.process import Runtime
    from jaxship.serve import trial_server

    why = "" if wants_trial else "neither tensorflow_model_server nor a Docker engine is here, so "
    notices.log(f"{why}this is jaxship's trial server, on the CPU: it is not TF Serving, and not for production")

    def ready(bound_port: int) -> None:
        output.say(f"listening on {_route(host, bound_port, name)}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    trial_server.serve(name, folder, (host, port), max_request_mb * 2**20, Runtime.of(target, tensorflow), ready)


def _become_tf_serving(
    program: Any, base: str, name: str, host: str, port: int, target: str | None, gpu: bool
) -> NoReturn:
    """Replace this process with tensorflow_model_server, or with Docker running its image."""
    from jaxship.core import notices
    from jaxship.deployment import plan
    from jaxship.serve import real_server

    # The installed server is whatever it is, so only Docker's image is chosen for the CPU or the GPU.
    uses_gpu = gpu if gpu or program == "docker" else None
    served = plan.make_plan([base], target, uses_gpu, 1, {}, jaxship.check, in_an_image=program == "docker")
    address, rest_port, grpc_port = real_server.endpoints(host, port)
    arguments = real_server.command(program, served, address, rest_port, grpc_port)
    environment = dict(os.environ)
    if program != "docker":
        environment |= real_server.environment(program, served)
        notices.log(f"tensorflow_model_server listens on every interface, and must be {served.target.name} or newer")
    click.echo(output.printable(f"starting {shlex.join(arguments)}"), err=True)
    output.say(f"listening on {_route(host, rest_port, name)} once it has loaded; gRPC is on port {grpc_port}")
    os.execvpe(arguments[0], arguments, environment)


def _route(host: str, port: int, model_name: str) -> str:
    """The model's REST address."""
    if ":" in host:  # A URL holds an IPv6 address in brackets.
        host = f"[{host.strip('[]')}]"
    return f"http://{host}:{port}/v1/models/{urllib.parse.quote(model_name, safe='')}"
